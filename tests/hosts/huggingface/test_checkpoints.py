"""Resuming, from our checkpoints and a stock Trainer's, and keeping the good ones."""

import pytest
import torch

import safetrain

from .programs import Regressor, is_finite, llama, points, same_weights, steps, t5, texts, trainer

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 3}


def folders(path):
    return sorted(int(each.name.rpartition("-")[2]) for each in path.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        (lambda: t5(overflows=True), texts(unlabelled=range(4, 8)), {"fp16": True}),
        (lambda: llama().half(), texts(), {"fp16": True}),
        (Regressor, points(bad=[8, 17]), {}),
    ],
)
def test_resume_is_exact(tmp_path, device, model, data, settings):
    whole = trainer(tmp_path / "a", model(), data, device=device, **SAVING, **settings)
    expected = safetrain.protect(whole)
    whole.train()
    resumed = trainer(tmp_path / "b", model(), data, device=device, **SAVING, **settings)
    protection = safetrain.protect(resumed)
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert same_weights(resumed, whole) and repr(steps(resumed)[4:]) == repr(steps(whole)[4:])
    assert protection.incidents == expected.incidents != [] and repr(protection) == repr(expected)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("saver", ["stock", "protected"])
def test_checkpoints_pass_between_stock_and_protected_trainers(tmp_path, device, saver, fp16):
    def made(protected):
        new = trainer(tmp_path, llama(), texts(), device=device, fp16=fp16, **SAVING)
        if protected:
            safetrain.protect(new, loss_scale=safetrain.LossScale(initial=256))
        return new

    (first := made(saver == "protected")).train()
    (second := made(saver == "stock")).train(str(tmp_path / "checkpoint-3"))
    assert same_weights(first, second) or fp16
    assert steps(second)[-1]["loss"] == pytest.approx(steps(first)[-1]["loss"], rel=0.01)
    if (scaler := second.accelerator.scaler) is not None:
        assert scaler.get_scale() == (256 if saver == "protected" else 65536)


def test_a_gpus_scaler_is_taken_over_on_a_cpu(tmp_path):
    trainer(tmp_path, llama(), texts(), max_steps=3, **SAVING).train()
    torch.save(torch.amp.GradScaler("cpu", init_scale=64).state_dict(), tmp_path / "checkpoint-3/scaler.pt")
    safetrain.protect(ours := trainer(tmp_path, llama(), texts(), fp16=True, max_steps=4))
    ours.train(resume_from_checkpoint=True)
    assert '"scale": 64.0' in (tmp_path / "safetrain-logs/metrics.jsonl").read_text()


def test_a_damaged_state_is_named(tmp_path):
    safetrain.protect(ours := trainer(tmp_path, Regressor(), points(), max_steps=3, **SAVING))
    ours.train()
    (tmp_path / "checkpoint-3/safetrain.state").write_bytes(b"torn")
    with pytest.raises(safetrain.CheckpointError, match=r"safetrain\.state cannot be read"):
        ours.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("keeps", [1, 2])
def test_a_run_of_skips_halts_before_the_good_checkpoints_are_gone(tmp_path, keeps):
    settings = {"max_steps": 30, "save_strategy": "steps", "save_steps": 2, "save_total_limit": keeps}
    ours = trainer(tmp_path, Regressor(), points(120, bad=range(12, 120)), **settings)
    safetrain.protect(ours)
    with pytest.raises(safetrain.TrainingHalted, match="the next checkpoint would replace"):
        ours.train()
    assert folders(tmp_path)[0] == 2 and is_finite(ours.model) and ours.args.save_total_limit == keeps


def test_one_skip_at_a_checkpoint_halts_nothing(tmp_path):
    ours = trainer(tmp_path, Regressor(), points(bad=[8]), save_strategy="steps", save_steps=1, save_total_limit=1)
    safetrain.protect(ours)
    ours.train()
    assert folders(tmp_path) == [6]


def test_a_second_call_of_train_keeps_what_was_mended(tmp_path):
    protection = safetrain.protect(ours := trainer(tmp_path, t5(overflows=True), texts(), fp16=True, max_steps=2))
    ours.train(), ours.train()
    assert [each.count for each in protection.incidents if each.action == "promoted"] == [1]


def test_each_new_model_is_protected(tmp_path):
    ours = trainer(tmp_path, Regressor(), points(bad=[8, 11]), fp16=True)
    ours.model_init = lambda: Regressor()
    protection = safetrain.protect(ours)
    for _ in range(2):
        ours.create_accelerator_and_postprocess()  # As a hyperparameter search does.
        ours.train()
        assert protection.skipped == 1 and is_finite(ours.model)
