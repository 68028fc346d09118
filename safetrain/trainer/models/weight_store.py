"""A Trainer's weights as they come and go outside a resume: those it starts from, the best, and the export."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from ...checkpoint import checkpoints, gathered_file, manifests, weight_files
from ...checkpoint.disk_space import DiskFull, is_for_want_of_space
from ...checkpoint.pretrained import read_weights
from ...checkpoint.quantised import has_any_length, load_entries
from ...errors import CheckpointError
from ...incidents.wording import listed
from ...state import shards
from . import layouts, model_state
from .guarded_models import GuardedModels

_NAMES_SHOWN = 8  # Enough for a replaced head, which is the usual misfit.


class WeightStore:
    """Reads and writes weights alone. It knows which frozen ones need no saving, and which were the best."""

    def __init__(self, guarded: GuardedModels, *, save_frozen: bool) -> None:
        self._guarded = guarded
        self._processes = guarded.processes
        self._base: dict[str, str] | None = {} if save_frozen else None
        self._best: tuple[Mapping[str, Tensor], Mapping[str, Any]] | None = None

    def note_base(self) -> None:
        """Before any training: the frozen weights as they are now are what the program can supply again."""
        if self._base is None:
            weights = model_state.weights_of(self._guarded)
            self._base = {name: weight_files.digest(weights[name]) for name in model_state.frozen_names(self._guarded)}

    def left_out(self) -> dict[str, str]:
        """The digests of the weights that need no saving. One that has changed since `note_base` is not among them."""
        if not self._base:
            return {}
        base = {name: self._base[name] for name in model_state.frozen_names(self._guarded) if name in self._base}
        changed = set(weight_files.differing(base, model_state.weights_of(self._guarded)))
        return {name: digest for name, digest in base.items() if name not in changed}

    def init_from(self, path: Path) -> tuple[Path, str]:
        """Load the weights that fit. Return where they were found, and those that did not fit, in words."""
        ours = model_state.weights_of(self._guarded)
        source, theirs, lacking = read_weights(path, ours)
        shared = [name for name in theirs if name in ours]
        fitting = {n: theirs[n] for n in shared if nn.parameter.is_lazy(ours[n]) or ours[n].shape == theirs[n].shape}
        fitting |= {n: theirs[n] for n in shared if has_any_length(n) and n.rpartition(".quant_state.")[0] in fitting}
        if shared and not fitting:
            raise CheckpointError(
                f"init_from: no weight of {source} fits this model. {shared[0]!r} has shape "
                f"{tuple(theirs[shared[0]].shape)} there and {tuple(ours[shared[0]].shape)} here. Use the same sizes."
            )
        if not fitting:
            raise CheckpointError(
                f"init_from: no weight of {source} fits this model. It has {_names(theirs, 2)}, and the model has "
                f"{_names(ours, 2)}. Build the model as it was saved, in the same wrapper."
            )
        load_entries(self._guarded.whole, model_state.loadable(self._guarded, fitting), strict=False)
        tied = weight_files.tied_names(ours)
        other_base = weight_files.differing(lacking, ours)
        loaded = {tied.get(name, name) for name in fitting}
        misfits = {
            "Of another shape, and left as they were": [name for name in shared if name not in fitting],
            "Not in the file, and left as they were": [
                name
                for name in ours
                if name not in theirs and name not in lacking and tied.get(name, name) not in loaded
            ],
            "Frozen and not saved there, and not the same here": other_base,
            "Not in this model": [name for name in theirs if name not in ours],
        }
        return source, " ".join(f"{kind}: {_names(names)}." for kind, names in misfits.items() if names)

    def keep_as_best(self) -> None:
        """Hold the present weights in host memory, for a run that writes no checkpoints."""
        present = model_state.weights_of(self._guarded), model_state.without_optimizers(self._guarded)
        self._best = model_state.on_host(present)

    def load_best(self, folder: Path | None) -> None:
        """Load what was validated: the best checkpoint's weights, or their averages where there is an EMA."""
        best = self._best if folder is None else self._read_best(folder)
        if best is None:
            raise CheckpointError(
                "No validation has been kept as the best. Give the Trainer best=, as in 'min:loss', and call fit."
            )
        weights, state = best
        model_state.load_weights(self._guarded, weights, state)
        for name, guard in self._guarded.guards.items():
            # The average goes back too, or `inference` would swap the last one in.
            now = guard.state_dict()
            then = state["guards"][name]
            promotions = [*now["promotions"], *(each for each in then["promotions"] if each not in now["promotions"])]
            guard.load_state_dict(now | {"ema": then["ema"], "promotions": promotions})
            with self._guarded.session.averaged(name, saved=then):
                pass  # Saved averages stay in the weights.
        torch.clear_autocast_cache()

    def _read_best(self, folder: Path) -> tuple[dict[str, Tensor], Any] | None:
        store = checkpoints.Checkpoints(folder / checkpoints.FOLDER)
        newest = store.newest_whole(is_ours=False)
        name = None if newest is None else checkpoints.best_named_by(newest)
        if name is None:
            return None
        path = store.folder / name
        damage = manifests.damage(path)
        if damage is not None:
            raise CheckpointError(f"The best checkpoint, {path}, is damaged: {damage}. Restore it from a copy.")
        weights, state = layouts.read(path, self._guarded)
        return weights, state["ensemble"]

    def write_model(self, folder: Path) -> None:
        """Write model.safetensors. Tied weights are there under each name, as a strict `load_state_dict` wants."""
        left_out = self.left_out()
        weights = {name: each for name, each in model_state.weights_of(self._guarded).items() if name not in left_out}
        if not self._guarded.sharded_units:
            with _export_errors(folder):
                weight_files.write(weights, folder / weight_files.FILE, left_out=left_out)
            return
        weights = gathered_file.in_file_order(weights)
        values = map(shards.whole, weights.values())

        def write() -> None:
            try:
                with _export_errors(folder):
                    weight_files.write_gathered(weights, values, folder / weight_files.FILE, left_out=left_out)
            finally:
                deque(values, maxlen=0)  # After a failure, the others still wait in the remaining gathers.

        if not self._processes.is_main:
            deque(values, maxlen=0)
        self._processes.on_main(write)

    def write_promotions(self, folder: Path) -> None:
        """Write which layers run in fp32, by their paths in the exported model."""
        guarded = self._guarded
        names = [] if guarded.whole in guarded.models.values() else list(guarded.models)

        def write() -> None:
            with _export_errors(folder):
                guarded.session.export(folder, names)

        if guarded.sharded_units:  # Every rank is here.
            self._processes.on_main(write)
        else:
            write()


@contextlib.contextmanager
def _export_errors(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, safetensors.SafetensorError) as error:
        kind = DiskFull if is_for_want_of_space(error, folder) else CheckpointError
        raise kind(f"The model could not be written to {folder} ({error}). Free space and resume.") from error


def _names(names: Any, most: int = _NAMES_SHOWN) -> str:
    return listed(list(map(repr, names)), most=most)
