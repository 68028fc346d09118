"""The state of a Trainer's models, optimizers, schedulers and Guards, as checkpoints and rollbacks keep it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ... import torch_private
from ...checkpoint.quantised import has_any_length, load_entries
from ...errors import CheckpointError
from ...incidents.wording import listed
from ...state import nests
from ...state.shards import fitted_to
from ...state.storage import copy_of
from ..distributed.placement import follow_weights
from .guarded_models import GuardedModels

T = TypeVar("T")


class KeptState(NamedTuple):
    """`weights_of` and `state_dict` in host memory, as they were before `step`."""

    step: int
    weights: Mapping[str, Tensor]
    rest: Mapping[str, Any]


def on_host(nest: T) -> T:
    """With copies of its tensors in host memory. A lazy module's placeholder has nothing to copy."""
    return cast(T, nests.map_tensors(lambda each: each if nn.parameter.is_lazy(each) else copy_of(each, "cpu"), nest))


def _is_plain(value: Any) -> bool:
    """Whether `value` is a dense tensor, which a file of weights can hold."""
    return isinstance(value, Tensor) and value.layout == torch.strided


def weights_of(guarded: GuardedModels) -> dict[str, Tensor]:
    return {name: value for name, value in guarded.whole.state_dict().items() if _is_plain(value)}


def parameter_names(guarded: GuardedModels) -> list[list[str | None]]:
    """Those of each parameter group, for `safetrain inspect`. An optimizer's state dict only numbers them."""
    names = {weight: name for name, weight in guarded.whole.named_parameters()}
    return [[names.get(weight) for weight in group["params"]] for group in guarded.all_groups()]


def frozen_names(guarded: GuardedModels) -> list[str]:
    """Those of `weights_of` that no optimizer moves, buffers too. A model that is trained whole has none."""
    trained = set(guarded.trained_weights())
    if all(weight in trained for weight in guarded.whole.parameters()):
        return []
    return [
        name
        for name, value in guarded.whole.state_dict(keep_vars=True).items()
        if _is_plain(value)
        and value not in trained
        and not (nn.parameter.is_lazy(value) or value.is_quantized or value.is_meta)
    ]


def outside_the_weights(guarded: GuardedModels) -> dict[str, Any]:
    """What `load_weights` needs beside `weights_of`."""
    positions = {id(weight): at for at, weight in enumerate(_optimized(guarded))}
    outside = guarded.outside_weights()
    return {
        "extra_state": {name: value for name, value in guarded.whole.state_dict().items() if not _is_plain(value)},
        "outside_weights": outside,
        "outside_positions": [positions[id(weight)] for weight in outside],
    }


