"""The passes that are compared: the reference in fp32, and trials in which chosen lines run in fp32."""

from __future__ import annotations

import contextlib
import enum
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import torch_private
from ...diagnosis import op_table
from ...diagnosis.sites import Site, SiteFinder
from ...precision.promotion import EVERYTHING, PrecisionPlan
from ...state import nests
from ...state.modules import half_precision_state
from ...state.tensors import HALF
from ...weak_table import WeakMarks, WeakTable
from .measuring import Sketches
from .samples import GOLDEN, ROUND_BITS, is_plain, largest_whole
from .values import Call, ValueTrace

_CASTS = frozenset({"to", "type", "type_as", "half", "bfloat16"})
_MOVES = _CASTS | op_table.EXACT | {"__getitem__", "chunk", "split", "unbind", "flatten"}
_PRODUCTS = re.compile("matmul|mm$|linear|conv|einsum|attention")
_LARGEST_BLURRED = 2**22
"""Blurring makes several copies. A larger tensor holds weights or pixels."""


class SourceLine(NamedTuple):
    """A line of the user's code, as one module runs it. The loss function's module is None."""

    file: str | None
    number: int | None
    module: str | None


class Rounds(enum.Flag):
    """Why a line's results are in half precision."""

    BY_ITS_INPUTS = enum.auto()
    BY_A_CAST = enum.auto()
    BY_AUTOCAST = enum.auto()


class _LocatingTrace(ValueTrace):
    def __init__(self, paths: dict[str, nn.Module]) -> None:
        super().__init__()
        self.sites = SiteFinder(paths)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.sites.start()
        try:
            with super().running():
                yield
        finally:
            self.sites.stop()


