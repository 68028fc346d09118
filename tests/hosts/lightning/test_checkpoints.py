"""Our state in Lightning's checkpoints, and their rotation."""

import math

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import safetrain
from safetrain import CheckpointError, TrainingHalted
from safetrain.report import write_report
from tests.helpers import assert_identical

from .models import Classifier, Overflowing, batches, fit, loader, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def saved(done, path, **options):
    done.trainer.save_checkpoint(path, **options)
    return path


@pytest.mark.parametrize("settings", [{"protect": {"precision": "fp16"}}, {"precision": "16-true"}], ids=str)
def test_resume_is_exact_with_promotions_scale_masters_and_counts(tmp_path, device, settings):
    data, settings = batches(3, bad=[1]), settings | {"accelerator": device.type, "val": batches(1)}
    keeper = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    whole = fit(tmp_path, Overflowing(), data, max_epochs=2, callbacks=[keeper], **settings)
    checkpoint = torch.load(tmp_path / "0.ckpt", weights_only=True)
    assert checkpoint["safetrain"]["optimizers"][0]["promotions"]
    resumed = fit(tmp_path, Overflowing(), data, max_epochs=2, resume=tmp_path / "0.ckpt", **settings)
    assert_identical(whole.state, resumed.state)
    assert resumed.rows == whole.rows[-len(resumed.rows) :]
    assert (resumed.protection.skipped, resumed.protection.promoted) == (2, ["net.2"])
    assert [(each.kind, each.count) for each in resumed.protection.incidents] == [
        (each.kind, each.count) for each in whole.protection.incidents
    ]


@pytest.mark.parametrize("first_is_stock", [True, False])
def test_stock_and_protected_trainers_resume_from_each_other(tmp_path, first_is_stock, recwarn):
    whole = fit(tmp_path, Classifier(noisy=False), batches(3), max_epochs=2, stock=True)
    path = saved(fit(tmp_path, Classifier(noisy=False), batches(3), stock=first_is_stock), tmp_path / "a.ckpt")
    resumed = fit(tmp_path, Classifier(noisy=False), batches(3), max_epochs=2, resume=path, stock=not first_is_stock)
    assert_identical(whole.state, resumed.state)
    assert not [each for each in recwarn if "ckpt_path" in str(each.message)]


def test_the_loss_scale_passes_between_lightnings_scaler_and_ours(tmp_path, device):
    def run(epochs, scale, **options):
        plugin = pl.plugins.MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type, scale))
        module = Classifier(noisy=False)
        return fit(
            tmp_path, module, batches(2), max_epochs=epochs, plugins=[plugin], accelerator=device.type, **options
        )

    ours = run(2, 2.0, resume=saved(run(1, 512.0, stock=True), tmp_path / "stock.ckpt"))
    path = saved(ours, tmp_path / "ours.ckpt")
    assert torch.load(path)["safetrain"]["optimizers"][0]["loss_scale"]["scale"] == 512
    assert run(3, 2.0, resume=path, stock=True).trainer.scaler.get_scale() == 512


def test_a_new_trainer_evaluates_a_checkpoint_of_weights_with_its_promotions(tmp_path):
    done = fit(tmp_path, Overflowing(), batches(1), protect={"precision": "fp16"})
    path = saved(done, tmp_path / "weights.ckpt", weights_only=True)

    def loss(**options):
        trainer = trainer_for(tmp_path)
        safetrain.protect(trainer, precision="fp16", policy="skip")  # Or it would find the promotions again.
        return trainer.test(Overflowing(), loader(batches(1)), verbose=False, **options)[0]["val_loss"]

    assert math.isnan(loss()) and math.isfinite(loss(ckpt_path=path))
    assert_identical(Overflowing.load_from_checkpoint(path).state_dict(), done.module.state_dict())


def test_a_later_format_is_refused(tmp_path):
    checkpoint = torch.load(path := saved(fit(tmp_path, Classifier(), batches(1)), tmp_path / "a.ckpt"))
    torch.save(checkpoint | {"safetrain": {"format": 99}}, path)
    with pytest.raises(CheckpointError, match="Upgrade safetrain"):
        fit(tmp_path, Classifier(), batches(1), resume=path, max_epochs=2)


def rotating(folder, keeps):
    names = {"filename": "{step:02d}", "auto_insert_metric_name": False}
    return ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=keeps, monitor="step", mode="max", **names)


def steps_in(folder):
    return sorted(int(path.stem) for path in folder.glob("*.ckpt"))


@pytest.mark.parametrize("keeps", [1, 2])
def test_a_run_of_skips_halts_while_the_last_good_checkpoint_is_there(tmp_path, keeps):
    data = batches(20, bad=range(5, 20))
    fit(tmp_path, Classifier(), data, stock=True, callbacks=[rotating(tmp_path / "stock", keeps)])
    assert min(steps_in(tmp_path / "stock")) > 4
    keeper = rotating(tmp_path / "ours", keeps)
    with pytest.raises(TrainingHalted, match="skipped"):
        fit(tmp_path, Classifier(), data, callbacks=[keeper])
    assert 4 in steps_in(tmp_path / "ours")
    assert torch.load(keeper.best_model_path)["global_step"] == 8
    page = write_report(tmp_path).read_text()
    assert "halted" in page.lower() and "batch[0]" in page


def test_after_a_few_skips_rotation_catches_up(tmp_path):
    fit(tmp_path, Classifier(), batches(10, bad=[3, 4, 5]), callbacks=[rotating(tmp_path, 1)])
    assert steps_in(tmp_path) == [10]


def test_weights_that_the_optimizer_spoiled_are_not_saved(tmp_path):
    class Spoiled(Classifier):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["weight_decay"] = math.inf if self.global_step == 3 else 0

    with pytest.raises(TrainingHalted, match="before the checkpoint"):
        fit(tmp_path, Spoiled(), batches(6), callbacks=[rotating(tmp_path, 1)])
    assert steps_in(tmp_path) == [2]
