"""Follows half-precision state through arithmetic, until the result is written back or bound in its place."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import torch_private
from ...diagnosis import op_table
from ...diagnosis.op_observer import OpObserver
from ...diagnosis.sites import Site, SiteFinder
from ...replay.errors import never_failing
from ...state import nests
from ...state.modules import half_precision_state
from ...state.tensors import HALF, broadcasts_to
from ...weak_table import WeakMarks, WeakTable
from ..rounding.samples import ElementSampler, Sample, Values, is_plain, view_of

_ARITHMETIC = re.compile(
    r"(foreach_)?(add|sub|mul|div|lerp|addcmul|addcdiv|copy)|clone|cast|fused_(adamw?|adagrad|sgd)"
)
_LONGEST_UPDATE = 8
"""In ops, one after the other. Anything longer is the model's own arithmetic."""
_MOST_PER_LINE = 32
"""For tensors without a name. A loop treats them all alike."""

Named = tuple[str, Tensor]


@dataclass(eq=False)
class Stored:
    """A half-precision tensor as it was before its first write."""

    name: str | None
    shape: torch.Size
    dtype: torch.dtype
    before: Sample


@dataclass(eq=False)
class Formula:
    """How a tensor was computed from stored ones. In the op's arguments, each tensor is replaced by its origin."""

    op: Any
    arguments: tuple[list[Any], dict[str, Any]]
    output: int
    site: Site
    needs_one_dtype: bool = False
    """Whether it would raise if the stored tensor alone were in fp32."""

    def __post_init__(self) -> None:
        operands = list(_leaves(self.arguments))
        inner = [each for each in operands if isinstance(each, Formula)]
        self.depth: int = 1 + max((each.depth for each in inner), default=0)
        self.earlier: set[Formula] = set(inner).union(*(each.earlier for each in inner))
        self.sites: dict[Site, None] = dict.fromkeys([*(site for each in inner for site in each.sites), self.site])
        self.stored: set[Stored] = {each for each in operands if isinstance(each, Stored)}
        self.stored.update(*(each.stored for each in inner))
        self.needs_one_dtype |= any(each.needs_one_dtype for each in inner)
        self._exact: dict[Stored | None, Values] = {}

    def exact(self, *, without: Stored | None = None) -> Values:
        """The result in fp64, with zeros in place of `without`."""

        def on_host(operand: Any) -> Any:
            if isinstance(operand, Formula):
                return torch.from_numpy(operand.exact(without=without).copy())
            if isinstance(operand, Stored):
                return torch.from_numpy(operand.before.values * (operand is not without))
            if isinstance(operand, _Scalar):  # Fused kernels take their step counts in fp32.
                return torch.from_numpy(operand.sample.values).float()[0]
            return torch.from_numpy(operand.values.copy()) if isinstance(operand, Sample) else operand

        if without not in self._exact:
            args, kwargs = _mapped(on_host, self.arguments)
            result = args[0] if self.op is None else self.op(*args, **kwargs)
            written = [] if self.op is None else torch_private.written_arguments(self.op, tuple(args), kwargs)
            self._exact[without] = nests.tensors_in(written or result)[self.output].numpy()
        return self._exact[without]


@dataclass
class _Scalar:
    sample: Sample


class Write(NamedTuple):
    stored: Stored
    formula: Formula
    after: Sample


