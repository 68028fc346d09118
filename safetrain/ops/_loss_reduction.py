"""The `reduction` argument that all losses share."""

from __future__ import annotations

from torch import Tensor

from ._reductions import divided_sum, resolve_dims


def reduce_loss(losses: Tensor, reduction: str, total_weight: Tensor | None = None) -> Tensor:
    """Apply `reduction`. A mean divides by `total_weight` if it is given, and the mean of nothing is 0."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction == "mean":
        divisor = losses.numel() if total_weight is None else total_weight.to(losses.dtype)
        return divided_sum(losses, resolve_dims(losses, None), divisor).reshape(())
    raise ValueError(f"{reduction!r} is not a valid value for reduction. Use 'mean', 'sum' or 'none'.")


def resolve_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The reduction that is meant. torch's two older flags win if either is given."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"
