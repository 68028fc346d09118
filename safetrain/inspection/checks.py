"""Judges one checkpoint's tensors, reading one at a time."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..diagnosis.clues import HUGE_WEIGHT, is_a_mask
from ..incidents.wording import describe_non_finite, listed
from ..optim.moments import count_problems
from ..precision.loss_scale import FP16_MAX, LossScale
from ..state import nests
from ..state.tensors import HALF, is_finite, is_finite_or_masked, peak, values_of
from . import parameter_names
from .contents import ParameterSlot, SavedCheckpoint, number
from .safetensors_files import StoredTensor

NOT_FINITE = "Not finite"
HUGE = "Huge"
BEYOND_FP16 = "Beyond fp16's range"
GROWN = "Grown a hundredfold since the checkpoint before"
DIVERGED = "From after the loss diverged"
MOMENTS = "Damaged Adam moments"
OTHER_STATE = "Optimizer state that is not finite"
SCALE = "Collapsed loss scale"
COARSE = "Too coarse for the learning rate"
LARGE_BUFFER = "Harmless unless cast to fp16"
BAD_WEIGHTS = {NOT_FINITE, HUGE, BEYOND_FP16, GROWN, DIVERGED}
DAMAGE = {*BAD_WEIGHTS, MOMENTS, OTHER_STATE, SCALE}

# A file does not say which tensors are buffers, so their names must.
_LEARNT = re.compile(r"(^|\.)(weight|running_mean|running_var)$")
_LIMIT = re.compile(r"(^|[._])(a?min|a?max|best|low|high|bounds?|mask)(_[^.]*)?$")
STATISTIC = re.compile(
    r"(^|[._])(running|counts?|num|n|steps?|total|sum|size|freqs?|var|mean|histogram|(fp8|weight|input)_scale)(_[^.]*)?$"
)
_SAMPLED = 4096
_CALM = 10  # Updates since the last overflow. A scale that is low and steady suits a large loss.
_ADAM = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_KEEPS_SMALL_UPDATES = re.compile("master|fp32|stochastic|kahan|compensat")


@dataclass
class Examination:
    """What was found in one checkpoint."""

    saved: SavedCheckpoint
    problems: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Under each heading, the tensors and their values in words."""
    peaks: dict[str, float] = field(default_factory=dict)
    """Each weight's largest magnitude, or Inf if it is not finite. Masks are left out."""
    half_gaps: dict[str, float] = field(default_factory=dict)
    """For weights in half precision: an update below this leaves most elements as they are."""

    @property
    def is_intact(self) -> bool:
        return self.saved.error is None and DAMAGE.isdisjoint(self.problems)


def examine(saved: SavedCheckpoint) -> Examination:
    found = Examination(saved)
    if saved.error is not None:
        return found
    try:
        for name, weight in saved.weights.items():
            if f"{name}.absmax" not in saved.weights:  # bitsandbytes may store 4-bit codes as floats.
                _check_weight(found, name, weight.read())
        for slot, names in zip(saved.slots, parameter_names.candidates(saved), strict=True):
            _check_slot(found, slot, names)
            _check_resolution(found, slot, names)
        _check_scales(found)
    except Exception as error:  # Damaged bytes can describe any tensor.
        saved.error = f"Its tensors cannot be read ({error}). Copy it again, or use another checkpoint."
    return found


