"""The Guard: a training step that is all or nothing."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..diagnosis.incident import Incident
from ..errors import ConfigurationError, require_positive
from ..precision.autocasting import DTYPES, resolve_precision
from ..precision.loss_scale import LossScale
from ..precision.promotion import Arithmetic
from ..recovery.audit import Audit
from ..recovery.cases import Cases
from ..update.ema import Ema
from ..update.updater import Updater
from . import saved_state
from .learner import Learner, as_list
from .ledger import Ledger
from .result import StepResult
from .step import Stepper


class Guard:
    """Runs training steps that are applied whole or not at all, and explains and mends those that fail.

    Args:
        model: A module, plain, compiled or wrapped in DDP.
        optimizer: Any `torch.optim` optimizer that needs no closure, or a list of them that share the loss.
        precision: "fp32", "bf16", "fp16", or "auto": bf16 on a GPU that has it, fp16 on other GPUs, else fp32.
        scheduler: One or a list. Each advances once per applied update.
        max_grad_norm: Clip the unscaled gradients to this norm.
        loss_scale: Tunes or fixes the scale that fp16 uses.
        ema_decay: Keep a moving average of the weights. See `ema_weights`.
        also_restore: Other modules that the loss function runs. Their buffers are put back too.
        before_update: Called with the unscaled gradients by name, before clipping. It may change them in place.
        policy: "mend" what can be mended, only "skip", or "raise" `TrainingHalted` at the first incident.
        audit_every: Updates between audits for failures that stay finite. None turns all those checks off.
        max_skips: Halt at this many skips in a row, or when 90% of twice as many steps were skipped. None never halts.
        skip_spikes: Skip an update whose loss and gradients are finite but many times their usual size.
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
        also_restore: Sequence[nn.Module] = (),
        before_update: Callable[[dict[str, Tensor]], None] | None = None,
        policy: str = "mend",
        audit_every: int | None = 500,
        max_skips: int | None = 50,
        skip_spikes: bool = False,
        output_dir: str | os.PathLike[str] | None = None,
        save_incidents: int = 0,
        max_saved_bytes: int = 2**32,
    ) -> None:
        require_positive(audit_every=audit_every, max_skips=max_skips, max_saved_bytes=max_saved_bytes)
        if loss_scale is not None and not isinstance(loss_scale, LossScale):
            raise ConfigurationError(f"loss_scale is {loss_scale!r}. Pass LossScale(initial=..., fixed=...).")
        learner = Learner(model, as_list(optimizer), as_list(also_restore))
        ledger = Ledger(policy, None if output_dir is None else Path(output_dir), is_main=learner.ranks.rank == 0)
        self._precision_is_auto = precision == "auto"
        self._stepper = Stepper(
            learner=learner,
            ledger=ledger,
            updater=Updater(learner, as_list(scheduler), max_grad_norm, None if ema_decay is None else Ema(ema_decay)),
            audit=Audit(learner, ledger, audit_every),
            cases=Cases(ledger, save_incidents, max_saved_bytes),
            arithmetic=Arithmetic(DTYPES[resolve_precision(precision, learner.device)], learner.device, learner.paths),
            loss_scale=copy.copy(loss_scale) or LossScale(),
            before_update=before_update,
            max_skips=max_skips,
            skip_spikes=skip_spikes,
        )

    def step(
        self,
        loss_fn: Callable[[Any, Any], Any],
        *micro_batches: Any,
        weights: Sequence[float | Tensor] | Tensor | None = None,
    ) -> StepResult:
        """Make one update from the mean of `loss_fn(model, batch)` over the micro-batches, weighted by `weights`.

        `loss_fn` returns a scalar tensor, a mapping with "loss", or an object with `.loss`. It may be called more
        than once for a batch. If it raises, everything is put back first.
        """
        return self._stepper.step(loss_fn, micro_batches, weights)

    @property
    def precision(self) -> str:
        """The precision that runs: never "auto"."""
        return self._stepper.arithmetic.name

    @property
    def incidents(self) -> list[Incident]:
        """Each distinct fault so far, oldest first. A fault that recurs is counted in its incident."""
        return list(self._stepper.ledger.incidents)

    @property
    def promoted(self) -> list[str]:
        """The parts moved to fp32: module paths, or "<model>", "<loss function>" or "<everything>"."""
        return [promotion.name for promotion in self._stepper.arithmetic.promotions]

    @property
    def loss_scale(self) -> LossScale:
        """This Guard's own loss scale."""
        return self._stepper.loss_scale

    @property
    def steps(self) -> int:
        """How many steps were taken, skipped ones too."""
        return self._stepper.counters.steps

    @property
    def skipped(self) -> int:
        """How many steps were skipped."""
        return self._stepper.counters.skipped

    @property
    def redone(self) -> int:
        """How many batches overflowed and were redone at a lower loss scale."""
        return self._stepper.counters.redone

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """The arithmetic of the steps, promoted parts included, for validation and inference."""
        arithmetic = self._stepper.arithmetic
        with arithmetic.installed(), arithmetic.forward():
            yield

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the model holds its averaged weights. Without `ema_decay` it changes nothing."""
        ema = self._stepper.updater.ema
        return contextlib.nullcontext() if ema is None else ema.swapped_in()

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, promotions, master weights, EMA, counters and incidents.

        The model, optimizer and scheduler have their own state dicts.
        """
        return saved_state.state_dict(self._stepper)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it after loading the model and the optimizer."""
        saved_state.load_state_dict(self._stepper, state, adopt_precision=self._precision_is_auto)
