"""An fp32 master stored as its half-precision weight and 16 more bits, the remainder.

A master comes back exactly, with two exceptions. One that lies just halfway between two bf16 numbers may be off by its
last bit, and one below 2**-16 beside an fp16 weight is kept to 2**-40.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import torch_private
from ..state.shards import local

Rows = slice | None
"""Some rows of a block's only weight, or else the whole block."""

_INT16 = torch.iinfo(torch.int16)
_FP16 = torch.finfo(torch.float16)
_FP16_STEPS = 2.0**26  # A rounding error is at most 2**-11 of an fp16 weight, which then fills 16 bits.
_BF16_ZERO = 2 * 0x7F7F + _INT16.min  # 0x7F7F is bf16's largest number.
_STRETCH = 2**24  # Elements that are converted at once, which bounds the temporaries.
_CPU_STRETCH = 2**17  # Few enough to stay in the cache from one op to the next.


def join(weights: Tensor, remainders: Tensor, *, out: Tensor) -> Tensor:
    """The masters of half-precision weights. Something else may have written to a weight, and that wins."""
    if weights.dtype == torch.bfloat16:
        # Any remainder rounds back to its weight, but its bits could make a NaN of 0 or Inf.
        out.copy_(weights).view(torch.int32).addcmul_(remainders, _is_finite_and_not_zero(weights))
        return out
    torch.addcmul(weights, _magnitudes(weights), out.copy_(remainders), value=1 / _FP16_STEPS, out=out)
    return _held_to(weights, out)


def _is_finite_and_not_zero(weights: Tensor) -> Tensor:
    """1 or 0 for each bf16 weight. All is in int16, since a CPU does not vectorise a comparison that gives bools."""
    # Doubling the bits drops the sign. Finite numbers then reach down to int16's lowest, and Inf and NaN wrap around.
    return torch.rsub(weights.view(torch.int16), _BF16_ZERO, alpha=2).lt_(_BF16_ZERO)


def _magnitudes(weights: Tensor) -> Tensor:
    """What the rounding errors of fp16 weights are relative to."""
    return weights.abs().clamp_(_FP16.tiny, _FP16.max)


def _held_to(weights: Tensor, masters: Tensor) -> Tensor:
    return torch.where(masters.to(weights.dtype) == weights, masters, weights, out=masters)


def split(masters: Tensor, weights: Tensor, *, out: Tensor) -> None:
    """The inverse of `join`, given the masters rounded to `weights`. It overwrites `masters`."""
    if weights.dtype == torch.bfloat16:
        steps = masters.view(torch.int32).sub_(weights.view(torch.int16), alpha=2**16)
    else:
        steps = masters.sub_(weights).div_(_magnitudes(weights)).mul_(_FP16_STEPS).round_()
    out.copy_(steps.clamp_(-_INT16.max, _INT16.max))


