"""Saves the first few occurrences of each fault for `safetrain.reproduce`, within a cap on disk use."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

from ..errors import CheckpointError, ConfigurationError, require_positive
from ..incidents.incident import Incident
from ..incidents.log import IncidentLog, find
from ..precision.promotion import PrecisionPlan
from ..recovery.decision import Failure
from ..replay.step import Step
from ..state import nests
from ..state.modules import unwrap
from ..state.storage import load_tree, save_tree

logger = logging.getLogger("safetrain")

CASE_FORMAT = 1


class Reproducers:
    """Writes the files under incidents/, each with the weights, batch and random numbers of a failed step."""

    def __init__(self, log: IncidentLog, per_site: int, most_bytes: int) -> None:
        require_positive(max_saved_bytes=most_bytes)
        if per_site and log.folder is None:
            raise ConfigurationError("save_incidents needs somewhere to save them. Set output_dir too.")
        self._log = log
        self._per_site = per_site
        self._most_bytes = most_bytes
        self._complained = False

    def save(self, failure: Failure, step: Step, number: int) -> None:
        """Call before the failure is logged. It may rewind the step. The rank where it was born saves its batch."""
        log = self._log
        incident = failure.incident
        models = step.model_index.models
        known = find(log.incidents, incident, failure.action)
        if log.folder is None or failure.precision_plan is None or (known.count if known else 0) >= self._per_site:
            return
        step.rewind()
        name = "-".join(filter(None, [f"step-{number:08d}", log.update, incident.kind]))
        path = log.folder / "incidents" / f"{name}.safetensors"
        contents = nests.tensors_in([step.batches, [unwrap(model).state_dict() for model in models]])
        size = sum(tensor.numel() * tensor.element_size() for tensor in contents)
        rank = incident.rank or 0
        strategy = step.trained.strategy
        saved = False
        may_fit = step.ranks.gather(size)[rank] <= self._most_bytes
        states = [strategy.whole_state(model, rank=rank) for model in models if may_fit]
        if step.ranks.rank == rank:
            try:
                if size + sum(file.stat().st_size for file in path.parent.glob("*")) > self._most_bytes:
                    raise CheckpointError(
                        f"That would pass the cap of {self._most_bytes} bytes. Raise max_saved_bytes."
                    )
                incident.step = number
                save_case(path, incident, states, step, failure.precision_plan, failure.scale)
                saved = True
            except (OSError, CheckpointError, safetensors.SafetensorError) as error:
                if not self._complained:
                    logger.warning("The incident of step %d was not saved. %s", number, error)
                self._complained = True
        if step.ranks.any(saved):
            incident.saved_to = str(path)


def save_case(
    path: Path,
    incident: Incident,
    model_states: Sequence[dict[str, Any]],
    step: Step,
    precision_plan: PrecisionPlan,
    scale: float,
) -> None:
    """Store all that a step depends on, apart from its code."""
    case = {
        "format": CASE_FORMAT,
        "incident": dataclasses.asdict(incident),
        "models": list(model_states),
        "training": {path: module.training for path, module in precision_plan.paths.items()},
        "batches": step.batches,
        "shares": step.shares(),
        "elsewhere": {
            name: str(tensor.device)
            for name, tensor in nests.named_tensors(step.batches)
            if tensor.device != torch.empty(0, device=precision_plan.device).device
        },
        "random": dataclasses.asdict(step.random_state),
        "dtype": precision_plan.dtype,
        "promotions": [dataclasses.asdict(promotion) for promotion in precision_plan.promotions],
        "scale": scale,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_tree(case, path)


def load_case(path: Path) -> dict[str, Any]:
    try:
        case: dict[str, Any] = load_tree(path)
        version = case["format"]
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is no saved incident ({error}). Pass an incident's `saved_to`.") from error
    if version > CASE_FORMAT:
        raise CheckpointError(f"{path} has format {version}, from a newer safetrain. Upgrade safetrain to open it.")
    return case
