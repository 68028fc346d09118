"""fp32 masters of half-precision weights. Between updates a master is its weight and a 16-bit remainder."""

from __future__ import annotations

import contextlib
import enum
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .. import torch_private
from ..optimizer_families import Adapter
from ..state.shards import empty_on_host, local, mesh_of, spread_like
from ..state.tensors import by_kind
from .remainders import MasterBlock, join, select
from .state_dtypes import StateDtypes

# A block is this share of the weights, so that its fp32 copies take less than half-precision gradients save.
_BLOCKS = 16
_SMALLEST_BLOCK = 2**14
_LARGEST_BLOCK = 2**25  # Elements. Enough to keep a GPU busy.
_LARGEST_CPU_BLOCK = 2**20  # malloc reuses memory of this size, and maps fresh pages for much more.
_BLOCK_BYTES = 20  # For each element in a block: its master, its gradient, and three temporaries.
_WIDENED_BYTES = 8  # And two moments, if they are stored in bf16.
_AT_ONCE_BYTES = 8  # For each element: a temporary, and its master and its gradient in 32 bits where they took 16.
_MOST_COPIED_ON_DEVICE = 2**20  # Elements.


class Level(enum.IntEnum):
    """How much masters may keep between updates. It falls when a step does not fit beside them."""

    FULL = 2
    BF16_STATE = 1
    """An elementwise optimizer's state is stored in bf16, and widened for each update."""
    NO_REMAINDERS = 0
    """Only weights that cannot do without are still updated in fp32, and the result is rounded."""


