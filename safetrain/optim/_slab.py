"""Keeps the state of many parameters in a few flat tensors, so that checking it takes a few ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ._damage import Limits, as_real, count_damage
from ._shards import local, sharded_like

State = dict[str, Any]

HALF = (torch.float16, torch.bfloat16)
# Steps between full checks of moments that nobody else has written to.
AUDIT_EVERY = 200
_WIDER = dict.fromkeys(HALF, torch.float32)


class Slab:
    """The moments and step counts of parameters that share a group, a device and a dtype.

    The entries of `optimizer.state` are views into it, sharded as their parameters are.
    It follows those state dicts, not the parameters, since a
    caller with master weights may lend the same state to another tensor for the length of a step.
    """

    def __init__(self, params: list[Tensor], states: list[State], amsgrad: bool) -> None:
        self.params = params
        self.states = states
        self.amsgrad = amsgrad
        self._layout = _layout(params)
        self._steps_to_audit = 0 if any(states) else AUDIT_EVERY
        self._audited = False
        with torch.inference_mode(False):  # A tensor made in inference mode does not count its writes.
            self.flat = {"step": torch.zeros(len(params), dtype=torch.float32, device=params[0].device)}
            self.views = {"step": list(self.flat["step"].unbind())}
            for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if amsgrad else 2]:
                self.flat[key], self.views[key] = _allocate(list(map(local, params)))
            self._entries = {
                key: views if key == "step" else list(map(sharded_like, params, views))
                for key, views in self.views.items()
            }
        self._sharded = [entry for entries in self._entries.values() for entry in entries if hasattr(entry, "to_local")]
        self._take_over_states()
        self._versions = self._current_versions()

    def _take_over_states(self) -> None:
        for key, views in self.views.items():
            for state, view, entry in zip(self.states, views, self._entries[key], strict=True):
                if key in state:
                    view.copy_(torch.as_tensor(local(state[key])))
                state[key] = entry

    def follow(self, owners: Mapping[int, Tensor], amsgrad: bool) -> bool:
        """Look up each state's parameter, by the state's id. False if a state was removed or an entry replaced."""
        try:
            self.params = [owners[id(state)] for state in self.states]
            entries = {key: [state[key] for state in self.states] for key in self.views}
        except KeyError:
            return False
        return amsgrad == self.amsgrad and all(all(map(is_, entries[key], self._entries[key])) for key in entries)

    def fits(self) -> bool:
        """Whether the parameters still have the shapes, strides, device and dtype that the views were made for."""
        return _layout(self.params) == self._layout

    def probe(self, group: Mapping[str, Any], defaults: Mapping[str, Any]) -> Tensor:
        """True, on the device, if the moments need repair."""
        if self._current_versions() != self._versions:  # Somebody else wrote to a view.
            self._steps_to_audit = 0
        self._audited = self._steps_to_audit <= 0
        if self._audited or self.flat["exp_avg_sq"].numel() == 0:
            return count_damage(self.flat, Limits.of(group, defaults)).any()
        failed = _negative_or_non_finite(self.flat["exp_avg_sq"])
        return failed | _negative_or_non_finite(self.flat["max_exp_avg_sq"]) if self.amsgrad else failed

    def note_update(self) -> None:
        """Record that the writes so far were the optimizer's own."""
        self._steps_to_audit = AUDIT_EVERY if self._audited else self._steps_to_audit - 1
        self._audited = False
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        # Views share their base's count of in-place writes, for which torch has no public name.
        # A sharded tensor counts its own.
        return [each._version for each in (*self.flat.values(), *self._sharded)]


def follow(slabs: list[Slab], group: Mapping[str, Any], state: Mapping[Tensor, State]) -> list[Slab]:
    """Those of `slabs` that still hold the group's state, and new ones for state that came from outside."""
    owners = {id(entry): p for p in group["params"] if (entry := state.get(p))}
    kept = [slab for slab in slabs if slab.follow(owners, group["amsgrad"])]
    if sum(len(slab.states) for slab in kept) == len(owners):
        return kept
    held = {id(entry) for slab in kept for entry in slab.states}
    return kept + pack([p for key, p in owners.items() if key not in held], state, group["amsgrad"])


def pack(params: list[Tensor], state: Mapping[Tensor, State], amsgrad: bool) -> list[Slab]:
    """Slabs for `params`, which keep the values of any state that they have."""
    kinds = defaultdict(list)
    for p in dict.fromkeys(params):
        check_state(p, state[p])
        kinds[p.device, _WIDER.get(p.dtype, p.dtype)].append(p)
    return [Slab(members, [state[p] for p in members], amsgrad) for members in kinds.values()]


def check_state(p: Tensor, state: State) -> None:
    """Refuse state that does not belong to `p`. The fused kernel would write out of bounds."""
    if not state:
        return
    missing = [key for key in ("step", "exp_avg", "exp_avg_sq") if key not in state]
    if missing:
        raise ValueError(f"The optimizer state lacks {missing}. Load state that Adam or AdamW saved.")
    for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "master"):
        if key in state and state[key].shape != p.shape:
            raise ValueError(
                f"The optimizer state has {key} of shape {tuple(state[key].shape)} for a parameter of shape "
                f"{tuple(p.shape)}. Load the state that was saved for these parameters, in the same order."
            )


def _allocate(params: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    # GPU kernels load four elements at once only from aligned addresses.
    align = 1 if params[0].device.type == "cpu" else 4
    *starts, total = accumulate((p.numel() + -p.numel() % align for p in params), initial=0)
    flat = params[0].new_zeros(total, dtype=_WIDER.get(params[0].dtype, params[0].dtype))
    strides = [torch.empty_like(p, device="meta").stride() for p in params]
    return flat, [flat.as_strided(p.shape, s, start) for p, s, start in zip(params, strides, starts, strict=True)]


def _layout(params: list[Tensor]) -> list[tuple[object, ...]]:
    return [(p.shape, p.stride(), p.device, _WIDER.get(p.dtype, p.dtype)) for p in params]


def _negative_or_non_finite(moments: Tensor) -> Tensor:
    low, high = torch.aminmax(as_real(moments))
    return ~((low >= 0) & (high < torch.inf))
