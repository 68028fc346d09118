"""Hooks into one Trainer object. No class is changed, and no callback is added."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ...errors import ConfigurationError
from ...settings import Settings
from ...wrapping import wrap
from ..fallback import Fallback
from ..refusals import mark_as_protected
from . import private_api, setups
from .automatic import AutomaticUpdates
from .checkpoints import KEY, CheckpointHooks
from .manual import ManualUpdates
from .protected_fit import ProtectedFit


def attach(trainer: Any, settings: Settings, fallback: Fallback) -> LightningHost:
    if trainer.state.stage is not None:
        raise ConfigurationError("This Trainer is running already. Call safetrain.protect before trainer.fit.")
    setups.refuse_trainer(trainer)
    private_api.require_seams(trainer)
    mark_as_protected(trainer)
    return LightningHost(trainer, ProtectedFit(trainer, settings, fallback))


class LightningHost:
    """Installs the hooks that last for one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, fit: ProtectedFit) -> None:
        self._trainer = trainer
        self._fit = fit
        self.status = fit.status
        self._checkpoints = CheckpointHooks(trainer, fit)
        self._undo: list[contextlib.ExitStack] = []
        """For each running stage. A callback may call `test` in the middle of `fit`."""
        strategy = trainer.strategy
        outer = fit.fallback.outer
        fit.fallback.unhook = self._unhook
        wrap(strategy, "setup", outer(self._setup))
        wrap(strategy, "on_exception", outer(self._on_exception))
        wrap(strategy, "teardown", outer(self._teardown))
        wrap(strategy, "save_checkpoint", outer(self._checkpoints.save))
        if hasattr(strategy.launcher, "get_extra_results"):  # ddp_spawn and ddp_notebook train in other processes.
            wrap(strategy.launcher, "get_extra_results", self._send_home)
            wrap(strategy.launcher, "update_main_process_results", self._receive)

    def _setup(self, stock: Callable[..., None], trainer: Any) -> None:
        is_fitting = trainer.state.fn == "fit"
        module = trainer.lightning_module
        outer = self._fit.fallback.outer
        undo = contextlib.ExitStack()
        self._undo.append(undo)
        undo.callback(self._fit.let_go_of_ddp)
        undo.callback(self._fit.end)
        setups.refuse_trainer(trainer)
        if is_fitting:
            private_api.require_seams_of_fit(trainer)
            setups.refuse_before_setup(trainer)
        stock(trainer)
        if is_fitting:
            setups.refuse_after_setup(trainer)
        self._fit.follow(module)
        undo.callback(wrap(trainer.precision_plugin, "on_load_checkpoint", outer(self._checkpoints.load)))
        for stage in ("val", "test", "predict"):
            undo.callback(wrap(trainer.precision_plugin, f"{stage}_step_context", self._evaluating))
        for stage in ("validation", "test", "predict"):
            undo.callback(wrap(trainer.strategy, f"{stage}_step", outer(self._evaluation_step)))
            undo.callback(wrap(trainer.strategy, f"on_{stage}_end", outer(self._end_evaluation)))
        if is_fitting:
            self._checkpoints.keep_sound_ones(undo)
            updates = AutomaticUpdates if module.automatic_optimization else ManualUpdates
            updates(trainer, self._fit, undo)

    @contextlib.contextmanager
    def _evaluating(self, stock: Callable[..., Any]) -> Iterator[None]:
        trainer = self._trainer
        session = self._fit.session
        module = trainer.lightning_module
        # No step has shown yet which layers overflow.
        in_fp32 = trainer.sanity_checking and session.evaluation_plan().uses_fp16 and not session.status().steps
        # Through a wrapper, the module's own call is the whole validation_step, which logs and so must run once.
        is_wrapped = trainer.strategy.model is not module
        called = _callable_children(module) if is_wrapped else [module, *_callable_children(module)]
        with stock(), session.evaluating(in_fp32=in_fp32, through=called):
            yield

    def _evaluation_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A failure of `_evaluating` comes out here."""
        return stock(*args, **kwargs)

    def _end_evaluation(self, stock: Callable[[], None]) -> None:
        self._fit.session.end_evaluation()
        stock()

    def _on_exception(self, stock: Callable[..., None], exception: BaseException) -> None:
        self._fit.end(exception)
        stock(exception)

    def _teardown(self, stock: Callable[[], None]) -> None:
        if self._undo:
            self._undo.pop().close()
        stock()

    def _unhook(self) -> None:
        try:
            while self._undo:
                self._undo.pop().close()
        finally:
            self._fit.drop_masters()

    def _send_home(self, stock: Callable[..., dict[str, Any]], trainer: Any) -> dict[str, Any]:
        # As bytes, since a tensor would be shared with a process that is about to end.
        packed = io.BytesIO()
        torch.save(self._fit.states(), packed)
        return stock(trainer) | {KEY: packed.getvalue()}

    def _receive(self, stock: Callable[..., None], trainer: Any, extra: dict[str, Any]) -> None:
        stock(trainer, extra)
        self._fit.load(torch.load(io.BytesIO(extra[KEY]), map_location="cpu", weights_only=True))


def _callable_children(module: nn.Module) -> list[nn.Module]:
    """The parts of a model that a validation_step may call. A metric adds up what it is given, and is none."""
    found = []
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            found += _callable_children(child)
        elif not any(map(private_api.is_torchmetric, child.modules())):
            found.append(child)
    return list(dict.fromkeys(found))
