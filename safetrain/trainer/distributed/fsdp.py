"""Shards a Trainer's models with `fully_shard`, when its argument `fsdp` or `accelerate launch` asks for that."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ConfigurationError, unknown_choice
from ...parallel.strategies import ddp_of
from ...state import nests
from ...state.modules import sharded_units, unwrap
from ...state.shards import fitted_to, mesh_of
from .processes import Processes, is_set

_WORTH_A_COLLECTIVE = 1_000_000  # Weights. A single layer with fewer is gathered with the module around it.
_WRAP_POLICIES = ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
# The launcher's variable, the key in its config, and what to do instead.
_REFUSED = {
    "FSDP_OFFLOAD_PARAMS": ("fsdp_offload_params", "Set it to false."),
    "FSDP_ACTIVATION_CHECKPOINTING": (
        "fsdp_activation_checkpointing",
        "Set it to false, and call gradient_checkpointing_enable() or torch.utils.checkpoint in the model.",
    ),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": ("fsdp_activation_checkpointing_offload", "Set it to false."),
}
_OTHER_PARALLELISM = {"TP": "tensor", "CP": "context", "SP": "sequence"}


@dataclass(frozen=True, kw_only=True)
class ShardingPlan:
    """Which modules are gathered as one, and over which ranks they are divided."""

    replicas: int = 1
    reshard_after_forward: bool | None = None
    policy: str | None = None
    classes: Sequence[str] = ()
    least_weights: int = 0


def requested_plan(fsdp: bool) -> ShardingPlan | None:
    """What the argument `fsdp` and the launcher ask for together. Whatever would not be done is refused."""
    variables = os.environ
    for short, name in _OTHER_PARALLELISM.items():
        if int(variables.get(f"PARALLELISM_CONFIG_{short}_SIZE", 1)) > 1:
            raise _refusal(f"{name} parallelism", f"Set parallelism_config_{short.lower()}_size to 1.")
    if not is_set("ACCELERATE_USE_FSDP"):
        return ShardingPlan() if fsdp else None
    if variables.get("FSDP_VERSION", "1") != "2":
        raise _refusal("FSDP1", "Set fsdp_version to 2.")
    for variable, (key, advice) in _REFUSED.items():
        if is_set(variable):
            raise _refusal(key, advice)
    if variables.get("FSDP_IGNORED_MODULES"):
        raise _refusal("fsdp_ignored_modules", "Call fully_shard yourself, with ignored_params.")
    policy = variables.get("FSDP_AUTO_WRAP_POLICY", "NO_WRAP").upper()
    if policy not in _WRAP_POLICIES:
        raise unknown_choice("fsdp_auto_wrap_policy", policy, _WRAP_POLICIES)
    reshard = variables.get("FSDP_RESHARD_AFTER_FORWARD", "true")
    if reshard not in ("true", "false"):
        raise unknown_choice("fsdp_reshard_after_forward", reshard, ("true", "false"))
    return ShardingPlan(
        replicas=int(variables.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", 1)),
        reshard_after_forward=None if reshard == "true" else False,
        policy=policy,
        classes=variables.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split(),
        least_weights=int(float(variables.get("FSDP_MIN_NUM_PARAMS", 0))),
    )


def _refusal(what: str, advice: str) -> ConfigurationError:
    return ConfigurationError(f"accelerate launch asks for {what}, which safetrain does not support. {advice}")


def shard(models: Sequence[nn.Module], optimizers: Sequence[Any], plan: ShardingPlan, processes: Processes) -> None:
    """Divide rank 0's weights among the ranks, and point the optimizers to the parts. What is sharded already stays."""
    if processes.size == 1:
        processes.warn("There is only one process, so the model is not sharded. Start several with torchrun.")
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard  # It takes a second to import.

    if any(ddp_of(model) is not None for model in models):
        raise ConfigurationError("The model is to be sharded, and is wrapped in DDP. Pass the plain model.")
    models = [unwrap(model) for model in models if not sharded_units(model)]
    if not models:
        return
    _require_shardable(models, plan, processes)
    sizes = {"replicate": plan.replicas} if plan.replicas > 1 else {}
    sizes["shard"] = processes.size // plan.replicas
    mesh = init_device_mesh(processes.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    together = nn.ModuleList(models)
    names = {weight: name for name, weight in together.named_parameters()}
    for unit in [unit for model in models for unit in (*_units_in(model, plan), model)]:
        # One unit at a time is whole on the device.
        own = [tensor for tensor in (*unit.parameters(), *unit.buffers()) if mesh_of(tensor) is None]
        for tensor in own:
            _move(tensor, processes.device)
        processes.broadcast_(own)
        fully_shard(unit, mesh=mesh, reshard_after_forward=plan.reshard_after_forward)
        for weight in own:
            if weight in names:
                weight.data = weight.new_empty(0)  # The optimizers, and perhaps the program, still refer to it.
    parts = {weight: together.get_parameter(name) for weight, name in names.items()}
    for optimizer in optimizers:
        _point_to(parts, optimizer)


def _require_shardable(models: Sequence[nn.Module], plan: ShardingPlan, processes: Processes) -> None:
    if processes.size % plan.replicas:
        raise ConfigurationError(
            f"{processes.size} processes cannot form {plan.replicas} replicas. Change "
            "parallelism_config_dp_replicate_size to a number that divides them."
        )
    known = {type(module).__name__ for model in models for module in model.modules()}
    absent = [name for name in plan.classes if name not in known]
    if plan.policy == "TRANSFORMER_BASED_WRAP" and absent:
        raise unknown_choice("class in fsdp_transformer_layer_cls_to_wrap:", absent[0], sorted(known))
    named = [(name, weight) for model in models for name, weight in model.named_parameters()]
    holders = Counter(weight for _, weight in named)
    for name, weight in named:
        problem = _problem_with(weight, holders[weight])
        if problem is not None:
            raise ConfigurationError(f"The model cannot be sharded: {name!r} {problem}.")
    if processes.gather(any(weight.is_meta for _, weight in named))[0]:
        raise ConfigurationError(
            "The model is on the meta device, so it has no weights to divide. Call fully_shard yourself, then "
            "to_empty(), and initialise it or pass init_from."
        )


def _problem_with(weight: Tensor, holders: int) -> str | None:
    if nn.parameter.is_lazy(weight):
        return "has no shape yet. Run a batch through the model first"
    if holders > 1:
        return "belongs to two models. Pass them as one module"
    if weight.dim() == 0:
        return "is a scalar. Give it the shape (1,)"
    return None if weight.is_contiguous() else "is not contiguous. Leave it in torch.contiguous_format"


def _units_in(model: nn.Module, plan: ShardingPlan) -> list[nn.Module]:
    """The submodules to shard by themselves, innermost first."""
    classes = plan.classes or getattr(model, "_no_split_modules", None)  # transformers' name for a model's layers.
    if plan.policy == "NO_WRAP":
        return []
    if plan.policy == "SIZE_BASED_WRAP":
        found: list[nn.Module] = []
        _add_by_size(model, plan.least_weights, found)
    elif classes:
        found = [module for module in reversed(list(model.modules())) if type(module).__name__ in classes]
    else:
        found = list(_blocks(model))
    # A weight that is used outside a module too, as a tied one is, must be gathered further out.
    uses = _uses(model)
    return [
        module
        for module in dict.fromkeys(found)
        if module is not model and (inside := _uses(module)) and all(uses[w] == n for w, n in inside.items())
    ]


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists of modules, which is how models hold their repeated layers."""
    for child in module.children():
        is_listed = isinstance(module, (nn.ModuleList, nn.Sequential)) and _is_callable(child)
        if is_listed and (any(True for _ in child.children()) or _count(child) >= _WORTH_A_COLLECTIVE):
            yield child
        else:
            yield from _blocks(child)


def _add_by_size(module: nn.Module, least: int, found: list[nn.Module]) -> int:
    """Return the number of weights in `module` that its units hold."""
    taken = sum(_add_by_size(child, least, found) for child in module.children())
    if _is_callable(module) and _count(module) - taken >= least:
        found.append(module)
        return _count(module)
    return taken


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _move(tensor: Tensor, device: torch.device) -> None:
    if not tensor.is_meta:
        tensor.data = tensor.data.to(device)
        return
    # With fsdp_cpu_ram_efficient_loading, only rank 0 has read the weights.
    empty = torch.empty_like(tensor, device=device)
    is_weight = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(empty, tensor.requires_grad) if is_weight else empty)


def _point_to(parts: dict[nn.Parameter, nn.Parameter], optimizer: Any) -> None:
    for group in optimizer.param_groups:
        for at, weight in enumerate(group["params"]):
            group["params"][at] = part = parts.get(weight, weight)
            if weight in optimizer.state:
                state = optimizer.state.pop(weight)
                optimizer.state[part] = nests.map_tensors(functools.partial(fitted_to, part), state)
