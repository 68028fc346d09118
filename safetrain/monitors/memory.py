"""How a monitor's memory is stored."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any, TypeVar

_Self = TypeVar("_Self", bound="StoredFields")


class StoredFields:
    """For a dataclass whose fields all have defaults, and are stored under their own names."""

    def state_dict(self) -> dict[str, Any]:
        return {name: _stored(value) for name, value in vars(self).items()}

    @classmethod
    def from_state_dict(cls: type[_Self], state: Mapping[str, Any]) -> _Self:
        """A field that an older release did not store keeps its default."""
        memory = cls()
        for name in vars(memory).keys() & state.keys():
            empty = getattr(memory, name)
            if isinstance(empty, deque):
                empty.extend(state[name])
            else:
                setattr(memory, name, set(state[name]) if isinstance(empty, set) else copy.copy(state[name]))
        return memory


def _stored(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value)
    return list(value) if isinstance(value, deque) else copy.copy(value)
