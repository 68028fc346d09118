"""Saves the first few occurrences of each fault for `safetrain.reproduce`, within a cap on disk use."""

from __future__ import annotations

import logging

import safetensors

from ..diagnosis.explaining import save_case
from ..diagnosis.incident import Incident
from ..errors import CheckpointError, ConfigurationError
from ..guard.ledger import Ledger
from ..health.passes import Passes
from ..precision.promotion import Arithmetic
from ..state import nests
from ..state.modules import unwrap

logger = logging.getLogger("safetrain")


class Cases:
    def __init__(self, ledger: Ledger, per_site: int, most_bytes: int) -> None:
        if per_site and ledger.folder is None:
            raise ConfigurationError("save_incidents needs somewhere to save them. Set output_dir too.")
        self._ledger, self._per_site, self._most_bytes = ledger, per_site, most_bytes
        self._complained = False

    def save(self, incident: Incident, action: str, passes: Passes, arithmetic: Arithmetic, scale: float) -> None:
        """Call before the incident is recorded. The rank where the fault was born saves its own batch."""
        ledger, learner = self._ledger, passes.learner
        known = ledger.find(incident, action)
        if ledger.folder is None or (known.count if known else 0) >= self._per_site:
            return
        passes.rewind()
        name = "-".join(filter(None, [f"step-{ledger.step:08d}", ledger.update, incident.kind]))
        path = ledger.folder / "incidents" / f"{name}.safetensors"
        saved = False
        if learner.ranks.rank == (incident.rank or 0):
            contents = nests.tensors_in([passes.batches, [unwrap(model).state_dict() for model in learner.models]])
            size = sum(tensor.numel() * tensor.element_size() for tensor in contents)
            try:
                if size + sum(file.stat().st_size for file in path.parent.glob("*")) > self._most_bytes:
                    raise CheckpointError(
                        f"That would pass the cap of {self._most_bytes} bytes. Raise max_saved_bytes."
                    )
                incident.step = ledger.step
                save_case(path, incident, learner.models, passes.batches, passes.random_state, arithmetic, scale)
                saved = True
            except (OSError, CheckpointError, safetensors.SafetensorError) as error:
                if not self._complained:
                    logger.warning("The incident of step %d was not saved. %s", ledger.step, error)
                self._complained = True
        if learner.ranks.any(saved):
            incident.saved_to = str(path)
