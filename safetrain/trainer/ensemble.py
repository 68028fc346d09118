"""A Trainer's models, optimizers, schedulers and Guards: how they are put together, saved and loaded."""

from __future__ import annotations

import copy
import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private
from ..diagnosis.causes import listed
from ..diagnosis.incident import Incident
from ..errors import CheckpointError, ConfigurationError, unknown_choice
from ..guard import Guard
from ..guard.learner import as_list
from ..guard.step import Stepper
from ..parallel.ranks import ddp_of, refuse_unsupported
from ..state.modules import LossCall, unwrap
from .processes import Processes

SOLE_NAME = "model"


class Ensemble:
    def __init__(self, model: Any, optimizer: Any, processes: Processes, *, channels_last: bool) -> None:
        self._processes = processes
        self.is_named = isinstance(optimizer, Mapping)
        named = dict(optimizer) if self.is_named else {SOLE_NAME: optimizer}
        self.optimizers = {name: as_list(each) for name, each in named.items()}
        self._given: dict[str, nn.Module] = dict(model) if isinstance(model, Mapping) else {SOLE_NAME: model}
        for given in self._given.values():
            if not isinstance(given, nn.Module):
                raise ConfigurationError(f"Expected a model and got a {type(given).__name__}. Pass a torch.nn.Module.")
            refuse_unsupported(given)
        self.models = {name: unwrap(each) for name, each in self._given.items()}
        self.whole = nn.ModuleDict(self.models) if isinstance(model, Mapping) else self.models[SOLE_NAME]
        self._one_model_each = self.is_named and isinstance(model, Mapping)
        self._sole = model if isinstance(model, nn.Module) else self.whole
        self.guards: dict[str, Guard] = {}
        self.steppers: dict[str, Stepper] = {}
        self.epoch_schedulers: list[Any] = []
        self._settings = [
            {key: value for key, value in getattr(optimizer, "defaults", {}).items() if type(value) in (float, tuple)}
            for optimizer in self.all_optimizers()
        ]
        self._place(channels_last)

    def _place(self, channels_last: bool) -> None:
        self.whole.to(self._processes.device)
        for weight in self._outside_weights():
            weight.data = weight.data.to(self._processes.device)
        if channels_last:
            for tensor in (*self.whole.parameters(), *self.whole.buffers()):
                if tensor.dim() == 4:
                    tensor.data = tensor.data.to(memory_format=torch.channels_last)
        for optimizer in self.all_optimizers():
            _follow_weights(optimizer)

    def all_optimizers(self) -> list[Any]:
        return [optimizer for optimizers in self.optimizers.values() for optimizer in optimizers]

    def by_name(self, setting: str, value: Any) -> dict[str, Any]:
        """A setting for each optimizer, from one for all or a dict by name."""
        if not isinstance(value, Mapping):
            return dict.fromkeys(self.optimizers, value)
        for name in value:
            if name not in self.optimizers:
                raise unknown_choice(f"optimizer in {setting}:", name, self.optimizers)
        return {name: value.get(name) for name in self.optimizers}

    def schedulers_by_name(self, scheduler: Any) -> dict[str, list[Any]]:
        """Each scheduler goes with its own optimizer, so that it advances with that one's updates alone."""
        if isinstance(scheduler, Mapping) or len(self.optimizers) == 1:
            return {name: as_list(each) for name, each in self.by_name("scheduler", scheduler).items()}
        owners = {id(each): name for name, optimizers in self.optimizers.items() for each in optimizers}
        sorted_out: dict[str, list[Any]] = {name: [] for name in self.optimizers}
        for each in as_list(scheduler):
            if (owner := owners.get(id(getattr(each, "optimizer", None)))) is None:
                raise ConfigurationError("A scheduler belongs to none of the optimizers. Pass schedulers by name.")
            sorted_out[owner].append(each)
        return sorted_out

    def add_guard(self, name: str, *, compile: bool, **options: Any) -> None:
        if self._one_model_each and name not in self.models:
            raise unknown_choice("model for the optimizer", name, self.models)
        model = self._given[name] if self._one_model_each else self._sole
        others = [each for other, each in self._given.items() if other != name] if self._one_model_each else []
        if compile:
            model = torch.compile(model)  # type: ignore[assignment]
        self._find_unused = options.pop("find_unused_parameters", True)
        if self._processes.size > 1 and ddp_of(model) is None:
            model = self._in_ddp(model, name)
        others += [each.to(self._processes.device) for each in as_list(options.pop("also_restore", None))]
        self.guards[name] = Guard(model, self.optimizers[name], also_restore=others, **options)
        self.steppers[name] = self.guards[name]._stepper
        self.steppers[name].ledger.update = name if self.is_named else None

    def _in_ddp(self, model: nn.Module, name: str) -> DistributedDataParallel:
        device = self._processes.device
        return DistributedDataParallel(
            LossCall(model, _weights_outside(model, self.optimizers[name])),
            device_ids=None if device.type == "cpu" else [device],
            find_unused_parameters=self._find_unused,
        )

    def follow_unfreezing(self, name: str) -> None:
        """DDP averages only the parameters that were trainable when it was built."""
        learner = self.steppers[name].learner
        call = learner.ranks.ddp and learner.ranks.ddp.module
        if isinstance(call, LossCall) and learner.has_changed():
            learner.replace_model(call.module)
            gc.collect()  # The old DDP's hooks go only with it.
            learner.replace_model(self._in_ddp(call.module, name))

    def incidents(self) -> list[Incident]:
        return sorted((i for guard in self.guards.values() for i in guard.incidents), key=lambda i: i.step or 0)

    def unhealthy(self) -> Incident | None:
        """What is wrong with the weights or the optimizers' state, after any repair."""
        for stepper in self.steppers.values():
            if (incident := stepper.checks.bad_weight()) is not None:
                return incident
            stepper.checks.check_optimizers()
        return None

    def weights(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.whole.state_dict().items() if _is_plain(value)}

    def all_schedulers(self) -> list[Any]:
        return [
            each for stepper in self.steppers.values() for each in stepper.updater.schedulers
        ] + self.epoch_schedulers

    def state_dict(self) -> dict[str, Any]:
        """Everything but `weights`."""
        return {
            "extra_state": {name: value for name, value in self.whole.state_dict().items() if not _is_plain(value)},
            "outside_weights": self._outside_weights(),
            "optimizer_types": self._optimizer_types(),
            "optimizer_settings": self._settings,
            "optimizers": [optimizer.state_dict() for optimizer in self.all_optimizers()],
            "schedulers": [_without_functions(scheduler.state_dict()) for scheduler in self.all_schedulers()],
            "guards": {name: guard.state_dict() for name, guard in self.guards.items()},
        }

    def _outside_weights(self) -> list[Tensor]:
        return _weights_outside(self.whole, self.all_optimizers())

    def has_same_optimizers(self, state: Mapping[str, Any]) -> bool:
        return bool(state["optimizer_types"] == self._optimizer_types())

    def changed_settings(self, state: Mapping[str, Any]) -> str:
        """Optimizer arguments that differ from those of the run that saved `state`, in words."""
        pairs = zip(state["optimizer_settings"], self._settings, strict=True)
        changed = [(key, old[key], new[key]) for old, new in pairs for key in old if new.get(key, old[key]) != old[key]]
        return ", ".join(f"{key}={old} and not {new}" for key, old, new in changed)

    def _optimizer_types(self) -> list[str]:
        return [
            f"{name}: {type(each).__name__.removeprefix('Guarded')} of {[len(g['params']) for g in each.param_groups]}"
            for name, optimizers in self.optimizers.items()
            for each in optimizers
        ]

    def load(self, weights: Mapping[str, Tensor], state: Mapping[str, Any], *, keep_schedule: bool = False) -> None:
        """With `keep_schedule`, the learning rates and schedulers stay where they are."""
        self._require_fit(weights, state)
        self.whole.load_state_dict({**weights, **state["extra_state"]})
        for weight, saved in zip(self._outside_weights(), state["outside_weights"], strict=True):
            weight.data.copy_(saved)
        for optimizer, saved in zip(self.all_optimizers(), state["optimizers"], strict=True):
            groups = optimizer.state_dict()["param_groups"] if keep_schedule else saved["param_groups"]
            # Copied, since load_state_dict keeps the tensors that it is given.
            optimizer.load_state_dict(copy.deepcopy(dict(saved)) | {"param_groups": groups})
            torch_private.mark_as_stepped(optimizer)
            _follow_weights(optimizer)
        if not keep_schedule:
            for scheduler, saved in zip(self.all_schedulers(), state["schedulers"], strict=True):
                scheduler.load_state_dict(saved)
        for name, guard in self.guards.items():
            guard.load_state_dict(state["guards"][name])

    def _require_fit(self, weights: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        ours = self.weights()
        differences = [f"{name!r} is missing" for name in ours if name not in weights]
        differences += [f"{name!r} is not in this model" for name in weights if name not in ours]
        differences += [
            f"{name!r} has shape {tuple(weights[name].shape)} and not {tuple(weight.shape)}"
            for name, weight in ours.items()
            if name in weights and not nn.parameter.is_lazy(weight) and weights[name].shape != weight.shape
        ]
        if not self.has_same_optimizers(state):
            differences.append(f"its optimizers are {state['optimizer_types']} and not {self._optimizer_types()}")
        if len(state["schedulers"]) != len(self.all_schedulers()):
            differences.append(f"it has {len(state['schedulers'])} schedulers and not {len(self.all_schedulers())}")
        if differences:
            raise CheckpointError(
                f"The checkpoint is of another model or optimizer: {listed(differences, most=3)}. "
                "Resume with the same ones, or choose a new output_dir."
            )


def _weights_outside(model: nn.Module, optimizers: list[Any]) -> list[Tensor]:
    """Optimized tensors that belong to no module, such as a learned temperature."""
    inside = set(model.parameters())
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return [weight for group in groups for weight in group["params"] if weight not in inside]


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _follow_weights(optimizer: Any) -> None:
    """Give the state its weights' device and memory layout. Fused kernels assume that they match."""
    for weight, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items() if isinstance(weight, Tensor) else ():
            is_per_element = _is_plain(value) and value.dim() and value.shape == weight.shape
            if is_per_element and (value.device, value.stride()) != (weight.device, weight.stride()):
                state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _without_functions(state: Any) -> Any:
    """A scheduler's functions are code, which the program supplies again when it resumes."""
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not callable(value)}
    return [_without_functions(item) for item in state] if type(state) is list else state