class Reference(_LocatingTrace):
    """A pass in fp32. Tensors that were rounded before the step get values that they may have had, if it `blurs` them.

    Those are known by their name in the model, or as None. A weight approximates nothing, and is never blurred.
    """

    def __init__(self, paths: dict[str, nn.Module], blurs: Callable[[str | None], bool] = lambda _: False) -> None:
        super().__init__(paths)
        self._blurs = blurs
        held = [(name, tensor) for name, tensor in half_precision_state(paths) if is_plain(tensor)]
        self._names = {tensor.untyped_storage(): name for name, tensor in held}
        self._exact = WeakMarks(each.untyped_storage() for _, each in held if isinstance(each, nn.Parameter))
        """The storages of weights, and of what this pass computes."""
        self._holds: WeakTable[tuple[str | None, torch.dtype]] = WeakTable()
        self.blurred: dict[str | None, tuple[torch.dtype, Site]] = {}
        """The dtype of each, and the first line that computes with it."""

    def compute(self, call: Call | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if not is_plain(result):
            return result
        if func is Tensor.float and self._is_blurred(args[0]):  # A promotion widens each operand so.
            with torch_private.unobserved():
                result = _blurred(result, args[0].dtype)
            self._holds[result.untyped_storage()] = self._names.get(args[0].untyped_storage()), args[0].dtype
        elif call is not None and (self._holds or result.dtype in HALF):
            given = [each.untyped_storage() for each in nests.tensors_in(args) if is_plain(each)]
            if result.untyped_storage() not in given:
                self._exact.add(result.untyped_storage())
            for name, half in filter(None, map(self._holds.get, given)):
                if call.name in _MOVES:
                    self._holds[result.untyped_storage()] = name, half
                elif name not in self.blurred:
                    self.blurred[name] = half, self.sites.here()
        return result

    def _is_blurred(self, tensor: Tensor) -> bool:
        if tensor.dtype not in HALF or type(tensor) is not Tensor or not is_plain(tensor) or tensor.requires_grad:
            return False
        storage = tensor.untyped_storage()
        return (
            tensor.numel() <= _LARGEST_BLURRED and storage not in self._exact and self._blurs(self._names.get(storage))
        )


def _blurred(wide: Tensor, half: torch.dtype) -> Tensor:
    """Values that round to these. Equal elements stay equal, none grows, and round numbers were meant."""
    eps = torch.finfo(half).eps
    unit = wide.abs().clamp(min=torch.finfo(half).tiny).log2().floor().exp2()
    digits = wide.abs() / unit
    are_small_wholes = ((wide == wide.round()) & (wide.abs() < largest_whole(half))).all()
    are_round = are_small_wholes | (digits * 2 ** (ROUND_BITS - 1) % 1 == 0).all()
    error = wide.sign() * unit * eps / 2 * ((digits / eps + 1) * GOLDEN % 1)
    return (wide - error).where(wide.isfinite() & ~are_round, wide)


class Trial(_LocatingTrace):
    """Draws the reference's random numbers, runs the `widened` lines in fp32, and lists the others that round."""

    def __init__(
        self, precision_plan: PrecisionPlan, widened: Collection[SourceLine] = (), *, only_casts: bool = False
    ) -> None:
        super().__init__(precision_plan.paths)
        self._widened = frozenset(widened)
        self._only_casts = only_casts
        self._wide = precision_plan.promoting(EVERYTHING) if widened else precision_plan
        self.choices = Sketches()
        """All the indices that forward used."""
        self.lines: dict[SourceLine, Rounds] = {}
        """In the order in which they first ran."""
        self.lines_until: dict[Call, int] = {}
        """How many of them had run by the end of each call."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), _SameDraws(self.choices):
            yield

    def compute(self, call: Call | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if call is None:
            return func(*args, **kwargs)
        site = self.sites.here()
        line = SourceLine(site.file, site.line, site.module)
        given = {tensor.dtype for tensor in nests.tensors_in((args, kwargs))}
        why = _why_half(call.name, args, kwargs)
        if line not in self._widened or (self._only_casts and why != Rounds.BY_A_CAST):
            try:
                result = func(*args, **kwargs)
            except RuntimeError:
                # Without autocast, a half-precision layer refuses what a widened line gave it.
                if not (self._widened and torch.float32 in given and given.intersection(HALF)):
                    raise
            else:
                gives_half = any(tensor.dtype in HALF for tensor in nests.tensors_in(result))
                if gives_half and (site.file is not None or site.module is not None):
                    self.lines[line] = self.lines.get(line, Rounds.BY_ITS_INPUTS) | why
                self.lines_until[call] = len(self.lines)
                return result
        with self._wide.forward():
            return func(*args, **kwargs)


def _why_half(name: str, args: Any, kwargs: dict[str, Any]) -> Rounds:
    if (name in _CASTS and getattr(args[0], "dtype", None) not in HALF) or kwargs.get("dtype") in HALF:
        return Rounds.BY_A_CAST
    return Rounds.BY_AUTOCAST if _PRODUCTS.search(name) else Rounds.BY_ITS_INPUTS


class _SameDraws(torch_private.DispatchMode):
    """Draws random numbers in fp32, since they depend on the dtype, and sketches forward's indices."""

    def __init__(self, choices: Sketches) -> None:
        super().__init__()
        self._choices = choices

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op_table.name_of(op)
        if torch.Tag.nondeterministic_seeded in op.tags and not op_table.is_fused_with_dropout(name):
            return _in_fp32(op, args, kwargs)
        if not (op.is_view or name in op_table.CASTS or torch_private.running_node()):
            for indices in (each for each in nests.tensors_in(args) if each.dtype == torch.int64):
                self._choices.add("", indices)
        return op(*args, **kwargs)


def _in_fp32(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op in fp32, and give the result the dtype that it would have had."""
    floats = [each for each in nests.tensors_in(args) if each.is_floating_point()]
    own = kwargs.get("dtype") or (floats[0].dtype if floats else None)
    if own not in HALF or "out" in kwargs or not all(map(is_plain, floats)):
        return op(*args, **kwargs)
    written = torch_private.written_arguments(op, args, kwargs)
    cast = nests.map_tensors(lambda each: each.float() if each.is_floating_point() else each, args)
    result = op(*cast, **kwargs | ({"dtype": torch.float32} if kwargs.get("dtype") else {}))
    if written and written[0] is args[0]:
        return args[0].copy_(result)
    for original, changed in zip(args, cast, strict=True):
        if any(original is each for each in written):
            original.copy_(changed)
    return nests.map_tensors(lambda each: each.to(own) if each.dtype == torch.float32 else each, result)
