"""Checkpoints of format 2 open whole, and training goes on as it did when they were written."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import safetrain
from safetrain.state.storage import load_tree
from tests.format_2.program import LATER_STEPS, RUNS, STORED, STORED_STEPS, fit, trainer_for
from tests.helpers import read_lines

CHECKPOINT = "checkpoints/step-00000004"


@pytest.fixture(params=RUNS)
def run(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / request.param)


def test_a_run_goes_on_as_it_did(run, caplog):
    summary = fit(trainer_for(run, LATER_STEPS, save_frozen=RUNS[run.name]), resume=True)
    assert summary["start_step"] == STORED_STEPS and not caplog.records
    torch.testing.assert_close(
        load_file(run / "model.safetensors"), load_file(STORED / f"{run.name}.later.safetensors")
    )


def test_its_best_weights_load_and_its_promotions_are_read(run):
    trainer = trainer_for(run, STORED_STEPS, save_frozen=RUNS[run.name])
    trainer.load_best()
    exported = load_file(run / "model.safetensors")
    assert all(torch.equal(trainer.model.state_dict()[name], weight) for name, weight in exported.items())
    with safetrain.autocast(model=trainer.model, promotions=run):
        assert trainer.model(torch.ones(4)).dtype == torch.float32


def test_what_the_program_declared_tells_a_changed_rate(run, caplog):
    fit(trainer_for(run, LATER_STEPS, save_frozen=RUNS[run.name], lr=0.002), resume=True)
    assert "lr from 0.02 to 0.002" in caplog.text
    assert read_lines(run / "metrics.jsonl")[STORED_STEPS]["lr"] == pytest.approx(0.001)


def test_frozen_weights_are_supplied_or_else_checked(run):
    trainer = trainer_for(run, LATER_STEPS, save_frozen=RUNS[run.name], base_shift=1.0)
    if RUNS[run.name]:
        fit(trainer, resume=True)
        assert torch.equal(trainer.model[1].weight, load_file(STORED / run.name / "model.safetensors")["0.weight"])
    else:
        with pytest.raises(safetrain.CheckpointError, match=r"'0\.weight'"):
            fit(trainer, resume=True)


def test_the_page_on_formats_names_every_stored_key(run):
    page = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    state = load_tree(run / CHECKPOINT / "state.safetensors")
    files = [json.loads((run / name).read_text()) for name in (f"{CHECKPOINT}/manifest.json", "promotions.json")]
    nodes = [*files, state, *(state[key] for key in ("ensemble", "totals", "declared")), state["ranks"][0]["feed"]]
    assert [key for node in nodes for key in node if f"`{key}`" not in page] == []
