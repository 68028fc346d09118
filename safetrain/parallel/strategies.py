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
from ..precision.autocasting import NOTHING
from ..state.model_index import ModelIndex
from ..state.modules import LossCall, sharded_units, unwrap, wrappers
from ..state.observer import Observer
from ..state.shards import mesh_of
from .own_gradients import OwnGradients
from .ranks import ALONE, Ranks

# By class name, so that none of them need be imported.
_UNSUPPORTED = {
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel)",
    "DeepSpeedEngine": "DeepSpeed",
    "_PipelineStageBase": "pipeline parallelism",
    "_PipelineSchedule": "pipeline parallelism",
    "Pipe": "pipeline parallelism",
    "PipelineModule": "pipeline parallelism",
}
_INSTEAD = "Shard it with torch.distributed.fsdp.fully_shard (FSDP2) alone, or use DistributedDataParallel."
# Ranks that meet the same error do so within one pass of each other. A lone error is raised this much later.
_SECONDS_TO_RAISE_TOO = 10.0


class Strategy:
    """A model that one process trains alone. `others` are further models that its loss runs."""

    ranks = ALONE
    precision: str | None = None
    """The half precision in which the strategy itself hands weights to forward, if it does."""
    shards = ALONE
    """The ranks that hold one copy of the model between them, this one included."""
    replicas = ALONE
    """The ranks that hold the same weights, or parts of weights, as this one."""
    differentiates_in_part = True
    """Whether `backward(inputs=weights)` works."""
    trials_are_averaged = False
    """Whether every pass mixes the ranks' gradients."""
    needs_lockstep = False
    """Whether forward makes collectives, so that every rank must run each micro-batch to its end."""

    def __init__(self, model: nn.Module, others: Sequence[nn.Module]) -> None:
        self.model = model
        self._others = others
        self._other_ddps = [ddp for other in others if (ddp := ddp_of(other)) is not None]

    def refresh(self) -> None:
        """Follow changes to the model's modules and weights."""

    def differentiated(self, weights: list[Tensor]) -> list[Tensor]:
        """The tensors that backward must reach, given the optimizers' weights."""
        return weights

    def leaves(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tensors that stand for `weights` in the graph of a loss."""
        return weights

    def other_weights(self) -> list[Tensor]:
        """The other models' tensors in which a backward of the whole graph leaves gradients."""
        return [weight for other in self._others for weight in other.parameters()]

    def settle(self) -> None:
        """Make the modules hold the weights that the optimizers know, whatever was run last."""

    def discard_pass(self) -> None:
        """Forget what a pass left behind, apart from the weights' gradients. It may have ended in an error."""

    def before_forward(self) -> None:
        """Called as each micro-batch begins."""

    def before_backward(self) -> None:
        """Called once its loss is there."""

    @property
    def can_stand_in(self) -> bool:
        """Whether this rank can give up the running micro-batch without leaving the others waiting."""
        return False

    def stand_in(self) -> None:
        """Make the collectives that the running micro-batch owes, and add no gradient."""

    def forget_trials(self) -> None:
        """The next pass may reach fewer weights than the trials did. Every rank must call it."""

    def regroup(self) -> bool:
        """After an error in a pass that is no trial: whether every rank is free to run another."""
        # A rank that did not raise is waiting in a collective of this pass, and cannot be called back.
        return self.ranks.all_arrive_within(_SECONDS_TO_RAISE_TOO, "a pass raised")

    def trying(self) -> contextlib.AbstractContextManager[None]:
        """Spans a trial, which may raise on one rank without leaving the others waiting."""
        return contextlib.nullcontext()

    def own_gradients(self, model_index: ModelIndex, observer: Observer) -> OwnGradients:
        """What must run beside `observer` in a trial, to know this rank's own gradients afterwards."""
        return OwnGradients(model_index)

    def whole_state(self, model: nn.Module, *, rank: int) -> dict[str, Any]:
        """The plain state dict of one of the models, at least on `rank`. Every rank must call it."""
        return unwrap(model).state_dict()

    def averaging(self, on: bool) -> contextlib.AbstractContextManager[None]:
        """Spans a micro-batch. With `on`, its backward averages the gradients over the ranks."""
        return _without_sync(self._other_ddps) if self._other_ddps else NOTHING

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
        torch_private.require_ddp(ddp)
        self.ddp = ddp
        self.ranks = Ranks(ddp.process_group, next(ddp.parameters()).device)
        self.replicas = self.ranks
        self._awaited: list[Tensor] = []
        # Any other collective in forward shows in the group's count.
        self.needs_lockstep = any(isinstance(module, nn.SyncBatchNorm) for module in ddp.modules())
        self._forward: torch_private.DdpForward | None = None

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
        tied = self._awaited
        if loss.grad_fn is not None:
            # One weight is enough where DDP looks for the unused ones.
            tied = tied[:1] if self.ddp.find_unused_parameters else []
        return _tie(loss, True, *tied) if tied else loss

    def before_forward(self) -> None:
        self._forward = torch_private.DdpForward(self.ddp)

    def before_backward(self) -> None:
        if self._forward is not None:
            self.needs_lockstep |= self._forward.made_other_collectives()
        self._forward = None

    @property
    def can_stand_in(self) -> bool:
        # Lightning's manual optimization steps inside DDP's forward, and arms the reducer by itself.
        is_inside_ddp = torch_private.running_ddp() is self.ddp
        return self.ranks.size > 1 and self._forward is not None and not (self.needs_lockstep or is_inside_ddp)

    @torch.enable_grad()
    def stand_in(self) -> None:
        assert self._forward is not None
        loss = self._reaching_the_weights(self._awaited[0].new_zeros(()))
        self._forward.finish_with(loss)
        self._forward = None
        loss.backward()

    def forget_trials(self) -> None:
        if self.trials_need_closing:
            torch_private.forget_unfinished_pass(self.ddp)

    def trying(self) -> contextlib.AbstractContextManager[None]:
        # A rank may raise before it calls the model, or have no micro-batch to run.
        torch_private.leave_forward_no_collective(self.ddp)
        return NOTHING

    def regroup(self) -> bool:
        if not super().regroup():
            return False
        torch_private.forget_unfinished_pass(self.ddp)
        return True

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
        ctx.counts = counts
        ctx.others = 1 + len(tied)
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradient if ctx.counts else None, *[None] * ctx.others


_tie: Callable[..., Tensor] = _Tie.apply


def ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    """The DDP among the model's wrappers, if there is one."""
    return next((each for each in wrappers(model) if isinstance(each, DistributedDataParallel)), None)


@contextlib.contextmanager
def _without_sync(ddps: Sequence[DistributedDataParallel]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for ddp in ddps:
            stack.enter_context(ddp.no_sync())
        yield


def refuse_step_inside_ddp(model: nn.Module, weights: Sequence[Tensor]) -> None:
    """Lightning runs `training_step` as DDP's forward, where a backward of ours would be averaged by nobody."""
    ddp = torch_private.running_ddp()
    if ddp is None or ddp is ddp_of(model) or ddp.process_group.size() == 1:
        return
    if not set(ddp.parameters()).isdisjoint(weights):
        raise ConfigurationError(
            "This Guard steps inside the forward pass of a DistributedDataParallel that holds its weights, as in "
            "Lightning's training_step. Its gradients would not be averaged, and the ranks would drift apart. In "
            "Lightning, drop the Guard, call safetrain.protect(trainer), and step with optimizer.step(closure=...)."
        )


def refuse_unsupported(model: nn.Module) -> None:
    """Raise ConfigurationError unless a step of `model` can be checked and replayed."""
    parts = list(model.modules()) if isinstance(model, nn.Module) else [model]
    bases = {base for kind in set(map(type, parts)) for base in kind.__mro__}
    # Users have modules named Pipe of their own.
    names = {base.__name__ for base in bases if base.__name__ != "Pipe" or base.__module__.startswith("torch")}
    if found := names & _UNSUPPORTED.keys():
        raise ConfigurationError(
            f"This model uses {_UNSUPPORTED[min(found)]}, which safetrain does not support. {_INSTEAD}"
        )
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"Expected a model and got a {type(model).__name__}. Pass a torch.nn.Module.")
    torch_private.require_basics()
    _refuse_unsupported_shards(model)
    if any(isinstance(part, nn.DataParallel) and len(part.device_ids) > 1 for part in parts):
        raise ConfigurationError(
            "nn.DataParallel runs copies of the model in threads, where a step can be neither traced nor mended. "
            "Use DistributedDataParallel, with one process for each GPU."
        )
    ddp = ddp_of(model)
    if ddp is not None and ddp.static_graph:
        raise ConfigurationError(
            "DDP with static_graph=True cannot replay a step, and lets ranks drift apart under a gradient penalty. "
            "Use static_graph=False."
        )


def _refuse_unsupported_shards(model: nn.Module) -> None:
    units = sharded_units(model)
    torch_private.require_fsdp(units)
    if units and ddp_of(model) is not None:
        raise ConfigurationError("This model is both sharded and wrapped in DDP. Give fully_shard a 2-D mesh instead.")
    managed = {shard for unit in units for shard in torch_private.sharded_weights(unit)}
    unmanaged = any(mesh_of(weight) and weight not in managed for weight in model.parameters())
    if unmanaged or any(map(torch_private.gathers_distributed_weights, units)):
        raise ConfigurationError(
            "This model uses tensor parallelism (DTensor weights that fully_shard does not gather), which safetrain "
            f"does not support. {_INSTEAD} If it is a part of a sharded model, call fully_shard on that part too."
        )
