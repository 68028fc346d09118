"""Notices layers whose gradients stay absent or zero, from the norms that every step reads anyway."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import compress

from ..replay.stats import StepStats
from ..state.model_index import ModelIndex
from .memory import StoredFields

# Zero-initialised layers keep those before them silent for a step each, and a hinge loss can rest for a while.
_ALL_SILENT = 3
_SILENT_FROM_THE_START = 8
_FALLEN_SILENT = 100


@dataclass
class SilentLayers(StoredFields):
    """Tracks which layers get no gradient, and since when."""

    steps: int = 0
    """Updates that should have taught something: with a learning rate and a loss that are not 0."""
    since: dict[str, int] = field(default_factory=dict)
    """The silent layers, each with the step at which it fell silent."""
    all_silent_for: int = 0
    had_a_loss: bool = False
    probed: set[str] = field(default_factory=set)
    examined: set[str] = field(default_factory=set)
    told_of_idleness: bool = False

    def observe(self, stats: StepStats, model_index: ModelIndex) -> None:
        # A loss that has reached 0 is done. One that was never anything else has taught nothing.
        self.had_a_loss |= stats.loss != 0
        if (stats.loss == 0 and self.had_a_loss) or stats.learning_rate == 0:
            return
        if len(stats.measured) < len(model_index.weights) or 0.0 in stats.scaled_norms:
            silent = silent_layers(stats, model_index)
            self.since = {layer: self.since.get(layer, self.steps) for layer in silent}
        elif self.since:
            self.since = {}
        self.all_silent_for = self.all_silent_for + 1 if stats.grad_norm == 0 else 0
        self.steps += 1

    def suspects(self) -> list[str]:
        """The layers that have been silent for too long, and have not been examined yet."""
        return [
            layer
            for layer, since in self.since.items()
            if layer not in self.examined
            and (
                self.all_silent_for >= (_ALL_SILENT if self.had_a_loss else _SILENT_FROM_THE_START)
                or self.steps - since >= (_FALLEN_SILENT if since else _SILENT_FROM_THE_START)
            )
        ]

    def wants_a_probe(self) -> bool:
        """True once for each layer that falls silent, since an overflow may be the cause."""
        fallen = {layer for layer, since in self.since.items() if since and layer not in self.probed}
        self.probed |= fallen
        return bool(fallen)


def layer_of_each_weight(model_index: ModelIndex) -> list[str]:
    """A parameter outside the model counts as a layer, by its name."""
    return [name if layer is None else layer for layer, name in zip(model_index.layers, model_index.names, strict=True)]


def layer_norms(stats: StepStats, model_index: ModelIndex) -> dict[str, float]:
    """The size of each layer's gradient."""
    norms = stats.norms()
    layers: dict[str, float] = {}
    for at, layer in enumerate(layer_of_each_weight(model_index)):
        layers[layer] = layers.get(layer, 0.0) + norms.get(at, 0.0)
    return layers


def silent_layers(stats: StepStats, model_index: ModelIndex) -> list[str]:
    """It runs on every step of a model that has an unused layer, so it calls nothing for each weight."""
    layers = layer_of_each_weight(model_index)
    learning = {layers[at] for at in compress(stats.measured, stats.scaled_norms)}
    return [layer for layer in dict.fromkeys(layers) if layer not in learning]
