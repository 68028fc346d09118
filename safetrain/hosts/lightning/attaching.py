"""Hooks into one Trainer object. No class is changed, and no callback is added."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...errors import ConfigurationError
from ..hosted_run import HostedRun
from ..options import Options
from . import private_api, setups
from .automatic import AutomaticUpdates
from .checkpoints import KEY, CheckpointHooks
from .manual import ManualUpdates
from .protected_fit import ProtectedFit

_MARK = "safetrain_run"


def attach(trainer: Any, options: Options) -> HostedRun:
    if _MARK in vars(trainer):
        raise ConfigurationError("This Trainer is protected already. Call safetrain.protect once, with all options.")
    if trainer.state.stage is not None:
        raise ConfigurationError("This Trainer is running already. Call safetrain.protect before trainer.fit.")
    setups.refuse_trainer(trainer)
    private_api.require_seams(trainer)
    vars(trainer)[_MARK] = fit = ProtectedFit(trainer, options)
    _Stages(trainer, fit).install()
    return fit


class _Stages:
    """Owns the hooks that last for one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, fit: ProtectedFit) -> None:
        self._trainer = trainer
        self._fit = fit
        self._checkpoints = CheckpointHooks(trainer, fit)
        self._undo: contextlib.ExitStack | None = None

    def install(self) -> None:
        strategy = self._trainer.strategy
        private_api.wrap(strategy, "setup", self._setup)
        private_api.wrap(strategy, "on_exception", self._on_exception)
        private_api.wrap(strategy, "teardown", self._teardown)
        private_api.wrap(strategy, "save_checkpoint", self._checkpoints.save)
        if hasattr(strategy.launcher, "get_extra_results"):  # ddp_spawn and ddp_notebook train in other processes.
            private_api.wrap(strategy.launcher, "get_extra_results", self._send_home)
            private_api.wrap(strategy.launcher, "update_main_process_results", self._receive)

    def _setup(self, stock: Callable[..., None], trainer: Any) -> None:
        is_fitting = trainer.state.fn == "fit"
        module = trainer.lightning_module
        setups.refuse_trainer(trainer)
        if is_fitting:
            private_api.require_seams_of_fit(trainer)
            setups.refuse_before_setup(trainer)
        stock(trainer)
        self._fit.follow(module)
        self._undo = undo = contextlib.ExitStack()
        self._checkpoints.install(undo)
        for stage in ("val", "test", "predict"):
            undo.callback(private_api.wrap(trainer.precision_plugin, f"{stage}_step_context", self._evaluating))
        if not is_fitting:
            return
        setups.refuse_after_setup(trainer)
        if self._fit.options.output_dir is None:
            self._fit.folder = setups.output_folder(trainer)
        updates = (AutomaticUpdates if module.automatic_optimization else ManualUpdates)(trainer, self._fit)
        updates.install(undo)
        self._checkpoints.before_saving = updates.settle

        def after_settling(stock: Callable[[], None]) -> None:
            updates.settle()
            stock()

        for hook in ("on_validation_start", "on_train_end"):
            undo.callback(private_api.wrap(trainer.strategy, hook, after_settling))

    @contextlib.contextmanager
    def _evaluating(self, stock: Callable[..., Any]) -> Iterator[None]:
        with stock(), self._fit.autocast():
            yield

    def _on_exception(self, stock: Callable[..., None], exception: BaseException) -> None:
        self._fit.end(exception)
        stock(exception)

    def _teardown(self, stock: Callable[[], None]) -> None:
        undo = self._undo
        self._undo = None
        self._checkpoints.before_saving = None
        if undo is not None:
            undo.close()
        self._fit.end()
        self._fit.let_go_of_ddp()
        stock()

    def _send_home(self, stock: Callable[..., dict[str, Any]], trainer: Any) -> dict[str, Any]:
        # As bytes, since a tensor would be shared with a process that is about to end.
        torch.save(self._fit.states(), packed := io.BytesIO())
        return stock(trainer) | {KEY: packed.getvalue()}

    def _receive(self, stock: Callable[..., None], trainer: Any, extra: dict[str, Any]) -> None:
        stock(trainer, extra)
        self._fit.load(torch.load(io.BytesIO(extra[KEY]), map_location="cpu", weights_only=True))
