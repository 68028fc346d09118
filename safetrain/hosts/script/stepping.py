"""One of the script's optimizers, and the backward passes that have added to its gradients."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
import weakref
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ... import torch_private
from ...session import Accumulation, LoadedState, RecordedModels, RecordedOptimizer

_PARAMS = operator.itemgetter("params")
_GRADIENT = operator.attrgetter("grad")
_IS_THERE = functools.partial(operator.is_not, None)


class ScriptOptimizer:
    """Only its optimizer keeps it alive, so that the script can let go of both, and of their models."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.thread = threading.get_ident()
        """The one that trains with it."""
        self.models: RecordedModels | None = None
        self.recorded: RecordedOptimizer | None = None
        """It is made at the first backward, when the models are in place."""
        self.loaded = LoadedState(optimizer)
        self.passes = Accumulation()
        self.scaler: GradScaler | None = None
        """The scaler that is stepping it at this moment."""
        self.steps = 0
        self.is_superseded = False
        """Whether another optimizer has stepped all of its weights, as a wrapper or a second phase's does."""
        self.has_returned = False
        """Whether it has stepped after that."""
        self.ddps: list[Any] = []
        """Those that hold some of its weights."""
        self.sole_ddp: Any = None
        """The one that holds them all, if a step can be run again through it."""
        self._marks: tuple[list[int], list[int]] = [], []

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def weights(self) -> list[Tensor]:
        groups = getattr(self._optimizer(), "param_groups", ())
        return list(itertools.chain.from_iterable(map(_PARAMS, groups)))

    @property
    def is_joining(self) -> bool:
        return any(map(torch_private.is_joining, self.ddps))

    def gradients_changed(self) -> bool:
        """Whether they were written to or replaced since the last time that this was asked. It reads no device."""
        before = self._marks
        gradients = list(filter(_IS_THERE, map(_GRADIENT, self.weights)))
        self._marks = list(map(id, gradients)), torch_private.versions(gradients)
        return self._marks != before

    def before_backward(self) -> None:
        """If the script has touched the gradients since the last backward or step, it has cleared them."""
        if self.gradients_changed() or not self._marks[0]:
            self.passes = Accumulation()

    def after_step(self, *, applied: bool | None) -> None:
        """A skip leaves the gradients at zero. `applied` is None if the GradScaler left the step out."""
        self.steps += 1
        self.gradients_changed()
        self.passes = Accumulation(is_all_recorded=applied is False, follows_an_overflow=applied is None)
