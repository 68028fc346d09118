"""Our state in Lightning's checkpoints, and keeping the good ones from being rotated away."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import CheckpointError
from ...parallel.ranks import all_ranks
from ...state import nests
from ...state.shards import whole
from . import private_api
from .protected_fit import ProtectedFit

# A stock Trainer ignores a key of the checkpoint that it does not know.
KEY = "safetrain"
FORMAT = 1


class CheckpointHooks:
    """Owns the checkpoints whose removal is put off until training goes on."""

    def __init__(self, trainer: Any, fit: ProtectedFit) -> None:
        self._trainer = trainer
        self._fit = fit
        self._spared: list[str] = []
        self._may_remove = True
        self.before_saving: Callable[[], None] | None = None
        """Set while the Trainer is fitting."""

    def install(self, undo: contextlib.ExitStack) -> None:
        undo.callback(private_api.wrap(self._trainer.precision_plugin, "on_load_checkpoint", self._load))
        undo.callback(private_api.wrap(self._trainer.strategy, "remove_checkpoint", self._remove))
        for callback in private_api.model_checkpoints(self._trainer):
            undo.callback(private_api.wrap_rotation(callback, functools.partial(self._rotate, callback)))

    def save(
        self, stock: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, *args: Any, **kw: Any
    ) -> None:
        if self.before_saving is not None and private_api.trains_for_real(self._trainer):
            self.before_saving()  # The checkpoint holds the model's own tensors, not copies.
            for engine in self._fit.engines:
                if (incident := engine.unhealthy()) is not None:
                    engine.halt(incident, "Training halted before the checkpoint, so the earlier ones are kept.")
        states = {
            at: state | {"masters": self._whole(state["masters"], at) if "optimizer_states" in checkpoint else {}}
            for at, state in self._fit.states().items()
        }
        checkpoint[KEY] = {"format": FORMAT, "optimizers": states}
        if states and "scale" in (stock_scaler := checkpoint.get(self._key_of_the_plugin, {})):
            stock_scaler["scale"] = min(state["loss_scale"]["scale"] for state in states.values())
        self._spared = [path for path in self._spared if path != str(filepath)]
        stock(checkpoint, filepath, *args, **kw)

    def _whole(self, masters: dict[str, Any], at: int) -> dict[str, Any]:
        """Only rank 0 writes our state, and under FSDP2 or ZeRO it has only a part of the master weights."""
        masters = dict(nests.map_tensors(lambda each: whole(each).cpu(), masters))
        engine = self._fit.runs[at].engine if at in self._fit.runs else None
        if engine is None or not any(adapter.is_partitioned for adapter in engine.updater.adapters):
            return masters
        parts = all_ranks(self._trainer.strategy.root_device).gather(masters)
        return {name: master for part in parts for name, master in part.items()}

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
                may_remove = all([run.before_checkpoint(keeps) for run in self._fit.runs.values()])  # noqa: C419
        self._may_remove = may_remove
        try:
            stock(trainer, candidates)
        finally:
            self._may_remove = True
        if not any(engine.counters.skipped_in_a_row for engine in self._fit.engines):
            while self._spared:
                trainer.strategy.remove_checkpoint(self._spared.pop())

    def _remove(self, stock: Callable[..., None], filepath: Any) -> None:
        if self._may_remove:
            stock(filepath)
        else:
            self._spared.append(str(filepath))
