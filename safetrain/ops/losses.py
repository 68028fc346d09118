"""Regression, classification and segmentation losses. All are fp32 or wider, and the mean of nothing is 0."""

from __future__ import annotations

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from ._dtypes import require_floating, widen
from ._loss_reduction import reduce_loss, resolve_reduction
from ._reductions import Dim, binary_scale, nonzero, peak, resolve_dims
from ._slope import with_slope

# The two limits inside torch's binary_cross_entropy.
_LOG_FLOOR = -100.0
_VARIANCE_FLOOR = 1e-12


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`F.mse_loss`, finite whenever the true result fits fp32.

    >>> mse_loss(torch.tensor([300.0]).half(), torch.tensor([0.0]).half())
    tensor(90000.)
    """
    reduction = resolve_reduction(size_average, reduce, reduction)
    if input.shape != target.shape:
        warnings.warn(
            f"mse_loss is broadcasting an input of shape {tuple(input.shape)} against a target of shape "
            f"{tuple(target.shape)}, which is rarely meant. Give them the same shape.",
            stacklevel=2,
        )
    error = widen(input) - widen(target)
    if weight is None:
        return _mean_square(error) if reduction == "mean" else reduce_loss(error.square(), reduction)
    _require_same_shape("mse_loss", input, weight, "weight")
    weight = widen(weight)
    if reduction == "mean":  # Weighted first, so that no term is larger than the result.
        return (error * (weight / nonzero(weight.sum())) * error).sum()
    return reduce_loss(error * weight * error, reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy`. It is 0, with gradient 0, if every target is ignored or has weight 0.

    >>> cross_entropy(torch.zeros(2, 3), torch.tensor([-100, -100]))
    tensor(0.)
    """
    require_floating("cross_entropy", input)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0.0 and 1.0, got {label_smoothing}.")
    reduction = resolve_reduction(size_average, reduce, reduction)
    logits = widen(input)
    weight = None if weight is None else weight.to(logits.dtype)
    if target.is_floating_point() and target.shape == input.shape:
        if ignore_index >= 0:
            raise ValueError("ignore_index does not apply to class probabilities. Pass class indices, or drop it.")
        return reduce_loss(_soft_cross_entropy(logits, widen(target), weight, label_smoothing), reduction)
    losses = F.cross_entropy(
        logits, target, weight, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    indices = target.long().flatten()
    counted = indices != ignore_index
    shares = counted if weight is None else weight[indices * counted] * counted
    return reduce_loss(losses, reduction, shares.sum())


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`F.binary_cross_entropy_with_logits`, accurate for confident logits too.

    >>> binary_cross_entropy_with_logits(torch.tensor([-30.0]), torch.tensor([0.0]))
    tensor(9.3576e-14)
    """
    _require_same_shape("binary_cross_entropy_with_logits", input, target)
    losses = _logistic_loss(widen(input), widen(target), pos_weight)
    return reduce_loss(_weighted(losses, weight), resolve_reduction(size_average, reduce, reduction))


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`F.binary_cross_entropy`, also under autocast. A probability of exactly 0 or 1 gets gradient 0.

    A probability or target outside [0, 1] gives NaN, as raising would take a read from the device.

    >>> binary_cross_entropy(torch.tensor([0.0]), torch.tensor([1.0]))
    tensor(100.)
    """
    _require_same_shape("binary_cross_entropy", input, target)
    p = widen(input)
    t = widen(target)
    variance = p * (1 - p)
    steepness = (variance != 0) / variance.clamp(min=_VARIANCE_FLOOR)
    log_p = with_slope(torch.where(p == 0, _LOG_FLOOR, nonzero(p).log()).clamp(min=_LOG_FLOOR), p, (1 - p) * steepness)
    log_q = with_slope(torch.where(p == 1, _LOG_FLOOR, torch.log1p(-p * (p != 1))), p, -p * steepness)
    losses = torch.where((t < 0) | (t > 1), math.nan, -t * log_p - (1 - t) * log_q)
    return reduce_loss(_weighted(losses, weight), resolve_reduction(size_average, reduce, reduction))


def focal_loss(
    input: Tensor, target: Tensor, alpha: float | None = 0.25, gamma: float = 2.0, reduction: str = "mean"
) -> Tensor:
    """Sigmoid focal loss from logits, with a finite gradient for every `gamma >= 0`.

    `alpha` weighs the positives and `1 - alpha` the negatives. None, or a negative number, weighs neither.

    >>> logit = torch.tensor([200.0], requires_grad=True)
    >>> torch.autograd.grad(focal_loss(logit, torch.ones(1), gamma=0.5), logit)[0].isfinite()
    tensor([True])
    """
    _require_same_shape("focal_loss", input, target)
    if not gamma >= 0 or (alpha is not None and not alpha <= 1):
        raise ValueError(f"focal_loss needs gamma >= 0 and alpha <= 1, got gamma={gamma} and alpha={alpha}.")
    x = widen(input)
    t = widen(target)
    # 1 - p_t without the subtraction. Where it meets the floor, the loss has underflowed anyway.
    miss = (t * torch.sigmoid(-x) + (1 - t) * torch.sigmoid(x)).clamp(min=torch.finfo(x.dtype).tiny)
    # The derivative of `pow` would form miss ** (gamma - 1), which overflows for gamma < 1.
    losses = _logistic_loss(x, t) * (gamma * miss.log()).exp()
    if alpha is not None and alpha >= 0:
        losses = losses * (alpha * t + (1 - alpha) * (1 - t))
    return reduce_loss(losses, reduction)


def dice_loss(
    input: Tensor, target: Tensor, *, dim: Dim = None, smooth: float = 0.0, reduction: str = "mean"
) -> Tensor:
    """`1 - (2 sum(p t) + smooth) / (sum(p) + sum(t) + smooth)` for probabilities `p` and a target mask `t`.

    The sums run over `dim`, by default all dimensions but the first (all of a vector). An empty prediction of
    an empty target has loss 0 and gradient 0, so `smooth` is not needed to stay finite.

    >>> dice_loss(torch.tensor([[0.0, 0.0], [1.0, 1.0]]), torch.tensor([[0, 0], [1, 0]]), reduction="none")
    tensor([0.0000, 0.3333])
    """
    _require_same_shape("dice_loss", input, target)
    if not smooth >= 0:
        raise ValueError(f"dice_loss needs smooth >= 0, got {smooth}.")
    p = widen(input)
    t = widen(target)
    dims = resolve_dims(p, tuple(range(1, p.ndim)) if dim is None else dim)
    # A faint prediction of an empty target would otherwise have gradient Inf * 0.
    scale = binary_scale(torch.maximum(peak(p, dims), peak(t, dims)).clamp(min=smooth))
    smoothing = smooth / scale
    overlap = 2 * (p / scale * t).sum(dims, keepdim=True) + smoothing
    total = (p / scale + t / scale).sum(dims, keepdim=True) + smoothing
    return reduce_loss(((1 - overlap / nonzero(total)) * (total != 0)).squeeze(dims), reduction)


def _mean_square(error: Tensor) -> Tensor:
    share = 1 / max(error.numel(), 1)
    scale = binary_scale(peak(error, resolve_dims(error, None))).reshape(())
    value = (error.detach() / scale).square().sum() * share * scale * scale
    return with_slope(value, error, error * (2 * share))


def _soft_cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> Tensor:
    dim = 1 if logits.ndim > 1 else 0
    classes = logits.size(dim)
    target = target * (1 - smoothing) + smoothing / max(classes, 1)
    if weight is not None:
        if weight.shape != (classes,):
            raise ValueError(f"cross_entropy got a weight of shape {tuple(weight.shape)}. It needs ({classes},).")
        target = target * weight.reshape(classes, *[1] * (logits.ndim - dim - 1))
    log_p = logits.log_softmax(dim)
    # A class that both sides rule out adds nothing, where 0 * -inf would add NaN.
    return -(target * log_p.masked_fill((target == 0) & (log_p == -math.inf), 0)).sum(dim)


def _logistic_loss(x: Tensor, t: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    return -_weighted(t, pos_weight) * F.logsigmoid(x) - (1 - t) * F.logsigmoid(-x)


def _weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * widen(weight).expand_as(values)


def _require_same_shape(op: str, input: Tensor, other: Tensor, name: str = "target") -> None:
    if input.shape != other.shape:
        raise ValueError(
            f"{op} got an input of shape {tuple(input.shape)} and a {name} of shape {tuple(other.shape)}. "
            "Give them the same shape."
        )
