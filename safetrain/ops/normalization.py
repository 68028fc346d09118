"""Instance, adaptive instance and RMS normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._dtypes import narrow, require_floating, widen
from ._reductions import Dims, divided_sum, nonzero, offset_and_spread, peak
from .statistics import Moments


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.instance_norm`, in the input's dtype. A flat channel, or one of one element, gives exactly `bias`.

    >>> instance_norm(torch.tensor([[[-3e38, 3e38], [7.0, 7.0]]]))
    tensor([[[-1.,  1.],
             [ 0.,  0.]]])
    """
    _check_feature_map("instance_norm", input, eps)
    _check_channels(input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    x = widen(input)
    weight = x.new_ones(x.size(1)) if weight is None else weight.to(x.dtype)
    bias = x.new_zeros(x.size(1)) if bias is None else bias.to(x.dtype)
    if use_input_stats:
        _track(x.detach(), running_mean, running_var, momentum)
        return _standardize(x, weight, bias, eps).to(input.dtype)
    if running_mean is None or running_var is None:
        raise ValueError("instance_norm with use_input_stats=False needs running_mean and running_var. Pass both.")
    variance = running_var.to(x.dtype) + eps
    gain = weight * nonzero(variance).rsqrt() * (variance != 0)
    # Halved, because the difference of two finite numbers can overflow.
    centred = x / 2 - _per_channel(running_mean.to(x.dtype), x) / 2
    return (centred * _per_channel(2 * gain, x) + _per_channel(bias, x)).to(input.dtype)


def adaptive_instance_norm(input: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-5) -> Tensor:
    """`instance_norm(input) * scale + shift` with a scale and shift for each sample, rounded once.

    `scale` and `shift` have shape (N, C) or (C,), or as many dimensions as `input` and broadcast to it.
    To take them from a style map, use `shift, scale = mean_std(style, dim=(2, 3))`.

    >>> adaptive_instance_norm(torch.tensor([[[0.0, 8.0]]]), torch.tensor([[2.0]]), torch.tensor([[10.0]]))
    tensor([[[ 8.0000, 12.0000]]])
    """
    _check_feature_map("adaptive_instance_norm", input, eps)
    normed = instance_norm(widen(input), eps=eps)
    return (normed * _per_instance("scale", scale, input) + _per_instance("shift", shift, input)).to(input.dtype)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`F.rms_norm`. With `eps=0`, a zero vector stays 0 and has derivatives 0.

    >>> rms_norm(torch.tensor([3e30, -3e30]), [2])
    tensor([ 1., -1.])
    """
    require_floating("rms_norm", input)
    dims = _trailing_dims(input, tuple(normalized_shape), weight)
    x = widen(input)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    _check_eps("rms_norm", eps)
    size = peak(x, dims)
    scale = nonzero(size.clamp(min=math.sqrt(eps)))
    scaled = x / scale
    power = scaled.square().mean(dims, keepdim=True) + (torch.full_like(scale, math.sqrt(eps)) / scale).square()
    normed = scaled * (nonzero(power).rsqrt() * (power != 0))
    return narrow(normed if weight is None else normed * weight, input.dtype)


def _standardize(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Shift and shrink each channel into the range that torch's fused kernel handles, and run that."""
    if x.numel() == 0:
        return x * _per_channel(weight, x) + _per_channel(bias, x)
    x = x.contiguous()
    offset, spread = offset_and_spread(x, _spatial_dims(x))
    # The kernel takes one eps for all channels. So a channel shrinks only once its spread is this many times
    # sqrt(eps), where eps is lost in rounding both before and after.
    ratio = 2.0**48 if x.dtype == torch.float64 else 2.0**28
    kernel_eps = max(eps, ratio**-2)
    scale = (spread / (ratio * math.sqrt(kernel_eps))).clamp(min=math.sqrt(eps / kernel_eps))
    scaled = (x - offset).div_(nonzero(scale))
    if eps == 0 or x.shape[2:].numel() == 1:
        scaled = scaled * (spread != 0)
    # One group for each channel is instance norm, and on a CPU only this kernel's statistics are vectorised.
    return torch.group_norm(scaled, x.size(1), weight, bias, kernel_eps)


def _track(x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float) -> None:
    if (running_mean is None) != (running_var is None):
        raise ValueError("instance_norm got only one of running_mean and running_var. Pass both or neither.")
    if running_mean is None or running_var is None or x.numel() == 0:
        return
    moments = Moments(x, _spatial_dims(x), correction=1)
    for running, current in ((running_mean, moments.mean()), (running_var, moments.var())):
        average = divided_sum(current, (0,), x.size(0)).flatten()
        running.detach().copy_(widen(running.detach()) * (1 - momentum) + average * momentum)


def _spatial_dims(x: Tensor) -> Dims:
    return tuple(range(2, x.ndim))


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(*values.shape, *[1] * (x.ndim - 2))


def _per_instance(name: str, values: Tensor, x: Tensor) -> Tensor:
    shaped = _per_channel(values, x) if values.ndim <= 2 else values
    sizes = zip(reversed(shaped.shape), reversed(x.shape), strict=False)
    if (values.ndim > 2 and values.ndim != x.ndim) or any(mine != 1 and mine != theirs for mine, theirs in sizes):
        raise ValueError(
            f"adaptive_instance_norm got a {name} of shape {tuple(values.shape)} for an input of shape "
            f"{tuple(x.shape)}. Give it shape {tuple(x.shape[:2])}."
        )
    return widen(shaped)


def _trailing_dims(x: Tensor, shape: tuple[int, ...], weight: Tensor | None) -> Dims:
    if not shape or tuple(x.shape[-len(shape) :]) != shape:
        raise ValueError(f"rms_norm got normalized_shape {shape}. It must be the end of the shape {tuple(x.shape)}.")
    if weight is not None and tuple(weight.shape) != shape:
        raise ValueError(f"rms_norm got a weight of shape {tuple(weight.shape)}. Give it shape {shape}.")
    return tuple(range(-len(shape), 0))


def _check_feature_map(op: str, x: Tensor, eps: float) -> None:
    require_floating(op, x)
    _check_eps(op, eps)
    if x.ndim < 3:
        raise ValueError(f"{op} got shape {tuple(x.shape)}. It needs (N, C, ...) with a spatial dimension or more.")


def _check_channels(x: Tensor, **vectors: Tensor | None) -> None:
    for name, vector in vectors.items():
        if vector is not None and vector.shape != (x.size(1),):
            raise ValueError(f"instance_norm got {name} of shape {tuple(vector.shape)}. It needs ({x.size(1)},).")


def _check_eps(op: str, eps: float) -> None:
    if not eps >= 0:
        raise ValueError(f"{op} needs eps >= 0, got {eps}. Leave it out for torch's default.")
