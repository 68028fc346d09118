"""The script's own names for its tensors, such as `images` or `batch['labels']`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...diagnosis.sites import users_frame, variables_of
from ...state import nests
from ...state.tensors import is_dense

_FRAMES = 8  # The loop is at most a few calls above its backward.
_DEPTH = 2
_ENTRIES = 32  # A batch is no deeper or longer. A data set is.


def variable_names(tensors: Sequence[Tensor]) -> dict[int, str]:
    """The shortest expression for each tensor in the frames that are running, by the tensor's `id`."""
    wanted = {_identity(tensor): id(tensor) for tensor in tensors if is_dense(tensor)}
    names: dict[int, str] = {}
    frame: Any = users_frame()
    for _ in range(_FRAMES):
        variables = [(name, value) for name, value in variables_of(frame).items() if name != "_"]
        found = [pair for name, value in variables for pair in _reachable(name, value, _DEPTH)]
        # Not data[7], which would be another name, and so another incident, each time.
        for name, tensor in sorted(found, key=lambda pair: pair[0].count("[")):
            if is_dense(tensor) and (key := wanted.get(_identity(tensor))) is not None:
                names.setdefault(key, name)
        frame = frame.f_back
        if frame is None:
            break
    return names


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _reachable(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    kind = type(value)  # isinstance would wake a lazy proxy.
    if issubclass(kind, Tensor):
        yield name, value
    elif depth and issubclass(kind, (tuple, list, dict)) and len(value) <= _ENTRIES:
        for key, child in nests.children(value):
            # A list of batches is not a batch.
            if isinstance(value, Mapping) or issubclass(type(child), Tensor):
                yield from _reachable(f"{name}[{key!r}]", child, depth - 1)
