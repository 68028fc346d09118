"""Lets any optimizer update master weights.

A master exists in fp32 only while the optimizer works on it: a block at a time where the optimizer's step is separable,
and all at once where it may not be.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..optimizer_families import Adapter, groups_by_weight
from ..state.shards import local
from .master_store import MasterStore, can_be_shown, drop_gradients, set_gradient
from .remainders import MasterBlock, Rows


class MasterWeights(MasterStore):
    """The optimizers update half weights in fp32, while `param_groups` keep the user's parameters."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        super().__init__(adapters)
        self._standing_in: set[Adapter] = set()

    def add(self, weights: Sequence[Tensor]) -> None:
        if not self._blocks and weights:
            self._follow_mode_changes()
        super().add(weights)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Spans the optimizers' steps, whoever calls them. Each is called once, with its hooks and its closure."""
        try:
            if self.hooks_see_gradients:
                self._lend_to_hooks()
            with contextlib.ExitStack() as stack:
                for adapter in dict.fromkeys(self._blocks.values()):
                    if adapter.is_separable:
                        stack.enter_context(self._in_blocks_before_step(adapter))
                    else:
                        stack.enter_context(adapter.around_the_update(functools.partial(self._at_once, adapter)))
                yield
        finally:
            self.forget_gradients()
            drop_gradients(list(self.of))

    def _lend_to_hooks(self) -> None:
        """A gradient that had to be rounded to be shown also stays with its master, and that one is applied."""
        for weight, master in self.of.items():
            gradient = master.grad
            if gradient is not None:
                set_gradient(weight, gradient)
                master.grad = None if can_be_shown(gradient) else gradient

    def _blocks_of(self, adapter: Adapter) -> list[MasterBlock]:
        return [block for block, owner in self._blocks.items() if owner is adapter]

    def _in_blocks_before_step(self, adapter: Adapter) -> contextlib.AbstractContextManager[None]:
        """The step itself then finds no gradient on these weights, and updates the others."""
        keeps_gradients = torch_private.has_step_hooks(adapter.core)
        hidden: list[tuple[Tensor, Tensor]] = []

        @torch.no_grad()
        def update(*_: Any) -> None:
            groups = groups_by_weight([adapter.core])
            for block in self._blocks_of(adapter):
                if keeps_gradients:
                    hidden.extend((weight, weight.grad) for weight in block.weights if weight.grad is not None)
                self._update_block(block, groups)

        def show_gradients(*_: Any) -> None:
            for weight, gradient in hidden:
                set_gradient(weight, gradient)

        return torch_private.inside_step_hooks(adapter.core, torch.compiler.disable(update), show_gradients)

    def _update_block(self, block: MasterBlock, groups: Mapping[Tensor, dict[str, Any]]) -> None:
        adapter = self._blocks[block]
        gradients = {weight: self.gradient_holder(weight).grad for weight in block.weights if weight in groups}
        active = {weight: gradient for weight, gradient in gradients.items() if gradient is not None}
        if not active:
            drop_gradients(block.weights)
            return
        first = next(iter(active))
        if len(block.parts) > 1 and not active[first].is_sparse:
            before = dict(adapter.core.state[first])  # Each part starts from the same step count.
            for rows in block.parts:
                self._update_rows(block, rows, groups[first], active[first], before)
            drop_gradients([first, self.of[first]])
            return
        stores_narrow = self._state_dtype(adapter) != torch.float32
        for weight in active if stores_narrow else ():
            self.dtypes.widen(adapter, weight)
        with self._with_values(block):
            _step_alone(adapter.core, [(self.of[w], groups[w], adapter.core.state[w]) for w in active])
        if stores_narrow:
            self._store_state(block)

    def _update_rows(
        self, block: MasterBlock, rows: Rows, group: dict[str, Any], gradient: Tensor, before: dict[str, Any]
    ) -> None:
        """Update some rows of a block's only weight, whose state was `before`."""
        adapter = self._blocks[block]
        weight = block.weights[0]
        masters = block.read(rows)
        master = block.views(masters, rows)[0]
        master.grad = self.with_factor(torch.empty_like(master).copy_(local(gradient)[rows]))
        part = {key: _rows_of_state(value, rows) for key, value in before.items()}
        _step_alone(adapter.core, [(master, group, part)])
        master.grad = None
        state = adapter.core.state[weight]
        for key, value in part.items():
            if not _is_per_element(value):
                state[key] = value
                continue
            if state.get(key) is None:
                state[key] = torch.empty_like(weight.detach(), dtype=self._state_dtype(adapter))
            stored = local(state[key])[rows]
            if stored.data_ptr() != value.data_ptr():
                stored.copy_(value)
        block.write(masters, rows)

    @contextlib.contextmanager
    def _with_values(self, block: MasterBlock, *, with_gradients: bool = True) -> Iterator[None]:
        """A block's masters have their values inside, and the weights follow them afterwards."""
        masters = block.read()
        if with_gradients:
            self._give_gradients(block)
        # The masters hold the remainders now. Where all blocks are updated at once, that memory is worth freeing.
        frees_remainders = block.remainders is not None and not self._blocks[block].is_separable
        if frees_remainders:
            block.release()
        # The same tensors stand in at every update, since an optimizer may know them by identity.
        stand_ins = [self.of[weight] for weight in block.weights]
        placeholders = [local(each).data for each in stand_ins]
        _set_data(stand_ins, block.views(masters))
        try:
            yield
        finally:
            _set_data(stand_ins, placeholders)
            if with_gradients:
                drop_gradients(stand_ins)
            if frees_remainders:
                block.allocate()
            block.write(masters)

    @contextlib.contextmanager
    def _at_once(self, adapter: Adapter, *, with_gradients: bool = True) -> Iterator[None]:
        """All of an optimizer's masters stand in, with their values."""
        with contextlib.ExitStack() as stack:
            for block in self._blocks_of(adapter):
                stack.enter_context(self._with_values(block, with_gradients=with_gradients))
            stack.enter_context(self.standing_in(adapter))
            yield

    @contextlib.contextmanager
    def standing_in(self, adapter: Adapter) -> Iterator[None]:
        """Put the masters in the weights' places in one optimizer. By itself, this gives them no values."""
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

    def _follow_mode_changes(self) -> None:
        """A schedule-free optimizer's `eval` and `train` move the weights by its state, which is now fp32."""
        for adapter in self._adapters:
            for holder in adapter.computing:
                for name in ("train", "eval"):
                    method = getattr(type(holder), name, None)
                    if callable(method):
                        vars(holder)[name] = functools.partial(self._with_masters, adapter, method, holder)

    def _with_masters(self, adapter: Adapter, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # transformers calls `train` before every micro-batch, when there is nothing to change.
        mode = adapter.core.param_groups[0].get("train_mode")
        if adapter in self._standing_in or mode is (getattr(method, "__name__", None) == "train"):
            return method(*args, **kwargs)
        with torch.no_grad(), self._at_once(adapter, with_gradients=False):
            return method(*args, **kwargs)


def _step_alone(optimizer: Any, members: Sequence[tuple[Tensor, dict[str, Any], dict[str, Any]]]) -> None:
    """The optimizer's arithmetic, with no hooks, on just these tensors. Each comes with its group and its state."""
    groups: dict[int, dict[str, Any]] = {}
    for tensor, group, _ in members:
        if id(group) not in groups:
            groups[id(group)] = group | {"params": []}
        groups[id(group)]["params"].append(tensor)
    own_groups = optimizer.param_groups
    own_state = optimizer.state
    optimizer.param_groups = list(groups.values())
    optimizer.state = defaultdict(dict, {tensor: state for tensor, _, state in members})
    try:
        inspect.unwrap(type(optimizer).step)(optimizer)
    finally:
        optimizer.param_groups = own_groups
        optimizer.state = own_state


def _set_data(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        local(tensor).data = value


def _is_per_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _rows_of_state(value: Any, rows: Rows) -> Any:
    if _is_per_element(value):
        return local(value)[rows].float()
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _substitute(optimizers: Sequence[Any], replacements: dict[Tensor, Tensor]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(weight, weight) for weight in group["params"]]
        states = [(replacements.get(weight, weight), state) for weight, state in optimizer.state.items()]
        optimizer.state.clear()
        optimizer.state.update(states)
