"""Finds the weights, the optimizer state, the loss scale and the step in whatever nest a program has saved."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..state import nests
from .safetensors_files import StoredTensor

_STEPS = ("global_step", "step", "steps", "iter_num", "iteration", "iter")
_AS_LARGE_AS_THE_WEIGHT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "state1")
# Best scores, histories and generators, in which Inf and NaN are at home.
_NO_WEIGHTS = re.compile(r"callbacks|loops|ranks|totals|declared|metrics|history|.*schedulers?|rng.*|random.*")
_INSIDE_A_MODULE = ("_modules", "_parameters", "_buffers")


@dataclass
class ParameterSlot:
    """What an optimizer holds for one parameter."""

    key: Any
    name: str | None
    state: dict[Any, Any]
    group: dict[str, Any]

    @property
    def moment(self) -> StoredTensor | None:
        found = (self.state.get(key) for key in _AS_LARGE_AS_THE_WEIGHT)
        return next((each for each in found if isinstance(each, StoredTensor)), None)


@dataclass
class SavedCheckpoint:
    """All that is known of one checkpoint before its tensors are read."""

    path: Path
    error: str | None = None
    """Why it cannot be read."""
    step: int | None = None
    epoch: int | None = None
    resume: str | None = None
    """The call that resumes from it, with a gap for the path."""
    is_ours: bool = False
    is_protected: bool = False
    """Whether it holds a Guard's state."""
    sound_until: int | None = None
    """The last step that the run itself trusted, if its loss had diverged when this was saved."""
    weights: dict[str, StoredTensor] = field(default_factory=dict)
    slots: list[ParameterSlot] = field(default_factory=list)
    scales: list[dict[str, Any]] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    """The learning rates in its config."""

    def add(self, contents: Any) -> None:
        """Take in one of its files."""
        top = contents if isinstance(contents, dict) else {}
        steps = [number(top.get(key)) for key in _STEPS]
        self.step = next((int(step) for step in steps if step is not None), self.step)
        self.epoch = top["epoch"] if isinstance(top.get("epoch"), int) else self.epoch
        # In a sharded checkpoint, the optimizers' states came in another file.
        if "pytorch-lightning_version" in top and ("optimizer_states" in top or self.slots):
            self.resume = "trainer.fit(..., ckpt_path={!r})"
        if self.is_ours and "parameter_names" in top:
            groups = (group for optimizer in top["ensemble"]["optimizers"] for group in optimizer["param_groups"])
            for group, names in zip(groups, top["parameter_names"], strict=False):
                group["param_names"] = names
        self._walk([contents] if isinstance(contents, StoredTensor) else contents, (), set())

    def _walk(self, nest: Any, path: tuple[str, ...], seen: set[int]) -> None:
        if id(nest) in seen or not isinstance(nest, (dict, list, tuple)):
            return
        seen.add(id(nest))
        match nest:
            case {"state": dict(states), "param_groups": list(groups)}:
                self._add_optimizer(states, groups)
                return
            case {"scale": _, "_growth_tracker": _} | {"scale": _, "calm_updates": _}:
                self.scales.append(dict(nest))
                return
            case {"masters": dict(masters), "loss_scale": scale, "ema": ema}:  # A Guard's state dict.
                self._add_protection(nest)
                nest = {"masters": {name: each["weight"] for name, each in masters.items()}, "scale": scale}
                nest |= {"ema": ema and ema["averages"]}
                path = ()
        entries = nests.children(nest)
        is_state_dict = all(isinstance(value, StoredTensor) or "." in str(key) for key, value in entries)
        is_state_dict &= any(isinstance(value, StoredTensor) and value.shape != () for _, value in entries)
        for key, value in entries:
            inner = path if key in _INSIDE_A_MODULE else (*path, str(key))
            if isinstance(value, StoredTensor):
                # Beside a state dict there may be a loss or a history, which is no weight.
                if is_state_dict or len(value.shape) > 1 or "." in str(key) or key in ("weight", "bias"):
                    self._add_weight(inner, value)
            elif key in ("lr", "learning_rate") and isinstance(value, float):
                self.rates.append(value)
            elif not _NO_WEIGHTS.fullmatch(str(key)):
                self._walk(value, inner, seen)

    def _add_protection(self, state: Any) -> None:
        self.is_protected = True
        match state.get("divergence"):
            case {"episode": {"has_diverged": True, "sound_until": int(step)}}:
                self.sound_until = step if self.sound_until is None else min(step, self.sound_until)

    def _add_weight(self, path: tuple[str, ...], tensor: StoredTensor) -> None:
        is_the_model = len(path) > 1 and path[0] in ("model", "state_dict", "model_state_dict")
        name = ".".join(path[is_the_model:])
        while name in self.weights:
            name += " (again)"
        self.weights[name] = tensor

    def _add_optimizer(self, states: dict[Any, Any], groups: list[Any]) -> None:
        for group in groups:
            names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
            for key in group["params"]:
                state = states.get(key, states.get(str(key)))  # torch.distributed.checkpoint makes text of keys.
                if isinstance(state, dict):
                    name = key if isinstance(key, str) else names.get(key)
                    state = state | state.get("__bnb_optimizer_quant_state__", {})
                    state.pop("__bnb_optimizer_quant_state__", None)
                    self.slots.append(ParameterSlot(key, name, state, group))


def number(value: Any) -> float | None:
    """A saved number, which may be a tensor."""
    if isinstance(value, StoredTensor) and value.shape in ((), (1,)):
        return float(value.read())
    return float(value) if isinstance(value, (int, float)) else None
