"""TRL's subclasses keep tallies and generate inside `training_step`."""

import math

import pytest

import safetrain

from .programs import history, is_finite, overflowing_llama, same_weights, steps

pytest.importorskip("trl")
from .preferences import dpo, grpo, sft, spoil

pytestmark = pytest.mark.slow  # Importing TRL takes seconds.


def counted(row):
    """The DPO trainer of TRL 0.24 counts no tokens."""
    return row.get("num_tokens"), row["epoch"]


@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_a_healthy_run_is_the_stock_one(tmp_path, device, make):
    (stock := make(tmp_path, device=device)).train()
    protection = safetrain.protect(ours := make(tmp_path, device=device))
    ours.train()
    assert same_weights(ours, stock) and history(ours) == history(stock) and protection.incidents == []


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_a_skipped_batch_counts_once_and_leaves_no_nan(tmp_path, device, make, raises):
    (stock := make(tmp_path, device=device, logging_steps=2)).train()
    protection = safetrain.protect(ours := make(tmp_path, device=device, logging_steps=2))
    spoil(ours, 1, raises=raises)
    ours.train()
    (incident,), (first, second) = protection.incidents, steps(ours)
    assert incident.action == "skipped" and incident.file.endswith("preferences.py") and is_finite(ours.model)
    assert math.isnan(first.pop("grad_norm")) and all(map(math.isfinite, first.values())) and first["skipped"] == 1
    if make is grpo:
        assert len(ours.scored) == len(stock.scored) == 8 and ours.scored[:4] == stock.scored[:4]
        assert first["reward"] == steps(stock)[0]["reward"] and ours._step == stock._step
    elif not raises:
        assert counted(second) == counted(steps(stock)[1])


@pytest.mark.parametrize("make", [sft, dpo])
def test_a_mended_batch_counts_once(tmp_path, device, make):
    settings = {"device": device, "model": overflowing_llama, "max_steps": 2, "learning_rate": 1e-4}
    (exact := make(tmp_path, **settings)).train()
    protection = safetrain.protect(ours := make(tmp_path, fp16=True, **settings))
    ours.train()
    assert protection.skipped == 0 and protection.promoted and all(".mlp" in each for each in protection.promoted)
    for row, expected in zip(steps(ours), steps(exact), strict=True):
        assert counted(row) == counted(expected) and row.keys() == expected.keys()
        for name in {"loss", "entropy"} & expected.keys():
            assert row[name] == pytest.approx(expected[name], rel=0.01)


@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_trls_default_of_bf16_with_checkpointing_is_quiet(tmp_path, device, make):
    protection = safetrain.protect(ours := make(tmp_path, device=device, bf16=True, activation_checkpointing=True))
    ours.train()
    assert protection.incidents == [] and (make is not grpo or len(ours.scored) == 8)
