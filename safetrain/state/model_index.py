"""What a step trains, by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from .modules import module_paths, named_state

_IS_TRAINED = attrgetter("requires_grad")
_KIND = attrgetter("device", "dtype", "__class__")


class ModelIndex:
    """The modules and trainable weights of a step, as they were when it was taken. It changes nothing.

    Args:
        models: The model that is trained, then the others that its loss runs.
        parameters: Lists the tensors to train, frozen ones too. It is asked again on every step.
    """

    def __init__(self, models: Sequence[nn.Module], parameters: Callable[[], Iterable[Tensor]]) -> None:
        self.models = list(models)
        self._parameters = parameters
        self.refresh()

    def refresh(self) -> None:
        self.paths = module_paths(self.models)
        self.modules = list(self.paths.values())
        self.weights = self._trainable()
        self._signature = _signature(self.weights)
        known = {id(tensor): (path, name) for path, name, tensor in reversed(list(named_state(self.paths)))}
        found = [known.get(id(weight), (None, f"<parameter {at}>")) for at, weight in enumerate(self.weights)]
        self.layers: list[str | None] = [path for path, _ in found]
        """The path of each weight's module, or None for a weight that is in none."""
        self.names = [name for _, name in found]
        self.device = next(iter(self.weights or self._parameters())).device
        self.has_rival = any(w.requires_grad for other in self.models[1:] for w in other.parameters())
        """Whether another of the models is trained too, as in a GAN."""

    def has_changed(self) -> bool:
        """Whether weights were added, frozen, unfrozen, moved or cast since the last `refresh`."""
        return _signature(self._trainable()) != self._signature

    def modules_changed(self) -> bool:
        return list(module_paths(self.models).values()) != self.modules

    def _trainable(self) -> list[Tensor]:
        return list(filter(_IS_TRAINED, self._parameters()))


def _signature(weights: list[Tensor]) -> tuple[Any, ...]:
    return list(map(id, weights)), list(map(_KIND, weights[:1] + weights[-1:]))
