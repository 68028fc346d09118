"""One call of torch's fused Adam kernel, with its operands in the form that it needs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ._damage import as_real
from ._shards import local, on_any_rank, sharded_like
from ._slab import HALF, Slab, State

# What an oversized gradient becomes if its weight has no history. Adam's first step ignores the size.
_FIRST_GRADIENT = 1e-6


class AdamUpdate:
    """The parameters of a slab that have a gradient. Nothing is written to them or their state before `apply`."""

    def __init__(self, slab: Slab, group: Mapping[str, Any]) -> None:
        self.slab = slab
        self.group = group
        grads = [p.grad if p.grad is None else local(p.grad) for p in slab.params]
        self._active = [i for i, grad in enumerate(grads) if grad is not None]
        self.params = self._select(slab.params)
        self._views = {key: self._select(views) for key, views in slab.views.items()}
        self._dtype = slab.flat["exp_avg"].dtype
        # The kernel walks memory in order, so each operand needs the strides of the moments.
        self._strides = [view.stride() for view in self._views["exp_avg"]]
        self.grads: list[Tensor] = [
            grad if grad.dtype is self._dtype and grad.stride() == stride else _copy_like(view, grad)
            for grad, stride, view in zip(self._select(grads), self._strides, self._views["exp_avg"], strict=True)
        ]
        # The largest gradient whose square fits the second moment with room to spare.
        self._limit: float = torch.finfo(self._dtype).max ** 0.5 / 2

    def _select(self, items: list[Any]) -> list[Any]:
        return items if len(self._active) == len(items) else [items[i] for i in self._active]

    def unscale(self, scale: Tensor) -> None:
        """Divide the gradients by a GradScaler's scale."""
        torch._foreach_div_(self.grads, scale.to(self.grads[0].device).reshape(()))

    def probe(self) -> Tensor:
        """True, on the device, if a gradient may be non-finite or too large to square."""
        return ~(torch.stack(torch._foreach_norm(self.grads)).max() < self._limit)

    def non_finite(self) -> list[Tensor]:
        """The parameters whose gradient holds NaN or Inf."""
        spoiled = on_any_rank(~torch.stack([grad.isfinite().all() for grad in self.grads]), self.params).tolist()
        return [p for p, is_spoiled in zip(self.params, spoiled, strict=True) if is_spoiled]

    def clip(self) -> Iterator[tuple[Tensor, int]]:
        """Give oversized elements their weight's usual size, and yield each parameter and how many it had.

        Clamping them to the limit would not do: the second moment would take some 100,000 steps to forget it.
        """
        oversized = [as_real(grad).abs() > self._limit for grad in self.grads]
        for i, count in enumerate(torch.stack([mask.count_nonzero() for mask in oversized]).tolist()):
            if count:
                self.grads[i] = _copy_like(self._views["exp_avg"][i], self.grads[i])
                grad = as_real(self.grads[i])
                grad.copy_(torch.where(oversized[i], grad.sign() * self._usual_size(i), grad))
                yield self.params[i], count

    def _usual_size(self, i: int) -> Tensor:
        correction = 1 - float(self.group["betas"][1]) ** self._views["step"][i].clamp(min=1)
        size: Tensor = (as_real(self._views["exp_avg_sq"][i]) / correction).sqrt()
        return size.clamp(max(_FIRST_GRADIENT, self.group["eps"]), self._limit)

    def apply(self) -> None:
        """Take the step."""
        parts = list(map(local, self.params))
        weights = self._weights(parts)
        if len(self.params) == len(self.slab.params):
            self.slab.flat["step"].add_(1)
        else:
            torch._foreach_add_(self._views["step"], 1)
        self._run_kernel(weights)
        staged = [(p, weight) for p, weight in zip(parts, weights, strict=True) if weight is not p]
        for dtype in {p.dtype for p, _ in staged}:  # Older CUDA kernels take all targets for the dtype of the first.
            alike = [(p, weight) for p, weight in staged if p.dtype is dtype]
            torch._foreach_copy_([p for p, _ in alike], [weight for _, weight in alike])
        self.slab.note_update()

    def _weights(self, parts: list[Tensor]) -> list[Tensor]:
        rows = zip(parts, self._strides, self._select(self.slab.states), strict=True)
        return [
            p if p.dtype is self._dtype and p.stride() == stride and "master" not in state else _stage(p, state)
            for p, stride, state in rows
        ]

    def _run_kernel(self, weights: list[Tensor]) -> None:
        group = self.group
        views = self._views
        operands = [weights, self.grads, views["exp_avg"], views["exp_avg_sq"], views.get("max_exp_avg_sq", [])]
        if self._dtype.is_complex:
            operands = [[as_real(tensor) for tensor in tensors] for tensors in operands]
        lr = group["lr"]
        if isinstance(lr, Tensor) and lr.device.type != "cpu":
            lr = lr.to(weights[0].device)
        kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        kernel(
            *operands,
            views["step"],
            lr=lr,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )


def _stage(p: Tensor, state: State) -> Tensor:
    """The tensor that the kernel updates in place of `p`: its fp32 master, or a dense copy."""
    weight = _copy_like(local(state["exp_avg"]), p)
    master = state.pop("master", None)
    if p.dtype not in HALF:
        return weight
    if master is not None:
        # Where the master no longer rounds to the weight, somebody has set the weight, and that wins.
        master = local(master).to(weight)
        torch.where(master.to(p.dtype) == p, master, weight, out=weight)
    state["master"] = sharded_like(state["exp_avg"], weight)
    return weight


def _copy_like(model: Tensor, values: Tensor) -> Tensor:
    return torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device=model.device).copy_(values)
