"""Records the script's own ops between its model and its loss. It runs only after a fault was placed there."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ... import torch_private
from ...state import nests
from ...state.random_state import RandomState
from .calls import CallSite, outputs_in


@dataclass(eq=False)
class TapeEntry:
    """A call of a function or a model. Like an autograd node, it keeps alive those that made its arguments."""

    number: int
    function: Callable[..., Any]
    arguments: Any
    sources: dict[int, tuple[TapeEntry, int]]
    """By an argument's `id`: the entry that made it, and its position among that one's outputs."""
    site: CallSite
    random_state: RandomState | None = None

    def outputs_of(self, args: Any, result: Any) -> list[Tensor]:
        return [args[0]] if self.function is Tensor.__setitem__ else outputs_in(result)


class Tape(TorchFunctionMode):
    """Records the call that made each tensor that carries a gradient. It changes no result."""

    def __init__(self) -> None:
        super().__init__()
        self._made: Any = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self.device_type = "cpu"
        self.passes_left: float = 0
        """For how many more backward passes it is wanted."""
        self.is_recording = False

    def resume(self) -> None:
        """Beneath a mode of the script's own it could not be taken off again, so it waits for another time."""
        if self.passes_left > 0 and not torch_private.function_modes():
            self.__enter__()  # type: ignore[no-untyped-call]
        self.is_recording = self.passes_left > 0

    def suspend(self) -> None:
        self.is_recording = False
        if torch_private.function_modes()[-1:] == [self]:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not (self.is_recording and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        is_backward = func is Tensor.backward or getattr(func, "__name__", "") == "backward"
        if is_backward or not any(tensor.requires_grad for tensor in nests.tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        entry = self.begin(func, args, kwargs)
        result = func(*args, **kwargs)
        self.finish(entry, args, result)
        return result

    def begin(self, function: Callable[..., Any], args: Any, kwargs: Any, random_state: Any = None) -> TapeEntry:
        sources: dict[int, tuple[TapeEntry, int]] = {}
        site = CallSite.now(self.device_type)

        def kept(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad or isinstance(tensor, nn.Parameter):
                return tensor
            if tensor not in self._made:  # A leaf, or what a custom function or compiled code made.
                self._made[tensor] = TapeEntry(next(self._numbers), _as_leaf, ((tensor.detach(),), {}), {}, site), 0
            mark = torch.empty(0, device="meta")
            sources[id(mark)] = self._made[tensor]
            return mark

        arguments = nests.map_tensors(kept, (args, kwargs))
        return TapeEntry(next(self._numbers), function, arguments, sources, site, random_state)

    def finish(self, entry: TapeEntry, args: Any, result: Any) -> None:
        for at, tensor in enumerate(entry.outputs_of(args, result)):
            if tensor.grad_fn is not None:
                self._made[tensor] = entry, at

    def leading_to(self, tensor: Tensor) -> tuple[list[TapeEntry], int] | None:
        """The entries that made `tensor`, in order, and its position among the outputs of the last."""
        if tensor not in self._made:
            return None
        last, position = self._made[tensor]
        entries = [last]
        seen = {last}
        for entry in entries:
            for source, _ in entry.sources.values():
                if source not in seen:
                    seen.add(source)
                    entries.append(source)
        return sorted(entries, key=lambda entry: entry.number), position


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_().clone()
