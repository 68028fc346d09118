"""Checkpoints that the ranks write together, and the whole model that they export."""

import contextlib
import errno
import json
import os
import pickle
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from safetrain import CheckpointError
from safetrain.checkpoint import gathered_file, manifests, shard_files
from safetrain.optim import GuardedAdamW
from tests.helpers import assert_identical, read_lines
from tests.launching import needs_sharding
from tests.sharded.models import rank, whole
from tests.sharded.ranks import Job, on_ranks, run, warnings_logged
from tests.sharded.test_guard import LAYOUTS
from tests.sharded.trainers import Tied, batches, is_sharded, learned, program

pytestmark = [pytest.mark.slow, needs_sharding]

STORED = Path(__file__).with_name("stored")
STEP_4 = "checkpoints/step-00000004"


def names_in(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def resumes_exactly(folder, **options):
    unbroken = program(folder / "a", max_steps=7, **options)
    unbroken.fit(batches(20))
    program(folder / "b", max_steps=3, **options).fit(batches(20))
    resumed = program(folder / "b", max_steps=7, **options)
    resumed.fit(batches(20), resume=True)
    assert_identical(learned(resumed), learned(unbroken))
    assert_identical(whole(resumed.model.state_dict()), whole(unbroken.model.state_dict()))
    losses = [[row["loss"] for row in read_lines(folder / each / "metrics.jsonl")] for each in "ab"]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(("size", "replicas"), LAYOUTS)
@on_ranks(2)
def test_a_resume_is_exact(size, replicas, tmp_path):
    resumes_exactly(tmp_path, replicas=replicas)


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [(torch.optim.AdamW, torch.float16), (GuardedAdamW, torch.bfloat16)],
)
@on_ranks(2)
def test_masters_resume_exactly(optimizer, dtype, tmp_path):
    resumes_exactly(tmp_path, optimizer=optimizer, dtype=dtype)


def train(folder, shard=True, **options):
    trainer = program(folder, shard=shard, **options)
    trainer.fit(batches(20))
    return learned(trainer)


def open_and_go_on(folder, into, shard=True, **options):
    trainer = program(into, shard=shard, weights_seed=1, **options)
    with mock.patch.object(pickle, "load", side_effect=AssertionError), mock.patch.object(torch, "load", None):
        trainer.fit(batches(20), resume=folder)
    opened = learned(trainer)
    assert is_sharded(trainer) == shard
    assert program(into, shard=shard, **options | {"max_steps": 6}).fit(batches(20), resume=True)["steps"] == 6
    return opened


@pytest.mark.parametrize("options", [{}, {"optimizer": torch.optim.AdamW, "dtype": torch.float16}], ids=str)
@pytest.mark.parametrize(
    ("writers", "readers"),
    [
        ((2, True), (0, False)),
        ((2, True), (2, False)),
        ((0, False), (2, True)),
        pytest.param((2, True), (4, True), marks=pytest.mark.slow),
        pytest.param((4, True), (2, True), marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_opens_on_other_ranks_and_in_the_other_layout(writers, readers, options, tmp_path):
    saved, *_ = run(writers[0], train, tmp_path / "a", writers[1], **options)
    assert manifests.read(tmp_path / "a" / STEP_4)["layout"] == ("sharded" if writers[1] else "replicated")
    for opened in run(readers[0], open_and_go_on, tmp_path / "a", tmp_path / "b", readers[1], **options):
        assert_identical(opened, saved)


@pytest.mark.parametrize("size", [0, 2])
def test_the_stored_checkpoint_opens(size, tmp_path):
    expected = safetensors.torch.load_file(STORED / "model.safetensors")
    (_, moments, _, ema), *_ = run(size, open_and_go_on, STORED, tmp_path, bool(size))
    assert_identical(ema["averages"], {name: expected[name] for name in ema["averages"]})
    assert (ema["updates"], [int(each["step"]) for each in moments.values()]) == (4, [4] * 9)


@on_ranks(2)
def test_each_rank_writes_its_own_part_and_the_export_is_whole(tmp_path):
    trainer = program(tmp_path)
    trainer.fit(batches(20))
    files = [name for name in manifests.read(tmp_path / STEP_4)["files"] if name.startswith("shard-")]
    part = safetensors.torch.load_file(tmp_path / STEP_4 / files[rank()])
    assert len(files) == 2
    assert_identical(part["model/first.weight"], trainer.model.first.weight.detach().to_local().cpu())
    assert "model/last.weight" not in part
    with trainer.inference():
        averaged = whole(trainer.model.state_dict())
    plain = Tied()
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    if rank() == 0:
        assert_identical(dict(plain.state_dict()), dict(averaged))
    assert not torch.equal(plain.head.weight, whole(trainer.model.head.weight))


@on_ranks(2)
def test_a_large_state_is_written_as_several_files(tmp_path):
    with mock.patch.object(shard_files, "_FILE_BYTES", 400):
        resumes_exactly(tmp_path)
    assert len(list((tmp_path / "b/checkpoints/step-00000003").glob("shard-00002-*"))) > 1


@on_ranks(2)
def test_torch_alone_loads_a_checkpoint_that_lacks_a_shard_without_a_word(tmp_path):
    train(tmp_path)
    if rank() == 0:
        next((tmp_path / STEP_4).glob("shard-00001-*")).unlink()
        wanted = {"model/first.weight": torch.full((5, 5), 7.0)}
        dcp.load(wanted, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / STEP_4)), no_dist=True)
        assert (wanted["model/first.weight"][:3] == 7).all()


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
@on_ranks(2)
def test_a_damaged_shard_is_named_and_the_checkpoint_before_is_used(damage, tmp_path):
    unbroken = train(tmp_path, checkpoint_every=2)
    name = "shard-00002-model-00001-of-00001.safetensors"
    if rank() == 0:
        content = (path := tmp_path / STEP_4 / name).read_bytes()
        path.write_bytes(content[:-4] if damage == "cut" else content[:-1] + bytes([content[-1] ^ 1]))
        if damage == "missing":
            path.unlink()
        (tmp_path / "checkpoints/step-00000002" / f"._{name}").write_bytes(b"What macOS leaves on other disks")
    resumed = program(tmp_path)
    with warnings_logged() as told:
        resumed.fit(batches(20), resume=True)
    assert any(name in line and "damaged" in line for line in told) == (rank() == 0)
    assert_identical(learned(resumed), unbroken)
    assert "damaged-0-step-00000004" in names_in(tmp_path)


@pytest.mark.parametrize("where", ["shards", "checksums", "elsewhere"])
@on_ranks(2)
def test_one_ranks_failure_to_write_leaves_no_checkpoint_and_no_rank_waiting(where, tmp_path):
    train(tmp_path, max_steps=2)
    full, writer = OSError(errno.ENOSPC, "No space left on device"), dcp.HuggingFaceStorageWriter
    own_disk = tmp_path / "own_disk"
    failing = {
        "shards": mock.patch.object(writer, "write_data", side_effect=full),
        "checksums": mock.patch.object(shard_files, "flush_to_disk", side_effect=full),
        "elsewhere": mock.patch.object(
            shard_files, "write", lambda sharded, _, ranks, write=shard_files.write: write(sharded, own_disk, ranks)
        ),
    }[where]
    words = "all nodes share" if where == "elsewhere" else "on rank 1: .*No space left"
    with failing if rank() == 1 else contextlib.nullcontext(), pytest.raises(CheckpointError, match=words):
        program(tmp_path).fit(batches(20), resume=True)
    dist.barrier()
    assert names_in(tmp_path) == ["step-00000002"]


@on_ranks(2)
def test_an_export_that_fails_raises_on_all_ranks(tmp_path):
    def fill_the_disk(weights, values, *_):
        next(values)
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(gathered_file, "write", fill_the_disk), pytest.raises(CheckpointError, match="No space"):
        program(tmp_path).fit(batches(20))
    assert not (tmp_path / "model.safetensors").exists()
    program(tmp_path).fit(batches(20), resume=True)
    Tied().load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))


