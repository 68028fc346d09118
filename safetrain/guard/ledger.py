"""The record of a Guard's incidents: each is logged once, and counted after that."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ..diagnosis.incident import Incident, site_of, write_records
from ..errors import TrainingHalted, unknown_choice

logger = logging.getLogger("safetrain")

POLICIES = ("mend", "skip", "raise")
ONLY_REPORTED = "Nothing was changed, and training goes on."
UNTOUCHED = "Weights, optimizer and buffers are untouched."


class Ledger:
    def __init__(self, policy: str, folder: Path | None, *, is_main: bool) -> None:
        if policy not in POLICIES:
            raise unknown_choice("policy", policy, POLICIES)
        self.policy, self.folder, self.is_main = policy, folder, is_main
        self.incidents: list[Incident] = []
        self.latest: Incident | None = None
        self.step = 0
        """The number that incidents get."""
        self.update: str | None = None
        self.on_new: Callable[[Incident], None] | None = None
        self.can_go_back: Callable[[Incident], bool] | None = None
        """Whether a Trainer will catch this halt and return to an earlier state. It then keeps the record itself."""

    @property
    def may_mend(self) -> bool:
        return self.policy == "mend"

    def find(self, incident: Incident, action: str) -> Incident | None:
        site = site_of(incident)
        return next((known for known in self.incidents if known.action == action and site_of(known) == site), None)

    def record(self, incident: Incident, action: str, outcome: str) -> Incident:
        """Note what was done about a fault. Under the policy "raise" nothing is done but to stop."""
        if self.policy == "raise":
            self.halt(incident, "Training stopped at its first incident, as policy='raise' asks.")
        return self.enter(incident, action, outcome)

    def halt(self, incident: Incident, outcome: str) -> NoReturn:
        if self.policy != "raise" and self.can_go_back is not None and self.can_go_back(incident):
            raise TrainingHalted(incident)
        raise TrainingHalted(self.enter(incident, "halted", outcome))

    def enter(self, incident: Incident, action: str, outcome: str, *, merge: bool = True) -> Incident:
        known = self.find(incident, action) if merge else None
        if known is not None:
            known.count += 1
            known.last_step = self.step
        else:
            incident.step = incident.last_step = self.step
            incident.action, incident.outcome, incident.update = action, outcome, self.update
            self.incidents.append(incident)
            if self.is_main:
                logger.log(logging.ERROR if action == "halted" else logging.WARNING, "%s", incident)
        self.latest = known or incident
        self._write(self.latest)
        if known is None and self.on_new is not None:
            self.on_new(incident)
        return self.latest

    def _write(self, incident: Incident) -> None:
        if self.folder is None or not self.is_main:
            return
        try:
            write_records(self.folder / "incidents.jsonl", [incident], keep_others=True)
        except OSError as error:
            if incident.count == 1:
                logger.warning("Could not write the incident to %s: %s", self.folder, error)
