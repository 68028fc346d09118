"""The default runs reach their targets, and the full sizes train."""

from pathlib import Path

import pytest
from PIL import Image

from .runs import incidents, train, weights

pytestmark = pytest.mark.long

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Where Debian's dataset-fashion-mnist puts it.


def healthy_metrics(recipe, folder, *overrides):
    summary = train(recipe, folder, *overrides)
    assert (summary["precision"], summary["skipped"], incidents(folder)) == ("fp16", 0, [])
    return summary["metrics"]


def test_wgan_gp_draws_all_ten_digits(tmp_path):
    metrics = healthy_metrics("wgan_gp", tmp_path)
    assert metrics["frechet_distance"] <= 1.2 and metrics["classes_present"] == 10


def test_yolo_finds_held_out_digits(tmp_path):
    assert healthy_metrics("yolo", tmp_path)["map50"] >= 0.7


def test_resnet_block_reads_held_out_digits(tmp_path):
    assert healthy_metrics("resnet_block", tmp_path)["accuracy"] >= 0.98


@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs the Fashion-MNIST files")
def test_resnet_block_sorts_fashion_mnist(tmp_path):
    assert healthy_metrics("resnet_block_fashion", tmp_path, f"data.root={FASHION_MNIST}")["accuracy"] >= 0.91


def test_diffusion_unet_draws_the_digit_that_is_asked_for(tmp_path):
    metrics = healthy_metrics("diffusion_unet", tmp_path)
    assert metrics["label_agreement"] >= 0.9 and metrics["frechet_distance"] <= 1.5


def test_the_papers_yolo_takes_healthy_steps_on_twenty_classes(tmp_path):
    """Needs about 8 GB of memory and 5 GB of disk."""
    for folder in ("images", "labels"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for index in range(20):
        Image.effect_noise((60, 40), 50).save(tmp_path / f"data/images/{index}.png")
        (tmp_path / f"data/labels/{index}.txt").write_text(f"{index} 0.4 0.6 0.3 0.5\n")
    data = "data=yolo", f"data.root={tmp_path / 'data'}", "data.val_fraction=0.1"
    healthy_metrics("yolo_full", tmp_path / "run", *data, "max_steps=3", "recipe.batch_size=2", "recipe.workers=0")

    final = weights(tmp_path / "run")
    assert sum(weight.ndim == 4 for weight in final.values()) == 24
    assert final["head.1.weight"].shape == (4096, 1024 * 7 * 7) and final["head.4.bias"].shape == (7 * 7 * 30,)
    assert all(weight.isfinite().all() for weight in final.values())


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("wgan_gp_full", ["recipe.eval_samples=4"]),
        ("resnet_block_full", []),
        ("diffusion_unet_full", ["recipe.eval_samples=2", "recipe.sampler_steps=2", "recipe.accumulate=1"]),
    ],
)
def test_the_other_full_sizes_take_healthy_steps(tmp_path, recipe, options):
    assert healthy_metrics(recipe, tmp_path, "max_steps=2", "recipe.batch_size=2", "recipe.workers=0", *options)
