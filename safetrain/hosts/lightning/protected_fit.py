"""Keeps the `Session` of a Lightning Trainer, which comes to know its module, checkpoint and optimizers one by one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...incidents.trackers import IncidentTrackers
from ...session import HostedStep, HostOptions, Session, Status
from ...settings import Settings
from ..fallback import Fallback
from ..refusals import refuse_foreign_updates
from . import setups
from .plain import PlainTraining

State = Mapping[str, Any]
"""A Guard's state dict."""


class ProtectedFit:
    """Starts a session for each new module or loaded checkpoint, and adds each optimizer at its first step.

    Lightning loads a checkpoint's optimizers after it has shown us the checkpoint, and may evaluate without any.
    """

    def __init__(self, trainer: Any, settings: Settings, fallback: Fallback) -> None:
        self.fallback = fallback
        self._trainer = trainer
        self._trackers = IncidentTrackers(functools.partial(_loggers_of, trainer))
        self._asked = settings
        self._settings = settings
        self._session: Session | None = None
        self._module: nn.Module | None = None
        self._added: dict[str, Any] = {}
        """The optimizers that have stepped in this call of `fit`."""
        self._stock_scale: State = {}
        self.plain: PlainTraining | None = None
        """Set while a module that optimizes by hand has passed no closure, and once it has stepped without one."""

    @property
    def session(self) -> Session:
        assert self._session is not None, "Lightning sets a stage up before it runs any."
        return self._session

    def status(self) -> Status | None:
        return None if self._session is None else self._session.status()

    def follow(self, module: nn.Module) -> None:
        """A stage begins. What was learnt about the same module still holds."""
        if module is self._module:
            return
        states = self.states() if self._module is None else {}  # Spawned processes may have sent theirs home.
        self._module = module
        folder = self._asked.output_dir or setups.output_folder(self._trainer)
        self._settings = dataclasses.replace(self._asked, output_dir=folder)
        self.load(states)

    def load(self, states: Mapping[int, State], stock_scale: State | None = None) -> None:
        """Go on from these states, by the optimizers' positions, or from a stock GradScaler's, at the next step."""
        self.end()
        precision = self._asked.precision or setups.precision_of(self._trainer)
        settings = dataclasses.replace(self._settings, precision=precision)
        self._session = Session(self._trainer.lightning_module, settings, [self._trackers])
        for position, state in states.items():
            self._session.load_state_dict(state, _name(position))
        self._added = {}
        self.plain = None
        self._stock_scale = stock_scale or {}

    def states(self, *, of_all_ranks: bool = False) -> dict[int, dict[str, Any]]:
        if self._session is None:
            return {}
        names = self._session.status().names
        return {_position(name): self._session.state_dict(name, of_all_ranks=of_all_ranks) for name in names}

    @property
    def needs_closures(self) -> bool:
        """Whether the settings need the whole step."""
        settings = self._settings
        return bool(settings.precision or settings.loss_scale or settings.save_incidents)

    def watch_as_a_plain_loop(self) -> None:
        """It goes on from the steps that were taken with closures, if any."""
        self.session.close()
        self.session.drop_masters()
        self.plain = PlainTraining(self._trainer, self.session, self._settings)

    def drop_masters(self) -> None:
        if self._session is not None:
            self._session.drop_masters()

    def use_closures(self) -> None:
        if self.plain is not None:
            self.plain.end()
            self.plain = None

    def begin_step(self, optimizer: Any, options: HostOptions) -> HostedStep:
        name = _name(self._trainer.optimizers.index(optimizer))
        if self._added.get(name) is not optimizer:
            self._add(optimizer, name)
        return self.session.begin_step(options, name)

    def _add(self, optimizer: Any, name: str) -> None:
        trainer = self._trainer
        session = self.session
        refuse_foreign_updates(trainer.strategy.model, [optimizer])
        has_a_state = name in session.status().names
        session.add(trainer.strategy.model, optimizer, name, label=len(trainer.optimizers) > 1)
        if not has_a_state:
            session.status(name).loss_scale.load_state_dict(self._stock_scale)
        if not self._added:
            session.open_logs(trainer.global_step)
        self._added[name] = optimizer

    def end(self, error: BaseException | None = None) -> None:
        if self.plain is not None:
            self.plain.end()
        if self._session is not None:
            self._session.close(error)

    def let_go_of_ddp(self) -> None:
        """Lightning drops its wrapper after each stage, and the wrapper's buckets are as large as the model."""
        if self._trainer.strategy.model is not self._trainer.lightning_module:
            for name in self._added:
                self.session.rewrap(self._trainer.lightning_module, name)
        self._added = {}


def _loggers_of(trainer: Any) -> list[Any]:
    return list(trainer.loggers) if trainer.is_global_zero else []


def _name(position: int) -> str:
    return f"optimizer {position}"


def _position(name: str) -> int:
    return int(name.rpartition(" ")[2])
