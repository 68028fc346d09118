"""What the searches for a cause and a cure need of a computation: that it can be run again."""

from __future__ import annotations

import abc
import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..parallel.ranks import ALONE, Ranks
from ..precision.promotion import EVERYTHING, PrecisionPlan, Promotion
from ..state.devices import is_lost
from ..state.model_index import ModelIndex
from ..state.observer import Observer, uncompiled
from .stats import StepStats

logger = logging.getLogger("safetrain")


@dataclass
class PassValues:
    """What a pass left on this rank. A fault is traced back from those that are not finite."""

    outputs: Sequence[Any] = ()
    """Its losses, or the numbers that a call returned."""
    gradients: Mapping[str, Tensor] = field(default_factory=dict)
    buffers: Sequence[Tensor] = ()


class Replay(abc.ABC):
    """Runs a computation again, in any precision plan and under any observer, and puts everything back.

    Every pass starts from the same state and random numbers.
    """

    model_index: ModelIndex
    ranks: Ranks = ALONE
    """The ranks that run each pass together."""
    widest: Promotion = EVERYTHING
    """The most that can be run in fp32."""
    expects_own_autocast = True
    """Whether the code is free to choose a precision that the plan does not name."""

    @property
    @abc.abstractmethod
    def inputs(self) -> dict[str, Any]:
        """What a pass is given, by the names that incidents use."""

    @property
    def micro_batch_positions(self) -> Sequence[int]:
        """The position of each of the `inputs`, if they are some of several micro-batches."""
        return ()

    @property
    def written_weights(self) -> Collection[str]:
        """The names of those that forward itself is known to change."""
        return ()

    @abc.abstractmethod
    def trial(self, precision_plan: PrecisionPlan, scale: float, observer: Observer | None = None) -> StepStats:
        """An eager pass to learn from, with its loss times `scale`. An error only makes it unhealthy."""

    @abc.abstractmethod
    def values(self) -> PassValues:
        """Those of the last observed pass. They hold until the next pass, or until `rewind`."""

    @abc.abstractmethod
    def weight_gradients(self) -> Sequence[Tensor | None]:
        """What the last pass gave to each of `model_index.weights`. A sharded weight has a sharded gradient."""

    @abc.abstractmethod
    def rewind(self) -> None:
        """Put back all that a pass changes."""

    @contextlib.contextmanager
    def on_a_quarter(self) -> Iterator[bool]:
        """Inside, trials run on a quarter of each batch, if it gives True."""
        yield False

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Puts everything back at the end of the block."""
        try:
            yield
        finally:
            self.rewind()


class LocalReplay(Replay):
    """A replay that one rank runs by itself, whatever the others are doing."""

    def __init__(self, model_index: ModelIndex, inputs: dict[str, Any]) -> None:
        self.model_index = model_index
        self._inputs = inputs
        self._values = PassValues()

    @property
    def inputs(self) -> dict[str, Any]:
        return self._inputs

    @abc.abstractmethod
    def _run_pass(self, precision_plan: PrecisionPlan, scale: float, observer: Observer) -> StepStats:
        """Run from the starting state, set `_values`, and judge them."""

    def run(self, precision_plan: PrecisionPlan, scale: float, observer: Observer | None = None) -> StepStats:
        """A pass in which compiled code stays compiled, unless `observer` prevents it. An error keeps its traceback."""
        device = self.model_index.device
        observer = observer or Observer()
        self.rewind()
        self._values = PassValues()
        observer.before_pass()
        torch.clear_autocast_cache()  # Inside the caller's autocast, it would keep the casts of another pass.
        try:
            with torch.autocast(device.type, enabled=False):
                return self._run_pass(precision_plan, scale, observer)
        except Exception as error:
            if is_lost(device):
                raise
            logger.debug("A replay failed.", exc_info=True)
            if not precision_plan.learns_from(error):
                return StepStats(scale, raised=True, error=error)
        finally:
            torch.clear_autocast_cache()
        return self.run(precision_plan, scale, observer)

    def trial(self, precision_plan: PrecisionPlan, scale: float, observer: Observer | None = None) -> StepStats:
        with uncompiled():
            stats = self.run(precision_plan, scale, observer)
        if stats.error is not None:
            stats.error.__traceback__ = None  # Its frames hold the whole graph.
        return stats

    def values(self) -> PassValues:
        return self._values

    def weight_gradients(self) -> Sequence[Tensor | None]:
        return [self._values.gradients.get(name) for name in self.model_index.names]
