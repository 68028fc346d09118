"""The internals of `fully_shard`. A failed pass cannot be undone without them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .dispatch import DISPATCH_MODES
from .frames import STACK_FRAMES
from .probes import Feature, require_attributes

_SHARDED = "a model sharded by fully_shard"
SHARDING = Feature(
    "Undoing a failed pass",
    """torch.distributed.fsdp:FSDPModule.reset_iter_state torch.distributed.fsdp:FSDPModule._get_fsdp_state
    torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.init_unsharded_param
    torch.distributed.fsdp._fully_shard._fsdp_collectives:foreach_all_gather""",
)
_STATE_ATTRIBUTES = "_fsdp_param_groups _mp_policy _is_root _lazy_init"
_GROUP_ATTRIBUTES = """
    fsdp_params _training_state.name _post_forward_indices _all_gather_result _to_sharded is_unsharded unshard
    wait_for_unshard
"""
_WEIGHT_ATTRIBUTES = "sharded_param._local_tensor is_dtensor mp_policy unsharded_accumulated_grad"


def require_fsdp(units: Iterable[Any]) -> None:
    """Refuse sharded units whose passes could not be undone, or could leave some ranks waiting."""
    for unit in units:
        for feature in (SHARDING, DISPATCH_MODES, STACK_FRAMES):
            feature.require(_SHARDED)
        state = unit._get_fsdp_state()
        require_attributes(_SHARDED, state, _STATE_ATTRIBUTES)
        for group in state._fsdp_param_groups:
            require_attributes(_SHARDED, group, _GROUP_ATTRIBUTES)
            for weight in group.fsdp_params[:1]:
                require_attributes(_SHARDED, weight, _WEIGHT_ATTRIBUTES)


def is_sharded_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it. Asked so, since importing FSDP takes a second."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _fsdp_params(unit: Any) -> list[Any]:
    return [each for group in unit._get_fsdp_state()._fsdp_param_groups for each in group.fsdp_params]


def sharded_weights(unit: nn.Module) -> list[Tensor]:
    """The weights that this unit gathers, as the optimizer knows them."""
    return [each.sharded_param for each in _fsdp_params(unit)]


def gathered_weights(unit: nn.Module) -> dict[Tensor, Tensor]:
    """The whole tensor that forward gets for each of them, once it has run. It has memory only while its unit runs."""
    return {p.sharded_param: p._unsharded_param for p in _fsdp_params(unit) if hasattr(p, "_unsharded_param")}


def gathers_distributed_weights(unit: nn.Module) -> bool:
    """Whether some were DTensors before `fully_shard`, as under tensor parallelism."""
    return any(each.is_dtensor for each in _fsdp_params(unit))


def gathering_casts(unit: nn.Module) -> dict[Tensor, torch.dtype]:
    """The dtype to which the unit's MixedPrecisionPolicy casts each of its weights, if it has one."""
    floats = (each for each in _fsdp_params(unit) if each.sharded_param.is_floating_point())
    return {each.sharded_param: dtype for each in floats if (dtype := each.mp_policy.param_dtype) is not None}


@contextlib.contextmanager
def without_boundary_casts(unit: Any) -> Iterator[None]:
    """Keeps the unit's MixedPrecisionPolicy from casting its inputs and outputs."""
    state = unit._get_fsdp_state()
    policy = state._mp_policy
    state._mp_policy = dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None)
    try:
        yield
    finally:
        state._mp_policy = policy


def discard_sharded_pass(unit: Any) -> None:
    """Drop the gathered weights and their gradients, which outlive both `zero_grad` and `reset_iter_state`."""
    if unit._get_fsdp_state()._is_root:
        unit.reset_iter_state()
    for each in _fsdp_params(unit):
        each.unsharded_accumulated_grad = None
    for whole in gathered_weights(unit).values():
        whole.grad = None


def place_in_pass(unit: Any) -> list[Any]:
    """How far the unit has come in the present pass. Ranks that agree on all units have begun the same collectives."""
    groups = unit._get_fsdp_state()._fsdp_param_groups
    return [(group._training_state.name, _is_gathered(group), len(group._post_forward_indices)) for group in groups]


def gathering_groups(units: Iterable[Any]) -> list[Any]:
    """The groups of weights that the units gather with one collective each. The outermost units must come first."""
    states = list({unit._get_fsdp_state(): None for unit in units})
    for state in states:
        state._lazy_init()  # A rank may have to join a gather before its own first forward.
    return [group for state in states for group in state._fsdp_param_groups]


@contextlib.contextmanager
def announcing_gathers(groups: list[Any], announce: Callable[[int], None]) -> Iterator[None]:
    """Calls `announce` with a group's position just before its collective, which then spans all its shards."""

    def unshard(at: int, group: Any, async_op: bool = False) -> None:
        if not _is_gathered(group):
            announce(at)
            group._to_sharded()
            type(group).unshard(group, async_op)

    for at, group in enumerate(groups):
        group.unshard = functools.partial(unshard, at, group)
    try:
        yield
    finally:
        for group in groups:
            del group.unshard


def join_gather(group: Any) -> None:
    """Make the group's collective for the sake of other ranks, and leave it gathered only if it was."""
    was_gathered = _is_gathered(group)
    group.wait_for_unshard()
    group._to_sharded()
    type(group).unshard(group)
    group.wait_for_unshard()
    if not was_gathered:
        group._to_sharded()


def _is_gathered(group: Any) -> bool:
    return bool(group.is_unsharded) or group._all_gather_result is not None
