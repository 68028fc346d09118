"""Hooks into one Trainer. Its loop stays its own: safetrain wraps the methods that the loop calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...errors import ConfigurationError
from ...precision.autocasting import DTYPES, resolve_precision
from ...precision.promotion import PrecisionPlan
from ...recovery.decision import Decision
from ...session.engine import Engine
from ...state.modules import sharded_units, unwrap
from ..hosted_run import HostedRun
from ..options import Options
from . import checkpoints, private_api
from .bookkeeping import Bookkeeping
from .casting import Casting
from .logs import Logs
from .refusals import refuse_unsupported_setup
from .window import AccumulationWindow

Method = Callable[..., Any]

_MARK = "safetrain_host"


def protect_trainer(trainer: Any, optimizer: Any, options: Options) -> HostedRun:
    if optimizer is not None:
        raise ConfigurationError("A Trainer has its own optimizer. Call protect(trainer), with no second argument.")
    if _MARK in vars(trainer):
        raise ConfigurationError("This Trainer is protected already. Call protect once, or make a new Trainer.")
    private_api.require_known_versions(trainer)
    refuse_unsupported_setup(trainer)
    host = vars(trainer)[_MARK] = _Host(trainer, options)
    return host.run


class _Host:
    """Owns the wrappers on one Trainer, and the window that is being accumulated."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self.run = HostedRun(options)
        self._trainer = trainer
        self._casting = Casting(self._precision_plan)
        self._bookkeeping = Bookkeeping(trainer)
        self._logs = Logs()
        self._prepares = private_api.prepares_inputs_itself(trainer)
        self._accelerator: Any = None
        self._engine: Engine | None = None
        """Only while the Trainer trains."""
        self._window: AccumulationWindow | None = None
        self._decision: Decision | None = None
        self._take_over_precision()
        private_api.wrap(trainer, private_api.TRAINING_LOOP, self._training_loop)
        private_api.wrap(trainer, "prediction_step", self._prediction_step)

    @property
    def _precision(self) -> str:
        trainer = self._trainer
        # accelerate gives a model that it shards a MixedPrecisionPolicy, and no autocast.
        hosts = "fp32" if trainer.is_fsdp_enabled else trainer.accelerator.mixed_precision
        return self.run.options.precision or (hosts if hosts in DTYPES else "fp32")

    def _take_over_precision(self) -> None:
        """Again for each run, since `model_init` makes a new model and a hyperparameter search a new Accelerator."""
        trainer = self._trainer
        if trainer.accelerator is not self._accelerator:
            self._accelerator = trainer.accelerator
            trainer.accelerator.native_amp = False
            private_api.wrap(trainer.accelerator, "autocast", self._casting.autocast)
        mixed = resolve_precision(self._precision, trainer.args.device) != "fp32"
        self._casting.adopt(unwrap(trainer.model), mixed=mixed)

    def _precision_plan(self) -> PrecisionPlan:
        """For evaluation. Until a step has shown which layers overflow in fp16, none runs in it."""
        engine = self.run.engine
        device = self._trainer.args.device
        if engine is not None and (engine.counters.steps or not engine.precision_plan.uses_fp16):
            return engine.precision_plan
        precision = resolve_precision(self._precision, device)
        return PrecisionPlan(DTYPES["fp32" if precision == "fp16" else precision], device, {})

    def _prediction_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        with self._casting.running(), self._casting.promoted_loss():
            return step(*args, **kwargs)

    def _training_loop(self, loop: Method, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        refuse_unsupported_setup(trainer)
        self._take_over_precision()
        with contextlib.ExitStack() as hooks:
            begin = functools.partial(self._begin, hooks, kwargs.get("resume_from_checkpoint"), kwargs.get("trial"))
            hooks.callback(private_api.wrap(trainer.callback_handler, "on_train_begin", begin))
            hooks.callback(
                private_api.wrap(trainer, private_api.LOAD_SCALER, lambda *_: None)
            )  # A stock one without a scaler fails.
            hooks.push(self._end)
            output = loop(*args, **kwargs)
        return output._replace(training_loss=output.metrics.get("train_loss", output.training_loss))

    def _begin(self, hooks: contextlib.ExitStack, resumed: Any, trial: Any, callbacks: Method, *args: Any) -> Any:
        """By now the model is wrapped, and the optimizer is made and loaded."""
        trainer = self._trainer
        accelerator = self._accelerator
        optimizer = self._trainer.optimizer
        private_api.require_known_optimizer(optimizer)
        optimizer.scaler = None
        self._engine = self._engine_for(trial)
        self._logs = Logs()
        if resumed is not None:
            checkpoints.load(self._engine, Path(resumed))
        self.run.open_logs(trainer.state.global_step)
        for owner, name, around in (
            (trainer, "training_step", self._training_step),
            (trainer, private_api.PREPARE_INPUTS, self._prepare_inputs),
            (trainer, "compute_loss", self._compute_loss),
            (accelerator, "backward", self._backward),
            (accelerator, "clip_grad_norm_", self._clip),
            (optimizer, "step", self._optimizer_step),
            (trainer, "log", self._log),
            (trainer, private_api.SAVE_CHECKPOINT, self._save_checkpoint),
            (trainer, private_api.SAVE_SCALER, self._save_state),
        ):
            hooks.callback(private_api.wrap(owner, name, around))
        return callbacks(*args)

    def _engine_for(self, trial: Any) -> Engine:
        """A second call of `train` goes on with the same optimizer, and so with its master weights and promotions."""
        trainer = self._trainer
        engine = self.run.engine
        model = trainer.model_wrapped
        optimizer = trainer.optimizer.optimizer
        if engine is not None and engine.updater.optimizers == [optimizer]:
            engine.trained.rewrap(model)
            return engine
        for unit in sharded_units(model):  # FSDP learns of weights that were loaded after sharding at its first gather.
            cast(Any, unit).unshard()
            cast(Any, unit).reshard()
        # TRL's reference model began as a copy of the model, so it overflows in the same layers.
        reference = getattr(trainer, "ref_model", None)
        others = [self._bookkeeping, *([reference] if isinstance(reference, nn.Module) else [])]
        folder = private_api.output_folder(trainer, trial)
        return self.run.start(model, optimizer, precision=self._precision, output_dir=folder, also_restore=others)

    def _end(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        window = self._window
        self._window = None
        self._engine = None
        try:
            if window is not None:
                window.guarded.__exit__(kind, error, traceback)
        finally:
            self.run.end(error)

    def _training_step(self, step: Method, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        trainer = self._trainer
        engine = self._engine
        assert engine is not None
        if (window := self._window) is None:
            trainer.optimizer.train()  # A schedule-free optimizer moves the weights here, which is no part of the step.
            engine.step_number = trainer.state.global_step
            self._decision = None
            window = self._window = AccumulationWindow(
                trainer, engine, self._casting, self._bookkeeping, num_items_in_batch
            )
        loss = window.run_first(functools.partial(step, model), inputs, prepares=self._prepares)
        if self._accelerator.sync_gradients:
            decision = self._decision = window.decide()
            self._logs.add(decision, first_pass_stands=decision.applies and window.first_pass_stands)
            self.run.log_step(engine.number, decision)
        # Without its filter, the Trainer's running sum never recovers from a NaN.
        return loss if trainer.args.logging_nan_inf_filter else torch.nan_to_num(loss, 0.0, 0.0, 0.0)

    def _running_window(self) -> AccumulationWindow | None:
        return self._window if self._window is not None and self._window.call is not None else None

    def _prepare_inputs(self, prepare: Method, inputs: Any) -> Any:
        return prepare(inputs) if self._window is None else self._window.prepare_inputs(prepare, inputs)

    def _compute_loss(self, compute: Method, *args: Any, **kwargs: Any) -> Any:
        if (window := self._running_window()) is None:
            return compute(*args, **kwargs)
        loss_only = not (kwargs.get("return_outputs") or any(each is True for each in args))
        return window.compute_loss(functools.partial(compute, *args, **kwargs), loss_only=loss_only)

    def _backward(self, backward: Method, loss: Tensor, **options: Any) -> None:
        if (window := self._running_window()) is None:
            backward(loss, **options)
        else:
            steps = self._accelerator.gradient_accumulation_steps
            window.backward(loss if steps == 1 else loss / steps, **options)

    def _clip(self, clip: Method, *args: Any, **kwargs: Any) -> Any:
        return clip(*args, **kwargs) if self._window is None else self._window.clip(clip, *args, **kwargs)

    def _optimizer_step(self, step: Method, *args: Any, **kwargs: Any) -> None:
        window = self._window
        decision = self._decision
        if window is None or decision is None:
            raise ConfigurationError(
                "The Trainer's optimizer was stepped before its gradients were checked, as by a training_step that "
                "updates the weights itself. Leave the step to the Trainer, or use safetrain.Guard in your own loop."
            )
        private_api.mark_skipped(self._trainer.optimizer, not decision.applies)
        if decision.applies:
            window.guarded.update(functools.partial(step, *args, **kwargs))
        self._window = None

    def _log(self, log: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        window = self._running_window()
        if window is None and self._engine is not None:
            self._logs.correct(logs, self._engine.counters.skipped)
        if window is None or not window.is_replaying:
            log(logs, *args, **kwargs)

    def _save_checkpoint(self, save: Method, *args: Any, **kwargs: Any) -> None:
        settings = self._trainer.args
        keeps = settings.save_total_limit
        settings.save_total_limit = keeps if self.run.before_checkpoint(keeps) else None
        try:
            save(*args, **kwargs)
        finally:
            settings.save_total_limit = keeps

    def _save_state(self, save_scaler: Method, output_dir: str) -> None:
        assert self._engine is not None
        checkpoints.save(self._engine, self._trainer, Path(output_dir))
        save_scaler(output_dir)
