"""Which of a Trainer's settings can be protected, and what its precision is called here."""

from __future__ import annotations

import inspect
import logging
from typing import Any

from ...errors import ConfigurationError
from ...optimizer_families import adapt
from ...parallel.strategies import refuse_unsupported
from ..refusals import own_engine, refuse_foreign_updates
from .private_api import is_a

logger = logging.getLogger("safetrain")

# Under "-true" Lightning casts the weights and the batch, and there is no autocast.
_PRECISIONS = {"16-mixed": "fp16", "bf16-mixed": "bf16"} | {f"{bits}-true": "fp32" for bits in (64, 32, 16, "bf16")}
_INSTEAD = "Use strategy='ddp', or ModelParallelStrategy with fully_shard (FSDP2) in configure_model."


def precision_of(trainer: Any) -> str:
    if (name := _PRECISIONS.get(str(trainer.precision))) is None:
        raise ConfigurationError(
            f"safetrain cannot protect precision={trainer.precision!r}. Use one of {', '.join(_PRECISIONS)}."
        )
    return name


def refuse_trainer(trainer: Any) -> None:
    """What is known as soon as the Trainer exists."""
    strategy = trainer.strategy
    for name in ("DeepSpeed", "Megatron"):
        if any(name in base.__name__ for base in type(strategy).__mro__):
            raise own_engine(name)
    if is_a(strategy, "FSDPStrategy"):
        raise ConfigurationError(f"FSDPStrategy uses FSDP1, which safetrain does not support. {_INSTEAD}")
    if is_a(trainer.accelerator, "XLAAccelerator"):
        raise ConfigurationError("safetrain cannot trace or replay a step on XLA. Train on a GPU or a CPU.")
    precision_of(trainer)
    owner = next(base for base in type(trainer.precision_plugin).__mro__ if "optimizer_step" in vars(base))
    if owner.__name__ not in ("Precision", "MixedPrecision"):
        raise ConfigurationError(
            f"The precision plugin {owner.__name__} has an optimizer_step of its own, and safetrain must take its "
            "place to hold a bad update back. Move that work to the LightningModule's on_before_optimizer_step."
        )


def refuse_before_setup(trainer: Any) -> None:
    module = trainer.lightning_module
    mesh = module.device_mesh
    if mesh is not None and mesh["tensor_parallel"].size() > 1:
        raise ConfigurationError(
            "This ModelParallelStrategy uses tensor parallelism, which safetrain does not support. Pass it "
            "tensor_parallel_size=1, and the number of processes as data_parallel_size."
        )
    if module.automatic_optimization and "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise ConfigurationError(
            "This training_step takes dataloader_iter and draws its own batches, so a step that failed cannot be run "
            "again. Let it take (batch, batch_idx)."
        )


def refuse_after_setup(trainer: Any) -> None:
    """What the core would refuse at the first step."""
    model = trainer.strategy.model
    optimizers = trainer.optimizers
    if any(is_a(optimizer, "_MockOptimizer") for optimizer in optimizers):
        raise ConfigurationError("configure_optimizers returned None, so there is no update to protect. Return yours.")
    refuse_foreign_updates(model, optimizers)
    refuse_unsupported(model)
    for optimizer in optimizers:
        if any(weight.requires_grad for group in optimizer.param_groups for weight in group["params"]):
            adapt([optimizer])


def output_folder(trainer: Any) -> str | None:
    """The logger's folder, or else the Trainer's. Every rank must call it."""
    folder = str(trainer.log_dir or trainer.default_root_dir).removeprefix("file://")
    if "://" not in folder:
        return folder
    logger.warning("%s is no local folder, so incidents.jsonl is not written. Pass protect an output_dir.", folder)
    return None
