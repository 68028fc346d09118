"""What `protect` returns."""

from __future__ import annotations

from ..incidents.incident import Incident
from .hosted_run import HostedRun


class Protection:
    """What has happened to a protected run so far. `safetrain.protect` makes it, and it stays up to date."""

    def __init__(self, run: HostedRun) -> None:
        self._run = run

    @property
    def incidents(self) -> list[Incident]:
        """Each distinct fault so far, oldest first. A fault that recurs is counted in its incident."""
        return self._run.incidents

    @property
    def promoted(self) -> list[str]:
        """The parts moved to fp32: module paths, or "<model>", "<loss function>" or "<everything>"."""
        return self._run.promoted

    @property
    def skipped(self) -> int:
        """How many updates were skipped."""
        return self._run.skipped

    def __repr__(self) -> str:
        return f"Protection(incidents={len(self.incidents)}, promoted={self.promoted}, skipped={self.skipped})"
