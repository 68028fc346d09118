"""What `protect` returns."""

from __future__ import annotations

from typing import Protocol

from ..incidents.incident import Incident
from ..session import Status


class ProtectedRun(Protocol):
    """A host that has hooked into its loop."""

    def status(self) -> Status | None:
        """None until the loop has started."""


class Protection:
    """What has happened to a protected run so far. `safetrain.protect` makes it, and it stays up to date."""

    def __init__(self, run: ProtectedRun) -> None:
        self._run = run

    @property
    def incidents(self) -> list[Incident]:
        """Each distinct fault so far, oldest first. A fault that recurs is counted in its incident."""
        status = self._run.status()
        return [] if status is None else status.incidents

    @property
    def promoted(self) -> list[str]:
        """The parts moved to fp32: module paths, or "<model>", "<loss function>" or "<everything>"."""
        status = self._run.status()
        return [] if status is None else status.promoted

    @property
    def skipped(self) -> int:
        """How many updates were skipped."""
        status = self._run.status()
        return 0 if status is None else status.skipped

    def __repr__(self) -> str:
        return f"Protection(incidents={len(self.incidents)}, promoted={self.promoted}, skipped={self.skipped})"