def die_while_saving(folder, victim):
    def flush(path):
        if rank() == victim and ".partial-step-00000004" in str(path):
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(shard_files, "flush_to_disk", flush):
        train(folder, checkpoint_every=2)


def resume(folder):
    trainer = program(folder)
    trainer.fit(batches(20), resume=True)
    return learned(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_while_saving_leaves_the_checkpoint_before(victim, tmp_path):
    with contextlib.closing(Job(2)) as job:
        job.start(die_while_saving, tmp_path / "b", victim)
        assert not any(succeeded for _, succeeded, _ in job.outcomes())
    assert [name for name in names_in(tmp_path / "b") if not name.startswith(".")] == ["step-00000002"]
    assert_identical(run(2, resume, tmp_path / "b"), run(2, train, tmp_path / "a"))
    assert names_in(tmp_path / "b") == ["step-00000002", "step-00000004"]


def fine_tune(folder, shard):
    program(folder, shard=shard, save_frozen=False, max_steps=6).fit(batches(20), resume=True)
    with pytest.raises(CheckpointError, match=r"frozen\.weight"):
        program(folder, shard=shard, save_frozen=False, weights_seed=1).fit(batches(20), resume=True)


def test_frozen_weights_are_left_out_and_checked_on_any_number_of_ranks(tmp_path):
    run(2, train, tmp_path, save_frozen=False)
    for path in (tmp_path / "model.safetensors", *(tmp_path / STEP_4).glob("shard-*")):
        assert not [name for name in safetensors.torch.load_file(path) if "frozen" in name]
    shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("copy"))
    run(2, fine_tune, tmp_path, True)
    run(0, fine_tune, tmp_path / "copy", False)


@pytest.mark.parametrize("source", ["", STEP_4])
@on_ranks(2)
def test_init_from_takes_a_whole_file_or_shards(source, tmp_path):
    weights, *_, ema = train(tmp_path, noisy=False)
    trainer = program(weights_seed=1, noisy=False, max_steps=1)
    trainer.adam.param_groups[0]["lr"] = 0.0
    with warnings_logged() as told:
        trainer.fit(batches(20), init_from=tmp_path / source)
    assert not [line for line in told if "fits" in line]
    assert_identical(learned(trainer)[0], weights if source else weights | ema["averages"])


def test_the_manifest_of_the_stored_checkpoint_lists_every_shard():
    listed = json.loads((STORED / STEP_4 / "manifest.json").read_text())["files"]
    assert sorted([*listed, "manifest.json"]) == sorted(path.name for path in (STORED / STEP_4).iterdir())
