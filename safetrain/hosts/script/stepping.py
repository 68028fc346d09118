"""One of the loop's optimizers, and the verdict on its gradients."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ...session.counters import Counters
from ...state.tensors import is_finite, values_of


class ScriptOptimizer:
    """Owns an optimizer's counts, and what is known of the gradients that its weights hold."""

    def __init__(self, optimizer: Any, max_skips: int | None) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.counters = Counters(max_skips)
        self.taken = 0
        """The script's steps so far, with those that its scaler left out."""
        self.scaler: GradScaler | None = None
        """The scaler that is stepping it at this moment."""
        self.failed = False
        """Whether the gradients come from a fault, which has been told, and not from a loss scale's overflow."""
        self._spoiled: Tensor | None = None
        """A weight whose gradient stays non-finite until the script clears it."""

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def weights(self) -> list[Tensor]:
        groups = getattr(self._optimizer(), "param_groups", ())
        return [weight for group in groups for weight in group["params"]]

    @property
    def is_spoiled(self) -> bool:
        return self._spoiled is not None

    def first_non_finite(self) -> Tensor | None:
        return next((weight for weight in self.weights if not is_finite(weight.grad)), None)

    def note_overflow(self) -> None:
        self._spoiled = self.first_non_finite()

    @torch.no_grad()
    def poison_gradients(self) -> None:
        """Leave a NaN in a gradient. It outlasts clipping and averaging, a scaler sees it, and zero_grad ends it."""
        held = ((weight, values_of(weight.grad)) for weight in self.weights)
        if found := next(((weight, values) for weight, values in held if values is not None), None):
            self._spoiled = found[0]
            self.failed = True
            found[1][(0,) * found[1].dim()] = torch.nan

    def notice_clearing(self) -> None:
        """The script may have dropped the gradients without a step, as a GAN does with its critic's."""
        if self._spoiled is not None and is_finite(self._spoiled.grad):
            self.forget()

    def forget(self) -> None:
        self._spoiled = None
        self.failed = False

    @torch.no_grad()
    def zero_gradients(self) -> None:
        """Not None, since a script may log them after its step."""
        for weight in self.weights:
            if weight.grad is not None:
                weight.grad.zero_()
