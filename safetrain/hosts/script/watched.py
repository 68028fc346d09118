"""The models and optimizers of a plain loop, and the copy of what their forward changes."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from ...errors import ConfigurationError
from ...state.model_index import ModelIndex
from ...state.model_snapshot import ModelSnapshot
from ...state.modules import sharded_units, unwrap
from ...state.shards import mesh_of
from ...state.tensors import is_finite
from ..refusals import refuse_foreign_updates
from .stepping import ScriptOptimizer


class ScriptModels:
    """Finds a script's models from its optimizers, and puts them back as they were at the start of the step."""

    def __init__(self, also_restore: Sequence[Any], *, finds_models: bool) -> None:
        self.finds_models = finds_models
        self.models: list[nn.Module] = []
        self.steppers: list[ScriptOptimizer] = []
        self._others = [each for each in also_restore if isinstance(each, nn.Module)]
        self._objects = [each for each in also_restore if not isinstance(each, nn.Module)]
        self._modules: set[int] = set()
        self._must_search = False
        self._indexed: tuple[ModelIndex, ModelSnapshot] | None = None
        self.is_captured = False

    def add_models(self, models: Sequence[nn.Module]) -> None:
        self.models += [model for model in dict.fromkeys(map(unwrap, models)) if model not in self.models]
        self._modules = {id(module) for model in (*self.models, *self._others) for module in model.modules()}
        self._indexed = None
        self.is_captured = False

    def add_optimizer(self, optimizer: Any, max_skips: int | None) -> ScriptOptimizer:
        stepper = ScriptOptimizer(optimizer, max_skips)
        self.steppers = [*self.steppers, stepper]
        if self.finds_models:
            known = {id(weight) for model in self.models for weight in model.parameters()}
            self._must_search |= any(isinstance(w, nn.Parameter) and id(w) not in known for w in stepper.weights)
        return stepper

    def drop_optimizer(self, stepper: ScriptOptimizer) -> None:
        """The script has let go of it, and may want its model's memory back."""
        self.steppers = [each for each in self.steppers if each is not stepper]
        if not self.steppers:
            self.let_go()

    def let_go(self) -> None:
        self.models = []
        self.add_models([])

    def has(self, module: nn.Module) -> bool:
        """Whether `module` is a part of the models, or a wrapper of one."""
        if self._must_search:
            self._search()
        return id(module) in self._modules or id(unwrap(module)) in self._modules

    def _search(self) -> None:
        """Find the outermost modules that hold the optimizers' weights. Weights do not know their modules."""
        self._must_search = False
        self.let_go()
        gc.collect()  # A model that refers to its own optimizer was kept alive by us alone.
        held = set(map(id, self.weights()))
        modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "training" in vars(each)]
        owners = [module for module in modules if not held.isdisjoint(map(id, module.parameters()))]
        inner = {id(child) for module in owners for child in module.children()}
        roots = [module for module in owners if id(module) not in inner]
        for root in roots:
            refuse_foreign_updates(root, [stepper.optimizer for stepper in self.steppers])
            refuse_sharded(root)
        position = {id(weight): at for at, weight in enumerate(self.weights())}

        def order(root: nn.Module) -> tuple[int, int]:
            """By optimizer. Of a model and a loose slice of it, the model comes first and names the modules."""
            own = [position[id(weight)] for weight in root.parameters() if id(weight) in position]
            return min(own), -len(own)

        self.add_models(sorted(roots, key=order))

    def weights(self) -> list[Tensor]:
        return [weight for stepper in self.steppers for weight in stepper.weights]

    @property
    def model_index(self) -> ModelIndex:
        return self._index()[0]

    @property
    def snapshot(self) -> ModelSnapshot:
        return self._index()[1]

    def _index(self) -> tuple[ModelIndex, ModelSnapshot]:
        if self._must_search:
            self._search()
        if self._indexed is None:
            self.add_models([])
            # A loop may outlive its optimizers, and an index needs a device.
            model_index = ModelIndex([*self.models, *self._others], lambda: self.weights() or [torch.empty(0)])
            self._indexed = model_index, ModelSnapshot(model_index, self._objects)
            self.excuse_bad_buffers()
        return self._indexed

    def another_snapshot(self) -> ModelSnapshot:
        """Of the state as it is now."""
        snapshot = ModelSnapshot(self.model_index, self._objects)
        snapshot.capture()
        return snapshot

    def capture(self) -> None:
        if self._indexed is not None and self._indexed[0].has_changed():
            self._indexed = None
        self.snapshot.capture()
        self.is_captured = True

    def restore(self) -> None:
        """Put the buffers back as they were at the start of the step."""
        if self.is_captured:
            self.snapshot.restore()

    def excuse_bad_buffers(self) -> None:
        """Stop checking the buffers that are not finite now: masks, or damage that we cannot undo."""
        model_index, snapshot = self._index()
        for module in model_index.modules:
            for name, buffer in torch_private.own_buffers(module).items():
                if not is_finite(buffer):
                    snapshot.excused.add((id(module), name))


def refuse_sharded(model: nn.Module) -> None:
    is_fsdp1 = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())
    if is_fsdp1 or sharded_units(model) or any(mesh_of(weight) is not None for weight in model.parameters()):
        raise ConfigurationError(
            "This model is sharded (FSDP or tensor parallel), so one rank cannot check or replay it, which is how "
            "safetrain watches a plain loop. Shard it with fully_shard and give the step to a safetrain.Guard."
        )
