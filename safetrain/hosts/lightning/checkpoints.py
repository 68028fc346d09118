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
        self.before_saving: Callable[[], None] | None = None
        """Set while the Trainer is fitting."""

    def install(self, undo: contextlib.ExitStack) -> None:
        outer = self._fit.fallback.outer
        undo.callback(wrap(self._trainer.precision_plugin, "on_load_checkpoint", outer(self._load)))
        undo.callback(wrap(self._trainer.strategy, "remove_checkpoint", self._remove))
        for callback in private_api.model_checkpoints(self._trainer):
            undo.callback(private_api.wrap_rotation(callback, outer(functools.partial(self._rotate, callback))))

    def save(
        self, stock: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, *args: Any, **kw: Any
    ) -> None:
        if self.before_saving is not None and private_api.trains_for_real(self._trainer):
            self.before_saving()  # The checkpoint holds the model's own tensors, not copies.
            outcome = "Training halted before the checkpoint, so the earlier ones are kept."
            self._fit.session.require_sound_state(outcome)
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

    def _load(self, stock: Callable[..., None], checkpoint: Mapping[str, Any]) -> None:
        stock(checkpoint)
        ours = checkpoint.get(KEY, {"format": FORMAT, "optimizers": {}})
        if ours["format"] > FORMAT:
            raise CheckpointError(f"The checkpoint's {KEY!r} has format {ours['format']}. Upgrade safetrain.")
        stock_scaler = checkpoint.get(self._key_of_the_plugin, {})
        self._fit.load(ours["optimizers"], stock_scaler if "scale" in stock_scaler else None)

    def _rotate(self, callback: Any, stock: Callable[..., None], trainer: Any, candidates: Mapping[str, Any]) -> None:
        may_remove = True
        if self.before_saving is not None:
            self.before_saving()
            if callback.monitor is None or callback.check_monitor_top_k(trainer, candidates.get(callback.monitor)):
                keeps = callback.save_top_k if callback.save_top_k > 0 else None
                may_remove = self._fit.session.before_checkpoint(keeps)
        self._may_remove = may_remove
        try:
            stock(trainer, candidates)
        finally:
            self._may_remove = True
        if not self._fit.session.status().is_skipping:
            while self._spared:
                trainer.strategy.remove_checkpoint(self._spared.pop())

    def _remove(self, stock: Callable[..., None], filepath: Any) -> None:
        if self._may_remove:
            stock(filepath)
        else:
            self._spared.append(str(filepath))
