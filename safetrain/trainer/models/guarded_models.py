"""A Trainer's models, optimizers, schedulers and Guards: how they are put together, and one update of them."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...errors import ConfigurationError, unknown_choice
from ...guard import Guard, StepResult
from ...guard.explaining import explain
from ...guard.guard import guard_within
from ...optimizer_families import Adapter, adapt
from ...parallel.strategies import ddp_of, refuse_unsupported
from ...session import SOLE_NAME, Session
from ...settings import Settings
from ...state.modules import LossCall, sharded_units, unwrap
from ...state.nests import as_list
from ..data.samples import own_samples
from ..distributed import fsdp
from ..distributed.placement import is_split, make_channels_last, place, weights_outside
from ..distributed.processes import Processes


@dataclasses.dataclass(frozen=True)
class RecordedUpdate:
    """All that it takes to run one update's loss again."""

    name: str
    loss_fn: Any
    batches: list[Any]
    weights: Any
    step: int


class GuardedModels:
    """Joins the models, optimizers and schedulers by name, and puts each name under the run's Session."""

    def __init__(self, model: Any, optimizer: Any, processes: Processes, *, channels_last: bool, shard: bool) -> None:
        self.processes = processes
        self.is_named = isinstance(optimizer, Mapping)
        named = dict(optimizer) if self.is_named else {SOLE_NAME: optimizer}
        self.optimizers = {name: as_list(each) for name, each in named.items()}
        self._given: dict[str, nn.Module] = dict(model) if isinstance(model, Mapping) else {SOLE_NAME: model}
        for given in self._given.values():
            refuse_unsupported(given)
        self.models = {name: unwrap(each) for name, each in self._given.items()}
        self.whole = nn.ModuleDict(self.models) if isinstance(model, Mapping) else self.models[SOLE_NAME]
        self._one_model_each = self.is_named and isinstance(model, Mapping)
        self._sole = model if isinstance(model, nn.Module) else self.whole
        self.guards: dict[str, Guard] = {}
        self.adapters: list[Adapter] = []
        self.schedulers: dict[str, list[Any]] = {}
        """Those that advance with each Guard's updates."""
        self.step_models: dict[str, list[nn.Module]] = {}
        """The model that each Guard updates, in its wrappers, then the others that its loss may run."""
        self._averaged_by_ddp: dict[str, list[tuple[Any, ...]]] = {}
        self.epoch_schedulers: list[Any] = []
        self.take_update: Callable[[RecordedUpdate], StepResult] | None = None
        """What makes each update in place of `plain_update`."""
        plan = fsdp.requested_plan(shard)
        if plan is not None:  # Before the models move, since whole ones may not fit.
            fsdp.shard(list(self._given.values()), self.all_optimizers(), plan, processes)
        self.sharded_units = sharded_units(self.whole)
        """The modules that `fully_shard` gathers one by one, outermost first. Empty if nothing is sharded."""
        if channels_last and not self.sharded_units:
            make_channels_last(self.whole)
        elif channels_last:
            processes.warn("channels_last is left out, since FSDP can shard only contiguous weights.")
        place(list(self.models.values()), self.all_optimizers(), processes.device)

    def all_optimizers(self) -> list[Any]:
        return [optimizer for optimizers in self.optimizers.values() for optimizer in optimizers]

    def all_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.all_optimizers() for group in optimizer.param_groups]

    def all_schedulers(self) -> list[Any]:
        return [each for schedulers in self.schedulers.values() for each in schedulers] + self.epoch_schedulers

    def trained_weights(self) -> list[Tensor]:
        """The tensors that an update may move."""
        return [weight for group in self.all_groups() for weight in group["params"] if weight.requires_grad]

    def outside_weights(self) -> list[Tensor]:
        return weights_outside(self.whole, self.all_optimizers())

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
            owner = owners.get(id(getattr(each, "optimizer", None)))
            if owner is None:
                raise ConfigurationError("A scheduler belongs to none of the optimizers. Pass schedulers by name.")
            sorted_out[owner].append(each)
        return sorted_out

    def start_session(self, settings: Settings, *, find_unused_parameters: bool) -> None:
        """`settings` are those that all optimizers share."""
        self._find_unused = find_unused_parameters
        self._also_restore = as_list(settings.also_restore)
        self.session = Session(self.whole, settings)
        processes = self.processes
        self.validation = self.session.validation(
            explain, lambda incident, batch: own_samples(incident, [batch], "val_loader", processes)
        )

    def add_guard(self, name: str, *, compile: bool, schedulers: list[Any], **own_settings: Any) -> None:
        if self._one_model_each and name not in self.models:
            raise unknown_choice("model for the optimizer", name, self.models)
        model = self._given[name] if self._one_model_each else self._sole
        others = [each for other, each in self._given.items() if other != name] if self._one_model_each else []
        if compile:
            model = torch.compile(model)  # type: ignore[assignment]
        if self.processes.size > 1 and ddp_of(model) is None and not sharded_units(model):
            model = self._in_ddp(model, name)
        others += self._also_restore
        self.step_models[name] = [model, *(m for m in others if isinstance(m, nn.Module) and m is not model)]
        place(self.step_models[name], [], self.processes.device)
        own_settings |= {"scheduler": schedulers, "also_restore": others}
        self.session.add(model, self.optimizers[name], name, label=self.is_named, **own_settings)
        self.adapters += adapt(self.optimizers[name])
        self.schedulers[name] = schedulers
        self.guards[name] = guard_within(self.session, name)
        size = self.session.status().world_size
        if self.sharded_units and size != self.processes.size:
            raise ConfigurationError(
                f"The model is sharded over {size} processes, and the Trainer sees {self.processes.size}. Start the "
                "run with torchrun, or set RANK, LOCAL_RANK and WORLD_SIZE as it does."
            )

    def _in_ddp(self, model: nn.Module, name: str) -> DistributedDataParallel:
        device = self.processes.device
        self._averaged_by_ddp[name] = self._trainable(name)
        return DistributedDataParallel(
            LossCall(model, weights_outside(model, self.optimizers[name])),
            device_ids=None if device.type == "cpu" or is_split([model]) else [device],
            find_unused_parameters=self._find_unused,
        )

    def plain_update(self, update: RecordedUpdate) -> StepResult:
        """One step of the named Guard, outside any run."""
        return self.guards[update.name].step(update.loss_fn, *update.batches, weights=update.weights)

    @contextlib.contextmanager
    def updating_with(self, take_update: Callable[[RecordedUpdate], StepResult]) -> Iterator[None]:
        """Inside, it is `take_update` that makes each update."""
        self.take_update = take_update
        try:
            yield
        finally:
            self.take_update = None

    def follow_unfreezing(self, name: str) -> None:
        """DDP averages only the parameters that were trainable when it was built."""
        if name not in self._averaged_by_ddp or self._averaged_by_ddp[name] == self._trainable(name):
            return
        models = self.step_models[name]
        models[0] = models[0].get_submodule("module.module")
        self.session.rewrap(models[0], name)
        gc.collect()  # The old DDP's hooks go only with it.
        models[0] = self._in_ddp(models[0], name)
        self.session.rewrap(models[0], name)

    def _trainable(self, name: str) -> list[tuple[Any, ...]]:
        groups = [group for optimizer in self.optimizers[name] for group in optimizer.param_groups]
        return [(id(each), each.dtype) for group in groups for each in group["params"] if each.requires_grad]


def is_plateau(scheduler: Any) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)
