"""Ways to train a model. Each returns a function that trains on some batches.

All do the same work, with fused AdamW and no clipping, and use only safetrain's public API.
"""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import logging
import random
import secrets
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import safetrain

from .workloads import Workload

Train = Callable[[Iterable[Any]], Any]
Contestant = Callable[[Workload, nn.Module, Any, str], Train]
AUDIT_EVERY = inspect.signature(safetrain.Guard).parameters["audit_every"].default
_FIRST_STEPS = 4  # They bring the loss scale and the masters.


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def adamw(model: nn.Module, lr: float = 1e-5) -> torch.optim.Optimizer:
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=lr, fused=True)


def hand_written(
    work: Workload,
    model: nn.Module,
    optimizer: Any,
    precision: str,
    *,
    anomaly: bool = False,
    protected: bool = False,
) -> Train:
    """Autocast and a GradScaler, with no read from the device. On a GPU, safetrain's autocast is torch's own."""
    kind = _device(model).type
    if protected:
        safetrain.protect(model, optimizer)
    scaler = torch.amp.GradScaler(kind, init_scale=256.0 if anomaly else 2.0**12, enabled=precision == "fp16")

    def autocast() -> Any:
        return contextlib.nullcontext() if precision == "fp32" else safetrain.autocast(precision, kind)

    def train(batches: Iterable[Any]) -> None:
        with torch.autograd.set_detect_anomaly(anomaly):
            for batch in batches:
                optimizer.zero_grad()
                with autocast():
                    loss = work.loss(model, batch)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()

    return train


def script(work: Workload, model: nn.Module, optimizer: Any, precision: str, *, protected: bool = False) -> Train:
    """The barest fp32 loop."""
    if protected:
        safetrain.protect(model, optimizer)

    def train(batches: Iterable[Any]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            work.loss(model, batch).backward()
            optimizer.step()

    return train


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((func, args, kwargs, sys._getframe(1).f_lineno))
        return func(*args, **kwargs or {})


def script_with_bare_checks(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """The least that protecting `script` takes, with no hooks, monitors or audits, and nothing that could use it.

    It keeps torch's and Python's RNG states, lists the ops after the model's call, and reads the norms twice.
    """
    weights = list(model.parameters())
    recorder = _Recorder()

    def read(*others: torch.Tensor) -> None:
        torch.stack([*torch._foreach_norm([weight.grad for weight in weights]), *others]).tolist()

    def call(*args: Any) -> Any:
        recorder.calls = [torch.get_rng_state(), random.getstate()]
        output = model(*args)
        recorder.__enter__()
        return output

    def train(batches: Iterable[Any]) -> None:
        for batch in batches:
            optimizer.zero_grad()
            loss = work.loss(call, batch)
            loss.backward()
            recorder.__exit__(None, None, None)
            read(loss.detach())
            read()
            optimizer.step()

    return train


def with_bf16_weights(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """The hand-written loop, whose small updates are then rounded away."""
    return hand_written(work, model.bfloat16(), optimizer, precision)


def norms_alone(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """The hand-written loop with the least that any check needs: one read of the gradients' norms."""
    weights = list(model.parameters())

    def read_norms(*_: Any) -> None:
        torch.stack(torch._foreach_norm([weight.grad for weight in weights if weight.grad is not None])).tolist()

    optimizer.register_step_pre_hook(read_norms)
    return hand_written(work, model, optimizer, precision)


def with_lightning(
    work: Workload, model: nn.Module, optimizer: Any, precision: str, *, protected: bool = False
) -> Train:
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
    from accelerate.state import AcceleratorState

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


def with_guard(work: Workload, model: nn.Module, optimizer: Any, precision: str, **options: Any) -> Train:
    """The Guard is made in the first step, so that making it is timed."""
    guard = cache(partial(safetrain.Guard, model, optimizer, precision=precision, **options))
    return partial(_train, guard, work)


def _train(guard: Callable[[], safetrain.Guard], work: Workload, batches: Iterable[Any]) -> None:
    for batch in batches:
        guard().step(work.loss, batch)


def _guard_in_mid_run(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> safetrain.Guard:
    guard = safetrain.Guard(model, optimizer, precision=precision)
    for _ in range(_FIRST_STEPS):
        guard.step(work.loss, work.batches[0])
    state = guard.state_dict()
    # A round begins anywhere, so that work which is done every few updates is timed at its true share.
    state["counters"]["steps"] = AUDIT_EVERY + 1 + secrets.randbelow(64)
    guard.load_state_dict(state)
    return guard


def in_mid_run(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """A Guard past its first updates, whose extra audits are paid once however long a run is."""
    guard = _guard_in_mid_run(work, model, optimizer, precision)
    return partial(_train, lambda: guard, work)


def with_masters(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """The same with bf16 weights, for which the Guard keeps fp32 masters."""
    guard = _guard_in_mid_run(work, model.bfloat16(), optimizer, precision)
    if not any(incident.action == "master_weights" for incident in guard.incidents):
        raise RuntimeError("This model got no master weights, so there is nothing to measure.")
    return partial(_train, lambda: guard, work)


def without_tf32(work: Workload, model: nn.Module, optimizer: Any, precision: str) -> Train:
    """The Guard, with an fp32 that is true fp32."""
    torch.backends.cudnn.allow_tf32 = False
    return in_mid_run(work, model, optimizer, precision)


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
            trainer = Subclass(model, optimizer, precision=precision, output_dir=folder, device=_device(model))
            trainer.fit(batches)

    return train


CONTESTANTS: dict[str, Contestant] = {
    "hand-written": hand_written,
    "Lightning": with_lightning,
    "transformers": with_transformers,
    "anomaly mode": partial(hand_written, anomaly=True),
    "Guard": with_guard,
    "Trainer": with_trainer,
    "protected loop": partial(hand_written, protected=True),
    "protected Lightning": partial(with_lightning, protected=True),
    "protected transformers": partial(with_transformers, protected=True),
}
HOST_MODULES = ("lightning", "transformers.trainer", "safetrain.trainer.trainer")
_OPTIONAL = ("lightning", "transformers")  # They come with the `benchmark` extra.


def installed(*names: str) -> dict[str, Contestant]:
    """Those of the named contestants that can run here."""
    missing = [package for package in _OPTIONAL if importlib.util.find_spec(package) is None]
    return {name: CONTESTANTS[name] for name in names if not name.lower().endswith(tuple(missing))}
