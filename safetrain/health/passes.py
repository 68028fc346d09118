"""One forward and backward pass over a step's micro-batches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..diagnosis.watch import Watch
from ..ops.penalty_scales import PenaltyScales
from ..precision.promotion import Arithmetic


class Pass:
    """Owns the loss, metrics and outputs of one pass. Each micro-batch calls `forward`, then `backward`."""

    def __init__(
        self, arithmetic: Arithmetic, scale: float, watches: Sequence[Watch] = (), penalty_scales: Sequence[float] = ()
    ) -> None:
        self.arithmetic, self.scale, self.watches = arithmetic, scale, watches
        self.penalties = PenaltyScales(penalty_scales)
        self.losses: list[Tensor] = []
        """Each micro-batch's part of the loss, detached."""
        self.metrics: dict[str, Any] = {}
        self.outputs: list[Any] = []
        self.error: Exception | None = None
        self._is_running = False
        for watch in watches:
            watch.before_pass()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Installs the promotions and the watches. It may span the whole pass, or else each half enters it."""
        if self._is_running:
            yield
            return
        device_type = self.arithmetic.device.type
        with contextlib.ExitStack() as stack:
            if torch.is_autocast_enabled(device_type):  # One that was left around the step would reach backward too.
                stack.enter_context(torch.autocast(device_type, enabled=False))
            stack.enter_context(self.arithmetic.installed())
            stack.enter_context(self.penalties)
            for watch in self.watches:
                stack.enter_context(watch.running())
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Spans the computing of one micro-batch's loss."""
        torch.clear_autocast_cache()  # Inside another autocast block, it would keep the casts of the last pass.
        with self.running(), self.arithmetic.forward():
            yield

    def backward(
        self,
        loss: Tensor,
        differentiate: Callable[[Tensor], Any] = Tensor.backward,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        """Add one micro-batch's part of the loss and of the metrics. `differentiate` gets the scaled loss."""
        loss = loss if loss.element_size() >= 4 else loss.float()
        with self.running():
            for watch in self.watches:
                watch.before_backward(loss)
            if loss.requires_grad:
                differentiate(loss if self.scale == 1 else loss * self.scale)
        self.losses.append(loss.detach())
        for name, part in (metrics or {}).items():
            self.metrics[name] = self.metrics[name] + part if name in self.metrics else part