def saved_outside_weights(guarded: GuardedModels, state: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Each with its saved value. They differ over a run, since a parameter that a model replaces becomes one."""
    outside = set(map(id, guarded.outside_weights()))
    now = {at: weight for at, weight in enumerate(_optimized(guarded)) if id(weight) in outside}
    saved = zip(state.get("outside_positions", now), state["outside_weights"], strict=True)
    return [(now[at], value) for at, value in saved if at in now]


def _optimized(guarded: GuardedModels) -> list[Tensor]:
    return [weight for group in guarded.all_groups() for weight in group["params"]]


def without_optimizers(guarded: GuardedModels) -> dict[str, Any]:
    """`outside_the_weights`, and the Guards' state."""
    guards = {name: guard.state_dict() for name, guard in guarded.guards.items()}
    return outside_the_weights(guarded) | {"guards": guards}


def state_dict(guarded: GuardedModels) -> dict[str, Any]:
    """Everything but `weights_of`. Of an optimizer that is divided between the ranks, it has this rank's share."""
    return without_optimizers(guarded) | {
        "optimizer_types": _optimizer_types(guarded),
        "optimizers": [adapter.state_dict() for adapter in guarded.adapters],
        "schedulers": [_without_functions(scheduler.state_dict()) for scheduler in guarded.all_schedulers()],
    }


def is_divided(guarded: GuardedModels) -> bool:
    """Whether each rank holds the optimizer state and master weights of different weights, as under ZeRO."""
    return any(adapter.is_partitioned for adapter in guarded.adapters)


def own_share(guarded: GuardedModels) -> dict[str, Any]:
    """What this rank alone holds of `state_dict`, on the host."""
    share: dict[str, Any] = {
        "states": [adapter.state_dict()["state"] if adapter.is_partitioned else {} for adapter in guarded.adapters],
        "masters": {name: guard.state_dict()["masters"] for name, guard in guarded.guards.items()},
    }
    return dict(nests.map_tensors(lambda tensor: tensor.detach().cpu(), share))


def with_shares(state: dict[str, Any], shares: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`state_dict` with every rank's `own_share`. It then loads on any number of ranks."""
    for share in shares:
        for saved, states in zip(state["optimizers"], share["states"], strict=True):
            saved["state"] = saved["state"] | states
        for name, masters in share["masters"].items():
            state["guards"][name]["masters"] |= masters
    return state


def has_same_optimizers(guarded: GuardedModels, state: Mapping[str, Any]) -> bool:
    return bool(state["optimizer_types"] == _optimizer_types(guarded))


def _optimizer_types(guarded: GuardedModels) -> list[str]:
    return [
        f"{name}: {type(each).__name__.removeprefix('Guarded')} of {[len(g['params']) for g in each.param_groups]}"
        for name, optimizers in guarded.optimizers.items()
        for each in optimizers
    ]


def loadable(guarded: GuardedModels, entries: Mapping[str, Any]) -> dict[str, Any]:
    """`entries` as `load_state_dict` needs them. Of a whole tensor, a sharded weight gets this rank's part."""
    state = guarded.whole.state_dict()  # It carries the modules' versions, without which they expect old keys.
    entries = {name: fitted_to(state.get(name), value) for name, value in entries.items()}
    state.clear()
    state.update(entries)
    return state


def _fitted_state(optimizer: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    weights = dict(zip(numbers, (w for group in optimizer.param_groups for w in group["params"]), strict=True))
    states = {at: nests.map_tensors(functools.partial(fitted_to, weights[at]), s) for at, s in saved["state"].items()}
    return {**saved, "state": states}


def load_weights(guarded: GuardedModels, weights: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Load the models alone, and the optimized tensors outside them."""
    _refuse(_misfits(guarded, weights))
    load_entries(guarded.whole, loadable(guarded, {**weights, **state["extra_state"]}))
    for weight, saved in saved_outside_weights(guarded, state):
        weight.data.copy_(saved)


def load(guarded: GuardedModels, weights: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Load everything, for a resume."""
    load_models_and_optimizers(guarded, weights, state, keep_rates=False)
    for scheduler, saved in zip(guarded.all_schedulers(), state["schedulers"], strict=True):
        scheduler.load_state_dict(saved)
    for name, guard in guarded.guards.items():
        guard.load_state_dict(state["guards"][name])


def load_models_and_optimizers(
    guarded: GuardedModels, weights: Mapping[str, Tensor], state: Mapping[str, Any], *, keep_rates: bool
) -> None:
    """Call `require_fit` first. With `keep_rates`, the learning rates and the groups' other settings stay."""
    load_weights(guarded, weights, state)
    for adapter, saved in zip(guarded.adapters, state["optimizers"], strict=True):
        optimizer = adapter.optimizer
        saved = _fitted_state(optimizer, saved) if guarded.sharded_units else saved
        groups = adapter.state_dict()["param_groups"] if keep_rates else saved["param_groups"]
        places = [{k: v.device for k, v in group.items() if isinstance(v, Tensor)} for group in optimizer.param_groups]
        # Copied, since load_state_dict keeps the tensors that it is given.
        copies = {id(tensor): copy_of(tensor, tensor.device) for tensor in nests.tensors_in(saved)}
        adapter.load_state_dict(copy.deepcopy(dict(saved), copies) | {"param_groups": groups})
        for group, devices in zip(optimizer.param_groups, places, strict=True):  # A rate that is held on the device.
            group.update({k: group[k].to(device) for k, device in devices.items() if isinstance(group.get(k), Tensor)})
        torch_private.mark_as_stepped(optimizer)
        follow_weights(adapter.core if adapter.is_partitioned else optimizer)


def _misfits(guarded: GuardedModels, weights: Mapping[str, Tensor]) -> list[str]:
    ours = weights_of(guarded)
    differences = {name: "is missing" for name in ours if name not in weights}
    differences |= {name: "is not in this model" for name in weights if name not in ours}
    differences |= {
        name: f"has shape {tuple(weights[name].shape)} and not {tuple(weight.shape)}"
        for name, weight in ours.items()
        if name in weights
        and not has_any_length(name)
        and not nn.parameter.is_lazy(weight)
        and weights[name].shape != weight.shape
    }
    if differences and _adapts_itself(guarded, weights, differences.keys()):
        return []
    return [f"{name!r} {difference}" for name, difference in differences.items()]


def _adapts_itself(guarded: GuardedModels, weights: Mapping[str, Tensor], misfits: Collection[str]) -> bool:
    """Whether the modules cope when they load, as quantisation's observers do by resizing. It is tried on a copy."""
    live = guarded.whole.state_dict(keep_vars=True)
    shared = {id(value): value for name, value in live.items() if name not in misfits}
    try:
        trial = copy.deepcopy(guarded.whole, shared)
        entries = loadable(guarded, {name: weights[name] for name in misfits if name in weights})
        missing, unexpected = trial.load_state_dict(entries, strict=False)
    except Exception:  # Whatever the modules' own code raises, they do not cope.
        return False
    return not unexpected and set(missing).isdisjoint(misfits)


def require_fit(guarded: GuardedModels, weights: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Refuse the state of another model, optimizer or set of schedulers, before anything is changed."""
    differences = _misfits(guarded, weights)
    if not has_same_optimizers(guarded, state):
        differences.append(f"its optimizers are {state['optimizer_types']} and not {_optimizer_types(guarded)}")
    if len(state["schedulers"]) != len(guarded.all_schedulers()):
        differences.append(f"it has {len(state['schedulers'])} schedulers and not {len(guarded.all_schedulers())}")
    _refuse(differences)


def _refuse(differences: list[str]) -> None:
    if differences:
        raise CheckpointError(
            f"The checkpoint is of another model or optimizer: {listed(differences, most=3)}. "
            "Resume with the same ones, or start a new run from its weights with init_from."
        )


def _without_functions(state: Any) -> Any:
    """A scheduler's functions are code, which the program supplies again when it resumes."""
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not callable(value)}
    return [_without_functions(item) for item in state] if type(state) is list else state