class MasterBlock:
    """The remainders of this rank's part of some weights that share a device and a dtype, in one allocation.

    A block holds several small weights, or a single large one that can be read and written some rows at a time.
    """

    def __init__(self, weights: list[Tensor], parts: int) -> None:
        self.weights = weights
        self.dtype = weights[0].dtype
        self.device = weights[0].device
        self._layouts = [(w.shape, torch.empty_like(w, device="meta").stride()) for w in map(local, weights)]
        *self._offsets, self.size = itertools.accumulate((shape.numel() for shape, _ in self._layouts), initial=0)
        self.parts = self._in_rows(parts)
        self.remainders: Tensor | None = None
        self._loaded: tuple[Tensor, Tensor] | None = None
        """The positions and values of loaded masters that a remainder cannot hold, until their next update."""

    def _in_rows(self, parts: int) -> Sequence[Rows]:
        shape, strides = self._layouts[0]
        if parts == 1 or not self.size or shape[0] * strides[0] != self.size:
            return [None]
        each = -(-shape[0] // parts)
        return [slice(start, min(start + each, shape[0])) for start in range(0, shape[0], each)]

    def allocate(self) -> None:
        self.remainders = torch.zeros(self.size, dtype=torch.int16, device=self.device)

    def release(self) -> None:
        self.remainders = None
        self._loaded = None

    def span(self, rows: Rows) -> slice:
        """Where those rows lie among the block's elements."""
        if rows is None:
            return slice(0, self.size)
        row_size = self._layouts[0][1][0]
        return slice(rows.start * row_size, rows.stop * row_size)

    def empty(self, rows: Rows = None, dtype: torch.dtype = torch.float32) -> Tensor:
        span = self.span(rows)
        return torch.empty(span.stop - span.start, dtype=dtype, device=self.device)

    def views(self, flat: Tensor, rows: Rows = None) -> list[Tensor]:
        """A flat tensor in the shapes and strides of the weights."""
        if rows is not None:
            shape, strides = self._layouts[0]
            return [flat.as_strided((rows.stop - rows.start, *shape[1:]), strides)]
        start = flat.storage_offset()
        return [flat.as_strided(*layout, start + at) for layout, at in zip(self._layouts, self._offsets, strict=True)]

    def _in_place(self, rows: Rows) -> Tensor | None:
        """The block's only weight as a flat view, if it lies in memory as its master does."""
        weight = local(self.weights[0])
        if len(self.weights) > 1 or weight.stride() != self._layouts[0][1]:
            return None
        span = self.span(rows)
        return weight.as_strided((span.stop - span.start,), (1,), weight.storage_offset() + span.start)

    @torch.no_grad()
    def read(self, rows: Rows = None) -> Tensor:
        """The masters, flat."""
        masters = self.empty(rows)
        if self.remainders is None:
            torch_private.foreach_copy_(self.views(masters, rows), select(self.weights, rows))
            return masters
        weights = self._in_place(rows)
        if weights is None:
            weights = self.empty(rows, self.dtype)
            torch_private.foreach_copy_(self.views(weights, rows), select(self.weights, rows))
        span = self.span(rows)
        for rounded, remainders, out in self._stretches(weights, self.remainders[span], masters):
            join(rounded, remainders.to(self.device), out=out)
        if self._loaded is not None:
            positions, values = self._loaded
            inside = (positions >= span.start) & (positions < span.stop)
            positions = positions[inside] - span.start
            masters[positions] = _held_to(weights[positions], values[inside])
        return masters

    @torch.no_grad()
    def write(self, masters: Tensor, rows: Rows = None) -> None:
        """Round flat masters into the weights, and keep their remainders. It overwrites `masters`."""
        if self.remainders is None:
            torch_private.foreach_copy_(select(self.weights, rows), self.views(masters, rows))
            return
        span = self.span(rows)
        in_place = self._in_place(rows)
        weights = self.empty(rows, self.dtype) if in_place is None else in_place
        for exact, rounded, out in self._stretches(masters, weights, self.remainders[span]):
            split(exact, rounded.copy_(exact), out=out)
        if in_place is None:
            torch_private.foreach_copy_(select(self.weights, rows), self.views(weights, rows))
        if span.stop == self.size:
            self._loaded = None

    def load(self, saved: Sequence[Tensor]) -> None:
        """Take the remainders of saved masters. The weights are left alone, and may be loaded before or after."""
        if self.remainders is None:
            return
        positions = []
        values = []
        for rows in self.parts:
            masters = self.empty(rows)
            span = self.span(rows)
            for view, source in zip(self.views(masters, rows), select(saved, rows), strict=True):
                view.copy_(source)
            rounded = masters.to(self.dtype)
            remainders = self.remainders[span]
            split(masters.clone(), rounded, out=remainders)
            kept = join(rounded, remainders.to(self.device), out=self.empty(rows))
            inexact = (kept != masters).nonzero().flatten()
            positions.append(inexact + span.start)
            values.append(masters[inexact])
        self._loaded = (torch.cat(positions), torch.cat(values)) if any(map(len, positions)) else None

    def _stretches(self, *flats: Tensor) -> Iterator[tuple[Tensor, ...]]:
        length = _CPU_STRETCH if self.device.type == "cpu" else _STRETCH
        if flats[0].numel() <= length:
            return iter([flats])
        return zip(*(flat.split(length) for flat in flats), strict=True)


def select(tensors: Sequence[Tensor], rows: Rows) -> list[Tensor]:
    """Those rows of this rank's part of each tensor."""
    return [local(each) if rows is None else local(each)[rows] for each in tensors]
