"""Mean, variance and standard deviation over the whole range of a dtype."""

from __future__ import annotations

from torch import Tensor

from ._dtypes import narrow, require_floating, widen
from ._reductions import Dim, binary_scale, count, drop, nonzero, offset_and_spread, resolve_dims
from ._slope import with_slope


class Moments:
    """The first two moments of `x`, computed on a copy that is shifted and scaled to about 1."""

    def __init__(self, x: Tensor, dim: Dim, correction: float) -> None:
        self.x = widen(x)
        self.dims = resolve_dims(x, dim)
        self.count = count(x, self.dims)
        # With no degree of freedom left, as for one element, the variance is 0.
        self.per_degree = 1 / (self.count - correction) if self.count > correction else 0.0
        self.offset, spread = offset_and_spread(self.x, self.dims)
        self.scale = binary_scale(spread)
        scaled = (self.x - self.offset).div_(self.scale)
        self.centre = scaled.sum(self.dims, keepdim=True) / max(self.count, 1)
        self.deviations = scaled.sub_(self.centre)
        self.scaled_var = self.deviations.square().sum(self.dims, keepdim=True) * self.per_degree

    def mean(self) -> Tensor:
        slope = self.x.new_full((), 1 / max(self.count, 1))
        return with_slope(self.offset + self.centre * self.scale, self.x, slope)

    def var(self) -> Tensor:
        slope = self.deviations * (2 * self.per_degree) * self.scale
        return with_slope(self.scaled_var * self.scale * self.scale, self.x, slope)

    def std(self) -> Tensor:
        factor = nonzero(self.scaled_var).rsqrt() * self.per_degree * (self.scaled_var != 0)
        return with_slope(self.scaled_var.detach().sqrt() * self.scale, self.x, self.deviations, factor)


def var(
    input: Tensor,
    dim: Dim = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """`torch.var` in fp32 or wider. It is 0 for one element or none.

    >>> import torch
    >>> var(torch.tensor([-300.0, 300.0], dtype=torch.float16))
    tensor(180000.)
    """
    moments = _moments("var", input, dim, unbiased, correction)
    return drop(moments.var(), moments.dims, keepdim)


def std(
    input: Tensor,
    dim: Dim = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """`torch.std`. It is 0, with derivatives 0, for flat input, one element or none. It needs no eps.

    >>> import torch
    >>> std(torch.tensor([[1.0], [2.0]]), dim=1)
    tensor([0., 0.])
    """
    moments = _moments("std", input, dim, unbiased, correction)
    return narrow(drop(moments.std(), moments.dims, keepdim), input.dtype)


def mean_std(
    input: Tensor,
    dim: Dim = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean and `std`, in that order, with the arguments of `torch.std_mean`. The mean of nothing is 0.

    >>> import torch
    >>> mean_std(torch.tensor([1.0, 2.0, 3.0]))
    (tensor(2.), tensor(1.))
    """
    moments = _moments("mean_std", input, dim, unbiased, correction)
    mean = drop(moments.mean(), moments.dims, keepdim)
    deviation = drop(moments.std(), moments.dims, keepdim)
    return narrow(mean, input.dtype), narrow(deviation, input.dtype)


def _moments(op: str, x: Tensor, dim: Dim, unbiased: bool | None, correction: float | None) -> Moments:
    require_floating(op, x)
    if isinstance(dim, bool):  # torch's older form, std(input, unbiased)
        unbiased = dim
        dim = None
    if unbiased is not None and correction is not None:
        raise TypeError(f"{op} got both `unbiased` and `correction`. Pass only `correction`.")
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    return Moments(x, dim, correction)
