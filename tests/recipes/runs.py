"""Running recipes as a user would, but in this process."""

import csv
import json

from safetensors.torch import load_file

from safetrain.cli import main

RECIPES = ("wgan_gp", "yolo", "resnet_block", "diffusion_unet")

# Smaller batches and evaluations, with the default models.
QUICK = {
    "wgan_gp": ["recipe.batch_size=8", "recipe.eval_samples=20"],
    "yolo": ["recipe.batch_size=4", "recipe.size=32", "recipe.grid=4"],
    "resnet_block": [],
    "diffusion_unet": ["recipe.batch_size=4", "recipe.eval_samples=10", "recipe.sampler_steps=3"],
}


def run(recipe, folder, *overrides):
    return main([f"+recipe={recipe}", f"output_dir='{folder}'", *overrides])


def train(recipe, folder, *overrides):
    """The summary of a run that must succeed."""
    assert run(recipe, folder, *overrides) == 0
    return json.loads((folder / "summary.json").read_text())


def train_quickly(recipe, folder, *overrides):
    few_scenes = ["data.val_scenes=6"] if recipe == "yolo" and not any("data=" in each for each in overrides) else []
    return train(recipe, folder, *QUICK[recipe], *few_scenes, *overrides)


def incidents(folder):
    file = folder / "incidents.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def weights(folder):
    return load_file(folder / "model.safetensors")


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
