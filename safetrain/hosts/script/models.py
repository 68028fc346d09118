"""Which of a script's modules are its models. It keeps none of them alive."""

from __future__ import annotations

import enum
import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ... import torch_private
from ...state.modules import optimized_ids, unwrap
from ...weak_table import WeakTable


class Role(enum.Enum):
    """What a module is to the loop."""

    NONE = enum.auto()
    """It has no state, or only wraps the models, or another loop trains it."""
    MODEL = enum.auto()
    HELPER = enum.auto()
    """No optimizer trains it, as with a teacher, a frozen backbone or a loss that keeps a running centre."""


class ScriptModels:
    """The outermost modules that hold the optimizers' weights, and then the others whose state a step changes."""

    def __init__(self) -> None:
        self._models: list[weakref.ref[nn.Module]] = []
        self._roles: WeakTable[Role] = WeakTable()
        self._ddps: dict[int, list[weakref.ref[Any]]] = {}
        self._buffers: WeakTable[Any] = WeakTable()
        """How those of each module without weights were at its first call. Most never change, as a filter bank's."""

    @property
    def models(self) -> list[nn.Module]:
        return [model for reference in self._models if (model := reference()) is not None]

    def add(self, models: Iterable[nn.Module]) -> None:
        self._models = list(map(weakref.ref, dict.fromkeys([*self.models, *map(unwrap, models)])))
        self._roles = WeakTable()
        self._ddps = {}
        for model in self.models:
            for module in model.modules():
                self._note(module, Role.MODEL)

    def _note(self, module: nn.Module, role: Role) -> None:
        self._ddps.pop(id(module), None)
        self._roles[module] = role

    def holds_any(self, weights: Iterable[Tensor]) -> bool:
        return not {id(weight) for model in self.models for weight in model.parameters()}.isdisjoint(map(id, weights))

    def role_of(self, module: nn.Module) -> Role:
        """Every outermost call of a module asks, so the answer is kept."""
        if module not in self._roles:
            self._note(module, self._find_role(module))
        elif module in self._buffers and self._buffers[module] != _marks_of_buffers(module):
            self._buffers.pop(module)
            self._note(module, Role.HELPER)
        return self._roles[module]

    def _find_role(self, module: nn.Module) -> Role:
        known = [self._roles.get(each, Role.NONE) for each in (unwrap(module), *module.modules())]
        if known[0] is Role.MODEL:
            return Role.MODEL
        has_state = next(module.parameters(), None) is not None or has_statistics(module)
        if not has_state and Role.MODEL not in known and next(module.buffers(), None) is not None:
            self._buffers[module] = _marks_of_buffers(module)
        return Role.HELPER if has_state and Role.MODEL not in known else Role.NONE

    def disown(self, module: nn.Module) -> None:
        for each in module.modules():
            self._note(each, Role.NONE)

    def ddps_in(self, module: nn.Module) -> list[Any]:
        if id(module) not in self._ddps:
            found = [each for each in module.modules() if isinstance(each, DistributedDataParallel)]
            self._ddps[id(module)] = list(map(weakref.ref, found))
        return [ddp for reference in self._ddps[id(module)] if (ddp := reference()) is not None]


def _marks_of_buffers(module: nn.Module) -> tuple[list[int], list[int]]:
    buffers = list(module.buffers())
    return list(map(id, buffers)), list(map(torch_private.version, buffers))


def has_statistics(module: nn.Module) -> bool:
    return any(name.endswith("running_mean") for name, _ in module.named_buffers())


def is_in_an_optimizer(module: nn.Module) -> bool:
    own = {id(weight) for weight in module.parameters() if weight.requires_grad}
    return bool(own) and not own.isdisjoint(optimized_ids())


def modules_that_hold(weights: Sequence[Tensor]) -> list[nn.Module]:
    """The outermost ones, in the order of the weights. A weight does not know its module."""
    position = {id(weight): at for at, weight in enumerate(weights)}
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "training" in vars(each)]
    owners = [module for module in modules if any(id(weight) in position for weight in module.parameters())]
    inner = {id(child) for module in owners for child in module.children()}

    def order(root: nn.Module) -> tuple[int, int]:
        """Of a model and a loose slice of it, the model comes first and names the modules."""
        own = [position[id(weight)] for weight in root.parameters() if id(weight) in position]
        return min(own), -len(own)

    return sorted((module for module in owners if id(module) not in inner), key=order)
