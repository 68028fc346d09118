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
from ..session import saved_state
from ..session.engine import Engine
from ..session.guarded_step import take_step
from ..session.result import StepResult
from ..settings import Policy
from ..state.model_snapshot import Stateful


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
        policy: str = "mend",
        audit_every: int | None = 500,
        max_skips: int | None = 50,
        skip_spikes: bool = False,
        output_dir: str | os.PathLike[str] | None = None,
        save_incidents: int = 0,
        max_saved_bytes: int = 2**32,
    ) -> None:
        self._engine = Engine(
            model,
            optimizer,
            precision=precision,
            policy=Policy(name=policy, audit_every=audit_every, max_skips=max_skips, skip_spikes=skip_spikes),
            scheduler=scheduler,
            max_grad_norm=max_grad_norm,
            loss_scale=loss_scale,
            ema_decay=ema_decay,
            also_restore=also_restore,
            before_update=before_update,
            output_dir=output_dir,
            save_incidents=save_incidents,
            max_saved_bytes=max_saved_bytes,
        )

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
        return take_step(self._engine, loss_fn, micro_batches, weights)

    @property
    def precision(self) -> str:
        """The precision that runs: never "auto"."""
        return self._engine.precision

    @property
    def incidents(self) -> list[Incident]:
        """Each distinct fault so far, oldest first. A fault that recurs is counted in its incident."""
        return list(self._engine.log.incidents)

    @property
    def promoted(self) -> list[str]:
        """The parts moved to fp32: module paths, or "<model>", "<loss function>" or "<everything>"."""
        return [promotion.name for promotion in self._engine.precision_plan.promotions]

    @property
    def loss_scale(self) -> LossScale:
        """This Guard's own loss scale."""
        return self._engine.scaler.scale

    @property
    def steps(self) -> int:
        """How many steps were taken, skipped ones too."""
        return self._engine.counters.steps

    @property
    def skipped(self) -> int:
        """How many steps were skipped."""
        return self._engine.counters.skipped

    @property
    def redone(self) -> int:
        """How many batches overflowed and were redone at a lower loss scale."""
        return self._engine.counters.redone

    def autocast(self) -> contextlib.AbstractContextManager[None]:
        """The arithmetic of the steps, promoted parts included, for validation and inference.

        In fp16, a model that overflows here, in eval mode and without gradients, is mended for such calls alone.
        """
        return self._engine.autocast()

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the model holds its averaged weights. Without `ema_decay` it changes nothing."""
        return self._engine.ema_weights()

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, promotions, master weights, EMA, counters and incidents.

        The model, optimizer and scheduler have their own state dicts.
        """
        return saved_state.state_dict(self._engine)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it after loading the model and the optimizer."""
        saved_state.load_state_dict(self._engine, state)


def engine_of(guard: Guard) -> Engine:
    """The seam behind a Guard, for safetrain's own loops. It is no public API."""
    return guard._engine
