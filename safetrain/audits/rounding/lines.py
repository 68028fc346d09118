"""A trial in which chosen source lines run in fp32."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ...precision.promotion import EVERYTHING, PrecisionPlan
from ...state import nests
from ...state.tensors import HALF
from .trials import Trial

_CASTS = frozenset({"to", "type", "type_as", "half", "bfloat16"})


class SourceLine(NamedTuple):
    """A line of the user's code, as one module runs it. The loss function's module is None."""

    file: str | None
    number: int | None
    module: str | None


class LineTrial(Trial):
    """Runs the `widened` lines in fp32, and lists the others that compute in half precision."""

    def __init__(self, precision_plan: PrecisionPlan, widened: Collection[SourceLine] = ()) -> None:
        super().__init__(precision_plan.paths, [])
        self._widened = frozenset(widened)
        self._wide = precision_plan.promoting(EVERYTHING)
        self.lines: dict[SourceLine, bool] = {}
        """In the order in which they first ran, each with whether it casts to half precision by itself."""

    @property
    def changes_nothing(self) -> bool:
        return not self._widened

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), _EachCall(self._call):
            yield

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("backward", "grad", "__get__"):
            return func(*args, **kwargs)
        site = self.sites.here()
        line = SourceLine(site.file, site.line, site.module)
        given = {tensor.dtype for tensor in nests.tensors_in((args, kwargs))}
        if line not in self._widened:
            try:
                result = func(*args, **kwargs)
            except RuntimeError:
                # Without autocast, a half-precision layer refuses what a widened line gave it.
                if not (self._widened and torch.float32 in given and given.intersection(HALF)):
                    raise
            else:
                gives_half = any(tensor.dtype in HALF for tensor in nests.tensors_in(result))
                if gives_half and (site.file is not None or site.module is not None):
                    narrows = name in _CASTS and args[0].dtype not in HALF
                    self.lines[line] = self.lines.get(line, False) or narrows
                return result
        with self._wide.forward():
            return func(*args, **kwargs)


class _EachCall(TorchFunctionMode):
    def __init__(self, call: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})