def _check_weight(found: Examination, name: str, tensor: Tensor) -> None:
    is_float8 = str(tensor.dtype).startswith("torch.float8")
    values = values_of(tensor.bfloat16() if is_float8 else tensor)
    if values is None:
        return
    largest = peak(values)
    if not math.isfinite(largest):
        is_limit = _LIMIT.search(name) and not values.isnan().any()
        if _LEARNT.search(name) or not (is_limit or is_finite_or_masked(values)):
            found.problems[NOT_FINITE].append(f"{name!r} has {describe_non_finite(values)}")
            found.peaks[name] = math.inf
        return
    if is_float8 or _LIMIT.search(name):  # Codes and limits, whose size says nothing.
        return
    if largest > FP16_MAX:
        if values.amax() <= FP16_MAX and is_a_mask(values) and not _LEARNT.search(name):
            return
        heading = HUGE if largest >= HUGE_WEIGHT else BEYOND_FP16
        if STATISTIC.search(name) and not (heading == HUGE and _LEARNT.search(name)):
            heading = LARGE_BUFFER
        found.problems[heading].append(f"{name!r} reaches {largest:.3g}")
    found.peaks[name] = largest
    if values.dtype in HALF:
        typical = float(values.flatten()[:: (values.numel() // _SAMPLED) | 1].abs().median())
        found.half_gaps[name] = typical and 2.0 ** math.floor(math.log2(typical)) * torch.finfo(values.dtype).eps / 2


def _described(slot: ParameterSlot, names: list[str]) -> str:
    if len(names) == 1:
        return repr(names[0])
    return f"parameter {slot.key!r}" + (f" (one of {listed(sorted(map(repr, names)), most=4)})" if names else "")


def _check_slot(found: Examination, slot: ParameterSlot, names: list[str]) -> None:
    stored: dict[str, StoredTensor] = {}
    nests.map_leaves(lambda each, path: stored.setdefault(path[1:], each), slot.state, _is_stored)
    moments = {key: stored[key].read() for key in _ADAM if key in stored}
    is_adam = "exp_avg" in moments and "exp_avg_sq" in moments and len({each.shape for each in moments.values()}) == 1
    if is_adam and all(values_of(each) is not None for each in moments.values()):
        # Other optimizers use these names too. Only Adam's own betas put a floor under the second moment.
        betas = [number(beta) or 0.0 for beta in slot.group["betas"]] if "amsgrad" in slot.group else [0.0, 0.0]
        if counts := count_problems(moments, betas[:2]):
            damage = listed([f"{count} {problem}" for problem, count in counts.items()])
            found.problems[MOMENTS].append(f"{_described(slot, names)} has {damage}")
        stored = {key: each for key, each in stored.items() if key not in moments}
    for key, each in stored.items():
        if not is_finite(values := each.read()):
            found.problems[OTHER_STATE].append(f"{key} of {_described(slot, names)} has {describe_non_finite(values)}")


def _is_stored(value: object) -> bool:
    return isinstance(value, StoredTensor)


def _check_resolution(found: Examination, slot: ParameterSlot, names: list[str]) -> None:
    """Whether most updates of a half-precision weight round away, even at the top of the schedule."""
    group = slot.group
    saved = found.saved
    gap = min((found.half_gaps.get(name, 0.0) for name in names), default=0.0)
    if not gap or slot.moment is None:
        return
    # torch's optimizers and bitsandbytes' round to nearest. Wider state than the weight's is that of a master.
    moment = slot.moment.read()
    if not ("state1" in slot.state or ("maximize" in group and moment.dtype in HALF)):
        return
    same_shape = [name for name, weight in saved.weights.items() if weight.shape == slot.moment.shape]
    signs = [*slot.state, *(key for key, value in group.items() if value is True), *same_shape]
    if any(_KEEPS_SMALL_UPDATES.search(str(sign)) for sign in signs):
        return
    rates = [number(group.get(key)) or 0.0 for key in ("lr", "initial_lr", "max_lr")]
    rate = max(rates if "initial_lr" in group else rates + saved.rates)  # A schedule by hand starts from the config.
    # SGD's step grows with the gradient. An adaptive optimizer's is about the rate at most.
    update = rate if "betas" in group or "eps" in group else rate * float(moment.abs().mean())
    if 0 < update < gap:
        found.problems[COARSE].append(
            f"{_described(slot, names)} loses most updates below {gap:.2g}, and lr={rate:.3g} makes them {update:.2g}"
        )


def _check_scales(found: Examination) -> None:
    ours = [state for state in found.saved.scales if "calm_updates" in state]
    for state in ours or found.saved.scales:
        scale = number(state["scale"]) or 0.0
        is_falling = not ours and scale < 1 and (number(state["_growth_tracker"]) or 0) < _CALM
        if is_falling or not LossScale.minimum < scale < math.inf:
            found.problems[SCALE].append(f"{scale:.3g}, so the gradients overflowed step after step")
