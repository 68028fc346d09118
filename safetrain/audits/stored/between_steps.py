"""Sees the writes that a loop makes between its steps, such as a teacher's or a balance bias's.

No observer may outlast a step. So from one update to the next step, the tensors themselves take a class that shows
their arithmetic to one. That is done only before an audit, and only if something has been writing to them.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from ...state import nests
from ...state.modules import named_state, optimized_ids
from ...state.tensors import HALF
from ..rounding.samples import Marked, is_plain, read_together
from .judging import Stall, stalls_in
from .writes import Named, StateWrites

_ARITHMETIC = re.compile(r"_*(foreach_|[ir])?(add|sub|mul|(true)?div|lerp|addcmul|addcdiv|copy|clone|to|float)_*")
_SAMPLED = 4096


class BetweenSteps:
    """`after_update` marks, the next step calls `unmark`, and its audit asks for the `stalls`."""

    def __init__(self) -> None:
        self.is_wanted = False
        """Whether to look after the coming update. The first look only notes the values."""
        self._fingerprints: dict[str, tuple[int, int]] = {}
        self._writes: StateWrites | None = None

    def after_update(self, paths: dict[str, nn.Module]) -> None:
        self.is_wanted = False
        self._writes = None
        frozen = dict(_frozen(paths))
        earlier = self._fingerprints
        self._fingerprints = _fingerprints(frozen)
        if marked or all(earlier.get(name, now) == now for name, now in self._fingerprints.items()):
            return
        trained = optimized_ids()  # A GAN freezes the network that is not being trained.
        self._writes = StateWrites(paths, functools.partial(_frozen, paths, trained))
        for _, tensor in _frozen(paths, trained):
            _mark(tensor, self._writes)
        weakref.finalize(self, _unmark_for, weakref.ref(self._writes)).atexit = False

    def stalls(self) -> list[Stall]:
        writes = self._writes
        self._writes = None
        return [] if writes is None else stalls_in(writes)


def _frozen(paths: dict[str, nn.Module], without: Collection[int] = ()) -> list[Named]:
    # BatchNorm's statistics are written in every forward, where the audit sees them.
    state = [(name, each) for _, name, each in named_state(paths) if ".running_" not in f".{name}"]
    halves = [(name, each) for name, each in state if each.dtype in HALF and is_plain(each)]
    return [(name, each) for name, each in halves if not each.requires_grad and id(each) not in without]


@torch.no_grad()
def _fingerprints(named: dict[str, Tensor]) -> dict[str, tuple[int, int]]:
    """A write through `.data` leaves no trace but the values."""
    samples = [each.flatten()[:: (each.numel() // _SAMPLED) | 1].view(torch.int16) for each in named.values()]
    sums = read_together([each.sum() for each in samples])
    return dict(zip(named, zip(map(torch_private.version, named.values()), sums, strict=True), strict=True))


marked: list[tuple[weakref.ref[Tensor], StateWrites, type[Tensor]]] = []
"""Each with its own class. Any step ends the marks of all, since its checks know tensors by their class."""
_MOST_MARKED = 100_000  # After so many results, no next step is coming.


def unmark() -> None:
    observers = {writes for _, writes, _ in marked}
    for reference, _, own_class in marked:
        tensor = reference()
        if tensor is not None and _is_marked(tensor):
            # That flag is all that `nn.Parameter` adds to a tensor of a subclass.
            tensor.__class__ = nn.Parameter if vars(tensor).pop("_is_param", False) else own_class
    marked.clear()
    for writes in observers:
        writes.note_rebinding()


def unmark_if_held_by(module: nn.Module) -> None:
    """For a training pass that begins before its step does. With marks, it would compile anew or take other kernels."""
    if any(map(_is_marked, (*module.parameters(), *module.buffers()))):
        unmark()


def _is_marked(tensor: Tensor) -> bool:
    return type(tensor) is _Shown


def _unmark_for(writes: weakref.ref[StateWrites]) -> None:
    if marked and marked[0][1] is writes():
        unmark()


def _mark(tensor: Tensor, writes: StateWrites) -> None:
    marked.append((weakref.ref(tensor), writes, type(tensor)))
    if type(tensor) is nn.Parameter:
        vars(tensor)["_is_param"] = True
    tensor.__class__ = _Shown


class _Shown(Marked):
    """Behaves as the tensor that it was. What is computed from it is marked too, for a few ops."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.without_subclass_functions():
            if torch.compiler.is_compiling() or not marked or torch_private.is_transforming():
                return func(*args, **(kwargs or {}))
            return _observed(func, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        unmark()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        unmark()
        return self.__reduce_ex__(protocol)


def _observed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    writes = marked[0][1]
    if _ARITHMETIC.fullmatch(getattr(func, "__name__", "")):
        with writes:
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    for tensor in nests.tensors_in(result) if isinstance(result, (Tensor, list, tuple)) else ():
        if type(tensor) is Tensor and is_plain(tensor) and not tensor.requires_grad and writes.follows(tensor):
            _mark(tensor, writes)
    if func is Tensor.detach and type(result) is Tensor:  # `nn.Parameter` refuses a subclass that this does not keep.
        _mark(result, writes)
    if len(marked) > _MOST_MARKED:
        unmark()
    return result
