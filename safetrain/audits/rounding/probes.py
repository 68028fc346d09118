"""Which ops are examined, and what is sampled from each. A probe judges the samples once they have been read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from ...diagnosis import op_table
from ...diagnosis.sites import Site
from ...state import nests
from ...state.tensors import HALF
from . import clues, samples
from .attribution import Calls, of_cast, of_operands, of_storage
from .lineage import Made, RoundedOperand, Value
from .op_call import SampledOp
from .samples import Sample, is_plain
from .suspect import Suspect

Probe = Callable[[Value | None, Calls], Iterable[Suspect]]
"""It is given the lineage of its op's result."""

_HIGH_POWER = 16
"""A lower power cannot magnify a rounding by much, even in bf16."""


def probes_for(call: SampledOp) -> list[Probe]:
    """A line in a loop is examined at its visits 1, 2, 3, 4, 6, 8, 12 and so on."""
    odd_part = call.visit // (call.visit & -call.visit)
    if odd_part > 3 or "out" in call.kwargs or not all(map(is_plain, nests.tensors_in(call.args))):
        return []
    return [probe for examine in _EXAMINERS for probe in examine(call)]


def _stored_numbers(call: SampledOp) -> Iterator[Probe]:
    def probe(sample: Sample, stored: Value, *_: object) -> Iterable[Suspect]:
        return of_storage(clues.in_stored_numbers(sample.values, stored.half), stored, stored.site, stored.uses)

    for arg, value in zip(call.args, call.values, strict=True):
        if value is not None and value.made is Made.STORED and value.site is call.site:
            yield functools.partial(probe, call.sampler.take(arg), value)


def _casts(call: SampledOp) -> Iterator[Probe]:
    """Numbers that are cast to half precision, or made in it."""
    name = call.name
    args = call.args
    dtype = call.kwargs.get("dtype")
    source = call.cast_source
    if source is not None:
        is_exact = source.dtype not in (*HALF, torch.bool) and call.values[op_table.CASTS[name]] is None
        if is_exact and (dtype or args[0].dtype) in HALF and not call.lineage.is_weight(source):
            yield functools.partial(_cast_probe, call.sampler.take(source), None)
    elif (name in op_table.RANGES and dtype in HALF) or (name == "cumsum" and (dtype or args[0].dtype) in HALF):
        exact = call.in_fp32()
        if is_plain(exact):
            yield functools.partial(_cast_probe, call.sampler.take(exact), None)
    elif name in op_table.ARITHMETIC and any(each.dtype in HALF for each in nests.tensors_in(args)):
        for at, arg in enumerate(args):  # Integers take the dtype of the tensor beside them.
            if isinstance(arg, Tensor) and not arg.is_floating_point() and arg.dtype != torch.bool:
                yield functools.partial(
                    _cast_probe, call.sampler.take(arg), {RoundedOperand(call.place, at): call.site}
                )


def _cast_probe(
    exact: Sample, uses: Mapping[RoundedOperand, Site] | None, made: Value | None, calls: Calls
) -> Iterator[Suspect]:
    if made is not None and made.rounded_here:
        yield from of_cast(clues.in_a_cast(exact.values, exact.size, made.half), made, uses or made.uses, calls)


def _differences(call: SampledOp) -> Iterator[Probe]:
    name = call.name
    site = call.site
    if name not in op_table.SHIFTS and name not in op_table.RESIDUAL_LOSSES:
        return
    pair = call.args[:2]
    operands = call.operands(0, 1)
    tensors = [each for each in pair if isinstance(each, Tensor)]
    if not operands or (len(tensors) == 2 and tensors[0].is_set_to(tensors[1])):
        return
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    left, right = (call.sampler.take(each, shape) for each in pair)
    alpha = call.kwargs.get("alpha", call.args[2] if len(call.args) > 2 and name not in op_table.RESIDUAL_LOSSES else 1)
    signs = {"add": (1, alpha), "rsub": (-alpha, 1)}.get(name, (1, -alpha))
    inexact = [RoundedOperand(call.place, at) in operands for at in (0, 1)]
    # A prediction and its target have one shape, and are not two parts of one tensor as a box's corners are.
    are_peers = all(each.shape == shape for each in tensors)
    are_peers &= len({each.untyped_storage() for each in tensors}) == len(tensors)
    half = next(iter(operands.values())).half
    decides = not torch.is_grad_enabled()
    in_half = any(each.dtype in HALF for each in tensors)
    # A prediction that is a given value plus a small change loses the change, and is no success however near it is.
    is_shifted = any(each.holds_a_rounded_sum for each in operands.values())

    def probe(made: Value | None, calls: Calls) -> Iterator[Suspect]:
        if made is None:
            return
        terms = [(signs[0] * left.values, inexact[0]), (signs[1] * right.values, inexact[1])]
        is_residual = not is_shifted and (name in op_table.RESIDUAL_LOSSES or (are_peers and _its_size_is_used(made)))
        clue = clues.in_a_difference(terms, half, magnified=made.magnified, is_residual=is_residual)
        yield from of_operands(clue, "a difference", site, operands, calls, in_half=in_half, decides=decides)
        if name == "add" and made.rounded_here and samples.are_whole(exact := terms[0][0] + terms[1][0]):
            yield from of_cast(clues.in_a_cast(exact, max(left.size, right.size), half), made, made.uses, calls)

    yield probe


