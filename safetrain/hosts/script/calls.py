"""What is kept of a model's call, so that it can be made again."""

from __future__ import annotations

import functools
import types
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from ...diagnosis.sites import users_frame
from ...replay.calls import numbers_in
from ...state import nests
from ...state.random_state import RandomState

_RECENT = 4  # Calls that are kept though no graph holds them, such as a generator's under no_grad.


@dataclass(frozen=True)
class CallSite:
    """The script's line that made a call, and the autocast around it."""

    file: str
    line: int
    device_type: str
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device_type: str) -> CallSite:
        frame = users_frame()
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return cls(frame.f_code.co_filename, frame.f_lineno, device_type, dtype)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call `function` in that autocast, from a frame that the tracer takes for that line."""
        code = _CALL.__code__.replace(co_filename=self.file, co_firstlineno=self.line)
        with torch.autocast(self.device_type, self.autocast, self.autocast is not None, cache_enabled=False):
            return types.FunctionType(code, _CALL.__globals__)(function, args, kwargs)


_CALL: Callable[..., Any] = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 (on one line)


@dataclass(eq=False)
class ModelCall:
    """One outermost call of a protected module. It holds no graph, and lives as long as its own graph does."""

    module: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    computed: set[int]
    """The `id` of each argument that the script computed from something trainable."""
    random_state: RandomState
    site: CallSite
    with_grad: bool
    nodes: range
    """The numbers of the autograd nodes that it made."""
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """What the present backward brought to each of its outputs, by position."""
    taped: Any = None


class Calls:
    """Keeps the calls that a backward may still reach, and the last few others."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[int, ModelCall] = weakref.WeakValueDictionary()
        self._recent: deque[ModelCall] = deque(maxlen=_RECENT)
        self.count = 0
        self.in_backward = False

    def begin(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> ModelCall:
        computed = set()

        def kept(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None:
                tensor = tensor.detach()
                computed.add(id(tensor))
            return tensor

        arguments = nests.map_tensors(kept, (args, kwargs))
        first = torch_private.newest_node_number() + 1
        state = RandomState.capture(device)
        site = CallSite.now(device.type)
        return ModelCall(module, arguments, computed, state, site, torch.is_grad_enabled(), range(first, first))

    def finish(self, call: ModelCall, output: Any) -> None:
        self.count += 1
        self._live[self.count] = call
        self._recent.append(call)
        call.nodes = range(call.nodes.start, torch_private.newest_node_number() + 1)
        for at, tensor in enumerate(outputs_in(output)):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._receive, call, at, tensor.output_nr))

    def _receive(self, call: ModelCall, at: int, slot: int, gradients: Sequence[Tensor | None]) -> None:
        gradient = gradients[slot]
        if self.in_backward and gradient is not None:
            call.gradients[at] = gradient.detach()

    def live(self) -> list[ModelCall]:
        """Oldest first."""
        return list(self._live.values())

    def release(self, *, graph_is_kept: bool) -> None:
        """After a backward. A script that sums its losses keeps their graphs, and must not keep our batches."""
        for number, call in list(self._live.items()):
            if call.gradients and not graph_is_kept:
                call.arguments = ((), {})
                call.taped = None
                del self._live[number]
            call.gradients.clear()

    def forget_recent(self) -> None:
        self._recent.clear()


def outputs_in(output: Any) -> list[Tensor]:
    """The tensors of a result, also those in a plain object such as a distribution."""
    return [each for each in numbers_in(output) if isinstance(each, Tensor)]
