"""Ways to train a model. Each returns a function that trains on some batches.

All do the same work: fused AdamW, no clipping, no gradients for a GAN's other network, and a kept penalty scale.
"""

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
from safetrain.audits.schedule import FIRST_AUDITS
from safetrain.settings import Settings

from .workloads import Workload, any_update

Train = Callable[[Iterable[Any]], Any]
Contestant = Callable[[Workload, nn.Module, Any, str], Train]
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def _wanted(work: Workload, model: nn.Module) -> list[Any] | None:
    """The `inputs` of backward."""
    return list(model.parameters()) if work.others else None


def adamw(model: nn.Module, lr: float = 1e-5) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=lr, fused=True)


def hand_written(
    work: Workload,
    model: nn.Module,
    optimizer: Any,
    precision: str,
    *,
    stock: bool = False,
    anomaly: bool = False,
    protected: bool = False,
) -> Train:
    """Autocast and a GradScaler, with no read from the device. On a GPU, safetrain's autocast is torch's own."""
    kind, wanted, work = _device(model).type, _wanted(work, model), work.keeping_penalty_scales(precision)
    if protected:
        safetrain.protect(model, optimizer)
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
                scaler.scale(loss).backward(inputs=wanted)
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
    (model, optimizer), wanted = accelerator.prepare(model, optimizer), _wanted(work, model)
    work = work.keeping_penalty_scales(precision)

    def train(batches: Iterable[Any]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            with accelerator.autocast():
                loss = work.loss(model, batch)
            accelerator.backward(loss, inputs=wanted)
            optimizer.step()

    return train


def with_lightning(
    work: Workload, model: nn.Module, optimizer: Any, precision: str, *, protected: bool = False
) -> Train:
    """With no logger, checkpoints or progress bar."""
    import lightning

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    device, wanted, work = _device(model), _wanted(work, model), work.keeping_penalty_scales(precision)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Any:
            return work.loss(self.model, batch)

        def backward(self, loss: Any) -> None:
            loss.backward(inputs=wanted)

        def configure_optimizers(self) -> Any:
            return optimizer

    def train(batches: Iterable[Any]) -> None:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        setting = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[precision]
        with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
            warnings.simplefilter("ignore")
            options = {"accelerator": device.type, "devices": 1, "precision": setting, "enable_model_summary": False}
            trainer = lightning.Trainer(max_epochs=1, default_root_dir=folder, **options, **quiet)
            if protected:
                safetrain.protect(trainer)
            trainer.fit(Module(), batches)
        model.to(device)

    return train


def with_transformers(
    work: Workload, model: nn.Module, optimizer: Any, precision: str, *, protected: bool = False
) -> Train:
    """With no logs, checkpoints or progress bar."""
    import transformers

    wanted, work = _wanted(work, model), work.keeping_penalty_scales(precision)

    class Module(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, batch: Any) -> Any:
            return {"loss": work.loss(self.model, batch)}

    def train(batches: Any) -> None:
        class Named:
            def __len__(self) -> int:
                return len(batches)

            def __iter__(self) -> Any:
                return ({"batch": batch} for batch in batches)

        class Trainer(transformers.Trainer):
            def get_train_dataloader(self) -> Any:
                return Named()

            def training_step(self, *args: Any, **kwargs: Any) -> Any:
                # Here, since protect puts a backward of its own in place as training starts.
                backward = self.accelerator.backward
                self.accelerator.backward = partial(backward, inputs=wanted) if wanted else backward
                loss = super().training_step(*args, **kwargs)
                self.accelerator.backward = backward
                return loss

        AcceleratorState._reset_state(reset_partial_state=True)
        quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        options = {"use_cpu": _device(model).type == "cpu", "max_grad_norm": 0.0, "num_train_epochs": 1}
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder, fp16=precision == "fp16", bf16=precision == "bf16", **options, **quiet
            )
            arguments._n_gpu = min(arguments.n_gpu, 1)  # Not DataParallel.
            trainer = Trainer(
                Module(), arguments, optimizers=(optimizer, transformers.get_constant_schedule(optimizer))
            )
            trainer.remove_callback(transformers.PrinterCallback)
            if protected:
                safetrain.protect(trainer)
            trainer.train()

    return train


def with_guard(
    work: Workload, model: nn.Module, optimizer: Any, precision: str, *, in_mid_run: bool = False, **options: Any
) -> Train:
    """`in_mid_run` passes over the first 500 updates, whose extra audits are paid once however long a run is."""
    guard = safetrain.Guard(model, optimizer, precision=precision, also_restore=work.others, **options)
    if in_mid_run:
        for _ in range(FIRST_AUDITS[-1] + 1):
            guard.step(work.loss, work.batch)
        state = guard.state_dict()
        state["counters"]["steps"] = Settings.audit_every + any_update()
        guard.load_state_dict(state)

    def train(batches: Iterable[Any]) -> None:
        for batch in batches:
            guard.step(work.loss, batch)

    return train


def without_tf32(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """The Guard, with an fp32 that is true fp32."""
    torch.backends.cudnn.allow_tf32 = False
    return with_guard(work, model, optimizer, precision, in_mid_run=True)


def with_trainer(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """With metrics.jsonl and its progress lines."""

    class Subclass(safetrain.Trainer):
        def compute_loss(self, model: nn.Module, batch: Any) -> Any:
            return work.loss(model, batch)

    def train(batches: Iterable[Any]) -> None:
        with (
            tempfile.TemporaryDirectory() as folder,
            open(f"{folder}/log", "w") as log,
            contextlib.redirect_stderr(log),
        ):
            options = {"device": _device(model), "guard_options": {"also_restore": work.others}}
            trainer = Subclass(model, optimizer, precision=precision, output_dir=folder, **options)
            trainer.fit(batches)

    return train


CONTESTANTS: dict[str, Contestant] = {
    "hand-written": hand_written,
    "accelerate": with_accelerate,
    "Lightning": with_lightning,
    "transformers": with_transformers,
    "anomaly mode": partial(hand_written, anomaly=True),
    "Guard": with_guard,
    "Trainer": with_trainer,
    "protected loop": partial(hand_written, protected=True),
    "protected Lightning": partial(with_lightning, protected=True),
    "protected transformers": partial(with_transformers, protected=True),
}
OPTIONAL = ("lightning", "transformers")  # They come with the `benchmark` extra.


def installed(*names: str) -> dict[str, Contestant]:
    """Those of the named contestants that can run here."""
    missing = [package for package in OPTIONAL if importlib.util.find_spec(package) is None]
    return {name: CONTESTANTS[name] for name in names if not name.lower().endswith(tuple(missing))}


def enter(contestant: Contestant, work: Workload, precision: str) -> Train:
    model = work.fresh_model()
    return contestant(work, model, adamw(model), precision)
