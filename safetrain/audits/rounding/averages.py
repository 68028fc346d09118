"""Finds moving averages and counters that are stored in half precision, and whose updates round away.

Each update is redone in fp64 on a sample of its elements. So it takes no replay, which would update them again.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ...diagnosis import op_table
from ...diagnosis.sites import Site
from ...incidents import advice
from ...precision.autocasting import NAMES
from ...state.tensors import HALF
from . import clues
from .lineage import RoundingLineage
from .samples import ElementSampler, Sample, Values, is_plain, view_of
from .suspect import Suspect, incident_at

# Each takes the op's `alpha` or `value`, and then its operands.
_FORMULAS: dict[str, tuple[int, Callable[..., Values]]] = {
    "add": (2, lambda alpha, a, b: a + alpha * b),
    "sub": (2, lambda alpha, a, b: a - alpha * b),
    "mul": (2, lambda _, a, b: a * b),
    "div": (2, lambda _, a, b: a / b),
    "lerp": (3, lambda _, a, b, weight: a + weight * (b - a)),
    "addcmul": (3, lambda value, a, b, c: a + value * b * c),
    "addcdiv": (3, lambda value, a, b, c: a + value * b / c),
    "copy": (2, lambda _, old, new: new),
    "clone": (1, lambda _, a: a),
    "cast": (1, lambda _, a: a),
}
_LONGEST_UPDATE = 6
"""In ops. Anything longer is the model's own arithmetic."""
_WORN = 0.01
"""The share of a tensor's elements that may fail to return from a change."""
_MOST_PER_LINE = 32
"""A loop over a teacher's weights treats them all alike."""


@dataclass(eq=False)
class _State:
    """A half-precision tensor as it was before the pass."""

    name: str | None
    site: Site
    like: Tensor
    """On the meta device, for its shape and dtype."""
    before: Sample


@dataclass(eq=False)
class _Formula:
    """How a tensor was computed from stored ones."""

    compute: Callable[..., Values]
    factor: float
    operands: list[_Formula | _State | Sample]
    site: Site

    def __post_init__(self) -> None:
        inner = [operand for operand in self.operands if isinstance(operand, _Formula)]
        self.sites: list[Site] = [*(site for formula in inner for site in formula.sites), self.site]
        self.states: set[_State] = {each for each in self.operands if isinstance(each, _State)}
        self.states.update(*(formula.states for formula in inner))

    def exact(self, *, without: _State | None = None) -> Values:
        return self.compute(self.factor, *(_exact(operand, without) for operand in self.operands))


def _exact(operand: _Formula | _State | Sample, without: _State | None) -> Values:
    if isinstance(operand, _State):
        return operand.before.values * (operand is not without)
    return operand.values if isinstance(operand, Sample) else operand.exact(without=without)


def formula_for(name: str, kwargs: dict[str, Any]) -> tuple[int, Callable[..., Values], float] | None:
    """The number of operands of a linear op, its arithmetic, and its `alpha` or `value`."""
    if name not in _FORMULAS or kwargs.get("rounding_mode"):
        return None
    return *_FORMULAS[name], kwargs.get("alpha", kwargs.get("value", 1))


