"""How the ranks of a sharded model write a checkpoint together, and how a checkpoint of either layout is read."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...checkpoint import checkpoints, manifests, shard_files, weight_files
from ...state.storage import load_tree, save_tree
from ..distributed.processes import Processes
from . import model_state
from .guarded_models import GuardedModels


def own_buffers(guarded: GuardedModels, processes: Processes) -> dict[str, Tensor]:
    """The buffers in which this rank differs from rank 0. Unlike DDP, FSDP does not keep them alike."""
    weights = model_state.weights_of(guarded)
    buffers = {name: weights[name] for name, _ in guarded.whole.named_buffers() if name in weights}
    digests = processes.on_main(lambda: {name: weight_files.digest(buffer) for name, buffer in buffers.items()})
    differing = weight_files.differing({name: digests[name] for name in buffers if name in digests}, buffers)
    return {name: buffers[name].cpu() for name in differing}


def write(
    store: checkpoints.Checkpoints,
    entries: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    state: Mapping[str, Any],
    processes: Processes,
) -> None:
    """Every rank must call it. The checkpoint gets its name only when every rank's files are on disk."""
    tied = weight_files.tied_names(weights)
    sharded = dict[str, Tensor]()
    stored = {name: weight for name, weight in weights.items() if name not in tied and name not in entries["left_out"]}
    trees = {
        weight_files.INDEX_FILE: shard_files.with_references(stored, "model", sharded),
        checkpoints.STATE_FILE: shard_files.with_references(state, "state", sharded),
    }
    with contextlib.ExitStack() as drafting:
        draft = processes.on_main(lambda: drafting.enter_context(store.draft(entries["name"])))
        with store.writing(entries["name"]):
            files = shard_files.write(sharded, draft, processes.on_host)

        def publish() -> None:
            with store.writing(entries["name"]):
                shard_files.require_visible(files, draft)
                for name, tree in trees.items():
                    save_tree(tree, draft / name)
                store.publish(draft, {**entries, "layout": manifests.SHARDED, "tied": tied, "files": files})

        processes.on_main(publish)


def read(checkpoint: Path, guarded: GuardedModels, processes: Processes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """This rank's weights and the rest of the state, in host memory. Every rank of a sharded model must call it."""
    ours = model_state.weights_of(guarded)
    weights = weight_files.completed(checkpoint, ours)
    state = load_tree(checkpoint / checkpoints.STATE_FILE)
    if manifests.read(checkpoint)["layout"] == manifests.SHARDED:
        state = shard_files.resolve_references(state, checkpoint, ours)
        if len(state["ranks"]) == processes.size:
            weights |= state["ranks"][processes.rank]["buffers"]
    return weights, state
