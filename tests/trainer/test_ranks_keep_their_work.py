"""Several ranks: one that is lost, a tight disk, and the export of the best."""

import contextlib
import errno
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import safetrain
from safetrain.parallel.failure_handshake import FailureHandshake
from tests.helpers import assert_identical
from tests.launching import needs_sharding
from tests.sharded.models import whole
from tests.sharded.ranks import on_ranks
from tests.sharded.test_trainer import BestAtStep2
from tests.sharded.trainers import batches, program
from tests.trainer.test_resume import saved_steps
from tests.trainer.test_trainer import Classifier, trainer_for

pytestmark = pytest.mark.slow


class Recording(Classifier):
    def compute_loss(self, model, batch):
        self.seen[self.step] = batch.tolist()
        return model(batch[:, None] * torch.linspace(0, 0.1, 8)).square().mean()


class LosesTheOthers(safetrain.Callback):
    def on_step_end(self, trainer, row):
        if trainer.step == 11:
            raise ConnectionError


def fit(folder, shard, *, fails=False, resume=True, **options):
    """Without `shard`, each rank shuffles its own half by its own random numbers."""
    loader = DataLoader(range(64) if shard else range(dist.get_rank(), 64, 2), 4, shuffle=True)
    callbacks = [LosesTheOthers()] * fails
    trainer = trainer_for(kind=Recording, output_dir=folder, max_epochs=2, seed=0, callbacks=callbacks, **options)
    trainer.seen = {}
    with mock.patch.object(FailureHandshake, "are_alike", return_value=False), contextlib.suppress(ConnectionError):
        trainer.fit(loader, resume=resume, shard=shard)
    dist.barrier()
    return trainer


@pytest.mark.parametrize("shard", [True, False])
@on_ranks(2)
def test_what_rank_0_saves_alone_keeps_the_place_and_supersedes_no_exact_checkpoint(shard, tmp_path):
    unbroken = fit(tmp_path / "unbroken", shard)
    rest = {step: batch for step, batch in unbroken.seen.items() if step >= 11}

    fit(tmp_path / "only", shard, fails=True)
    assert_identical(fit(tmp_path / "only", shard).seen, rest)

    options = {"checkpoint_every": 5, "keep_checkpoints": 1}
    fit(tmp_path / "both", shard, fails=True, **options)
    rescued = tmp_path / "both/checkpoints/rescued-step-00000011"
    assert_identical(fit(tmp_path / "chosen", shard, resume=rescued).seen, rest)
    resumed = fit(tmp_path / "both", shard, **options)
    assert min(resumed.seen) == 10 and not rescued.exists()
    assert_identical(dict(resumed.model.named_parameters()), dict(unbroken.model.named_parameters()))


@needs_sharding
@pytest.mark.parametrize("shard", [True, False])
@on_ranks(2)
def test_the_best_averaged_weights_are_exported(shard, tmp_path):
    trainer = program(tmp_path, shard=shard, kind=BestAtStep2, best="min:loss", validate_every=1)
    assert trainer.fit(batches(20))["exported_step"] == 2
    if trainer.is_main:
        assert_identical(safetensors.torch.load_file(tmp_path / "model.safetensors"), dict(trainer.validated))
    last = program(None, shard=shard)
    last.fit(batches(20))
    assert_identical(whole(dict(trainer.model.named_parameters())), whole(dict(last.model.named_parameters())))


@needs_sharding
@on_ranks(2)
def test_sharded_checkpoints_give_way_when_one_rank_finds_the_disk_full(tmp_path):
    write_data, save_file = dcp.HuggingFaceStorageWriter.write_data, safetensors.torch.save_file
    full = OSError(errno.ENOSPC, "No space left on device")

    def room_for_two(*args):
        if dist.get_rank() == 1 and len(saved_steps(tmp_path)) >= 2:
            raise full
        return write_data(*args)

    class OwnExport(BestAtStep2):
        def export_model(self, folder):
            weights = whole(self.model.state_dict())
            if self.is_main and len(saved_steps(tmp_path)) >= 2:
                raise full
            if self.is_main:
                save_file({name: each.clone() for name, each in weights.items()}, folder / "mine.safetensors")

    with mock.patch.object(dcp.HuggingFaceStorageWriter, "write_data", room_for_two):
        summary = program(tmp_path, kind=OwnExport, checkpoint_every=1, max_steps=5).fit(batches(20))
    assert summary["status"] == "finished" and saved_steps(tmp_path) == [5] and (tmp_path / "mine.safetensors").exists()
