"""What has been mended in a run's arithmetic, and how that is stored."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..precision.exchanges import Exchange, from_stored, stored
from ..precision.promotion import Promotion


@dataclass(frozen=True)
class Cures:
    promotions: tuple[Promotion, ...] = ()
    derivatives: dict[str, frozenset[str]] = field(default_factory=dict)
    """By module path, the ops whose derivatives were replaced."""
    exchanges: frozenset[Exchange] = frozenset()

    def state_dict(self) -> dict[str, Any]:
        return {
            "promotions": [{"path": each.path, "spared": each.spared} for each in self.promotions],
            "sound_derivatives": {path: sorted(ops) for path, ops in self.derivatives.items()},
            "kernel_exchanges": stored(self.exchanges),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Cures:
        derivatives = {path: frozenset(ops) for path, ops in state.get("sound_derivatives", {}).items()}
        return cls(promotions_in(state["promotions"]), derivatives, from_stored(state.get("kernel_exchanges", ())))


def promotions_in(records: Iterable[Mapping[str, Any]]) -> tuple[Promotion, ...]:
    return tuple(Promotion(str(each["path"]), tuple(each["spared"])) for each in records)
