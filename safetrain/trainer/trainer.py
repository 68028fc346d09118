"""The Trainer: what users subclass and call. The loop that drives it is in run.py."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..diagnosis import Incident, explain
from ..errors import ConfigurationError, require_positive, unknown_choice
from ..guard import Guard, StepResult
from ..guard.learner import as_list
from ..state import nests
from ..state.losses import scalars_in, split_loss
from .callbacks import Callback
from .ensemble import Ensemble
from .processes import Processes, accumulation_with_launcher, precision_with_launcher
from .rollback import Rollback
from .run import MicroBatches, Run
from .schedule import Schedule
from .trackers import check_trackers

T = TypeVar("T")

_SET_BY_THE_TRAINER = {
    "self",
    "model",
    "optimizer",
    "precision",
    "scheduler",
    "max_grad_norm",
    "ema_decay",
    "output_dir",
}


class Trainer:
    """Trains with a Guard for each optimizer. Override `compute_loss`, or `training_step` for full control.

    Args:
        model: A module, or a dict of them by name. It is moved to the device.
        optimizer: An optimizer, a list that shares one loss, or a dict of those by the models' names.
        precision: "fp32", "bf16", "fp16" or "auto".
        output_dir: The run folder. Without it nothing is written.
        max_steps: Stop after this many steps.
        max_epochs: Stop after this many epochs. With neither limit, one epoch is run.
        accumulate: How many of the loader's batches make one step.
        scheduler: Advances once per applied update. This and the next two may be dicts by name.
        max_grad_norm: Clip the unscaled gradients to this norm.
        ema_decay: Keep a moving average of the weights, for validation and for model.safetensors.
        epoch_scheduler: One or a list, advanced after each epoch. A plateau scheduler gets the metric of `best`.
        validate_every: Steps between validations. By default they follow each epoch. One always ends the run.
        checkpoint_every: Steps between checkpoints. One is always written at the end and on a stop signal.
        keep_checkpoints: How many of the newest to keep, besides the best.
        best: Keep the checkpoint with the best validation metric, as in "max:accuracy" or "min:loss".
        rollback: True or a `Rollback`: skip spikes, and go back to an earlier state after a divergence.
        seed: Seeds torch, Python and NumPy when `fit` starts, differently on each rank.
        callbacks: `Callback` objects.
        trackers: Names of accelerate's trackers, such as "tensorboard", or tracker objects.
        progress: Show a progress bar, or plain lines where there is no terminal.
        compile: Train through `torch.compile`.
        channels_last: Store convolution weights channels-last, which the activations then follow.
        device: By default this process's GPU if there is one.
        guard_options: Further arguments for each `Guard`, and DDP's `find_unused_parameters` (True).
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer | Sequence[Optimizer]],
        *,
        precision: str = "auto",
        output_dir: str | os.PathLike[str] | None = None,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        accumulate: int | None = None,
        scheduler: Any = None,
        max_grad_norm: float | Mapping[str, float] | None = None,
        ema_decay: float | Mapping[str, float] | None = None,
        epoch_scheduler: Any = None,
        validate_every: int | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int = 3,
        best: str | None = None,
        rollback: bool | Rollback = False,
        seed: int | None = None,
        callbacks: Sequence[Callback] = (),
        trackers: str | Sequence[Any] = (),
        progress: bool = True,
        compile: bool = False,
        channels_last: bool = False,
        device: torch.device | str | None = None,
        guard_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_positive(accumulate=accumulate)
        self.output_dir = None if output_dir is None else Path(output_dir).expanduser()
        self.callbacks = list(callbacks)
        self._schedule = Schedule(
            max_steps=max_steps,
            max_epochs=1 if max_steps is None and max_epochs is None else max_epochs,
            accumulate=accumulation_with_launcher(accumulate),
            validate_every=validate_every,
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            best=best,
            rollback=rollback if isinstance(rollback, Rollback) else Rollback() if rollback else None,
            seed=seed,
            trackers=as_list(trackers),
            progress=progress,
        )
        check_trackers(self._schedule.trackers, self.output_dir)
        if checkpoint_every and self.output_dir is None:
            raise ConfigurationError("checkpoint_every needs somewhere to write. Set output_dir too.")
        self._processes = Processes(device)
        self._ensemble = ensemble = Ensemble(model, optimizer, self._processes, channels_last=channels_last)
        ensemble.epoch_schedulers = as_list(epoch_scheduler)
        shared = {"skip_spikes": bool(rollback), **_checked_guard_options(guard_options or {})}
        for name in ensemble.optimizers:
            ensemble.add_guard(
                name,
                compile=compile,
                precision=precision_with_launcher(precision),
                scheduler=ensemble.schedulers_by_name(scheduler)[name],
                max_grad_norm=ensemble.by_name("max_grad_norm", max_grad_norm)[name],
                ema_decay=ensemble.by_name("ema_decay", ema_decay)[name],
                output_dir=self.output_dir,
                **shared,
            )
        self.model = ensemble.whole
        """The plain model, never wrapped. With several, a ModuleDict of them."""
        self.models, self.guards = ensemble.models, ensemble.guards
        self.device, self.is_main = self._processes.device, self._processes.is_main
        self.step = 0
        """The number of `training_step` calls so far, skipped ones too."""
        self.epoch = 0
        self._run: Run | None = None

    def compute_loss(self, model: Any, batch: Any) -> Any:
        """Return a scalar tensor, a mapping with "loss" (its other scalars are logged), or an object with `.loss`.

        It may be called more than once for a batch.
        """
        raise NotImplementedError(f"Give {type(self).__name__} a compute_loss(model, batch) or a training_step(batch).")

    def training_step(self, batch: Any) -> None:
        """Make this step's updates, by calling `update`. With `accumulate`, `batch.parts` holds the micro-batches."""
        if len(self.guards) > 1:
            raise NotImplementedError("With several optimizers, override training_step and call self.update for each.")
        self.update(next(iter(self.guards)), self.compute_loss, batch)

    def batch_weight(self, batch: Any) -> float | Tensor:
        """A batch's weight in means over micro-batches, ranks and validation. For text, return its token count."""
        return nests.sample_count(batch)

    def validation_step(self, model: Any, batch: Any) -> Mapping[str, Tensor | float]:
        """Return metrics as means over the batch. By default, those of `compute_loss`."""
        loss, others = split_loss(self.compute_loss(model, batch))
        return {"loss": loss, **others}

    def evaluate(self, loader: Any) -> Mapping[str, float]:
        """Return the validation metrics. Override it for those that are no mean over batches.

        It runs on every rank with that rank's share of the loader (None if `fit` got none): in eval mode, without
        gradients, in the run's precision and with EMA weights. It does not disturb training's random numbers.
        """
        sums: dict[str, Any] = {}
        for batch in loader or ():
            weight = self.batch_weight(batch)
            for name, value in scalars_in(self.validation_step(self.model, batch)).items():
                total, count = sums.get(name, (0.0, 0.0))
                sums[name] = total + value * weight, count + weight
        shares = self.gather({name: (float(total), float(count)) for name, (total, count) in sums.items()})
        pairs = {name: [share[name] for share in shares if name in share] for each in shares for name in each}
        metrics = {
            name: sum(t for t, _ in each) / (sum(c for _, c in each) or math.nan) for name, each in pairs.items()
        }
        if not all(map(math.isfinite, metrics.values())):
            found = (explain(self.validation_step, self.model, batch, precision=self.precision) for batch in loader)
            incidents = self.gather(next(filter(None, found), None))
            rank = next((rank for rank, incident in enumerate(incidents) if incident), 0)
            if (incident := incidents[rank]) is not None:
                self.report(dataclasses.replace(incident, rank=rank if len(incidents) > 1 else None))
        return metrics

    def update(
        self,
        name: str,
        loss_fn: Callable[[Any, Any], Any],
        *micro_batches: Any,
        weights: Sequence[float | Tensor] | Tensor | None = None,
    ) -> StepResult:
        """One all-or-nothing update of the named model, as `Guard.step` makes it. A sole model is named "model"."""
        if name not in self.guards:
            raise unknown_choice("optimizer", name, self.guards)
        parts = [part for each in micro_batches for part in (each.parts if isinstance(each, MicroBatches) else [each])]
        if weights is None and (len(parts) > 1 or self._processes.size > 1):
            weights = [self.batch_weight(part) for part in parts]
        if self._run is None:
            return self.guards[name].step(loss_fn, *parts, weights=weights)
        return self._run.update(name, loss_fn, parts, weights)

    def fit(
        self, train_loader: Iterable[Any], val_loader: Any = None, *, resume: bool = False, shard: bool = True
    ) -> dict[str, Any]:
        """Train, and return what summary.json holds.

        Args:
            train_loader: Any iterable of batches.
            val_loader: What `evaluate` gets.
            resume: Continue from the newest whole checkpoint in `output_dir`, or start afresh if there is none.
            shard: Give each rank its share of the loaders. Pass False if they do that themselves.
        """
        evaluates = val_loader is not None or type(self).evaluate is not Trainer.evaluate
        self._run = Run(self, train_loader, val_loader, evaluates=evaluates, shard=shard)
        try:
            return self._run.fit(resume)
        finally:
            self._run = None

    def stop(self) -> None:
        """Finish the run after this step, on all ranks."""
        if self._run is not None:
            self._run.stop_requested = True

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, with its tensors on the CPU. All ranks must call it."""
        return self._processes.gather(nests.map_tensors(lambda tensor: tensor.detach().cpu(), value))

    def report(self, incident: Incident | None) -> None:
        """Add an incident from `safetrain.explain` to the run's log and incidents.jsonl. None is passed over.

        Only rank 0 writes, so `gather` an incident that another rank found.
        """
        if incident is not None:
            ledger = next(iter(self._ensemble.steppers.values())).ledger
            ledger.step = self.step
            ledger.enter(dataclasses.replace(incident), "reported", incident.outcome or "Training is not affected.")

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """Eval mode, no gradients, the run's precision with its promoted layers, and EMA weights."""
        modes = {module: module.training for module in self.model.modules()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for guard in self.guards.values():
                stack.enter_context(guard.ema_weights())
                stack.enter_context(guard.autocast())
            self.model.eval()
            try:
                yield
            finally:
                for module, training in modes.items():
                    module.training = training

    @property
    def precision(self) -> str:
        """The precision that runs: never "auto"."""
        return next(iter(self.guards.values())).precision

    @property
    def incidents(self) -> list[Incident]:
        """The incidents of all Guards, oldest first."""
        return self._ensemble.incidents()


def _checked_guard_options(options: Mapping[str, Any]) -> Mapping[str, Any]:
    known = [name for name in inspect.signature(Guard.__init__).parameters if name not in _SET_BY_THE_TRAINER]
    for name in options:
        if name not in (*known, "find_unused_parameters"):
            raise unknown_choice("guard option", name, known)
    return options
