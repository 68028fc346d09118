"""Finds what a script trains with: a Trainer of transformers or Lightning, safetrain itself, or else optimizers."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .imports import AfterImport

if TYPE_CHECKING:
    from ..hosts.hosted_run import HostedRun
    from ..hosts.options import Options
    from ..hosts.script.loop import ScriptLoop

_NEVER_TRAINED = (
    "safetrain: saw no training step, so nothing was protected. The script made no optimizer in this process."
)
_ITS_OWN = "safetrain: the script uses safetrain itself, and was left alone from there on."


class ScriptProtection:
    """Owns the protection of one script. Each library is touched only once the script has imported it.

    Args:
        own_folder: For a plain loop's incidents, unless there is an `output_dir`. A Trainer has a folder.
        relaunch: The command that goes before a script's path, to run it as this one is run.
    """

    def __init__(
        self, *, policy: str, max_skips: int, output_dir: str | None, own_folder: Path, relaunch: list[str]
    ) -> None:
        self._policy = policy
        self._max_skips = max_skips
        self._output_dir = output_dir
        self._own_folder = own_folder
        self._relaunch = relaunch
        self._loop: ScriptLoop | None = None
        self._trainers: weakref.WeakKeyDictionary[Any, HostedRun] = weakref.WeakKeyDictionary()
        self._summaries: list[str] = []
        self._is_hosted = self._uses_safetrain = self._saw_a_trainer = False
        self._process = os.getpid()

    def install(self) -> None:
        def wrapping(owner: str | None, name: str, around: Callable[..., Any]) -> Callable[[Any], None]:
            return lambda module: _wrap(getattr(module, owner) if owner else module, name, around)

        hooks = {
            "torch.optim.optimizer": wrapping("Optimizer", "__init__", self._new_optimizer),
            "transformers.trainer": wrapping("Trainer", "train", self._train),
            "safetrain.session.engine": wrapping("Engine", "__init__", self._own_use),
            "safetrain.hosts.protecting": wrapping(None, "attach", self._own_use),
        }
        for package in ("lightning.pytorch", "pytorch_lightning"):
            hooks[f"{package}.trainer.trainer"] = wrapping("Trainer", "fit", self._train)
        for package in ("lightning.fabric", "lightning_fabric"):
            launcher = f"{package}.strategies.launchers.subprocess_script"
            hooks[launcher] = wrapping(None, "_basic_subprocess_cmd", self._rank_command)
            hooks[launcher] = _in_turn(hooks[launcher], wrapping(None, "_hydra_subprocess_cmd", self._hydra_command))
        AfterImport(hooks).install()

    def _options(self, output_dir: str | Path | None) -> Options:
        from ..hosts.options import Options
        from ..settings import Policy

        return Options(policy=Policy(name=self._policy, max_skips=self._max_skips), output_dir=output_dir)

    def _new_optimizer(self, stock: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        if not (self._is_hosted or self._uses_safetrain):
            from ..hosts import script

            self._loop = self._loop or script.watch_process(self._options(self._output_dir or self._own_folder))
            script.PATCHES.guard_step(self._loop, optimizer)

    def _own_use(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Whatever builds a Guard or calls `protect` has made its own choices."""
        if not self._is_hosted and not self._uses_safetrain:
            self._uses_safetrain = True
            if self._loop is not None:
                from ..hosts import script

                script.PATCHES.remove(self._loop, quietly=not self._loop.script_log.steps)
                self._loop = None
        return stock(*args, **kwargs)

    def _train(self, stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_hosted or self._uses_safetrain:
            return stock(trainer, *args, **kwargs)
        from ..hosts import protecting, script

        self._is_hosted = self._saw_a_trainer = script.PATCHES.paused = True
        try:
            if trainer not in self._trainers:
                self._trainers[trainer] = protecting.attach(trainer, None, self._options(self._output_dir))
            try:
                return stock(trainer, *args, **kwargs)
            finally:
                self._summaries += filter(None, [script.summary_of(self._trainers[trainer])])
        finally:
            self._is_hosted = script.PATCHES.paused = False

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

            if self._saw_a_trainer and not self._loop.script_log.steps:
                script.PATCHES.remove(self._loop, quietly=True)
            script.PATCHES.end(error)
        is_first = not int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")))
        lines = [*self._summaries, *[_ITS_OWN] * self._uses_safetrain]
        if is_first and (lines or self._loop is None):
            print("\n".join(lines or [_NEVER_TRAINED]), file=sys.stderr)


def _in_turn(*functions: Callable[[Any], None]) -> Callable[[Any], None]:
    def each(module: Any) -> None:
        for function in functions:
            function(module)

    return each


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(owner, name, replacement)
