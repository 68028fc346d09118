"""fp32 master copies of half-precision weights, for any optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import torch_private
from ..precision.cpu_path import HALF
from ..state.tensors import by_kind


class _Block:
    """The masters of weights that share a device and dtype, in one allocation, beside one for their gradients."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self._values = torch.zeros(sum(w.numel() for w in weights), dtype=torch.float32, device=weights[0].device)
        self._scratch = torch.zeros_like(self._values)
        self.masters, self.gradients = self._views(self._values), self._views(self._scratch)
        torch_private.foreach_copy_(self.masters, weights)

    def _views(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([weight.numel() for weight in self.weights])
        strides = [torch.empty_like(weight, device="meta").stride() for weight in self.weights]
        return [
            piece.as_strided(weight.shape, stride).detach()
            for piece, weight, stride in zip(pieces, self.weights, strides, strict=True)
        ]

    def adopt_outside_writes(self) -> None:
        # Compared by value: a load or a clamp through `.data` leaves no other trace.
        torch_private.foreach_copy_(self.gradients, self.weights)
        untouched = self._values.to(self.weights[0].dtype) == self._scratch
        torch.where(untouched, self._values, self._scratch, out=self._values)


class MasterWeights:
    """Lets optimizers update fp32 copies of half weights, while their `param_groups` keep the user's parameters."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self.of: dict[Tensor, Tensor] = {}
        self._lent = False

    @torch.no_grad()
    def add(self, weights: Sequence[Tensor]) -> None:
        weights = [weight for weight in weights if weight not in self.of]
        for group in by_kind(weights):
            block = _Block([weights[index] for index in group])
            self._blocks.append(block)
            self.of.update(zip(block.weights, block.masters, strict=True))

    @torch.no_grad()
    def take_gradients(self) -> None:
        """Give the masters fp32 copies of the weights' gradients, which can then be unscaled without underflow."""
        for block in self._blocks:
            block.adopt_outside_writes()
            targets, sources = [], []
            for weight, master, slot in zip(block.weights, block.masters, block.gradients, strict=True):
                if weight.grad is None or weight.grad.is_sparse:
                    master.grad = None if weight.grad is None else weight.grad.float()
                else:
                    master.grad = slot
                    targets.append(slot)
                    sources.append(weight.grad)
            if targets:
                torch_private.foreach_copy_(targets, sources)

    @torch.no_grad()
    def lend_gradients(self) -> None:
        """Copy the masters' gradients to their weights, where a host's clipping looks for them."""
        for block in self._blocks:
            dense = [at for at, w in enumerate(block.weights) if w.grad is not None and not w.grad.is_sparse]
            if own := [gradient for at in dense if (gradient := block.weights[at].grad) is not None]:
                torch_private.foreach_copy_(own, [block.gradients[at] for at in dense])
                self._lent = True

    def take_back_gradients(self) -> None:
        if self._lent:
            self._lent = False
            self.take_gradients()

    @torch.no_grad()
    def write_back(self) -> None:
        for block in self._blocks:
            torch_private.foreach_copy_(block.weights, block.masters)

    @contextlib.contextmanager
    def standing_in(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Put the masters in the weights' places in the optimizers."""
        if not self.of:
            yield
            return
        _substitute(optimizers, self.of)
        try:
            yield
        finally:
            _substitute(optimizers, {master: weight for weight, master in self.of.items()})

    def widen_state(self, optimizers: Sequence[Optimizer]) -> None:
        """Make the optimizers' state fp32 again: it began, or was loaded, in the weights' dtype."""
        for optimizer in optimizers:
            for weight, state in optimizer.state.items():
                if weight in self.of:
                    state.update({k: v.float() for k, v in state.items() if isinstance(v, Tensor) and v.dtype in HALF})


def _substitute(optimizers: Sequence[Optimizer], replacements: dict[Tensor, Tensor]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(weight, weight) for weight in group["params"]]
        states = [(replacements.get(weight, weight), state) for weight, state in optimizer.state.items()]
        optimizer.state.clear()
        optimizer.state.update(states)
