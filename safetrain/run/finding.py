"""Finds what a script trains with: a Trainer of transformers or Lightning, safetrain itself, or else optimizers."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .. import own_use
from ..errors import ConfigurationError
from ..settings import Settings
from ..weak_table import WeakTable
from ..wrapping import wrap
from .imports import AfterImport

if TYPE_CHECKING:
    from ..hosts.script.loop import ScriptLoop

_NEVER_TRAINED = (
    "safetrain: saw no training step, so nothing was protected. The script made no optimizer in this process."
)
_PASSES_WITHOUT_AN_OPTIMIZER = 2
_BY_HAND = (
    "safetrain: nothing is protected so far. The script runs backward passes, and has made no torch.optim.Optimizer. "
    "An update that is written by hand cannot be held back."
)
_ITS_OWN = "safetrain: the script uses safetrain itself, and was left alone from there on."


class ScriptProtection:
    """Protects one script. Each library is touched only once the script has imported it.

    Args:
        own_folder: For a plain loop's incidents, unless the settings have an `output_dir`. A Trainer has a folder.
        relaunch: The command that goes before a script's path, to run it as this one is run.
    """

    def __init__(self, settings: Settings, *, own_folder: Path, relaunch: list[str]) -> None:
        self._settings = settings
        self._loop_settings = dataclasses.replace(settings, output_dir=settings.output_dir or own_folder)
        self._relaunch = relaunch
        self._loop: ScriptLoop | None = None
        self._trainers: WeakTable[Any] = WeakTable()
        self._summaries: list[str] = []
        self._is_hosted = False
        self._uses_safetrain = False
        self._saw_a_trainer = False
        self._missing_in_launcher: list[str] = []
        self._stop_watching_backward: Callable[[], None] = lambda: None
        self._process = os.getpid()

    def install(self) -> None:
        hooks: dict[str, Callable[[ModuleType], Any]] = {
            "torch.optim.optimizer": self._watch_optimizers,
            "torch": self._watch_backward,
            "transformers.trainer": lambda module: wrap(module.Trainer, "train", self._train),
        }
        for package in ("lightning.pytorch", "pytorch_lightning"):
            hooks[f"{package}.trainer.trainer"] = lambda module: wrap(module.Trainer, "fit", self._train)
        commands = {"_basic_subprocess_cmd": self._rank_command, "_hydra_subprocess_cmd": self._hydra_command}
        for package in ("lightning.fabric", "lightning_fabric"):
            launcher = f"{package}.strategies.launchers.subprocess_script"
            hooks[launcher] = functools.partial(self._wrap_launcher, commands)
        AfterImport(hooks).install()
        own_use.LISTENERS.append(self._leave_the_script_alone)

    def _wrap_launcher(self, commands: Mapping[str, Callable[..., Any]], launcher: ModuleType) -> None:
        """Its private functions say how the other ranks are started. Without them only this one is protected."""
        missing = [f"{launcher.__name__}.{name}" for name in commands if not hasattr(launcher, name)]
        self._missing_in_launcher += missing
        if not missing:
            for name, around in commands.items():
                wrap(launcher, name, around)

    def _require_all_ranks_protected(self, trainer: Any) -> None:
        launcher = getattr(getattr(trainer, "strategy", None), "launcher", None)
        if not (self._missing_in_launcher and "SubprocessScript" in type(launcher).__name__):
            return
        if not trainer.strategy.cluster_environment.creates_processes_externally:
            raise ConfigurationError(
                f"safetrain run cannot protect the ranks that Lightning starts, since {self._missing_in_launcher[0]} "
                "is gone. Start all ranks with `torchrun -m safetrain run`, or upgrade safetrain."
            )

    def _watch_backward(self, torch: ModuleType) -> None:
        """Until there is an optimizer, to tell a script that updates its weights by hand."""
        passes = itertools.count(1)

        def backward(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if next(passes) == _PASSES_WITHOUT_AN_OPTIMIZER:
                self._stop_watching_backward()
                print(_BY_HAND, file=sys.stderr)
            return stock(*args, **kwargs)

        self._stop_watching_backward = wrap(torch.autograd, "backward", backward)

    def _watch_optimizers(self, module: ModuleType) -> None:
        for maker in ("__init__", "__setstate__"):  # A script may load its whole optimizer from a pickle.
            wrap(module.Optimizer, maker, self._new_optimizer)

    def _new_optimizer(self, stock: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        self._stop_watching_backward()
        if not (self._is_hosted or self._uses_safetrain):
            from ..hosts import script

            self._loop = self._loop or script.watch_process(self._loop_settings)
            script.PATCHES.guard_step(self._loop, optimizer)

    def _leave_the_script_alone(self) -> None:
        """Whatever builds a Guard or calls `protect` has made its own choices."""
        if not self._is_hosted and not self._uses_safetrain:
            self._uses_safetrain = True
            if self._loop is not None:
                from ..hosts import script

                script.PATCHES.remove(self._loop, quietly=not self._loop.status().steps)
                self._loop = None

    def _train(self, stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_hosted or self._uses_safetrain:
            return stock(trainer, *args, **kwargs)
        from ..hosts import script

        self._saw_a_trainer = True
        self._is_hosted = True
        script.PATCHES.paused = True
        try:
            if trainer not in self._trainers:
                self._trainers[trainer] = self._protected(trainer)
            try:
                return stock(trainer, *args, **kwargs)
            finally:
                run, fallback = self._trainers[trainer]
                self._summaries += filter(None, [fallback.message or script.summary_of_trainer(run.status())])
        finally:
            self._is_hosted = False
            script.PATCHES.paused = False

    def _protected(self, trainer: Any) -> tuple[Any, Any]:
        """The Trainer's host, or None if it cannot have one, and the `Fallback` that then says why."""
        from ..hosts.fallback import Fallback
        from ..hosts.protecting import attach

        fallback = Fallback(raises=False)
        with fallback.checks():
            self._require_all_ranks_protected(trainer)
            return attach(trainer, None, self._settings, fallback), fallback
        return None, fallback

    def _rank_command(self, stock: Callable[..., Any]) -> list[str]:
        """Lightning starts the other ranks itself. Unprotected, they would leave this one waiting in a collective."""
        command = [each for at, each in enumerate(stock()) if at and (at, each) != (1, "-m")]
        return [*self._relaunch, *command]

    def _hydra_command(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        command, folder = stock(*args, **kwargs)
        return self._rank_command(lambda: command), folder

    def end(self, error: BaseException | None) -> None:
        """Print the summary. A child that was forked leaves that to its parent."""
        if os.getpid() != self._process:
            return
        if self._loop is not None:
            from ..hosts import script

            if self._saw_a_trainer and not self._loop.status().steps:
                script.PATCHES.remove(self._loop, quietly=True)
            script.PATCHES.end(error)
        is_first = not int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")))
        lines = [*self._summaries, *[_ITS_OWN] * self._uses_safetrain]
        if is_first and (lines or self._loop is None):
            print("\n".join(lines or [_NEVER_TRAINED]), file=sys.stderr)
