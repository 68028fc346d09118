"""A few elements of many tensors, brought from the device in one read, and the arithmetic of their rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ...precision.autocasting import NAMES
from ...state.tensors import is_dense

Values = NDArray[np.float64]

SAMPLE_SIZE = 512
"""Enough to meet a fault that touches 1% of the elements."""
GOLDEN = (math.sqrt(5) - 1) / 2
ROUND_BITS = 4
"""Numbers such as 0.75 and 1,024 need so few significant bits that they were not rounded, but meant."""


@dataclass(eq=False)
class Sample:
    """Some elements of a tensor. `values` holds them once `ElementSampler.read` has run."""

    values: Values
    size: int
    """The number of elements in the whole tensor."""
    is_discrete: bool


class ElementSampler:
    """Takes samples without waiting for the device. Tensors of one shape are sampled at the same places."""

    def __init__(self) -> None:
        self._places: dict[tuple[Any, ...], tuple[Tensor, ...]] = {}
        self._unread: list[tuple[Sample, Tensor]] = []

    def take(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Sample:
        """Sample a tensor, broadcast to `shape`."""
        whole = tensor.detach() if shape is None else tensor.detach().expand(shape)
        sample = Sample(np.zeros(0), whole.numel(), is_discrete=not whole.is_floating_point())
        taken = whole.clone() if sample.size <= SAMPLE_SIZE else whole[self._places_in(whole)]
        self._unread.append((sample, taken.reshape(-1)))
        return sample

    def _places_in(self, tensor: Tensor) -> tuple[Tensor, ...]:
        key = (tensor.shape, tensor.device)
        if key not in self._places:
            # Strides of the golden ratio spread evenly over every dimension, and draw no random number.
            size = tensor.numel()
            stride = round(size * GOLDEN)
            while math.gcd(size, stride) != 1:
                stride += 1
            flat = torch.arange(0, SAMPLE_SIZE * stride, stride, device=tensor.device)
            places = []
            for length in reversed(tensor.shape):
                places.append(flat % length)
                flat = flat // length
            self._places[key] = tuple(reversed(places))
        return self._places[key]

    def read(self) -> None:
        """Fill in the samples, with one read for each device."""
        groups: dict[torch.device, dict[torch.dtype, list[tuple[Sample, Tensor]]]] = {}
        for pair in self._unread:
            groups.setdefault(pair[1].device, {}).setdefault(pair[1].dtype, []).append(pair)
        self._unread = []
        for by_dtype in groups.values():
            joined = torch.cat([torch.cat([taken for _, taken in pairs]).float() for pairs in by_dtype.values()])
            values = joined.cpu().numpy().astype(np.float64)
            for sample, taken in (pair for pairs in by_dtype.values() for pair in pairs):
                sample.values = values[: taken.numel()]
                values = values[taken.numel() :]


class Marked(Tensor):
    """An ordinary tensor whose class was changed, to see what is done with it."""


def has_own_memory(value: Any) -> bool:
    """Whether this is an ordinary tensor, whose storage holds its values."""
    if type(value) not in (Tensor, nn.Parameter) and not isinstance(value, Marked):
        return False
    if torch.func.debug_unwrap(value, recurse=False) is not value:  # A wrapper of vmap's or grad's.
        return False
    return is_dense(value)


def is_plain(value: Any) -> bool:
    """Whether it also has real numbers to look at."""
    return has_own_memory(value) and value.numel() > 0 and not value.is_complex()


def read_together(tensors: Sequence[Tensor]) -> list[Any]:
    """The values of tensors of one shape, on any devices, in one read."""
    return torch.stack([each.to(tensors[0].device) for each in tensors]).tolist() if tensors else []


def view_of(tensor: Tensor) -> tuple[Any, ...]:
    """Which part of its storage a tensor is."""
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def spacing(values: Values | float, half: torch.dtype) -> Values:
    """How far apart the numbers of `half` are, near each value."""
    limits = torch.finfo(half)
    return np.asarray(limits.eps * 2.0 ** np.floor(np.log2(np.maximum(np.abs(values), limits.tiny))))


def apart(near: float, half: torch.dtype) -> str:
    """The spacing, in words."""
    shown = f"{near:,.0f}" if 1000 <= abs(near) < 1e15 else f"{near:.3g}"
    return f"near {shown}, {NAMES[half]}'s values are {float(spacing(near, half)):.3g} apart"


def largest_whole(half: torch.dtype) -> float:
    """`half` holds every whole number up to this one."""
    return 2 / torch.finfo(half).eps


def are_whole(values: Values) -> bool:
    return bool(np.all(values == np.round(values)))


def rounded(values: Values, half: torch.dtype) -> Values:
    step = spacing(values, half)
    return np.asarray(np.round(values / step) * step)


def rms(values: Values) -> float:
    return math.sqrt(np.vdot(values, values) / values.size) if values.size else 0.0


def typical(values: Values) -> float:
    return float(np.median(np.abs(values)))


def ratio(part: float, whole: float) -> float:
    """`part / whole`, where nothing of nothing is 0."""
    if whole:
        return part / whole
    return math.inf if part else 0.0
