"""Manual optimization without closures, which is protected as an unchanged script is."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ...session import Session
from ...settings import Settings
from ...state.functions import replacing
from ...wrapping import wrap
from .. import script


class PlainTraining:
    """Hands a module's `training_step`, and nothing else of Lightning's loop, to the host of scripts."""

    def __init__(self, trainer: Any, session: Session, settings: Settings) -> None:
        self._module = trainer.lightning_module
        # The recording does not reach Lightning's wrapper, so gradients that were redone would not be averaged.
        if trainer.world_size > 1 and settings.may_mend:
            settings = dataclasses.replace(settings, policy="skip")
        self._loop = script.attach(self._module, trainer.optimizers, settings, session)

    @property
    def has_seen_a_forward(self) -> bool:
        return self._loop.calls > 0

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Under DDP, `training_step` runs inside a call of the model, which must not be taken for the forward pass."""
        undo = wrap(self._module, "training_step", _recorded)
        try:
            with replacing(script.PATCHES, "paused", True):
                yield
        finally:
            undo()

    def end(self) -> None:
        script.PATCHES.remove(self._loop, quietly=True)


def _recorded(training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with replacing(script.PATCHES, "paused", False):
        return training_step(*args, **kwargs)
