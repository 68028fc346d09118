"""The things that a Guard trains, and its running inventory of them."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import torch_private
from ..diagnosis.taint import is_finite
from ..errors import ConfigurationError
from ..parallel.ranks import Ranks, ddp_of, refuse_unsupported
from ..state.modules import module_paths, named_state
from ..state.snapshot import BufferSnapshot
from ..state.tensors import is_dense
from ..update.masters import MasterWeights


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def weights_of(*optimizers: Optimizer) -> list[Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


class Learner:
    """A model, the other modules that its loss touches, and its optimizers."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer], others: Sequence[nn.Module]) -> None:
        _validate([model, *others], optimizers)
        self.model, self.optimizers = model, optimizers
        self.models = [model, *(other for other in others if other is not model)]
        self.ranks = Ranks(ddp_of(model))
        self.other_ddps = [ddp for other in self.models[1:] if (ddp := ddp_of(other)) is not None]
        self.masters = MasterWeights()
        self.can_be_watched = True
        self.excused_buffers: set[tuple[int, str]] = set()
        """Buffers that hold infinities on purpose, such as masks, by module `id` and name."""
        self.take_inventory()

    def replace_model(self, model: nn.Module) -> None:
        """The same model in another wrapper."""
        self.model = self.models[0] = model
        self.ranks = Ranks(ddp_of(model))

    def take_inventory(self) -> None:
        self.paths = module_paths(self.models)
        self.modules = list(self.paths.values())
        self.weights = self._trainable()
        self._signature = self._current_signature(self.weights)
        known = {id(tensor): (path, name) for path, name, tensor in reversed(list(named_state(self.paths)))}
        found = [known.get(id(weight), (None, f"<parameter {at}>")) for at, weight in enumerate(self.weights)]
        self.layers: list[str | None] = [path for path, _ in found]
        self.names = [name for _, name in found]
        self.device = self.optimizers[0].param_groups[0]["params"][0].device
        self.buffers = BufferSnapshot(self.modules)
        self.has_rival = any(w.requires_grad for other in self.models[1:] for w in other.parameters())
        # DDP waits for the gradient of every trainable parameter, optimized or not.
        ddp_weights = [] if self.ranks.ddp is None else [w for w in self.ranks.ddp.parameters() if w.requires_grad]
        self.differentiated = list(dict.fromkeys([*self.weights, *ddp_weights]))

    def has_changed(self) -> bool:
        """Whether weights were added, frozen, unfrozen, moved or cast since the inventory."""
        return self._current_signature(self._trainable()) != self._signature

    def modules_changed(self) -> bool:
        return list(module_paths(self.models).values()) != self.modules

    def _trainable(self) -> list[Tensor]:
        return [weight for weight in weights_of(*self.optimizers) if weight.requires_grad]

    @staticmethod
    def _current_signature(weights: list[Tensor]) -> tuple[Any, ...]:
        return list(map(id, weights)), [(w.device, w.dtype, type(w)) for w in (*weights[:1], *weights[-1:])]

    def name_of(self, weight: Tensor) -> tuple[str | None, str]:
        """The module path and name of a weight, or of the weight that a master stands for."""
        for at, known in enumerate(self.weights):
            if weight is known or weight is self.masters.of.get(known):
                return self.layers[at], self.names[at]
        return None, "<frozen parameter>"

    def clear_gradients(self) -> None:
        for weight in self.differentiated:
            weight.grad = None

    def gradients(self) -> list[Tensor | None]:
        """The gradient that the optimizer will see, for each weight."""
        if masters := self.masters.of:
            return [masters.get(weight, weight).grad for weight in self.weights]
        return [weight.grad for weight in self.weights]

    def checked_buffers(self) -> list[Tensor]:
        excused, modules = self.excused_buffers, self.modules
        return [
            buffer
            for at, name, buffer in self.buffers.live()
            if buffer is not None
            and buffer.is_floating_point()
            and is_dense(buffer)
            and buffer.numel()
            and not (excused and (id(modules[at]), name) in excused)
        ]

    def excuse_masks(self) -> bool:
        """Stop checking buffers that forward filled with -Inf and nothing worse. Return whether there were any."""
        before, captured = len(self.excused_buffers), self.buffers.copies()
        for at, name, buffer in self.buffers.live():
            if buffer is None or is_finite(buffer) or bool((buffer.isnan() | buffer.isposinf()).any()):
                continue
            was_there = id(buffer) in captured and torch.equal(captured[id(buffer)], buffer)
            if was_there or not torch_private.is_persistent(self.modules[at], name):
                self.excused_buffers.add((id(self.modules[at]), name))
        return len(self.excused_buffers) > before

    def learning_rate(self) -> float:
        """The largest of the groups' rates. One that lives on a GPU is left out, as reading it would stall."""
        rates = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
        known = [rate for rate in rates if rate is not None and (not isinstance(rate, Tensor) or rate.is_cpu)]
        return max(map(float, known), default=1.0)


def _validate(models: Sequence[nn.Module], optimizers: list[Optimizer]) -> None:
    for model in models:
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"Expected a model and got a {type(model).__name__}. Pass a torch.nn.Module.")
        refuse_unsupported(model)
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise ConfigurationError("Pass a torch.optim optimizer, or a list of them, after the model.")
    for optimizer in optimizers:
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise ConfigurationError(
                f"{type(optimizer).__name__} needs a closure and changes the weights between its calls, so its step "
                "cannot be checked beforehand. Use an optimizer such as AdamW or SGD."
            )
        if getattr(optimizer, "scaler", None) is not None:
            raise ConfigurationError(
                "This optimizer was prepared by accelerate with its own loss scaler. Use mixed_precision='no' there."
            )
    weights = weights_of(*optimizers)
    if len(set(map(id, weights))) < len(weights):
        raise ConfigurationError("A parameter is listed twice, and would be updated twice. Give each one optimizer.")
    if not any(weight.requires_grad for weight in weights):
        raise ConfigurationError("No parameter of the optimizer requires a gradient. Unfreeze some of them.")
