"""Ways to train a model, all with fused AdamW. Each returns a function that trains on some batches."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn

import safetrain

from .workloads import Workload

Train = Callable[[Iterable[Any]], Any]
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def adamw(model: nn.Module, lr: float = 1e-5) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=lr, fused=True)


def hand_written(
    work: Workload, model: nn.Module, optimizer: Any, precision: str, *, stock: bool = False, anomaly: bool = False
) -> Train:
    """Autocast and a GradScaler, with no read from the device. On a GPU, safetrain's autocast is torch's own."""
    kind, weights = _device(model).type, list(model.parameters())
    scaler = torch.amp.GradScaler(kind, init_scale=256.0 if anomaly else 2.0**12, enabled=precision == "fp16")

    def autocast() -> Any:
        if precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(kind, _DTYPES[precision]) if stock else safetrain.autocast(precision, kind)

    def train(batches: Iterable[Any]) -> None:
        with torch.autograd.set_detect_anomaly(anomaly):
            for batch in batches:
                optimizer.zero_grad()
                with autocast():
                    loss = work.loss(model, batch)
                # Like the Guard, it spares the gradients of a GAN's other network.
                scaler.scale(loss).backward(inputs=weights if work.others else None)
                scaler.step(optimizer)
                scaler.update()

    return train


def norm_only(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """The hand-written fp32 loop with the least that any check needs: one read of the gradients' norms."""
    weights = list(model.parameters())

    def read_norms(*_: Any) -> None:
        torch.stack(torch._foreach_norm([weight.grad for weight in weights if weight.grad is not None])).tolist()

    optimizer.register_step_pre_hook(read_norms)
    return hand_written(work, model, optimizer, precision)


def with_accelerate(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    AcceleratorState._reset_state(reset_partial_state=True)  # It allows one precision per process.
    accelerator = Accelerator(mixed_precision=precision.replace("fp32", "no"), cpu=_device(model).type == "cpu")
    model, optimizer = accelerator.prepare(model, optimizer)

    def train(batches: Iterable[Any]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            with accelerator.autocast():
                loss = work.loss(model, batch)
            accelerator.backward(loss)
            optimizer.step()

    return train


def with_lightning(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """With no logger, checkpoints or progress bar."""
    import lightning

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    device = _device(model)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Any:
            return work.loss(self.model, batch)

        def configure_optimizers(self) -> Any:
            return optimizer

    def train(batches: Iterable[Any]) -> None:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        setting = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[precision]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            options = {"accelerator": device.type, "devices": 1, "precision": setting, "enable_model_summary": False}
            lightning.Trainer(max_epochs=1, **options, **quiet).fit(Module(), batches)
        model.to(device)

    return train


def with_guard(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    guard = safetrain.Guard(model, optimizer, precision=precision, also_restore=work.others)

    def train(batches: Iterable[Any]) -> Any:
        for batch in batches:
            guard.step(work.loss, batch)
        return guard.incidents

    return train


def with_trainer(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """With metrics.jsonl and its progress lines."""

    class Subclass(safetrain.Trainer):
        def compute_loss(self, model: nn.Module, batch: Any) -> Any:
            return work.loss(model, batch)

    def train(batches: Iterable[Any]) -> Any:
        with (
            tempfile.TemporaryDirectory() as folder,
            open(f"{folder}/log", "w") as log,
            contextlib.redirect_stderr(log),
        ):
            options = {"device": _device(model), "guard_options": {"also_restore": work.others}}
            trainer = Subclass(model, optimizer, precision=precision, output_dir=folder, **options)
            trainer.fit(batches)
        return trainer.incidents

    return train


CONTESTANTS = {
    "hand-written": hand_written,
    "accelerate": with_accelerate,
    "Lightning": with_lightning,
    "anomaly mode": partial(hand_written, anomaly=True),
    "Guard": with_guard,
    "Trainer": with_trainer,
}
if importlib.util.find_spec("lightning") is None:  # It comes with the `benchmark` extra.
    del CONTESTANTS["Lightning"]


def enter(contestant: Callable[..., Train], work: Workload, precision: str, **options: Any) -> Train:
    model = work.fresh_model()
    return contestant(work, model, adamw(model), precision, **options)
