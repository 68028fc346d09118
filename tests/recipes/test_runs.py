"""Each recipe from the command line: training, resuming, predicting, hazards and bad options."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks import seeds

from .runs import RECIPES, incidents, run, table, train, train_quickly, weights

METRICS = {
    "wgan_gp": {"frechet_distance", "classes_present"},
    "yolo": {"map50"},
    "resnet_block": {"accuracy"},
    "diffusion_unet": {"frechet_distance", "label_agreement"},
}


def save_photo(path, size=(30, 20)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(torch.randint(256, (size[1], size[0], 3), dtype=torch.uint8).numpy()).save(path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    for recipe in RECIPES:
        train_quickly(recipe, root / recipe, "max_steps=4", "validate_every=3")
    return root


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_short_run_is_healthy_fp16_with_metrics_and_pictures(finished, recipe):
    summary = json.loads((finished / recipe / "summary.json").read_text())
    assert (summary["precision"], summary["steps"], summary["skipped"]) == ("fp16", 4, 0)
    assert set(summary["metrics"]) == METRICS[recipe] and all(map(math.isfinite, summary["metrics"].values()))
    assert incidents(finished / recipe) == []
    assert sorted(path.name for path in (finished / recipe / "samples").iterdir()) == [
        "step_00000003.png",
        "step_00000004.png",
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_that_is_extended_ends_exactly_where_a_longer_one_does(finished, tmp_path, recipe):
    train_quickly(recipe, tmp_path, "max_steps=2")
    train(recipe, tmp_path, "max_steps=4", "resume=true")
    torch.testing.assert_close(weights(tmp_path), weights(finished / recipe), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "pictures", "others"),
    [
        ("wgan_gp", 3, {"grid.png"}),
        ("yolo", 3, {"detections.csv"}),
        ("resnet_block", 0, {"grid.png", "predictions.csv"}),
        ("diffusion_unet", 3, {"grid.png"}),
    ],
)
def test_a_prediction_replaces_the_one_before(finished, recipe, pictures, others):
    for count in (5, 3):
        assert run(recipe, finished / recipe, "mode=predict", f"predict.count={count}") == 0
    names = {path.name for path in (finished / recipe / "predictions").iterdir()}
    assert others <= names and len(names - others) == pictures


def test_a_prediction_that_overflows_fp16_is_explained_and_redone(finished, tmp_path, capsys):
    folder = shutil.copytree(finished / "resnet_block", tmp_path / "run")
    save_file(weights(folder) | {"head.bias": torch.arange(10) * 1e5}, folder / "model.safetensors")
    assert run("resnet_block", folder, "mode=predict", "predict.count=2") == 0
    assert "in module 'head'" in capsys.readouterr().err
    assert [(row["class"], row["probability"]) for row in table(folder / "predictions/predictions.csv")] == [
        ("9", "1.0000")
    ] * 2


def test_diffusion_samples_the_classes_that_are_asked_for(finished, tmp_path, capsys):
    folder = shutil.copytree(finished / "diffusion_unet", tmp_path / "run")
    options = "mode=predict", "predict.count=3", "predict.sampler=ddpm", "predict.limit=threshold"
    assert run("diffusion_unet", folder, *options, "predict.classes=[7,2]") == 0
    names = sorted(path.name for path in (folder / "predictions").glob("0*"))
    assert names == ["00000_7.png", "00001_2.png", "00002_7.png"]
    assert run("diffusion_unet", folder, *options, "predict.classes=[cat]") == 2
    assert "'cat'. Choose from: 0, 1" in capsys.readouterr().err


def test_the_classifier_is_trained_on_class_folders_and_used_without_them(tmp_path):
    for index in range(6):
        for name, colour in (("rot", "red"), ("青", "blue")):
            (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (9 + index, 12), colour).save(tmp_path / "data" / name / f"{index}.png")
    data = "data=folder", f"data.root={tmp_path / 'data'}", "recipe.size=6"
    summary = train("resnet_block", tmp_path / "run", *data, "max_steps=25", "recipe.warmup_steps=0")
    assert summary["metrics"]["accuracy"] == 1

    inputs = (tmp_path / "data").rename(tmp_path / "moved")
    assert run("resnet_block", tmp_path / "run", "mode=predict", f"predict.inputs={inputs}") == 0
    rows = table(tmp_path / "run/predictions/predictions.csv")
    assert [row["class"] for row in rows] == ["rot"] * 6 + ["青"] * 6


def test_the_detector_is_trained_on_label_files_and_draws_on_a_photo_in_its_own_shape(tmp_path):
    (tmp_path / "data/labels").mkdir(parents=True)
    for index in range(4):
        save_photo(tmp_path / f"data/images/{index}.jpg")
        (tmp_path / f"data/labels/{index}.txt").write_text(f"{index % 2} 0.5 0.5 0.4 0.4\n" if index else "")
    data = "data=yolo", f"data.root={tmp_path / 'data'}", "data.classes=[cat,dog]"
    train_quickly(
        "yolo", tmp_path / "run", *data, "max_steps=2", "recipe.size=21", "recipe.hidden=8", "recipe.flip=true"
    )
    shutil.rmtree(tmp_path / "data")

    photo = tmp_path / "photo.jpg"
    save_photo(photo, (400, 300))
    assert run("yolo", tmp_path / "run", "mode=predict", f"predict.inputs={photo}", "predict.min_score=0") == 0
    with Image.open(tmp_path / "run/predictions/00000_photo.png") as picture:
        assert picture.size == (400, 300)
    rows = table(tmp_path / "run/predictions/detections.csv")
    assert rows and all(row["image"] == str(photo) and row["class"] in ("cat", "dog") for row in rows)
    assert all(0 <= float(row["left"]) < float(row["right"]) <= 1 for row in rows)


@pytest.mark.parametrize("recipe", ["wgan_gp", "diffusion_unet"])
def test_a_generator_is_trained_on_a_flat_folder_and_sampled_without_it(tmp_path, recipe):
    for index in range(3):
        save_photo(tmp_path / f"data/{index}.png")
    data = "data=folder", f"data.root={tmp_path / 'data'}", "recipe.size=11"
    assert set(train_quickly(recipe, tmp_path / "run", *data, "max_steps=2")["metrics"]) == {"frechet_distance"}
    shutil.rmtree(tmp_path / "data")

    assert run(recipe, tmp_path / "run", "mode=predict", "predict.count=1") == 0
    with Image.open(next((tmp_path / "run/predictions").glob("00000*"))) as picture:
        assert np.asarray(picture).shape == (11, 11, 3)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("wgan_gp", [{"kind": "optimizer_state", "step": 2, "module": "shrink.0", "update": "critic"}]),
        ("yolo", [{"action": "master_weights"}, {"kind": "invalid_operation", "op": "sqrt", "action": "skipped"}]),
        ("resnet_block", [{"kind": "singular_gradient", "op": "sqrt", "module": "custom.0.block"}]),
        ("diffusion_unet", [{"kind": "forward_overflow", "module": "stem"}]),
    ],
)
def test_a_hazard_strikes_is_explained_and_leaves_finite_weights(tmp_path, recipe, expected):
    assert train_quickly(recipe, tmp_path, "hazard=true", "max_steps=4")["steps"] == 4
    found = incidents(tmp_path)
    assert [{key: each[key] for key in wanted} for each, wanted in zip(found, expected, strict=True)] == expected
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())
    assert run(recipe, tmp_path, "mode=predict", "predict.count=2") == 0


@pytest.mark.parametrize(
    ("recipe", "option"),
    [
        ("wgan_gp", "n_critic=0"),
        ("wgan_gp", "ema_decay=1"),
        ("yolo", "backbone=large"),
        ("yolo", "grid=100"),
        ("yolo", "jitter=0.5"),
        ("resnet_block", "block_after=3"),
        ("resnet_block", "widths=[]"),
        ("resnet_block", "lr=-1"),
        ("diffusion_unet", "sampler=euler"),
        ("diffusion_unet", "sampler_steps=1001"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_written(tmp_path, capsys, recipe, option):
    assert run(recipe, tmp_path / "run", f"recipe.{option}") == 2
    assert f"{option.split('=')[0]} is " in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_table_of_seeds_says_when_a_precision_is_outside_the_spread():
    scores = {"fp32": (0.90, 0.92), "fp16": (0.90, 0.89), "bf16": (0.80, 0.95)}
    summaries = {
        seeds.Job("yolo", precision, seed): {"metrics": {"map50": score}}
        for precision, values in scores.items()
        for seed, score in enumerate(values)
    }
    assert list(seeds.table(summaries))[2:] == [
        "| yolo | map50 | fp32 | 0.900, 0.920 | 0.910 | | 0.020 | |",
        "| | | fp16 | 0.900, 0.890 | 0.895 | -0.015 | | yes |",
        "| | | bf16 | 0.800, 0.950 | 0.875 | -0.035 | | no |",
    ]


def test_a_picture_that_cannot_be_written_is_a_warning(tmp_path, capfd):
    (tmp_path / "samples").write_text("a file where the folder belongs")
    assert train_quickly("resnet_block", tmp_path, "max_steps=2", "resume=true")["status"] == "finished"
    assert "was not written" in "".join(capfd.readouterr()) and weights(tmp_path)
