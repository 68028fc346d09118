"""Saves the first few occurrences of each fault for `safetrain.reproduce`, within a cap on disk use."""

from __future__ import annotations

import logging

import safetensors

from ..diagnosis.explaining import save_case
from ..diagnosis.log import IncidentLog, find
from ..errors import CheckpointError, ConfigurationError, require_positive
from ..health.step import Step
from ..recovery.decision import Failure
from ..state import nests
from ..state.modules import unwrap

logger = logging.getLogger("safetrain")


class Reproducers:
    """Owns the files under incidents/, each with the weights, batch and random numbers of a failed step."""

    def __init__(self, log: IncidentLog, per_site: int, most_bytes: int) -> None:
        require_positive(max_saved_bytes=most_bytes)
        if per_site and log.folder is None:
            raise ConfigurationError("save_incidents needs somewhere to save them. Set output_dir too.")
        self._log, self._per_site, self._most_bytes = log, per_site, most_bytes
        self._complained = False

    def save(self, failure: Failure, step: Step, number: int) -> None:
        """Call before the failure is logged. It may rewind the step. The rank where it was born saves its batch."""
        log, incident, models = self._log, failure.incident, step.inventory.models
        known = find(log.incidents, incident, failure.action)
        if log.folder is None or failure.arithmetic is None or (known.count if known else 0) >= self._per_site:
            return
        step.rewind()
        name = "-".join(filter(None, [f"step-{number:08d}", log.update, incident.kind]))
        path = log.folder / "incidents" / f"{name}.safetensors"
        contents = nests.tensors_in([step.batches, [unwrap(model).state_dict() for model in models]])
        size = sum(tensor.numel() * tensor.element_size() for tensor in contents)
        rank, strategy, saved = incident.rank or 0, step.subject.strategy, False
        may_fit = step.ranks.gather(size)[rank] <= self._most_bytes
        states = [strategy.whole_state(model, rank=rank) for model in models if may_fit]
        if step.ranks.rank == rank:
            try:
                if size + sum(file.stat().st_size for file in path.parent.glob("*")) > self._most_bytes:
                    raise CheckpointError(
                        f"That would pass the cap of {self._most_bytes} bytes. Raise max_saved_bytes."
                    )
                incident.step = number
                save_case(path, incident, states, step.batches, step.random_state, failure.arithmetic, failure.scale)
                saved = True
            except (OSError, CheckpointError, safetensors.SafetensorError) as error:
                if not self._complained:
                    logger.warning("The incident of step %d was not saved. %s", number, error)
                self._complained = True
        if step.ranks.any(saved):
            incident.saved_to = str(path)
