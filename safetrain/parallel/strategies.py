"""How a model is spread over processes, and what that asks of forward and backward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private
from ..errors import ConfigurationError
from ..state.modules import LossCall, wrappers
from .ranks import ALONE, Ranks

_SHARDING_CLASSES = {"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine", "DTensor"}


class Strategy:
    """A model that one process trains alone. `others` are further models that its loss runs."""

    ranks = ALONE

    def __init__(self, model: nn.Module, others: Sequence[nn.Module]) -> None:
        self.model = model
        self._other_ddps = [ddp for other in others if (ddp := ddp_of(other)) is not None]

    def differentiated(self, weights: list[Tensor]) -> list[Tensor]:
        """The tensors that backward must reach, given the optimizers' weights."""
        return weights

    def averaging(self, on: bool) -> contextlib.AbstractContextManager[None]:
        """Spans a micro-batch. With `on`, its backward averages the gradients over the ranks."""
        return _without_sync(self._other_ddps) if self._other_ddps else contextlib.nullcontext()

    def loss_of(self, compute: Callable[[nn.Module], Tensor]) -> Tensor:
        """Call `compute` with the model that a loss function is to see."""
        return compute(self.model)

    def weightless(self, loss: Tensor) -> Tensor:
        """A loss whose backward adds nothing to any gradient, not even 0 times NaN."""
        return loss.detach()

    @property
    def trials_need_closing(self) -> bool:
        """Whether passes that were not averaged must be followed by one that is."""
        return False


class Replicated(Strategy):
    """A model in DistributedDataParallel: every rank holds all of it."""

    def __init__(self, model: nn.Module, others: Sequence[nn.Module], ddp: DistributedDataParallel) -> None:
        super().__init__(model, others)
        self.ddp, self.ranks = ddp, Ranks(ddp.process_group, next(ddp.parameters()).device)
        self._awaited: list[Tensor] = []

    def differentiated(self, weights: list[Tensor]) -> list[Tensor]:
        # DDP waits for the gradient of every trainable parameter, optimized or not.
        self._awaited = [weight for weight in self.ddp.parameters() if weight.requires_grad]
        return list(dict.fromkeys([*weights, *self._awaited]))

    def averaging(self, on: bool) -> contextlib.AbstractContextManager[None]:
        return super().averaging(on) if on else _without_sync([*self._other_ddps, self.ddp])

    def loss_of(self, compute: Callable[[nn.Module], Tensor]) -> Tensor:
        # A rank joins the averaging only if backward reaches its weights, which a constant loss does not.
        if isinstance(self.ddp.module, LossCall):
            loss: Tensor = self.ddp(lambda model: self._reaching_the_weights(compute(model)))
            return loss
        calls: list[None] = []
        with self.ddp.register_forward_hook(lambda *_: calls.append(None)):
            loss = compute(self.model)
        if loss.grad_fn is None:
            loss = self._reaching_the_weights(loss)
            torch_private.expect_backward_from(self.ddp, loss, forward_ran=bool(calls))
        return loss

    def _reaching_the_weights(self, loss: Tensor) -> Tensor:
        # One weight is enough where DDP looks for the unused ones.
        tied = self._awaited if loss.grad_fn is None else self._awaited[:1] if self.ddp.find_unused_parameters else []
        return _tie(loss, True, *tied) if tied else loss

    def weightless(self, loss: Tensor) -> Tensor:
        return _tie(loss, False)

    @property
    def trials_need_closing(self) -> bool:
        # Until its next averaged pass, DDP remembers which weights were used, and expects their gradients.
        return bool(self.ddp.find_unused_parameters)


class _Tie(torch.autograd.Function):
    """Leads backward from the loss to other tensors, and hands them no gradient. Nor the loss, unless it `counts`."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, counts: bool, *tied: Tensor) -> Tensor:
        ctx.counts, ctx.others = counts, 1 + len(tied)
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradient if ctx.counts else None, *[None] * ctx.others


_tie: Callable[..., Tensor] = _Tie.apply


def strategy_for(models: Sequence[nn.Module]) -> Strategy:
    """The strategy of the first model."""
    for model in models:
        refuse_unsupported(model)
    ddp = ddp_of(models[0])
    return Strategy(models[0], models[1:]) if ddp is None else Replicated(models[0], models[1:], ddp)


def ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    return next((each for each in wrappers(model) if isinstance(each, DistributedDataParallel)), None)


@contextlib.contextmanager
def _without_sync(ddps: Sequence[DistributedDataParallel]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for ddp in ddps:
            stack.enter_context(ddp.no_sync())
        yield


def refuse_unsupported(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"Expected a model and got a {type(model).__name__}. Pass a torch.nn.Module.")
    classes = {base.__name__ for part in (*model.modules(), *model.parameters()) for base in type(part).__mro__}
    if sharding := classes & _SHARDING_CLASSES:
        raise ConfigurationError(
            f"This model is sharded ({min(sharding)}), which safetrain does not support yet. "
            "Use DistributedDataParallel instead of FSDP or DeepSpeed."
        )
    if any(isinstance(part, nn.DataParallel) and len(part.device_ids) > 1 for part in model.modules()):
        raise ConfigurationError(
            "nn.DataParallel runs copies of the model in threads, where a step can be neither traced nor mended. "
            "Use DistributedDataParallel, with one process for each GPU."
        )
    if (ddp := ddp_of(model)) is not None and ddp.static_graph:
        raise ConfigurationError(
            "DDP with static_graph=True cannot replay a step, and lets ranks drift apart under a gradient penalty. "
            "Use static_graph=False."
        )
