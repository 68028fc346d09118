"""One of the script's optimizers, and the backward passes that have added to its gradients."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ... import torch_private
from ...replay.recording import Recording
from ...replay.tape import MOST_RECORDINGS
from ...session import Accumulation, RecordedModels, RecordedOptimizer


class ScriptOptimizer:
    """Only its optimizer keeps it alive, so that the script can let go of both, and of their models."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.thread = threading.get_ident()
        """The one that trains with it."""
        self.models: RecordedModels | None = None
        self.recorded: RecordedOptimizer | None = None
        """It is made at the first backward, when the models are in place."""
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
        self._marks: list[tuple[int, int] | None] | None = None

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def weights(self) -> list[Tensor]:
        groups = getattr(self._optimizer(), "param_groups", ())
        return [weight for group in groups for weight in group["params"]]

    @property
    def is_joining(self) -> bool:
        return any(map(torch_private.is_joining, self.ddps))

    def gradients_changed(self) -> bool:
        """Whether they were written to or replaced since the last time that this was asked. It reads no device."""
        before = self._marks
        gradients = [weight.grad for weight in self.weights]
        self._marks = [None if each is None else (id(each), torch_private.version(each)) for each in gradients]
        return self._marks != before

    def before_backward(self) -> None:
        """If the script has touched the gradients since the last backward or step, it has cleared them."""
        if self.gradients_changed() or not any(self._marks or ()):
            self.passes = Accumulation()

    def add(self, recording: Recording, scale: Tensor | None) -> None:
        passes = self.passes
        passes.scale = scale
        passes.recordings.append(recording)
        passes.losses.append(recording.loss)
        if len(passes.recordings) > MOST_RECORDINGS:
            del passes.recordings[0]
            passes.losses[:2] = [passes.losses[0] + passes.losses[1]]
            passes.is_all_recorded = False

    def after_step(self, *, gradients_are_zero: bool) -> None:
        self.steps += 1
        self.gradients_changed()
        self.passes = Accumulation(is_all_recorded=gradients_are_zero)
