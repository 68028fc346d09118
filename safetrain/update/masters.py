"""fp32 master copies of half-precision weights, for any optimizer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..precision.cpu_path import HALF
from ..state.shards import local, mesh_of, spread_like
from ..state.tensors import by_kind
from .families import Adapter

_BLOCK = 2**25  # Elements. Large enough to keep a GPU busy, and small enough that temporaries hardly count.


class _Block:
    """The masters of some weights that share a device and dtype, in one allocation. They are sharded as those are."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self._layouts = [(w.shape, torch.empty_like(w, device="meta").stride()) for w in map(local, weights)]
        self._sizes = [shape.numel() for shape, _ in self._layouts]
        self._values = torch.empty(sum(self._sizes), dtype=torch.float32, device=weights[0].device)
        self.masters = self._views(self._values)
        _copy(self.masters, weights)

    def _views(self, flat: Tensor) -> list[Tensor]:
        rows = zip(self.weights, flat.split(self._sizes), self._layouts, strict=True)
        return [spread_like(weight, piece.as_strided(*layout).detach()) for weight, piece, layout in rows]

    def adopt_outside_writes(self) -> list[Tensor]:
        """Return scratch memory in the masters' shapes."""
        # Compared by value: a load or a clamp through `.data` leaves no other trace.
        views = self._views(scratch := torch.empty_like(self._values))
        _copy(views, self.weights)
        torch.where(self._values.to(self.weights[0].dtype) == scratch, self._values, scratch, out=self._values)
        return views


class MasterWeights:
    """Owns fp32 copies of half weights, which the optimizers update while `param_groups` keep the user's parameters."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._adapters = adapters
        self._blocks: list[_Block] = []
        self.of: dict[Tensor, Tensor] = {}
        self._lent = False
        self._standing_in: set[Adapter] = set()

    @torch.no_grad()
    def add(self, weights: Sequence[Tensor], *, spare_bytes: dict[torch.device, int] | None = None) -> None:
        """Give masters and fp32 state to those that this rank updates, or to none if memory runs out.

        That much memory must be left over on each device too.
        """
        own = {weight for adapter in self._adapters for weight in adapter.own_weights}
        weights = [weight for weight in weights if weight in own and weight not in self.of]
        blocks = [_Block(group) for group in _in_blocks(weights)]
        try:
            self._cast_state(weights, lambda _: torch.float32)
            ballast = [torch.empty(n, dtype=torch.uint8, device=device) for device, n in (spare_bytes or {}).items()]
        except torch.OutOfMemoryError:
            blocks.clear()
            self._cast_state(weights, lambda weight: weight.dtype)
            raise
        del ballast
        if blocks and not self._blocks:
            self._follow_mode_changes()
        self._blocks += blocks
        self.of.update(pair for block in blocks for pair in zip(block.weights, block.masters, strict=True))

    def remove(self, keeping: Collection[Tensor] = ()) -> None:
        """Take away the masters, but for those of an earlier `add`."""
        weights = [weight for weight in self.of if weight not in keeping]
        self.of = {weight: master for weight, master in self.of.items() if weight in keeping}
        self._blocks = [block for block in self._blocks if block.weights[0] in self.of]
        self._cast_state(weights, lambda weight: weight.dtype)

    def widen_state(self) -> None:
        """Make the optimizers' state fp32 again, after it was loaded in the weights' dtype."""
        self._cast_state(list(self.of), lambda _: torch.float32)

    def _cast_state(self, weights: list[Tensor], dtype_for: Callable[[Tensor], torch.dtype]) -> None:
        for optimizer in (holder for adapter in self._adapters for holder in adapter.holders):
            for weight in weights:
                state, dtype = optimizer.state.get(weight, {}), dtype_for(weight)
                for key, value in state.items():
                    # Counters are fp32 whatever the weights are. What another class stores is its own business.
                    is_plain = type(value) is Tensor or mesh_of(value) is not None
                    if is_plain and (value.dtype in HALF or (value.dim() and value.shape == weight.shape)):
                        state[key] = value.to(dtype) if value.is_floating_point() else value

    @torch.no_grad()
    def take_gradients(self) -> None:
        """Move the weights' gradients to their masters, where they can be unscaled without underflow."""
        for block in self._blocks:
            targets, sources = [], []
            for weight, master, slot in zip(block.weights, block.masters, block.adopt_outside_writes(), strict=True):
                gradient, weight.grad = weight.grad, None
                if gradient is None or gradient.is_sparse:
                    master.grad = None if gradient is None else gradient.float()
                else:
                    master.grad = slot
                    targets.append(slot)
                    sources.append(gradient)
            if targets:
                _copy(targets, sources)

    @torch.no_grad()
    def lend_gradients(self) -> None:
        """Show the masters' gradients on their weights, where a host's clipping looks for them.

        They stay in fp32, since without the loss scale they would underflow in fp16.
        """
        for weight, master in self.of.items():
            if (gradient := master.grad) is None:
                continue
            if type(gradient) is Tensor and not gradient.is_sparse:
                weight.grad = lent = weight.data  # torch checks the dtype only here.
                lent.data = gradient
            else:
                weight.grad = gradient.to(weight.dtype)
        self._lent = True

    def take_back_gradients(self) -> None:
        if self._lent:
            self._lent = False
            self.take_gradients()

    @contextlib.contextmanager
    def standing_in(self, adapter: Adapter) -> Iterator[None]:
        """Put the masters in the weights' places in one optimizer."""
        if not self.of or adapter in self._standing_in:
            yield
            return
        _substitute(adapter.holders, self.of)
        self._standing_in.add(adapter)
        try:
            yield
        finally:
            self._standing_in.remove(adapter)
            _substitute(adapter.holders, {master: weight for weight, master in self.of.items()})

    @contextlib.contextmanager
    def updated_by(self, adapter: Adapter) -> Iterator[None]:
        """As `standing_in`, and the weights follow their masters afterwards."""
        with self.standing_in(adapter):
            yield
        with torch.no_grad():
            for block in self._blocks:
                _copy(block.weights, block.masters)

    def release_gradients(self) -> None:
        for master in self.of.values():
            master.grad = None

    def _follow_mode_changes(self) -> None:
        """A schedule-free optimizer's `eval` and `train` move the weights by its state, which is now fp32."""
        for adapter in self._adapters:
            for holder, name in ((holder, name) for holder in adapter.holders for name in ("train", "eval")):
                if callable(method := getattr(type(holder), name, None)):
                    vars(holder)[name] = functools.partial(self._with_masters, adapter, method, holder)

    @torch.no_grad()
    def _with_masters(self, adapter: Adapter, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if adapter in self._standing_in:
            return method(*args, **kwargs)
        for block in self._blocks:
            block.adopt_outside_writes()
        with self.updated_by(adapter):
            return method(*args, **kwargs)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch_private.foreach_copy_(list(map(local, targets)), list(map(local, sources)))


def _in_blocks(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    for group in by_kind(weights) if weights else ():
        block, size = [], 0
        for at in group:
            block.append(weights[at])
            if (size := size + local(weights[at]).numel()) >= _BLOCK or at == group[-1]:
                yield block
                block, size = [], 0


def _substitute(optimizers: Sequence[Any], replacements: dict[Tensor, Tensor]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(weight, weight) for weight in group["params"]]
        states = [(replacements.get(weight, weight), state) for weight, state in optimizer.state.items()]
        optimizer.state.clear()
        optimizer.state.update(states)