class MasterStore:
    """Which weights have masters, what those keep and cost, and their gradients."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._adapters = adapters
        self._blocks: dict[MasterBlock, Adapter] = {}
        self._places: dict[Tensor, tuple[MasterBlock, int]] = {}
        self.of: dict[Tensor, Tensor] = {}
        """The tensor that takes each weight's place in its optimizer. It has values only during an update."""
        self.dtypes = StateDtypes()
        self.level = Level.FULL
        self.factor: float | Tensor | None = None
        """What the gradients are to be multiplied by, once they are in fp32."""

    # Which weights have masters, and what they keep.

    @torch.no_grad()
    def add(self, weights: Sequence[Tensor]) -> None:
        """Give masters to those that this rank updates. If memory runs out, `remove` them."""
        for adapter in self._adapters:
            own = set(adapter.own_weights)
            new = [weight for weight in weights if weight in own and weight not in self.of]
            share = max(sum(weight.numel() for weight in own) // _BLOCKS, _SMALLEST_BLOCK)
            for group in by_kind(new):
                limit = min(share, _LARGEST_CPU_BLOCK if new[group[0]].is_cpu else _LARGEST_BLOCK)
                for members in _in_blocks([new[at] for at in group], limit):
                    parts = -(-members[0].numel() // limit) if adapter.is_elementwise else 1
                    self._add_block(MasterBlock(members, max(parts, 1)), adapter)

    def _add_block(self, block: MasterBlock, adapter: Adapter) -> None:
        zero = torch.zeros((), dtype=torch.float32, device=block.device)
        self._blocks[block] = adapter
        for at, weight in enumerate(block.weights):
            self.dtypes.remember(adapter, weight)
            self._places[weight] = block, at
            self.of[weight] = spread_like(weight, zero.expand(local(weight).shape).detach())
        if self.level > Level.NO_REMAINDERS:
            block.allocate()
        self._store_state(block)

    @torch.no_grad()
    def remove(self, weights: Sequence[Tensor]) -> None:
        """Take away the masters of these weights, and of those that share a block with them."""
        blocks = dict.fromkeys(self._places[weight][0] for weight in weights if weight in self.of)
        for block in blocks:
            block.release()
        for block in blocks:
            adapter = self._blocks.pop(block)
            for weight in block.weights:
                gradient = self.gradient_holder(weight).grad
                weight.grad = None if gradient is None else gradient.to(weight.dtype)
                self.dtypes.narrow(adapter, weight, weight.dtype)
                del self.of[weight], self._places[weight], self.dtypes.was_half[weight]

    def members(self) -> list[tuple[Adapter, Tensor]]:
        """Each weight with a master, and its optimizer."""
        return [(adapter, weight) for block, adapter in self._blocks.items() for weight in block.weights]

    def frees_memory_at(self, level: Level) -> bool:
        if level is Level.BF16_STATE:
            return any(adapter.is_elementwise and self.dtypes.added_bytes(adapter, w) for adapter, w in self.members())
        return bool(self._blocks)

    def lower_to(self, level: Level) -> None:
        self.level = level
        if level is Level.NO_REMAINDERS:
            for block in self._blocks:
                block.release()
            self.remove([block.weights[0] for block in self._blocks if self._can_do_without(block)])
        self.restore_state_dtypes()

    def _can_do_without(self, block: MasterBlock) -> bool:
        adapter = self._blocks[block]
        if block.dtype == torch.float16 and adapter.divides_by_eps:
            return False
        return all(self.dtypes.can_narrow(adapter, weight) for weight in block.weights)

    def move_remainders_to_host(self) -> bool:
        """Free memory without changing any result, as one rank may do alone. False if there was none to free."""
        moved = False
        for block in self._blocks:
            if block.remainders is not None and block.remainders.device.type != "cpu":
                block.remainders = block.remainders.cpu()
                moved = True
        return moved

    def restore_state_dtypes(self) -> None:
        """Needed after the optimizers' state was loaded, which casts it to the weights' dtype."""
        for block in self._blocks:
            self._store_state(block)

    def _store_state(self, block: MasterBlock) -> None:
        adapter = self._blocks[block]
        for weight in block.weights:
            if self._state_dtype(adapter) == torch.float32:
                self.dtypes.widen(adapter, weight)
            else:
                self.dtypes.narrow(adapter, weight, torch.bfloat16)

    def _state_dtype(self, adapter: Adapter) -> torch.dtype:
        return torch.bfloat16 if self.level < Level.FULL and adapter.is_elementwise else torch.float32

    # What they cost on this rank.

    def remainder_bytes(self) -> int:
        return sum(block.remainders.nbytes for block in self._blocks if block.remainders is not None)

    def state_bytes(self) -> int:
        """What the optimizers' state takes more than it would beside half weights."""
        return sum(self.dtypes.added_bytes(adapter, weight) for adapter, weight in self.members())

    def update_bytes(self, *, shows_gradients: bool = False) -> Counter[torch.device]:
        """An estimate of what an update takes for a moment. fp16 gradients that others are shown become fp32."""
        largest: Counter[torch.device] = Counter()
        at_once: Counter[torch.device] = Counter()
        shows_gradients = shows_gradients or self.hooks_see_gradients
        each = _BLOCK_BYTES if self.level is Level.FULL else _BLOCK_BYTES + _WIDENED_BYTES
        for block, adapter in self._blocks.items():
            if not adapter.is_separable:
                at_once[block.device] += _AT_ONCE_BYTES * block.size
                continue
            largest[block.device] = max(largest[block.device], each * block.span(block.parts[0]).stop)
            if shows_gradients and block.dtype == torch.float16:
                at_once[block.device] += 2 * block.size
        return largest + at_once

    # Their values.

    def sampled(self, weight: Tensor, sample: Callable[[Tensor], Tensor]) -> Tensor:
        """Those elements of a weight's master that `sample` picks, or of the weight if it has none."""
        block, at = self._places.get(weight, (None, 0))
        if block is None or block.remainders is None:
            return sample(weight)
        rounded = sample(weight)
        remainder = sample(block.views(block.remainders)[at]).to(block.device)
        return join(rounded, remainder, out=torch.empty_like(rounded, dtype=torch.float32))

    def beside(self, tensors: Mapping[Tensor, Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """A block at a time: parts of `tensors`, which are shaped as their weights, and the same of the masters."""
        for block in self._blocks:
            for rows in block.parts:
                masters = block.views(block.read(rows), rows)
                yield select([tensors[weight] for weight in block.weights], rows), masters

    @torch.no_grad()
    def copies(self) -> dict[Tensor, Tensor]:
        """All masters in fp32. Many go to host memory, unless they are shards, which a collective may gather."""
        is_sharded = any(mesh_of(weight) is not None for weight in self.of)
        if is_sharded or sum(block.size for block in self._blocks) <= _MOST_COPIED_ON_DEVICE:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._copied_into({w: torch.empty_like(w.detach(), dtype=torch.float32) for w in self.of})
        return self._copied_into({weight: empty_on_host(weight, torch.float32) for weight in self.of})

    def _copied_into(self, copies: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        for targets, masters in self.beside(copies):
            torch_private.foreach_copy_(targets, masters)
        return copies

    @torch.no_grad()
    def load(self, saved: Mapping[Tensor, Tensor]) -> None:
        """`saved` has this rank's part of every master."""
        for block in self._blocks:
            block.load([saved[weight] for weight in block.weights])

    # Their gradients. These stay in the weights' dtype for as long as they can.

    def gradient_holder(self, weight: Tensor) -> Tensor:
        """The tensor whose `.grad` is the weight's gradient."""
        master = self.of.get(weight)
        return weight if master is None or master.grad is None else master

    @property
    def hooks_see_gradients(self) -> bool:
        """Whether step hooks run while the weights themselves are in an optimizer, and so need true gradients."""
        return any(adapter.is_separable and torch_private.has_step_hooks(adapter.core) for adapter in self._adapters)

    def forget_gradients(self) -> None:
        self.factor = None
        for master in self.of.values():
            master.grad = None

    def widen_fp16_gradients(self) -> None:
        for block in self._blocks:
            gradients = (weight.grad for weight in block.weights)
            if block.dtype == torch.float16 and any(g is not None and g.dtype == block.dtype for g in gradients):
                self._give_gradients(block)

    @torch.no_grad()
    def lend_gradients(self) -> None:
        """Show widened gradients on their weights, where a host's clipping and step hooks look for them."""
        for weight, master in self.of.items():
            gradient = master.grad
            if gradient is not None:
                set_gradient(weight, gradient)
                master.grad = None

    def take_back_gradients(self) -> None:
        for weight, master in self.of.items():
            if weight.grad is not None and weight.grad.dtype == torch.float32:
                master.grad = weight.grad
                weight.grad = None

    def with_factor(self, gradient: Tensor) -> Tensor:
        """Multiply an fp32 copy of a gradient by `factor`, in place."""
        if self.factor is None:
            return gradient
        return gradient.mul_(self.factor.to(gradient.device) if isinstance(self.factor, Tensor) else self.factor)

    @torch.no_grad()
    def _give_gradients(self, block: MasterBlock) -> None:
        """Move the gradients to the masters, in fp32 and times `factor`."""
        flat = block.empty()
        targets = []
        sources = []
        sparse = []
        for weight, slot in zip(block.weights, block.views(flat), strict=True):
            gradient = self.gradient_holder(weight).grad
            if gradient is not None and gradient.is_sparse:
                sparse.append((weight, gradient.to(torch.float32, copy=True)))
            elif gradient is not None:
                self.of[weight].grad = spread_like(weight, slot)
                targets.append(slot)
                sources.append(local(gradient))
        torch_private.foreach_copy_(targets, sources)
        self.with_factor(flat)
        for weight, gradient in sparse:
            self.of[weight].grad = self.with_factor(gradient)
        drop_gradients(block.weights)


def can_be_shown(gradient: Tensor) -> bool:
    """Whether it can be the `.grad` of a weight of another dtype."""
    return type(gradient) is Tensor and not gradient.is_sparse


def set_gradient(weight: Tensor, gradient: Tensor) -> None:
    if gradient.dtype != weight.dtype and can_be_shown(gradient):
        shown = weight.data
        weight.grad = shown  # torch checks the dtype only here.
        shown.data = gradient
    else:
        weight.grad = gradient.to(weight.dtype)


def drop_gradients(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        tensor.grad = None


def _in_blocks(weights: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Each block costs a call of the optimizer, so the small weights are put together, wherever they lie in the model.

    Sizes are those of whole tensors, so that all ranks of a sharded model make the same blocks.
    """
    block: list[Tensor] = []
    size = 0
    for weight in sorted(weights, key=Tensor.numel):
        if block and size + weight.numel() > limit:
            yield block
            block = []
            size = 0
        block.append(weight)
        size += weight.numel()
    yield block
