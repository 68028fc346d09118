"""What a session keeps of optimizers whose steps are only recorded. It holds no model, and outlives them."""

from __future__ import annotations

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch

from ...errors import TrainingHalted
from ...incidents.incident import Incident
from ...incidents.log import IncidentLog
from ...monitors.divergence import DivergenceMonitor
from ...parallel.ranks import all_ranks
from ...precision.exchanges import COMPILER
from ...precision.promotion import LOSS_FUNCTION
from ...report import HOSTED_LOGS
from ...settings import Settings
from ...state.files import write_atomically
from ..counters import Counters
from ..cures import Cures
from ..run_folder import set_earlier_incidents_aside

logger = logging.getLogger("safetrain")

_CURES_FILE = "cures.json"
_CURES_FORMAT = 1


class _LazyLog(IncidentLog):
    """Touches its folder only at the first incident, so that a healthy script leaves nothing behind."""

    holds_an_earlier_run = True

    def _write(self, incident: Incident) -> None:
        if self.folder is not None and self.is_main and self.holds_an_earlier_run:
            set_earlier_incidents_aside(self.folder)
            self.holds_an_earlier_run = False
        super()._write(incident)


class RecordedRun:
    """The log, counts and cures that all such optimizers share. It stays empty until `begin`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.log = _LazyLog(None, is_main=True)
        self.counters: list[Counters] = []
        self.monitors: list[DivergenceMonitor] = []
        self.overflows = 0
        """The steps that the script's GradScaler left out while it looked for its scale."""
        self.autocast = torch.float32
        """The half precision of the script's autocast, once one was seen."""
        self.collects_own_data = False
        self.setup: dict[str, Any] = {}
        """The precision, device and world size, for the summary."""
        self.is_open = False
        self._earlier_incidents = 0
        self._use(Cures())

    @property
    def halt(self) -> TrainingHalted | None:
        """The last one since `begin`. The script may have caught it, and an exit handler does not see it."""
        halts = [each for each in self.log.incidents[self._earlier_incidents :] if each.action == "halted"]
        return TrainingHalted(halts[-1]) if halts else None

    def begin(self, settings: Settings) -> None:
        self.settings = settings
        self.is_open = True
        self._earlier_incidents = len(self.log.incidents)
        self.log.is_main = not int(os.environ.get("RANK", "0"))
        if settings.output_dir is not None:
            self.log.folder = Path(settings.output_dir).absolute()
            self._take_up_cures(self.log.folder / HOSTED_LOGS / _CURES_FILE)

    def note_setup(self, precision: str, device: torch.device) -> None:
        """A script may join its process group after `protect`, and leaves it before the summary."""
        ranks = all_ranks(torch.device("cpu"))
        self.setup = {"precision": precision, "device": str(device), "world_size": ranks.size}
        if ranks.size > 1:
            self.log.is_main = ranks.rank == 0

    def _use(self, cures: Cures) -> None:
        self.cures = cures
        self.has_cures = cures != Cures()
        exchanged = [each.part for each in cures.exchanges if each.kernel != COMPILER]
        promoted = [each.path for each in cures.promotions]
        self.has_cured_own_lines = LOSS_FUNCTION in (*cures.derivatives, *exchanged, *promoted)

    def keep_cures(self, cures: Cures) -> None:
        """They hold for all optimizers, and for a restart into the same folder."""
        self._use(cures)
        folder = self.log.folder
        if folder is None or not self.log.is_main:
            return
        record = {"format": _CURES_FORMAT, **cures.state_dict()}
        try:
            (folder / HOSTED_LOGS).mkdir(parents=True, exist_ok=True)
            write_atomically(folder / HOSTED_LOGS / _CURES_FILE, json.dumps(record, indent=2) + "\n")
        except OSError as error:
            logger.warning("Could not write the cures to %s, so a restart will lack them: %s", folder, error)

    def _take_up_cures(self, path: Path) -> None:
        if not path.is_file():
            return
        try:
            record = json.loads(path.read_bytes())
            if record["format"] > _CURES_FORMAT:
                raise ValueError("a later version of safetrain wrote it")
            self._use(Cures.from_state_dict(record))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            logger.warning("%s cannot be read (%s), so the run starts without its cures.", path, error)
            return
        if self.log.is_main:
            logger.warning("The cures of an earlier run are taken up from %s. Delete it to start without them.", path)
