"""A Guard's state dict."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..diagnosis.incident import from_record
from ..errors import CheckpointError
from ..precision.autocasting import DTYPES, resolve_precision
from ..precision.cpu_path import HALF
from ..precision.promotion import Arithmetic, Promotion
from .learner import Learner
from .step import Counters, Stepper

logger = logging.getLogger("safetrain")

FORMAT = 1


def state_dict(stepper: Stepper) -> dict[str, Any]:
    ema = stepper.updater.ema
    return {
        "format": FORMAT,
        "precision": stepper.arithmetic.name,
        "promotions": [dataclasses.asdict(promotion) for promotion in stepper.arithmetic.promotions],
        "loss_scale": stepper.loss_scale.state_dict(),
        "masters": _masters(stepper.learner),
        "ema": None if ema is None else ema.state_dict(),
        "counters": dataclasses.asdict(stepper.counters),
        "recent_skips": list(stepper.recent_skips),
        "audit": stepper.audit.state_dict(),
        "divergence": stepper.divergence.state_dict(),
        "incidents": [dataclasses.asdict(incident) for incident in stepper.ledger.incidents],
    }


def _masters(learner: Learner) -> dict[str, Any]:
    # The optimizer's state is kept here too, since its own load_state_dict rounds it to the weights' dtype.
    return {
        name: {"weight": learner.masters.of[weight], "state": dict(_optimizer_state(learner, weight))}
        for name, weight in zip(learner.names, learner.weights, strict=True)
        if weight in learner.masters.of
    }


def _optimizer_state(learner: Learner, weight: Tensor) -> dict[str, Any]:
    return next((optimizer.state[weight] for optimizer in learner.optimizers if weight in optimizer.state), {})


def load_state_dict(stepper: Stepper, state: Mapping[str, Any], *, adopt_precision: bool) -> None:
    if "format" not in state:
        raise CheckpointError(
            "This is not a Guard's state dict. A GradScaler's goes to guard.loss_scale.load_state_dict."
        )
    if state["format"] > FORMAT:
        raise CheckpointError(f"This Guard state has format {state['format']}. Upgrade safetrain to load it.")
    learner = stepper.learner
    learner.take_inventory()
    precision = resolve_precision(state["precision"], learner.device) if adopt_precision else stepper.arithmetic.name
    same_precision = precision == state["precision"]
    if not same_precision:
        logger.warning(
            "The state was saved in %s and goes on in %s, without its promotions.", state["precision"], precision
        )
    promotions = [Promotion(saved["path"], tuple(saved["spared"])) for saved in state["promotions"] if same_precision]
    stepper.arithmetic = Arithmetic(DTYPES[precision], learner.device, learner.paths, promotions)
    _load_masters(learner, state["masters"])
    if (ema := stepper.updater.ema) is not None and state["ema"] is not None:
        ema.load_state_dict(state["ema"])
    stepper.updater.track_weights()
    stepper.loss_scale.load_state_dict(state["loss_scale"])
    stepper.counters = Counters(**state["counters"])
    stepper.recent_skips.clear()
    stepper.recent_skips.extend(state["recent_skips"])
    stepper.audit.load_state_dict(state["audit"])
    stepper.divergence.load_state_dict(state["divergence"])
    stepper.ledger.incidents = [from_record(record) for record in state["incidents"]]
    stepper.needs_inspection = True


@torch.no_grad()
def _load_masters(learner: Learner, saved: Mapping[str, Any]) -> None:
    weights = dict(zip(learner.names, learner.weights, strict=True))
    for name, entry in saved.items():
        if name in weights and weights[name].shape != entry["weight"].shape:
            raise CheckpointError(f"The saved master of {name!r} has another shape. Load it into the same model.")
    mastered = {name: weight for name, weight in weights.items() if name in saved and weight.dtype in HALF}
    learner.masters.add(list(mastered.values()))
    for name, weight in mastered.items():
        learner.masters.of[weight].copy_(saved[name]["weight"])
        state = _optimizer_state(learner, weight)
        for key, value in saved[name]["state"].items():
            if isinstance(value, Tensor) and key in state:
                state[key] = value.to(state[key].device, copy=True)
