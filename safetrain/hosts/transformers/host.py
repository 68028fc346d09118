"""Hooks into one Trainer. Its loop stays its own: safetrain wraps the methods that the loop calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from ...errors import ConfigurationError
from ...incidents.trackers import IncidentTrackers
from ...precision.autocasting import DTYPES, resolve_precision
from ...precision.promotion import PrecisionPlan
from ...session import Session, Status
from ...settings import Settings
from ...state.modules import sharded_units, unwrap
from ...state.nests import as_list
from ...wrapping import wrap
from ..fallback import Fallback
from ..refusals import mark_as_protected, refuse_foreign_updates
from . import checkpoints, private_api
from .bookkeeping import Bookkeeping
from .casting import Casting
from .logs import Logs, trackers_of
from .refusals import refuse_unsupported_setup
from .window import AccumulationWindow

Method = Callable[..., Any]


def protect_trainer(trainer: Any, optimizer: Any, settings: Settings, fallback: Fallback) -> TransformersHost:
    if optimizer is not None:
        raise ConfigurationError("A Trainer has its own optimizer. Call protect(trainer), with no second argument.")
    private_api.require_known_versions(trainer)
    refuse_unsupported_setup(trainer)
    mark_as_protected(trainer)
    return TransformersHost(trainer, settings, fallback)


class TransformersHost:
    """Turns the calls that one Trainer's loop makes into those of a `Session`."""

    def __init__(self, trainer: Any, settings: Settings, fallback: Fallback) -> None:
        self._trainer = trainer
        self._settings = settings
        self._fallback = fallback
        self._had_native_amp = False
        self._scaler: Any = None
        """The GradScaler that was taken from the Trainer's optimizer."""
        self._was_checked = False
        self._casting = Casting(self._precision_plan)
        self._bookkeeping = Bookkeeping(trainer)
        self._logs = Logs()
        self._accelerator: Any = None
        self._session: Session | None = None
        self._optimizer: Any = None
        """The one that the session trains with."""
        self._window: AccumulationWindow | None = None
        self._take_over_precision()
        self._hooks = contextlib.ExitStack()
        """Those that last for one call of `train`."""
        fallback.unhook = self._unhook
        wrap(trainer, private_api.TRAINING_LOOP, self._training_loop)
        wrap(trainer, "prediction_step", fallback.outer(self._prediction_step))
        wrap(trainer, "evaluation_loop", fallback.outer(self._evaluation_loop))
        wrap(trainer, "save_model", fallback.outer(self._save_model))

    def status(self) -> Status | None:
        return None if self._session is None else self._session.status()

    @property
    def _precision(self) -> str:
        trainer = self._trainer
        # accelerate gives a model that it shards a MixedPrecisionPolicy, and no autocast.
        hosts = "fp32" if trainer.is_fsdp_enabled else trainer.accelerator.mixed_precision
        return self._settings.precision or (hosts if hosts in DTYPES else "fp32")

    def _take_over_precision(self) -> None:
        """Again for each run, since `model_init` makes a new model and a hyperparameter search a new Accelerator."""
        trainer = self._trainer
        if trainer.accelerator is not self._accelerator:
            self._accelerator = trainer.accelerator
            self._had_native_amp = trainer.accelerator.native_amp
            trainer.accelerator.native_amp = False
            wrap(trainer.accelerator, "autocast", self._casting.autocast)
        if getattr(trainer, "use_cpu_amp", False):  # transformers 4 has an autocast of its own on a CPU.
            trainer.use_cpu_amp = False
        mixed = resolve_precision(self._precision, trainer.args.device) != "fp32"
        self._casting.adopt(unwrap(trainer.model), mixed=mixed)

    def _precision_plan(self) -> PrecisionPlan:
        """For evaluation. Until a step has shown which layers overflow in fp16, none runs in it."""
        if (session := self._session_that_evaluates()) is not None:
            return session.evaluation_plan()
        device = self._trainer.args.device
        precision = resolve_precision(self._precision, device)
        has_a_stock_scaler = self._fallback.message is not None and self._had_native_amp
        if precision == "fp16" and not has_a_stock_scaler:
            precision = "fp32"
        return PrecisionPlan(DTYPES[precision], device, {})

    def _session_that_evaluates(self) -> Session | None:
        session = self._session
        if session is None or (session.evaluation_plan().uses_fp16 and not session.status().steps):
            return None
        return session

    def _prediction_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        with self._casting.running(), self._casting.promoted_loss(), contextlib.ExitStack() as stack:
            if (session := self._session_that_evaluates()) is not None:
                stack.enter_context(session.mending([unwrap(self._trainer.model)], self._casting.deferring))
            return step(*args, **kwargs)

    def _evaluation_loop(self, loop: Method, *args: Any, **kwargs: Any) -> Any:
        output = loop(*args, **kwargs)
        if self._session is not None:
            self._session.end_evaluation()
        return output

    def _save_model(self, save: Method, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Our file comes first, since the Trainer may push the folder to the Hub as soon as it has saved."""
        arguments = self._trainer.args
        if self._session is not None and arguments.should_save:
            folder = Path(arguments.output_dir if output_dir is None else output_dir)
            folder.mkdir(parents=True, exist_ok=True)
            self._session.export(folder)
        save(output_dir, *args, **kwargs)

    def _training_loop(self, loop: Method, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        with self._fallback.checks():
            refuse_unsupported_setup(trainer)
        if self._fallback.message is not None:
            return loop(*args, **kwargs)
        self._take_over_precision()
        with self._hooks as hooks:
            begin = functools.partial(self._begin, kwargs.get("resume_from_checkpoint"), kwargs.get("trial"))
            hooks.callback(wrap(trainer.callback_handler, "on_train_begin", self._fallback.outer(begin)))
            # The stock method fails on a checkpoint's scaler where the Trainer has none.
            hooks.callback(wrap(trainer, private_api.LOAD_SCALER, lambda *_: None))
            hooks.push(self._end)
            output = loop(*args, **kwargs)
        return output._replace(training_loss=output.metrics.get("train_loss", output.training_loss))

    def _begin(self, resumed: Any, trial: Any, callbacks: Method, *args: Any) -> Any:
        """By now the model is wrapped, and the optimizer is made and loaded."""
        trainer = self._trainer
        optimizer = trainer.optimizer
        outer = self._fallback.outer
        private_api.require_known_optimizer(optimizer)
        session = self._session_for(trial)
        self._session = session
        self._scaler = optimizer.scaler or self._scaler
        optimizer.scaler = None
        self._logs = Logs()
        if resumed is not None:
            checkpoints.load(session, Path(resumed))
        session.open_logs(trainer.state.global_step)
        for owner, name, around in (
            (trainer, "training_step", outer(functools.partial(self._training_step, session))),
            (trainer.accelerator, "clip_grad_norm_", outer(self._clip)),
            (optimizer, "step", outer(self._optimizer_step)),
            (trainer.callback_handler, "on_pre_optimizer_step", self._unless_skipped),
            (trainer.callback_handler, "on_optimizer_step", self._unless_skipped),
            (trainer.callback_handler, "on_step_end", self._after_step),
            (trainer, "log", outer(functools.partial(self._log, session))),
            (trainer, private_api.SAVE_CHECKPOINT, outer(functools.partial(checkpoints.rotate, session, trainer))),
            (trainer, private_api.SAVE_SCALER, outer(functools.partial(checkpoints.save, session, trainer))),
        ):
            self._hooks.callback(wrap(owner, name, around))
        return callbacks(*args)

    def _unhook(self) -> None:
        """The Trainer's GradScaler comes back with the next batch, since it has not scaled the present gradients."""
        session = self._session
        window = self._window
        self._session = None
        self._window = None
        self._hooks.close()
        wrap(self._trainer, "training_step", self._unprotected_step)
        if window is not None:
            window.step.__exit__(RuntimeError, RuntimeError(), None)
        if session is not None:
            session.drop_masters()
            session.close()

    def _unprotected_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        self._accelerator.native_amp = self._had_native_amp
        if self._scaler is not None:
            self._trainer.optimizer.scaler = self._scaler
        return step(*args, **kwargs)

    def _session_for(self, trial: Any) -> Session:
        """A second call of `train` goes on with the same optimizer, and so with its master weights and promotions."""
        trainer = self._trainer
        model = trainer.model_wrapped
        optimizer = trainer.optimizer.optimizer
        if self._session is not None and optimizer is self._optimizer:
            self._session.rewrap(model)
            return self._session
        refuse_foreign_updates(model, [optimizer])
        for unit in sharded_units(model):  # FSDP learns of weights that were loaded after sharding at its first gather.
            cast(Any, unit).unshard()
            cast(Any, unit).reshard()
        # TRL's reference model began as a copy of the model, so it overflows in the same layers.
        reference = getattr(trainer, "ref_model", None)
        others = [*as_list(self._settings.also_restore), self._bookkeeping]
        if isinstance(reference, nn.Module):
            others.append(reference)
        folder = self._settings.output_dir or private_api.output_folder(trainer, trial)
        settings = dataclasses.replace(
            self._settings, precision=self._precision, output_dir=folder, also_restore=others
        )
        session = Session(model, settings, [IncidentTrackers(functools.partial(trackers_of, trainer))])
        session.add(model, optimizer)
        self._optimizer = optimizer
        return session

    def _end(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        window = self._window
        self._window = None
        try:
            if window is not None:
                window.step.__exit__(kind, error, traceback)
        finally:
            if self._session is not None:
                with self._fallback.checks():
                    self._session.close(error)

    def _training_step(
        self, session: Session, step: Method, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        trainer = self._trainer
        if self._window is None:
            trainer.optimizer.train()  # A schedule-free optimizer moves the weights here, which is no part of the step.
            self._window = AccumulationWindow(
                trainer, session, self._casting, self._bookkeeping, self._fallback.inner, num_items_in_batch
            )
        loss = self._window.run_first(functools.partial(step, model), inputs)
        if self._accelerator.sync_gradients:
            private_api.mark_skipped(trainer.optimizer, not self._window.decide(self._logs))
        # Without its filter, the Trainer's running sum never recovers from a NaN.
        return loss if trainer.args.logging_nan_inf_filter else torch.nan_to_num(loss, 0.0, 0.0, 0.0)

    def _clip(self, clip: Method, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if self._window is None or self._window.gradient_holders is None:
            return clip(parameters, *args, **kwargs)
        return torch.nn.utils.clip_grad_norm_(self._window.gradient_holders(parameters), *args, **kwargs)

    def _optimizer_step(self, step: Method, *args: Any, **kwargs: Any) -> None:
        window = self._window
        if window is None or window.decision is None:
            raise ConfigurationError(
                "The Trainer's optimizer was stepped before its gradients were checked, as by a training_step that "
                "updates the weights itself. Leave the step to the Trainer, or use safetrain.Guard in your own loop."
            )
        if window.decision.applies:
            window.step.update(functools.partial(step, *args, **kwargs))
        self._window = None
        self._was_checked = True

    def _unless_skipped(self, callbacks: Method, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """These callbacks work on the gradients, and a skipped step has none."""
        return control if self._accelerator.optimizer_step_was_skipped else callbacks(args, state, control, **kwargs)

    def _after_step(self, callbacks: Method, *args: Any) -> Any:
        """Another library may have replaced the Trainer's methods by ones that do not call through to ours."""
        if not self._was_checked:
            with self._fallback.checks():
                raise ConfigurationError(
                    f"{type(self._trainer).__name__} took a step without its training_step and optimizer.step, where "
                    "safetrain checks it. A library that patches the Trainer may have replaced its loop. Train "
                    "without that patch, or without safetrain.protect."
                )
        self._was_checked = False
        return callbacks(*args)

    def _log(self, session: Session, log: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        window = self._window
        if window is None or not window.is_running:
            self._logs.correct(logs, session.status().skipped)
        if window is None or not window.is_replaying:
            log(logs, *args, **kwargs)
