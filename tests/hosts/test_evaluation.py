"""An fp16 overflow that shows only in evaluation is mended by every way in, and the saved model knows of it."""

import json
import math

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import safetrain
from tests.hosts.huggingface.programs import forget_accelerates_state

SMALL = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
LARGE = SMALL * 2e5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, x, labels=None):
        return {"loss": self.net(x).float().abs().mean()}


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net().net

    def forward(self, x):
        return {"loss": self.net(x).float().abs().mean()}

    def training_step(self, batch, _):
        return self(batch)["loss"]

    def validation_step(self, batch, _):
        self.log("loss", self.net(batch).float().abs().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def our_trainer(folder):
    class Fit(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return model(batch)

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    trainer = Fit(model, optimizer, precision="fp16", output_dir=folder, progress=False, device="cpu")
    loss = trainer.fit([SMALL] * 2, [LARGE])["metrics"]["loss"]
    return model, loss, trainer.incidents, folder


def transformers_trainer(folder):
    forget_accelerates_state()
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, learning_rate=1e-4, report_to=[], use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    model = Net()
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"x": x, "labels": 0} for x in SMALL])
    protection = safetrain.protect(trainer, precision="fp16")
    trainer.train()
    loss = trainer.evaluate([{"x": x, "labels": 0} for x in LARGE])["eval_loss"]
    trainer.save_model(str(folder / "final"))
    return model, loss, protection.incidents, folder / "final"


def lightning_trainer(folder, **options):
    model = Lit()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **quiet, **options)
    protection = safetrain.protect(trainer, precision="fp16")
    trainer.fit(model, DataLoader(SMALL, batch_size=8), DataLoader(LARGE, batch_size=8))
    return model, float(trainer.callback_metrics["loss"]), protection.incidents, folder / "checkpoints"


def test_it_is_not_finite_in_plain_pytorch():
    with torch.no_grad(), safetrain.autocast("fp16", "cpu"):
        assert not Net()(LARGE)["loss"].isfinite()


@pytest.mark.parametrize("way_in", [our_trainer, transformers_trainer, lightning_trainer])
def test_it_is_mended_and_the_promotions_lie_beside_the_saved_model(way_in, tmp_path):
    model, loss, incidents, saved = way_in(tmp_path)
    fresh = type(model)().eval()
    fresh.load_state_dict(model.state_dict())
    with torch.no_grad():
        expected = float(fresh(LARGE)["loss"])
        with safetrain.autocast(model=fresh, promotions=saved):
            exported = float(fresh(LARGE)["loss"])
    assert math.isclose(loss, expected, rel_tol=1e-2) and math.isclose(exported, expected, rel_tol=1e-2)
    assert {(each.kind, each.action) for each in incidents} == {("forward_overflow", "promoted")}
    assert json.loads((tmp_path / "incidents.jsonl").read_text().splitlines()[0])["action"] == "promoted"


def test_lightning_mends_a_validation_that_no_training_came_before(tmp_path):
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=tmp_path, logger=False, enable_progress_bar=False)
    protection = safetrain.protect(trainer, precision="fp16")
    (metrics,) = trainer.validate(Lit(), DataLoader(LARGE, batch_size=8), verbose=False)
    assert math.isfinite(metrics["loss"]) and protection.incidents[0].action == "promoted"


class LargeOnTheSecondRank(Lit):
    def validation_step(self, batch, index):
        super().validation_step(batch if self.global_rank else batch / 2e5, index)


@pytest.mark.slow
def test_what_one_rank_has_mended_is_told_and_saved(tmp_path):
    model = LargeOnTheSecondRank()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=1, default_root_dir=tmp_path, **quiet
    )
    protection = safetrain.protect(trainer, precision="fp16")
    trainer.fit(model, DataLoader(SMALL, batch_size=4), DataLoader(LARGE, batch_size=4))
    assert {(each.action, each.rank) for each in protection.incidents} == {("promoted", 1)}
    with torch.no_grad(), safetrain.autocast(model=model.eval(), promotions=tmp_path / "checkpoints"):
        assert model(LARGE)["loss"].isfinite()


def test_a_guards_state_keeps_what_evaluation_has_promoted():
    def guarded():
        model = Net().eval()
        return model, safetrain.Guard(model, torch.optim.SGD(model.parameters(), 1e-4), precision="fp16")

    model, first = guarded()
    with torch.no_grad(), first.autocast():
        model(LARGE)
    model, second = guarded()
    second.load_state_dict(first.state_dict())
    with torch.no_grad(), second.autocast():
        assert model(LARGE)["loss"].isfinite()
    assert [each.count for each in second.incidents] == [1] and second.promoted == []
