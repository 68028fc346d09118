"""A checkpoint's two layouts: rank 0 writes the whole state, or each rank writes its shards. Either is read here."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...checkpoint import checkpoints, manifests, shard_files, weight_files
from ...state.storage import load_tree, save_tree
from . import model_state
from .guarded_models import GuardedModels


def write_whole(
    store: checkpoints.Checkpoints,
    name: str,
    entries: Mapping[str, Any],
    state: Mapping[str, Any],
    guarded: GuardedModels,
    writer: weight_files.CheckpointWeights,
) -> None:
    """Only rank 0 calls it. `entries` are for the manifest."""
    with store.draft(name) as draft:
        weights = model_state.weights_of(guarded)
        written = writer.write(draft, weights, model_state.frozen_names(guarded), entries["left_out"])
        save_tree(state, draft / checkpoints.STATE_FILE)
        store.publish(draft, {**entries, **written, "layout": manifests.REPLICATED})


def write_sharded(
    store: checkpoints.Checkpoints,
    name: str,
    entries: Mapping[str, Any],
    state: Mapping[str, Any],
    guarded: GuardedModels,
) -> None:
    """Every rank must call it. The checkpoint gets its name only when every rank's files are on disk."""
    processes = guarded.processes
    weights = model_state.weights_of(guarded)
    tied = weight_files.tied_names(weights)
    sharded = dict[str, Tensor]()
    stored = {key: weight for key, weight in weights.items() if key not in tied and key not in entries["left_out"]}
    trees = {
        weight_files.INDEX_FILE: shard_files.with_references(stored, "model", sharded),
        checkpoints.STATE_FILE: shard_files.with_references(state, "state", sharded),
    }
    with contextlib.ExitStack() as drafting:
        draft = processes.on_main(lambda: drafting.enter_context(store.draft(name)))
        with store.writing(name):
            files = shard_files.write(sharded, draft, processes.on_host)

        def publish() -> None:
            with store.writing(name):
                shard_files.require_visible(files, draft)
                for file, tree in trees.items():
                    save_tree(tree, draft / file)
                store.publish(draft, {**entries, "layout": manifests.SHARDED, "tied": tied, "files": files})

        processes.on_main(publish)


def own_buffers(guarded: GuardedModels) -> dict[str, Tensor]:
    """The buffers in which this rank differs from rank 0. Unlike DDP, FSDP does not keep them alike."""
    weights = model_state.weights_of(guarded)
    buffers = {name: weights[name] for name, _ in guarded.whole.named_buffers() if name in weights}
    digests = guarded.processes.on_main(lambda: {name: weight_files.digest(each) for name, each in buffers.items()})
    differing = weight_files.differing({name: digests[name] for name in buffers if name in digests}, buffers)
    return {name: buffers[name].cpu() for name in differing}


def read(checkpoint: Path, guarded: GuardedModels) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """This rank's weights and the rest of the state, in host memory. Every rank of a sharded model must call it."""
    ours = model_state.weights_of(guarded)
    weights = weight_files.completed(checkpoint, ours)
    state = load_tree(checkpoint / checkpoints.STATE_FILE)
    if manifests.read(checkpoint)["layout"] == manifests.SHARDED:
        state = shard_files.resolve_references(state, checkpoint, ours)
        if len(state["ranks"]) == guarded.processes.size:
            weights |= state["ranks"][guarded.processes.rank]["buffers"]
    return weights, state
