"""The Trainer's set-ups that cannot be protected. Each is refused by name, before training."""

from __future__ import annotations

from typing import Any

from transformers.utils.import_utils import is_sagemaker_mp_enabled

from ...errors import ConfigurationError
from ..refusals import own_engine, steps_in_backward

_USE_DATA_PARALLELISM = "Train with DistributedDataParallel or FSDP2 instead, or without safetrain.protect."
_SPLITS = {"tp_size": "Tensor", "cp_size": "Context", "sp_size": "Sequence", "pp_size": "Pipeline", "ep_size": "Expert"}


def refuse_unsupported_setup(trainer: Any) -> None:
    args = trainer.args
    accelerator = trainer.accelerator
    if trainer.is_deepspeed_enabled or args.deepspeed:
        raise own_engine("DeepSpeed")
    if accelerator.distributed_type == "MEGATRON_LM":
        raise own_engine("Megatron")
    if is_sagemaker_mp_enabled():
        raise own_engine("SageMaker's model parallelism")
    optimizer = getattr(args.optim, "value", args.optim)
    if trainer.optimizer is None and (optimizer in ("lomo", "adalomo") or optimizer.endswith("_layerwise")):
        raise steps_in_backward(f"optim={optimizer!r}")
    if trainer.is_fsdp_enabled and not getattr(accelerator, "is_fsdp2", False):
        raise ConfigurationError("FSDP1 cannot run a step again. Use FSDP2, with fsdp_config={'version': 2}.")
    own_layout = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    layouts = trainer.model, own_layout, getattr(accelerator, "parallelism_config", None)
    for size, name in _SPLITS.items():
        if any((getattr(each, size, 1) or 1) > 1 for each in layouts):
            raise ConfigurationError(f"{name} parallelism is not supported. {_USE_DATA_PARALLELISM}")
    if args.device.type == "xla":
        raise ConfigurationError("XLA runs a step lazily, so it cannot be traced. Train without safetrain.protect.")
    if accelerator.mixed_precision == "fp8":
        raise ConfigurationError("fp8 is not supported. Use bf16=True, or train without safetrain.protect.")
    if args.n_gpu > 1:
        raise ConfigurationError(
            f"With {args.n_gpu} GPUs in one process the Trainer uses nn.DataParallel, in whose threads a step can be "
            f"neither traced nor mended. Start the script with torchrun --nproc-per-node={args.n_gpu}, or pick one GPU "
            "with CUDA_VISIBLE_DEVICES=0."
        )