class StoredUpdates:
    """Follows stored tensors through linear ops, until the result is written back or bound in their place."""

    def __init__(self, lineage: RoundingLineage, sampler: ElementSampler) -> None:
        self._lineage = lineage
        self._sampler = sampler
        self._known: weakref.WeakKeyDictionary[Any, dict[Any, _Formula | _State]] = weakref.WeakKeyDictionary()
        self._homes: weakref.WeakKeyDictionary[Any, dict[Any, _State]] = weakref.WeakKeyDictionary()
        self._updates: dict[_State, tuple[_Formula, Sample]] = {}
        self._seen: collections.Counter[Site] = collections.Counter()

    def before(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site) -> list[_Formula | None]:
        """Call before an op. Returns what `after` needs, for each tensor that it puts out."""
        formula = formula_for(name.removeprefix("foreach_"), kwargs)
        if formula is None or len(args) < formula[0]:
            return []
        count, compute, factor = formula
        if not name.startswith("foreach_"):
            return [self._formula(compute, factor, list(args[:count]), site)]
        if len(args) > count and name.startswith("foreach_addc"):
            factor = args[count]
        rows = ([arg[at] if isinstance(arg, list) else arg for arg in args[:count]] for at in range(len(args[0])))
        return [self._formula(compute, factor, row, site) for row in rows] if isinstance(factor, (int, float)) else []

    def after(self, formulas: list[_Formula | None], outputs: list[Tensor]) -> None:
        for at, output in enumerate(outputs):
            formula = formulas[at] if at < len(formulas) else None
            if not is_plain(output):
                continue
            storage = output.untyped_storage()
            view = view_of(output)
            if formula is None:
                self._known.get(storage, {}).pop(view, None)
                continue
            self._known.setdefault(storage, {})[view] = formula
            state = self._homes.get(storage, {}).get(view)
            if state in formula.states and state is not None:
                self._updates[state] = formula, self._sampler.take(output)

    def note_batch_norm(self, args: tuple[Any, ...], result: tuple[Tensor, ...], site: Site) -> None:
        """BatchNorm updates its running variance without declaring it."""
        running, training, momentum = args[4:7]
        if training and is_plain(running) and running.dtype in HALF and momentum and is_plain(result[2]):
            state = _State(self._lineage.name_of(running), site, running.to("meta"), self._sampler.take(running))
            operands: list[_Formula | _State | Sample] = [state, self._sampler.take(result[2])]
            formula = _Formula(lambda rate, old, inverse: old + rate * (inverse**-2 - old), momentum, operands, site)
            self._updates[state] = formula, state.before

    def note_rebinding(self) -> None:
        """Call after a pass, for updates such as `self.mean = 0.999 * self.mean + 0.001 * x`."""
        for name, tensor in self._lineage.held_tensors():
            formula = self._known.get(tensor.untyped_storage(), {}).get(view_of(tensor))
            for state in formula.states if isinstance(formula, _Formula) else ():
                if state.name == name and state not in self._updates and isinstance(formula, _Formula):
                    self._updates[state] = formula, self._sampler.take(tensor)

    def _formula(self, compute: Callable[..., Values], factor: float, args: list[Any], site: Site) -> _Formula | None:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not all(map(is_plain, tensors)) or any(isinstance(arg, complex) for arg in args):
            return None
        like = max(tensors, key=Tensor.numel, default=None)
        if like is None or self._seen[site] >= _MOST_PER_LINE or not all(_fits(each, like) for each in tensors):
            return None
        followed = [
            self._follow(arg, site) if isinstance(arg, Tensor) and arg.shape == like.shape else None for arg in args
        ]
        earlier = [at for each in followed if isinstance(each, _Formula) for at in each.sites]
        # The second update of a tensor, by the next micro-batch, tells nothing new.
        repeated = any(each.site == site and self._is_update(each) for each in _formulas_in(followed))
        if not any(followed) or len(earlier) >= _LONGEST_UPDATE or repeated:
            return None
        self._seen[site] += 1
        operands = [each or self._sampler.take(arg, like.shape) for each, arg in zip(followed, args, strict=True)]
        return _Formula(compute, factor, operands, site)

    def _is_update(self, formula: _Formula) -> bool:
        return any(state in self._updates for state in formula.states)

    def _follow(self, tensor: Tensor, site: Site) -> _Formula | _State | None:
        storage = tensor.untyped_storage()
        view = view_of(tensor)
        known = self._known.get(storage, {}).get(view)
        if known is not None:
            return known
        if tensor.requires_grad or not self._lineage.is_from_outside(tensor):
            return None
        state = _State(self._lineage.name_of(tensor), site, tensor.to("meta"), self._sampler.take(tensor))
        self._known.setdefault(storage, {})[view] = state
        self._homes.setdefault(storage, {})[view] = state
        return state

    def suspects(self) -> Iterator[Suspect]:
        """Call once the sampler has been read."""
        for state, (formula, after) in self._updates.items():
            before = state.before.values
            exact = formula.exact()
            increment = formula.exact(without=state)
            if not increment.any():  # It is only scaled, as by a normalisation, or a change is taken back.
                yield from _worn_down(state, formula, after.values)
                continue
            kept = ((exact - increment) / before)[before != 0]
            rate = 1 - float(np.median(kept)) if kept.size else 0.0
            half = state.like.dtype
            detail = clues.in_stored_state(before, after.values, exact, rate, half)
            if detail or (state.name and abs(rate) <= clues.NO_MOVE):
                site = next((at for at in reversed(formula.sites) if at.op not in op_table.CASTS), formula.site)
                story = f"{_describe(state)} is stored in {NAMES[half]}. {detail}"
                incident = incident_at(site, "a stored sum or average", story, advice.WIDEN_THE_AVERAGE, state.name)
                yield Suspect(incident, half, stored=True, stalls=True, dormant=detail is None)


def _worn_down(state: _State, formula: _Formula, after: Values) -> Iterator[Suspect]:
    """A change that is made and taken back, as by merging and unmerging an adapter, leaves its rounding behind."""
    before = state.before.values
    changed = float(np.mean(after != before))
    if changed > _WORN and np.allclose(formula.exact(), before, rtol=clues.NO_MOVE, atol=0):
        half = state.like.dtype
        story = (
            f"{_describe(state)} is stored in {NAMES[half]}. A change to it is taken back here, and {changed:.0%} of "
            "its elements do not return to their value. Those errors add up from step to step."
        )
        incident = incident_at(formula.site, "a change that is taken back", story, advice.CHANGE_A_COPY, state.name)
        yield Suspect(incident, half, stored=True)


def _describe(state: _State) -> str:
    return repr(state.name) if state.name else f"A tensor of shape {tuple(state.like.shape)}"


def _fits(tensor: Tensor, like: Tensor) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(like.shape), strict=False)
    return tensor.dim() <= like.dim() and all(have in (1, want) for have, want in pairs)


def _formulas_in(operands: list[Any]) -> Iterator[_Formula]:
    for operand in operands:
        if isinstance(operand, _Formula):
            yield operand
            yield from _formulas_in(operand.operands)
