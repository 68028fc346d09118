"""The backward passes that have added to an optimizer's gradients since they were cleared."""

from __future__ import annotations

import enum

from torch import Tensor

from ...replay.recording import Recording
from ...replay.tape import MOST_RECORDINGS


class Gradients(enum.Enum):
    """What the check of a backward has made of an optimizer's gradients."""

    SOUND = enum.auto()
    OVERFLOWED = enum.auto()
    """Only the script's loss scale is too high, which its GradScaler will see."""
    REDONE = enum.auto()
    FAILED = enum.auto()


class Accumulation:
    def __init__(self, *, is_all_recorded: bool = True, follows_an_overflow: bool = False) -> None:
        self.recordings: list[Recording] = []
        self.is_all_recorded = is_all_recorded
        """False if the gradients hold more than the `recordings` gave them."""
        self.forgotten_loss: list[Tensor] = []
        """The sum over the recordings that are no longer kept, if there were any."""
        self.scale: Tensor | None = None
        """The GradScaler's, on the device."""
        self.state = Gradients.SOUND
        self._follows_an_overflow = follows_an_overflow
        """Whether the gradients still hold what made the GradScaler leave out the last step."""
        self.starts_over = False
        """Whether all that failed was dropped, so that a further micro-batch can still make an update."""

    def add(self, recording: Recording, scale: Tensor | None) -> None:
        self.scale = scale
        self.recordings.append(recording)
        if self.starts_over:
            self.starts_over = False
            self.state = Gradients.SOUND
        if self._follows_an_overflow and scale is None:  # As in an attack, whose gradients are never applied.
            self.state = Gradients.OVERFLOWED
        if len(self.recordings) > MOST_RECORDINGS:
            oldest = self.recordings.pop(0)
            self.is_all_recorded = False
            if not oldest.is_dropped:
                self.forgotten_loss = [sum(self.forgotten_loss, oldest.loss)]

    @property
    def kept(self) -> list[Recording]:
        return [recording for recording in self.recordings if not recording.is_dropped]

    @property
    def are_micro_batches(self) -> bool:
        """Whether the same lines made them all. Otherwise they are terms of one loss, and none may be left out."""
        return len(self.recordings) > 1 and len({recording.lines for recording in self.recordings}) == 1