def _its_size_is_used(value: Value) -> bool:
    squares = [use for use in value.uses if use.place.op == "mul" and use._replace(position=1) in value.uses]
    return any(use.position == 0 for use in squares) or any(use.place.op in op_table.SIZES for use in value.uses)


def _distances_from_one(call: SampledOp) -> Iterator[Probe]:
    """Ops that hide a difference: the logarithm of 0.999, or its 1,000th power, is all in the missing 0.001."""
    name = call.name
    site = call.site
    is_low_power = name == "pow" and isinstance(call.args[1], (int, float)) and call.args[1] < _HIGH_POWER
    hides_a_difference = name in op_table.STEEP_NEAR or (name in op_table.COMPOUNDING and not is_low_power)
    operands = call.operands(0) if hides_a_difference else {}
    if not operands:
        return
    sample = call.sampler.take(call.args[0])
    half = next(iter(operands.values())).half

    def probe(_: Value | None, calls: Calls) -> Iterable[Suspect]:
        pole = op_table.STEEP_NEAR.get(name, 1.0)
        clue = clues.near_one(sample.values, pole, half, site.op, magnified=name in op_table.STEEP_NEAR)
        return of_operands(clue, "a value near 1", site, operands, calls)

    yield probe


def _shifted_scores(call: SampledOp) -> Iterator[Probe]:
    """A softmax takes differences, so an offset that is added to all of its scores only costs them digits."""
    site = call.site
    operands = call.operands(0) if call.name in op_table.SOFTMAXES else {}
    if not any(each.holds_a_rounded_sum for each in operands.values()):
        return
    tops = call.sampler.take(call.args[0].amax(call.args[1]))
    half = next(iter(operands.values())).half
    yield lambda _, calls: of_operands(clues.in_scores(tops.values, half), "a softmax's input", site, operands, calls)


def _spreads(call: SampledOp) -> Iterator[Probe]:
    """Norm layers and variances, which subtract a mean on the inside."""
    name = call.name
    site = call.site
    uses_running_statistics = name == "batch_norm" and not call.args[5]
    is_norm = name in op_table.NORM_LAYERS and not uses_running_statistics
    operands = call.operands(0) if is_norm or name in op_table.SPREADS else {}
    if not operands:
        return
    half = next(iter(operands.values())).half
    # A norm gives each mean and inverse deviation. Of a variance's input, a typical element must do.
    centre = call.sample_result(1) if is_norm else call.sampler.take(call.args[0])
    spread = call.sample_result(2 if is_norm else 0)
    power = 0.5 if name in op_table.VARIANCES else 1.0

    def probe(_: Value | None, calls: Calls) -> Iterable[Suspect]:
        mean = centre.values if is_norm else np.array([samples.typical(centre.values)])
        deviation = 1 / spread.values if is_norm else spread.values**power
        clue = clues.in_a_spread(mean, deviation, half)
        return of_operands(clue, "the input of a variance", site, operands, calls)

    yield probe


def _angles_and_positions(call: SampledOp) -> Iterator[Probe]:
    """Ops for which an error counts by its size, however large the value is."""
    name = call.name
    args = call.args
    site = call.site
    unit: float | None
    if name in op_table.PERIODIC:
        at = op_table.PERIODIC[name]
        unit = None
    elif name in op_table.TO_WHOLE or (name == "cast" and call.kwargs.get("dtype") in (torch.int32, torch.int64)):
        at = 0
        unit = 1.0
    elif name in op_table.REMAINDERS and isinstance(args[1], (int, float)):
        at = 0
        unit = min(abs(args[1]), 1.0)
    elif name in op_table.GRID_SAMPLERS:
        at = 1
        unit = 2 / max(args[0].shape[2:])
    else:
        return
    operands = call.operands(at)
    if not operands:
        return
    sample = call.sampler.take(args[at])
    half = next(iter(operands.values())).half

    def probe(_: Value | None, calls: Calls) -> Iterable[Suspect]:
        if unit is None:
            return of_operands(clues.in_an_angle(sample.values, half), "an angle", site, operands, calls)
        return of_operands(clues.in_a_position(sample.values, unit, half), "a position", site, operands, calls)

    yield probe


_EXAMINERS = (
    _stored_numbers,
    _casts,
    _differences,
    _distances_from_one,
    _shifted_scores,
    _spreads,
    _angles_and_positions,
)
