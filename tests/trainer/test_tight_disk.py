"""Old checkpoints give way on a full disk. The disk is a limit on the safetensors files in a folder."""

import errno
from pathlib import Path

import pytest
import safetensors
import safetensors.torch

from safetrain import CheckpointError
from safetrain.checkpoint import manifests
from safetrain.trainer import loop
from tests.helpers import assert_identical, labelled_batches
from tests.trainer.test_export import BestAtStep3, exported
from tests.trainer.test_resume import flip_a_byte, saved_steps
from tests.trainer.test_statuses import BATCHES, regressor
from tests.trainer.test_trainer import trainer_for

FULL = safetensors.SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")


@pytest.fixture
def room_for(monkeypatch, tmp_path):
    """A checkpoint is two files, and an exported model one."""
    save_file = safetensors.torch.save_file

    def limit(files, error=FULL):
        def save(tensors, path, **options):
            if len(list(tmp_path.rglob("*.safetensors"))) >= files:
                whole = [each for each in tmp_path.glob("checkpoints/step-*") if manifests.damage(each) is None]
                assert whole, "No whole checkpoint is left."
                raise error
            save_file(tensors, Path(path), **options)

        monkeypatch.setattr(safetensors.torch, "save_file", save)

    return limit


def fit(folder, steps=12, **options):
    trainer = trainer_for(output_dir=folder, max_steps=steps, checkpoint_every=2, **options)
    trainer.fit(labelled_batches(20), resume=True)
    return trainer


@pytest.mark.parametrize("error", [FULL, OSError(errno.EDQUOT, "Disk quota exceeded")], ids=["space", "quota"])
@pytest.mark.parametrize(("files", "kept"), [(6, [10, 12]), (5, [10, 12]), (4, [12])])
def test_old_checkpoints_give_way_to_new_ones_and_to_the_model(files, kept, error, room_for, tmp_path, caplog):
    room_for(files, error)
    trainer = fit(tmp_path)
    assert saved_steps(tmp_path) == kept
    assert_identical(exported(tmp_path), dict(trainer.model.state_dict()))
    assert "step-00000002 was deleted to make room" in caplog.text and "could not be written" not in caplog.text


def test_the_only_checkpoint_stays_and_the_model_is_still_exported(room_for, tmp_path):
    room_for(3)
    with pytest.raises(CheckpointError, match="model itself has been exported"):
        fit(tmp_path)
    assert saved_steps(tmp_path) == [2] and exported(tmp_path)


@pytest.mark.parametrize(("files", "kept"), [(6, [3, 12]), (4, [3])])
def test_the_best_never_gives_way(files, kept, room_for, tmp_path):
    room_for(files)
    trainer = fit(tmp_path, kind=BestAtStep3, best="min:loss", validate_every=1)
    assert saved_steps(tmp_path) == kept
    assert_identical(exported(tmp_path), trainer.validated)


def test_the_one_from_before_a_divergence_never_gives_way(room_for, tmp_path):
    room_for(4)
    summary = regressor(tmp_path, 60, too_high_from=35, checkpoint_every=10).fit(BATCHES)
    assert saved_steps(tmp_path) == [30] and summary["exported_step"] == 30


def test_the_newest_stays_where_deleting_does_not_help(room_for, tmp_path):
    options = {"kind": BestAtStep3, "best": "min:loss", "validate_every": 1}
    fit(tmp_path, 8, **options)
    room_for(0)
    with pytest.raises(CheckpointError, match="No space"):
        fit(tmp_path, **options)
    assert saved_steps(tmp_path) == [3, 8]


def test_the_last_whole_one_stays_though_a_damaged_one_is_newer(room_for, tmp_path):
    class Rots(BestAtStep3):
        def training_step(self, batch):
            super().training_step(batch)
            if self.step == 4:
                flip_a_byte(tmp_path / "checkpoints/step-00000004/model.safetensors")

    room_for(4)
    fit(tmp_path, 6, kind=Rots)
    assert saved_steps(tmp_path) == [6]


def test_nothing_is_deleted_for_another_error(room_for, tmp_path):
    room_for(4, OSError(errno.EACCES, "Permission denied"))
    with pytest.raises(CheckpointError, match="permissions"):
        fit(tmp_path)
    assert saved_steps(tmp_path) == [2, 4]


@pytest.mark.parametrize(("seconds", "kept"), [(-1, [1, 2, 3]), (1800, [3])])
def test_without_checkpoint_every_the_clock_decides(seconds, kept, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", seconds)
    trainer_for(output_dir=tmp_path).fit(labelled_batches(3))
    assert saved_steps(tmp_path) == kept
