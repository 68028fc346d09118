"""One forward and backward pass over a step's micro-batches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..ops.penalty_scales import PenaltyScales
from ..parallel.strategies import Strategy
from ..precision.autocasting import NOTHING
from ..precision.derivatives import SoundDerivatives
from ..precision.exchanges import KernelExchanges
from ..precision.promotion import PrecisionPlan
from ..state import nests
from ..state.observer import Observer, uncompiled


class Pass:
    """Collects one pass's loss, metrics and outputs. Each micro-batch calls `forward`, then `backward`."""

    def __init__(
        self,
        precision_plan: PrecisionPlan,
        scale: float,
        strategy: Strategy,
        observers: Sequence[Observer] = (),
        penalty_scales: Sequence[float] = (),
    ) -> None:
        self.precision_plan = precision_plan
        self.scale = scale
        self.observers = observers
        self._strategy = strategy
        self.penalties = PenaltyScales(penalty_scales)
        self.gain = 1.0
        """Multiplies each loss, to make up for the micro-batches that were dropped."""
        self.sound_derivatives: SoundDerivatives | None = None
        self.exchanges: KernelExchanges | None = None
        self.is_eager = False
        self.weights: Sequence[Tensor] = ()
        self._with_own_gradient: set[int] = set()
        self.losses: list[Tensor] = []
        """Each micro-batch's part of the loss, detached."""
        self.metrics: dict[str, Any] = {}
        self.outputs: list[Any] = []
        self.error: Exception | None = None
        self.was_given_up = False
        """Whether every rank left it at an error, so that it has no gradients to read."""
        self._is_running = False
        for observer in observers:
            observer.before_pass()

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Installs the promotions and the observers. It may span the whole pass, or else each half enters it."""
        precision_plan = self.precision_plan
        if self._is_running:
            return NOTHING
        # One that was left around the step would reach backward too.
        is_in_autocast = torch.is_autocast_enabled(precision_plan.device_type)
        is_mended = precision_plan.promotions or self.sound_derivatives or self.exchanges or self.is_eager
        if is_in_autocast or self.observers or is_mended:
            return self._with_everything(is_in_autocast)
        return self._with_precision_plan() if precision_plan.half_dtypes else NOTHING

    @contextlib.contextmanager
    def _with_precision_plan(self) -> Iterator[None]:
        with self.precision_plan.installed(), self.penalties:
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False

    @contextlib.contextmanager
    def _with_everything(self, is_in_autocast: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if is_in_autocast:
                stack.enter_context(torch.autocast(self.precision_plan.device_type, enabled=False))
            stack.enter_context(self._with_precision_plan())
            if self.is_eager:
                stack.enter_context(uncompiled())
            if self.exchanges is not None:
                stack.enter_context(self.exchanges.installed(self.precision_plan.paths))
            if self.sound_derivatives is not None:
                stack.enter_context(self.sound_derivatives.installed(self.precision_plan.paths))
            for observer in self.observers:
                stack.enter_context(observer.running())
            yield

    def forward(self) -> contextlib.AbstractContextManager[Any]:
        """Spans the computing of one micro-batch's loss."""
        torch.clear_autocast_cache()  # Inside another autocast block, it would keep the casts of the last pass.
        if self.losses and torch_private.uses_cuda_graphs(self.precision_plan.device):
            self._copy_out_of_cuda_graphs()
        running = self.running()
        return self.precision_plan.forward() if running is NOTHING else self._forward_in(running)

    def _copy_out_of_cuda_graphs(self) -> None:
        """A gradient that began as None is the graph's own output, which the next micro-batch would overwrite."""
        self.losses[-1] = self.losses[-1].clone()
        self.metrics = nests.map_tensors(Tensor.clone, self.metrics)
        for weight in self.weights:
            if type(weight.grad) is Tensor and id(weight) not in self._with_own_gradient:
                weight.grad = weight.grad.clone()
                self._with_own_gradient.add(id(weight))

    @contextlib.contextmanager
    def _forward_in(self, running: contextlib.AbstractContextManager[None]) -> Iterator[None]:
        with running, self.precision_plan.forward():
            yield

    def backward(
        self,
        loss: Tensor,
        differentiate: Callable[[Tensor], Any] = Tensor.backward,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        """Add one micro-batch's part of the loss and of the metrics. `differentiate` gets the scaled loss."""
        loss = loss if loss.element_size() >= 4 else loss.float()
        if self.gain != 1:
            loss = loss * self.gain
        self._strategy.before_backward()
        with self.running():
            for observer in self.observers:
                observer.before_backward(loss)
            if loss.requires_grad:
                differentiate(loss if self.scale == 1 else loss * self.scale)
        self.losses.append(loss.detach())
        for name, part in metrics.items() if metrics else ():
            self.metrics[name] = self.metrics[name] + part if name in self.metrics else part
