"""Format 1's keys, written out. A reader of format 1 may rely on each; docs/formats.md says what they mean."""

import json
import re
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.format_1 import programs
from tests.format_1.test_opening import STORED, load

ANY = "*"  # A list's items, or the values of a mapping whose keys are the user's names.


def keys(names, **nested):
    return dict.fromkeys(names.split()) | nested


INCIDENT = keys(
    "kind step phase op module file line source tensor detail fix action outcome rank update count last_step saved_to"
)
PROMOTIONS = {ANY: keys("path spared")}
RANDOM = keys("cpu python numpy accelerator")
GUARD = keys(
    "format precision recent_skips",
    promotions=PROMOTIONS,
    loss_scale=keys("scale found calm_updates overflows maximum"),
    masters={ANY: keys("weight state")},
    ema=keys("updates averages"),
    counters=keys("steps skipped redone skipped_in_a_row loss_fn_changes_batch"),
    audit=keys("follow_up fading", silence=keys("steps since all_silent_for had_a_loss probed examined")),
    divergence=keys(
        "losses norms seen first_loss opening_loss opening_norm signed highest_lr lr alarms_in_a_row shock_age "
        "setback_level steps_set_back"
    ),
    incidents={ANY: INCIDENT},
)
# The divergence monitor's measurements are promised. What its rules made of them has a version of its own.
GUARD_TODAY = GUARD | {
    "divergence": keys("losses norms seen first_loss opening_loss opening_norm signed highest_lr lr version")
}
CHECKPOINT = keys(
    "step epoch device callbacks",
    ensemble=keys(
        "extra_state outside_weights optimizer_types optimizer_settings optimizers schedulers", guards={ANY: GUARD}
    ),
    totals=keys("skipped rollbacks seconds metrics validated_at best_score best_step last_row"),
    ranks={ANY: keys("", random=RANDOM, feed=keys("epoch position epoch_start loader batches_per_epoch"))},
)
MANIFEST = keys("format layout step sha256", files={ANY: keys("bytes sha256")})
SAVED_INCIDENT = keys(
    "format models training batches dtype scale", incident=INCIDENT, random=RANDOM, promotions=PROMOTIONS
)
RECIPE_LOADER = keys("epoch position joined_size samples")
MODEL_CARD = keys("classes size channels architecture")


def assert_keys(value, wanted, *, exactly, where="state"):
    if wanted is None or value is None:
        return
    if ANY in wanted:
        for item in value.values() if isinstance(value, dict) else value:
            assert_keys(item, wanted[ANY], exactly=exactly, where=f"{where}[*]")
        return
    assert wanted.keys() == value.keys() if exactly else wanted.keys() <= value.keys(), where
    for key, inner in wanted.items():
        assert_keys(value[key], inner, exactly=exactly, where=f"{where}[{key!r}]")


def structure(path):
    """A state file's nested mappings and lists, read as the docs describe them."""

    def plain(node):
        if isinstance(node, list):
            return [plain(item) for item in node]
        if isinstance(node, dict) and "mapping" in node:
            return {key: plain(value) for key, value in node["mapping"]}
        return node

    return plain(json.loads(load_file(path)["structure"].numpy().tobytes()))


def test_the_release_stored_exactly_these_keys():
    for name in programs.LOOPS:
        assert_keys(load(f"{name}.pt")[-1], GUARD, exactly=True)
    checkpoints, incidents = sorted(STORED.glob("*/checkpoints/*")), sorted(STORED.glob("*/incidents/*"))
    assert (len(checkpoints), len(incidents)) == (3, 2)
    for folder in checkpoints:
        assert_keys(structure(folder / "state.safetensors"), CHECKPOINT, exactly=True)
        assert_keys(json.loads((folder / "manifest.json").read_text()), MANIFEST, exactly=True)
    for path in incidents:
        assert_keys(structure(path), SAVED_INCIDENT, exactly=True)
    (rank,) = structure(STORED / "recipe_run/checkpoints/step-00000007/state.safetensors")["ranks"]
    assert_keys(rank["feed"]["loader"], RECIPE_LOADER, exactly=True)
    assert_keys(json.loads((STORED / "recipe_run/model.json").read_text()), MODEL_CARD, exactly=True)


def test_whatever_is_written_as_format_1_today_has_them_all(tmp_path):
    trainer = programs.fit("two_models_run", tmp_path, 3)
    (folder,) = (tmp_path / "checkpoints").glob("step-*")
    manifest = json.loads((folder / "manifest.json").read_text())
    guard = programs.promoted_with_ema(output_dir=tmp_path / "loop", save_incidents=1)[-1]
    programs.run_loop(guard, 1)
    written = [(each.state_dict(), GUARD_TODAY) for each in trainer.guards.values()]
    written += [(manifest, MANIFEST), (structure(guard.incidents[0].saved_to), SAVED_INCIDENT)]
    for value, wanted in written:
        if value["format"] == 1:
            assert_keys(value, wanted, exactly=False)
    if manifest["format"] == 1:
        assert_keys(structure(folder / "state.safetensors"), CHECKPOINT, exactly=False)


def every_key(wanted):
    return {each for key, inner in wanted.items() for each in (key, *every_key(inner or {}))} - {ANY}


@pytest.mark.parametrize("wanted", [CHECKPOINT, MANIFEST, SAVED_INCIDENT, RECIPE_LOADER, MODEL_CARD])
def test_the_docs_name_every_key(wanted):
    page = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    assert every_key(wanted) - set(re.findall(r"`(\w+)`", page)) == set()