class StateWrites(OpObserver):
    """Records the writes to the half-precision tensors that modules hold, and to any others that it did not see made.

    If `named` lists some tensors, it follows just those. It may be entered many times, and reads the device once.
    `after_op` is shown each op of forward that is no view, which spares its owner a second dispatch mode.
    """

    def __init__(
        self,
        paths: dict[str, nn.Module],
        named: Callable[[], Iterable[Named]] | None = None,
        after_op: Callable[[Any, list[Tensor], list[Tensor], Any, SiteFinder], None] | None = None,
    ) -> None:
        super().__init__(paths)
        self._paths = paths
        self._named = named
        self._after_op = after_op
        self.before_pass()

    def before_pass(self) -> None:
        self.sites = SiteFinder(self._paths)
        self.failure = None
        self._sampler = ElementSampler()
        self._names = WeakTable((each.untyped_storage(), name) for name, each in self._held())
        self._made = WeakMarks()
        self._origins: WeakTable[dict[Any, Formula | Stored]] = WeakTable()
        self._homes: WeakTable[dict[Any, Stored]] = WeakTable()
        self._writes: dict[Stored, Write] = {}
        self._visits: collections.Counter[Site] = collections.Counter()
        self.results: dict[str, Formula] = {}
        """How each named tensor got its last value, where that is known."""
        self.draws_random_numbers = False

    def _held(self) -> Iterable[Named]:
        if self._named is not None:
            return self._named()
        return [(name, tensor) for name, tensor in half_precision_state(self._paths) if is_plain(tensor)]

    def follows(self, tensor: Tensor) -> bool:
        """Whether it is a named tensor, a view of one, or a result of arithmetic on one."""
        return tensor.untyped_storage() in self._names or bool(self._origins.get(tensor.untyped_storage()))

    def read(self) -> list[Write]:
        """Call once, when the writes are over."""
        self.note_rebinding()
        self._sampler.read()
        return [] if self.failure else list(self._writes.values())

    def before_backward(self, loss: Tensor) -> None:
        self.note_rebinding()

    def note_rebinding(self) -> None:
        """For updates such as `self.mean = 0.999 * self.mean + 0.001 * x`."""
        with self.keeping_failure(), torch_private.unobserved():
            for name, tensor in self._held() if self._origins else ():
                formula = self._origins.get(tensor.untyped_storage(), {}).get(view_of(tensor))
                if not isinstance(formula, Formula):
                    continue
                self.results[name] = formula
                for stored in formula.stored:
                    if stored.name == name and stored not in self._writes:
                        self._writes[stored] = Write(stored, formula, self._sampler.take(tensor))

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or torch_private.running_node() is not None:
            return op(*args, **kwargs)
        name, is_arithmetic, is_random = _kind_of(op)
        self.draws_random_numbers |= is_random
        given = nests.tensors_in(args)
        written = nests.tensors_in(torch_private.written_arguments(op, args, kwargs))
        formulas: dict[int, Formula] = {}
        if is_arithmetic and self.failure is None and "out" not in kwargs and not kwargs.get("rounding_mode"):
            with self.keeping_failure():
                if self._origins or any(map(self._is_stored, given)):
                    formulas = self._formulas(op, name, args, kwargs, len(written))
        result = op(*args, **kwargs)
        with self.keeping_failure():
            for at, output in enumerate(written or nests.tensors_in(result)):
                if is_plain(output):
                    self._note(output, formulas.get(at))
            if name == "batch_norm":
                self._note_batch_norm(args, result)
        if self._after_op is not None:
            with never_failing():
                self._after_op(op, given, written, result, self.sites)
        return result

    def _is_stored(self, tensor: Tensor) -> bool:
        """Whether it is in half precision, and no op that was seen has written to its memory."""
        return tensor.dtype in HALF and is_plain(tensor) and tensor.untyped_storage() not in self._made

    def _note(self, output: Tensor, formula: Formula | None) -> None:
        storage = output.untyped_storage()
        self._made.add(storage)
        if formula is None:
            if storage in self._origins:
                self._origins[storage].pop(view_of(output), None)
            return
        view = view_of(output)
        self._origins.setdefault(storage, {})[view] = formula
        stored = self._homes.get(storage, {}).get(view)
        if stored is not None and stored in formula.stored:
            self._writes[stored] = Write(stored, formula, self._sampler.take(output))

    def _note_batch_norm(self, args: tuple[Any, ...], result: tuple[Tensor, ...]) -> None:
        """BatchNorm updates its running variance without declaring it."""
        running, training, momentum = args[4:7]
        if training and is_plain(running) and running.dtype in HALF and momentum and is_plain(result[2]):
            stored = self._as_stored(running)
            operands = [stored, self._sampler.take(result[2].float() ** -2), momentum]
            formula = Formula(torch.ops.aten.lerp.Scalar, (operands, {}), 0, self.sites.here("batch_norm"))
            self._writes[stored] = Write(stored, formula, stored.before)

    def _formulas(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], written: int) -> dict[int, Formula]:
        """By the position of each output. An op on lists is taken apart into one for each row."""
        rows = len(args[0]) if isinstance(args[0], list) else 1
        formulas = {}
        for at in range(rows):
            row = [arg[at : at + 1] if isinstance(arg, list) else arg for arg in args]
            traced = self._traced(name, (row, {} if name == "cast" else kwargs))
            if traced is None:
                continue
            halves = [each for each in nests.tensors_in(row) if each.dtype in HALF]
            needs_one_dtype = len(halves) > 1 and ("lerp" in name or "fused" in name)
            for output in range(written // rows or 1):
                redone = None if name == "cast" else op
                formulas[output * rows + at] = Formula(redone, traced[0], output, traced[1], needs_one_dtype)
        return formulas

    def _traced(self, name: str, arguments: Any) -> tuple[Any, Site] | None:
        """The arguments with origins or samples for their tensors, if any of them is followed."""
        tensors = nests.tensors_in(arguments)
        if not tensors or not all(map(is_plain, tensors)):
            return None
        like = max(tensors, key=Tensor.numel)
        origins = {id(each): self._origin_of(each) for each in tensors if each.shape == like.shape}
        followed = [each for each in origins.values() if each is not None]
        if not followed or not all(broadcasts_to(each, like) for each in tensors):
            return None
        formulas = [each for each in followed if isinstance(each, Formula)]
        site = self.sites.here(name)
        # The second update of a tensor, by the next micro-batch, tells nothing new.
        written = [each for each in formulas if not each.stored.isdisjoint(self._writes)]
        is_repeated = site.file is not None and any(site in each.sites for each in written)
        if is_repeated or any(each.depth >= _LONGEST_UPDATE for each in formulas):
            return None
        stored = {each for origin in followed for each in (origin.stored if isinstance(origin, Formula) else [origin])}
        self._visits[site] += 1
        if self._visits[site] > _MOST_PER_LINE and not any(each.name for each in stored):
            return None

        def operand(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            origin = origins.get(id(value))
            if origin is None and not value.dim() and like.dim():
                return _Scalar(self._sampler.take(value))
            return origin or self._sampler.take(value, like.shape)

        return _mapped(operand, arguments), site

    def _origin_of(self, tensor: Tensor) -> Formula | Stored | None:
        storage = tensor.untyped_storage()
        view = view_of(tensor)
        origin = self._origins.get(storage, {}).get(view)
        if origin is not None or not self._is_stored(tensor):
            return origin
        if tensor.requires_grad if self._named is None else storage not in self._names:
            return None
        stored = self._as_stored(tensor)
        self._origins.setdefault(storage, {})[view] = stored
        self._homes.setdefault(storage, {})[view] = stored
        return stored

    def _as_stored(self, tensor: Tensor) -> Stored:
        return Stored(self._names.get(tensor.untyped_storage()), tensor.shape, tensor.dtype, self._sampler.take(tensor))


@functools.cache
def _kind_of(op: Any) -> tuple[str, bool, bool]:
    """Its name, whether it is arithmetic that an update may use, and whether it draws random numbers."""
    name = op_table.name_of(op)
    return name, _ARITHMETIC.fullmatch(name) is not None, torch.Tag.nondeterministic_seeded in op.tags


def _mapped(function: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    return [_mapped(function, each) for each in value] if isinstance(value, (list, tuple)) else function(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, value)
    return found
