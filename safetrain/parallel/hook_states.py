"""The state of DDP's communication hooks, which every backward changes."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from ..state import nests
from .strategies import ddp_of


class HookStates:
    """Lets a snapshot put that state back. PowerSGD would otherwise feed one NaN into all later gradients."""

    def __init__(self, model: Callable[[], nn.Module]) -> None:
        self._model = model

    def _states(self) -> list[Any]:
        ddp = ddp_of(self._model())
        return [] if ddp is None else torch_private.communication_hook_states(ddp)

    def state_dict(self) -> Mapping[str, Any]:
        return {"hooks": [_data_of(state) for state in self._states()]}

    def load_state_dict(self, saved: Mapping[str, Any], /) -> None:
        for state, data in zip(self._states(), saved["hooks"], strict=False):
            if isinstance(state, Tensor):
                state.copy_(data)
            elif isinstance(state, dict):
                added = _data_of(state).keys() - data.keys()
                nests.assign(state, [pair for pair in (state | data).items() if pair[0] not in added])
            elif isinstance(state, list):
                state[:] = data if data is not None else state
            else:
                for name, value in data.items():
                    setattr(state, name, value)


def _data_of(state: Any) -> Any:
    """Its tensors and numbers, without process groups and other objects that cannot be copied."""
    if isinstance(state, (Tensor, list)):
        return state if _is_data(state) else None
    if not isinstance(state, dict):
        names = [*getattr(state, "__slots__", ()), *getattr(state, "__dict__", ())]
        state = {name: getattr(state, name, None) for name in names}
    return {name: value for name, value in state.items() if _is_data(value)}


def _is_data(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(_is_data(child) for _, child in nests.children(value))
    return value is None or isinstance(value, (Tensor, numbers.Number))
