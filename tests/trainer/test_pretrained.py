"""Frozen and tied weights, eval mode, and the export."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import safetrain
from safetrain import CheckpointError
from tests.guard.test_mending import tower
from tests.helpers import assert_identical, labelled_batches
from tests.trainer.test_resume import flip_a_byte
from tests.trainer.test_trainer import Classifier, trainer_for


def adapted(seed=0):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 300), nn.Linear(300, 300), nn.Linear(300, 8))
    base[2].weight = base[1].weight
    return nn.Sequential(base.requires_grad_(False), nn.Linear(8, 3))


BASE_BYTES = 4 * (300 * 300 + 2 * 8 * 300)


def fit(folder, steps, model=None, *, request=None, **options):
    trainer = trainer_for(model or adapted(), output_dir=folder, max_steps=steps, checkpoint_every=1, seed=0, **options)
    trainer.fit(labelled_batches(9), **request or {"resume": True})
    return trainer.model.state_dict()


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def test_frozen_weights_are_stored_once_a_run_and_tied_ones_once(tmp_path, device):
    fit(tmp_path / "a", 3, device=device)
    resumed = fit(tmp_path / "a", 6, adapted(seed=1), device=device)
    assert_identical(resumed, fit(tmp_path / "b", 6, device=device))
    assert BASE_BYTES < stored_bytes(tmp_path / "a/checkpoints") < 2 * BASE_BYTES
    adapted(seed=1).load_state_dict(safetensors.torch.load_file(tmp_path / "a/model.safetensors"))
    fit(tmp_path / "c", 7, adapted(seed=1), device=device, request={"resume": tmp_path / "a"})
    shutil.rmtree(tmp_path / "a")
    assert_identical(fit(tmp_path / "c", 8, adapted(seed=1), device=device), fit(tmp_path / "b", 8, device=device))
    assert stored_bytes(tmp_path / "c/checkpoints") < 2 * BASE_BYTES


def test_without_frozen_weights_a_resume_checks_the_base(tmp_path, caplog):
    fit(tmp_path / "a", 3, save_frozen=False)
    assert stored_bytes(tmp_path / "a") < BASE_BYTES / 2
    assert set(safetensors.torch.load_file(tmp_path / "a/model.safetensors")) == {"1.weight", "1.bias"}
    with pytest.raises(CheckpointError, match=r"not the ones that it was trained with: '0\.0\.weight'"):
        fit(tmp_path / "a", 6, adapted(seed=1), save_frozen=False)
    assert_identical(fit(tmp_path / "a", 6, save_frozen=False), fit(tmp_path / "b", 6))
    fit(tmp_path / "c", 1, request={"init_from": tmp_path / "a"})
    assert not caplog.records
    fit(tmp_path / "d", 1, adapted(seed=1), request={"init_from": tmp_path / "a"})
    assert "not the same here: '0.0.weight'" in caplog.text


@pytest.mark.parametrize("save_frozen", [True, False])
def test_frozen_weights_that_changed_are_stored(save_frozen, tmp_path):
    class Changes(safetrain.Callback):
        def on_step_end(self, trainer, row):
            trainer.model[0][0].bias.data += 0.01  # As a target network is updated.
            trainer.model[1].bias.requires_grad_(trainer.step < 2)

    def model(step):
        (built := adapted())[1].bias.requires_grad_(step < 2)
        return built

    options = {"save_frozen": save_frozen, "callbacks": [Changes()]}
    fit(tmp_path / "a", 4, **options)
    assert_identical(fit(tmp_path / "a", 6, model(4), **options), fit(tmp_path / "b", 6, **options))


def test_a_damaged_file_of_frozen_weights_is_named_and_made_good_from_the_model(tmp_path, caplog):
    fit(tmp_path, 2)
    (shared,) = (tmp_path / "checkpoints").glob("frozen-*")
    whole = shared.read_bytes()
    flip_a_byte(shared)
    with pytest.raises(CheckpointError, match="same base"):
        fit(tmp_path, 3, adapted(seed=1))
    fit(tmp_path, 3)
    assert f"{shared.name} is missing or damaged" in caplog.text and shared.read_bytes() == whole


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))


def with_norm_held():
    model = block()
    model[1].eval()
    return model


@pytest.mark.parametrize(
    ("part", "warns"),
    [
        (lambda: block().eval(), True),
        (lambda: nn.Sequential(block().requires_grad_(False), nn.Linear(8, 8)).eval(), True),
        (lambda: block().requires_grad_(False).eval(), False),
        (with_norm_held, False),
        (lambda: nn.Linear(8, 8).eval(), False),
    ],
)
def test_a_part_that_is_trained_in_eval_mode_is_switched_and_named_once(part, warns, caplog):
    model = nn.Sequential(part(), nn.Linear(8, 3))
    before = model[0].training
    trainer_for(model, max_epochs=2).fit(labelled_batches(2), labelled_batches(1))
    assert ["'0' (Sequential)" in each and "now in training mode" in each for each in caplog.messages] == [True] * warns
    assert model[0].training == (before or warns)


def test_frozen_parts_and_norm_layers_keep_their_mode():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Sequential(block().requires_grad_(False), block()).eval(), nn.Linear(8, 3))

    by_hand, model = build(), build()
    assert torch.equal(model(torch.ones(4, 8)), model(torch.ones(4, 8)))  # Plain PyTorch would train with no dropout.
    by_hand[0].training = True
    by_hand[0][1].train()[1].eval()
    for each in (by_hand, model):
        trainer_for(each, seed=0).fit(labelled_batches(3), labelled_batches(1))
    assert [each.training for each in model.modules()] == [each.training for each in by_hand.modules()]
    assert_identical(model.state_dict(), by_hand.state_dict())


def test_a_callback_can_hold_a_trainable_part_in_eval_mode():
    class Hold(safetrain.Callback):
        def on_fit_start(self, trainer):
            trainer.model[0].eval()

    model = nn.Sequential(block().eval(), nn.Linear(8, 3))
    trainer_for(model, callbacks=[Hold()]).fit(labelled_batches(2))
    assert not model[0][2].training


def test_export_model_can_be_overridden_and_sees_the_averaged_weights(tmp_path):
    class Exporting(Classifier):
        def export_model(self, folder):
            torch.save(self.model.state_dict(), folder / "mine.pt")

    for name, kind in (("a", Classifier), ("b", Exporting)):
        fit(tmp_path / name, 3, kind=kind, ema_decay=0.9)
    exported = safetensors.torch.load_file(tmp_path / "a/model.safetensors")
    assert torch.equal(torch.load(tmp_path / "b/mine.pt")["1.weight"], exported["1.weight"])
    assert not (tmp_path / "b/model.safetensors").exists() and (tmp_path / "b/promotions.json").is_file()


@pytest.mark.parametrize("is_named", [False, True])
def test_exported_weights_run_in_half_precision_with_their_promoted_layers(is_named, device, tmp_path):
    def built():
        return {"net": tower(), "other": nn.Linear(1, 1)} if is_named else tower()

    model, x = built(), labelled_batches(1)[0][0].to(device)
    optimizer = optim.SGD((model["net"] if is_named else model).parameters(), 1e-6)
    options = {"precision": "fp16", "output_dir": tmp_path, "device": device, "progress": False}
    trainer = Classifier(model, {"net": optimizer} if is_named else optimizer, **options)
    assert trainer.fit(labelled_batches(2))["promoted"]
    whole = nn.ModuleDict(built()) if is_named else built()
    whole.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    net = (whole["net"] if is_named else whole).to(device).eval()
    with safetrain.autocast("fp16", device):
        assert not net(x).isfinite().all()
    with trainer.inference():
        expected = (model["net"] if is_named else model)(x)
    with torch.no_grad(), safetrain.autocast(model={"net": net} if is_named else net, promotions=tmp_path):
        assert torch.equal(net(x), expected) and expected.isfinite().all()
    assert json.loads((tmp_path / "promotions.json").read_text())["precision"] == "fp16"
    with pytest.raises(CheckpointError, match=r"lacks|by name"), safetrain.autocast(model=block(), promotions=tmp_path):
        pass
