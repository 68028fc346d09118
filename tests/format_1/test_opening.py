"""What release d0658f0 stored opens whole, and training goes on as it did under that release."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import safetrain
from safetrain.cli import main
from safetrain.report import write_report
from tests.format_1 import programs
from tests.format_1.programs import LATER_STEPS, STORED_STEPS

STORED = Path(__file__).parent / "stored"
# Another CPU may round a half-precision product the other way. Lost state moves the weights far more than this.
RELATIVE_ERROR = 0.02


def load(name):
    return torch.load(STORED / name, weights_only=True)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def promised(guard_state):
    """All of a Guard's state but its format, and what the rules of an earlier divergence monitor had counted."""
    counted = ("alarms_in_a_row", "shock_age", "setback_level", "steps_set_back")
    measured = {key: value for key, value in guard_state["divergence"].items() if key not in counted}
    return {key: value for key, value in guard_state.items() if key != "format"} | {"divergence": measured}


def assert_holds(now, then, where="state"):
    """Everything in `then` is in `now`, bit for bit. Later releases may add keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where} lacks {key!r}"
            assert_holds(now[key], value, f"{where}[{key!r}]")
    elif isinstance(then, (list, tuple)):
        assert len(now) == len(then), where
        for index, (ours, theirs) in enumerate(zip(now, then, strict=True)):
            assert_holds(ours, theirs, f"{where}[{index}]")
    elif isinstance(then, torch.Tensor):
        assert now.dtype == then.dtype and torch.equal(now, then), where
    else:
        assert now == then, where


def assert_moved_alike(now, later, start):
    """The tensors have moved from `start` as they did under the release."""
    assert now.keys() == later.keys()
    ours, theirs = (torch.cat([(end[k].double() - start[k].double()).flatten() for k in start]) for end in (now, later))
    assert theirs.norm() > 0
    assert (ours - theirs).norm() <= RELATIVE_ERROR * theirs.norm()


def assert_logged_alike(folder, later):
    ours, theirs = lines(folder / "metrics.jsonl"), lines(later / "metrics.jsonl")
    assert len(ours) == len(theirs) == LATER_STEPS
    for row, released in zip(ours, theirs, strict=True):
        for key in released.keys() - {"seconds", "samples_per_second"}:
            wanted = released[key]
            assert row[key] == (pytest.approx(wanted, rel=RELATIVE_ERROR) if type(wanted) is float else wanted), key
    summary, released = (json.loads((each / "summary.json").read_text()) for each in (folder, later))
    for key in ("status", "precision", "steps", "skipped", "incidents", "rollbacks", "promoted"):
        assert summary[key] == released[key], key
    assert summary["metrics"] == pytest.approx(released["metrics"], rel=RELATIVE_ERROR)


def loaded_loop(name):
    owners = programs.LOOPS[name]()
    for owner, state in zip(owners, load(f"{name}.pt"), strict=True):
        owner.load_state_dict(state)
    return owners


def fp32_copies(state):
    """A Guard's master weights and averages. Half-precision weights are too coarse to show a small difference."""
    averages = (state["ema"] or {"averages": {}})["averages"]
    return {f"master of {name}": entry["weight"] for name, entry in state["masters"].items()} | averages


@pytest.mark.parametrize("name", programs.LOOPS)
def test_a_guards_state_dict_opens_whole(name):
    guard, stored = loaded_loop(name)[-1], load(f"{name}.pt")[-1]
    assert (guard.steps, guard.skipped, guard.precision) == (STORED_STEPS, 1, stored["precision"])
    assert guard.promoted == (["1"] if name == "promoted_with_ema" else [])
    assert guard.loss_scale.value == stored["loss_scale"]["scale"]
    assert [incident.kind for incident in guard.incidents] == [record["kind"] for record in stored["incidents"]]
    assert_holds(guard.state_dict(), promised(stored))


@pytest.mark.parametrize("name", programs.LOOPS)
def test_a_loop_goes_on_as_under_the_release(name):
    model, *_, guard = loaded_loop(name)
    start, later = load(f"{name}.pt"), load(f"{name}.later.pt")
    for result, released in zip(programs.run_loop(guard, LATER_STEPS), later["results"], strict=True):
        assert result == pytest.approx(released, rel=RELATIVE_ERROR, nan_ok=True)
    assert_moved_alike(*(fp32_copies(state) for state in (guard.state_dict(), later["states"][-1], start[-1])))
    if not start[-1]["masters"]:
        assert_moved_alike(model.state_dict(), later["states"][0], start[0])
    # The second bad batch is counted in the stored incident, and nothing is mended twice.
    assert [(each.kind, each.count) for each in guard.incidents] == [
        (record["kind"], record["count"]) for record in later["states"][-1]["incidents"]
    ]


@pytest.mark.parametrize("name", programs.RUNS)
def test_a_run_folder_opens_whole(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    assert "bad input" in write_report(folder).read_text().lower()
    trainer = programs.fit(name, folder, STORED_STEPS)
    assert (trainer.step, trainer.callbacks[0].seen) == (STORED_STEPS, STORED_STEPS)
    assert_holds(trainer.model.state_dict(), load_file(next((STORED / name).glob("checkpoints/*/model.safetensors"))))
    for key, stored in load(f"{name}.guards.pt").items():
        assert_holds(trainer.guards[key].state_dict(), promised(stored))
    assert_holds(load_file(folder / "model.safetensors"), load_file(STORED / name / "model.safetensors"))


@pytest.mark.parametrize("name", programs.RUNS)
def test_a_run_goes_on_as_under_the_release(name, tmp_path):
    folder, later = shutil.copytree(STORED / name, tmp_path / name), STORED / f"{name}.later"
    assert programs.fit(name, folder, LATER_STEPS).callbacks[0].seen == LATER_STEPS
    assert_logged_alike(folder, later)
    assert_moved_alike(*(load_file(each / "model.safetensors") for each in (folder, later, STORED / name)))


def test_a_recipes_run_predicts_and_goes_on_as_under_the_release(tmp_path):
    folder, later = shutil.copytree(STORED / "recipe_run", tmp_path / "run"), STORED / "recipe_run.later"
    assert main(["mode=predict", f"output_dir={folder}"]) == 0
    tables = folder / "predictions/predictions.csv", STORED / "recipe_run.predictions.csv"
    for ours, theirs in zip(*(csv.DictReader(table.read_text().splitlines()) for table in tables), strict=True):
        assert (ours["image"], ours["class"]) == (theirs["image"], theirs["class"])
        assert float(ours["probability"]) == pytest.approx(float(theirs["probability"]), abs=2e-4)
    assert main(["resume=true", f"output_dir={folder}", f"max_steps={LATER_STEPS}"]) == 0
    assert_logged_alike(folder, later)
    assert_moved_alike(*(load_file(each / "model.safetensors") for each in (folder, later, STORED / "recipe_run")))


@pytest.mark.parametrize("record", lines(STORED / "saved_incidents/incidents.jsonl"), ids=lambda each: each["kind"])
def test_a_saved_incident_is_reproduced(record):
    incident = safetrain.reproduce(STORED / record["saved_to"], programs.overflowing(), programs.cross_entropy)
    for key in ("kind", "step", "op", "module", "source", "tensor"):
        assert getattr(incident, key) == record[key], key
