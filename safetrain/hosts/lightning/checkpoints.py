"""Our state in Lightning's checkpoints, and keeping the good ones from being rotated away."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...errors import CheckpointError
from ...precision.exported import FILE as PROMOTIONS_FILE
from ...state import nests
from ...state.functions import replacing
from ...state.shards import whole
from ...wrapping import wrap
from . import private_api
from .protected_fit import ProtectedFit

# A stock Trainer ignores a key of the checkpoint that it does not know.
KEY = "safetrain"
FORMAT = 1


class CheckpointHooks:
    """Adds our state to each checkpoint, and puts off a checkpoint's removal while steps are being skipped."""

    def __init__(self, trainer: Any, fit: ProtectedFit) -> None:
        self._trainer = trainer
        self._fit = fit
        self._spared: list[str] = []
        self._may_remove = True

    def keep_sound_ones(self, undo: contextlib.ExitStack) -> None:
        """The hooks that last for one call of `fit`."""
        strategy = self._trainer.strategy
        outer = self._fit.fallback.outer
        undo.callback(wrap(strategy, "save_checkpoint", outer(self._save_if_sound)))
        undo.callback(wrap(strategy, "remove_checkpoint", self._remove))
        for callback in private_api.callbacks_of(self._trainer, "ModelCheckpoint"):
            rotate = outer(functools.partial(self._rotate, callback))
            undo.callback(wrap(callback, private_api.ROTATE_CHECKPOINTS, rotate))

    def _save_if_sound(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if private_api.trains_for_real(self._trainer):
            outcome = "Training halted before the checkpoint, so the earlier ones are kept."
            self._fit.session.require_sound_state(outcome)
        stock(*args, **kwargs)

    def save(
        self, stock: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, *args: Any, **kw: Any
    ) -> None:
        # Only rank 0 writes our state, and under FSDP2 or ZeRO it has only a part of the master weights.
        with_masters = "optimizer_states" in checkpoint
        states = self._fit.states(of_all_ranks=with_masters)
        for state in states.values():
            masters = state["masters"] if with_masters else {}
            state["masters"] = dict(nests.map_tensors(lambda each: whole(each).cpu(), masters))
        checkpoint[KEY] = {"format": FORMAT, "optimizers": states}
        if states and "scale" in (stock_scaler := checkpoint.get(self._key_of_the_plugin, {})):
            stock_scaler["scale"] = min(state["loss_scale"]["scale"] for state in states.values())
        self._spared = [path for path in self._spared if path != str(filepath)]
        stock(checkpoint, filepath, *args, **kw)
        self._export_beside(str(filepath))

    def _export_beside(self, checkpoint: str) -> None:
        """A run that has needed no cure leaves the folder as Lightning's users know it."""
        if self._fit.status() is None or not self._trainer.is_global_zero or "://" in checkpoint:
            return
        session = self._fit.session
        folder = Path(checkpoint).parent
        if session.evaluation_plan().has_cures or (folder / PROMOTIONS_FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)  # The checkpoint itself may be written in the background.
            session.export(folder)

    @property
    def _key_of_the_plugin(self) -> str:
        return type(self._trainer.precision_plugin).__qualname__

    def load(self, stock: Callable[..., None], checkpoint: Mapping[str, Any]) -> None:
        stock(checkpoint)
        ours = checkpoint.get(KEY, {"format": FORMAT, "optimizers": {}})
        if ours["format"] > FORMAT:
            raise CheckpointError(f"The checkpoint's {KEY!r} has format {ours['format']}. Upgrade safetrain.")
        stock_scaler = checkpoint.get(self._key_of_the_plugin, {})
        self._fit.load(ours["optimizers"], stock_scaler if "scale" in stock_scaler else None)

    def _rotate(self, callback: Any, stock: Callable[..., None], trainer: Any, candidates: Mapping[str, Any]) -> None:
        may_remove = True
        if callback.monitor is None or callback.check_monitor_top_k(trainer, candidates.get(callback.monitor)):
            may_remove = self._fit.session.before_checkpoint(callback.save_top_k if callback.save_top_k > 0 else None)
        with replacing(self, "_may_remove", may_remove):
            stock(trainer, candidates)
        if not self._fit.session.status().is_skipping:
            while self._spared:
                trainer.strategy.remove_checkpoint(self._spared.pop())

    def _remove(self, stock: Callable[..., None], filepath: Any) -> None:
        if self._may_remove:
            stock(filepath)
        else:
            self._spared.append(str(filepath))
