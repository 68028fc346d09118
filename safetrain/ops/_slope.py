"""Gives a value a derivative that was computed apart from it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class _WithSlope(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, x: Tensor, slope: Tensor, factor: Tensor | None) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        slope, factor = ctx.saved_tensors
        return None, (grad if factor is None else grad * factor) * slope, None, None


def with_slope(value: Tensor, x: Tensor, slope: Tensor, factor: Tensor | None = None) -> Tensor:
    """`value`, with `slope` as its derivative in `x`.

    Differentiating `scale * f(x / scale)` multiplies the gradient by `scale` before dividing it again, which
    overflows or underflows for the very inputs that needed the scale. This skips both steps.

    `slope` has the shape of `x`, and `value` broadcasts to it. Higher derivatives come from the graph of `slope`.
    A `factor` of the shape of `value` multiplies the slope, without a pass over it.
    """
    function: Any = _WithSlope  # torch leaves `apply` unannotated.
    result: Tensor = function.apply(value.detach(), x, slope.expand_as(x), factor)
    return result
