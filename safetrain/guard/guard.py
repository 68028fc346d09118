"""The Guard: a training step that is all or nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..incidents.incident import Incident
from ..precision.loss_scale import LossScale
from ..session import SOLE_NAME, Session, StepResult
from ..settings import Settings
from ..state.snapshots.model_snapshot import Stateful


class Guard:
    """Runs training steps that are applied whole or not at all, and explains and mends those that fail.

    Args:
        model: A module, plain, compiled, wrapped in DDP or sharded by `fully_shard`.
        optimizer: Any `torch.optim` optimizer that needs no closure, or a list of them that share the loss.
        precision: "fp32", "bf16", "fp16", or "auto": bf16 on a GPU that has it, fp16 on other GPUs, else fp32.
            A sharded model's `MixedPrecisionPolicy` counts as the precision, and "auto" then adds no autocast.
        scheduler: One or a list. Each advances once per applied update.
        max_grad_norm: Clip the unscaled gradients to this norm.
        loss_scale: Tunes or fixes the scale that fp16 uses.
        ema_decay: Keep a moving average of the weights. See `ema_weights`.
        also_restore: Other modules that the loss function runs, and any objects with `state_dict` and
            `load_state_dict` that it changes. They are put back too.
        before_update: Called with the unscaled gradients by name, before clipping. It may change them in place.
        policy: "mend" what can be mended, only "skip", or "raise" `TrainingHalted` at the first incident.
        audit_every: Updates between audits for failures that stay finite. None turns all those checks off.
        max_skips: Halt at this many skips in a row, or when 90% of twice as many steps were skipped. None never halts.
        skip_spikes: Skip the first batch of a spike, whose gradient is otherwise scaled down and applied.
        output_dir: Write incidents.jsonl here.
        save_incidents: Save this many occurrences of each fault in `output_dir`, for `safetrain.reproduce`.
        max_saved_bytes: The cap on those files together.

    >>> import torch
    >>> model = nn.Linear(4, 1)
    >>> guard = Guard(model, torch.optim.AdamW(model.parameters()), precision="fp16")
    >>> guard.step(lambda model, batch: model(batch).square().mean(), torch.randn(8, 4)).applied
    True
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        precision: str = "auto",
        scheduler: Any = None,
        max_grad_norm: float | None = None,
        loss_scale: LossScale | None = None,
        ema_decay: float | None = None,
        also_restore: Sequence[nn.Module | Stateful] = (),
        before_update: Callable[[dict[str, Tensor]], None] | None = None,
        policy: str = Settings.policy,
        audit_every: int | None = Settings.audit_every,
        max_skips: int | None = Settings.max_skips,
        skip_spikes: bool = Settings.skip_spikes,
        output_dir: str | os.PathLike[str] | None = None,
        save_incidents: int = Settings.save_incidents,
        max_saved_bytes: int = Settings.max_saved_bytes,
    ) -> None:
        settings = Settings(
            precision=precision,
            scheduler=scheduler,
            max_grad_norm=max_grad_norm,
            loss_scale=loss_scale,
            ema_decay=ema_decay,
            also_restore=also_restore,
            before_update=before_update,
            policy=policy,
            audit_every=audit_every,
            max_skips=max_skips,
            skip_spikes=skip_spikes,
            output_dir=output_dir,
            save_incidents=save_incidents,
            max_saved_bytes=max_saved_bytes,
        )
        self._session = Session(model, settings)
        self._session.add(model, optimizer)
        self._name = SOLE_NAME

    def step(
        self,
        loss_fn: Callable[[Any, Any], Any],
        *micro_batches: Any,
        weights: Sequence[float | Tensor] | Tensor | None = None,
    ) -> StepResult:
        """Make one update from the mean of `loss_fn(model, batch)` over the micro-batches, weighted by `weights`.

        `loss_fn` returns a scalar tensor, a mapping with "loss", or an object with `.loss`. It may be called more
        than once for a batch. If it raises, everything is put back first. An update that has begun is finished and
        counted before Ctrl-C or a scheduler's error is raised.
        """
        return self._session.step(loss_fn, micro_batches, weights, self._name)

    @property
    def precision(self) -> str:
        """The precision that runs: never "auto". It ends in "+float8" while a layer computes in torchao's float8."""
        return self._session.status(self._name).precision_in_full

    @property
    def incidents(self) -> list[Incident]:
        """Each distinct fault so far, oldest first. A fault that recurs is counted in its incident."""
        return self._session.status(self._name).incidents

    @property
    def promoted(self) -> list[str]:
        """The parts moved to fp32: module paths, or "<model>", "<loss function>" or "<everything>"."""
        return self._session.status(self._name).promoted

    @property
    def loss_scale(self) -> LossScale:
        """This Guard's own loss scale."""
        return self._session.status(self._name).loss_scale

    @property
    def steps(self) -> int:
        """How many steps were taken, skipped ones too."""
        return self._session.status(self._name).steps

    @property
    def skipped(self) -> int:
        """How many steps were skipped."""
        return self._session.status(self._name).skipped

    @property
    def redone(self) -> int:
        """How many batches overflowed and were redone at a lower loss scale."""
        return self._session.status(self._name).redone

    def autocast(self) -> contextlib.AbstractContextManager[None]:
        """The precision of the steps, promoted parts included, for validation and inference.

        In fp16, a model that overflows here, in eval mode and without gradients, is mended for such calls alone.
        """
        return self._session.evaluating()

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the model holds its averaged weights. Without `ema_decay` it changes nothing."""
        return self._session.averaged(self._name)

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, promotions, master weights, EMA, counters and incidents.

        The model, optimizer and scheduler have their own state dicts.
        """
        return self._session.state_dict(self._name)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it after loading the model and the optimizer."""
        self._session.load_state_dict(state, self._name)


def guard_within(session: Session, name: str) -> Guard:
    """A Guard for one optimizer of a Trainer's session."""
    guard = Guard.__new__(Guard)
    guard._session = session
    guard._name = name
    return guard
