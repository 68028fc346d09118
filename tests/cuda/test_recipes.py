"""A few steps of each recipe on `cuda`: training, resuming, predicting, and its hazard."""

import math

import pytest
import torch

from tests.recipes.runs import RECIPES, incidents, run, train, train_quickly, weights

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_resumes_and_predicts(tmp_path, recipe, precision):
    torch.cuda.reset_peak_memory_stats()
    train_quickly(recipe, tmp_path, "device=cuda", f"precision={precision}", "max_steps=2")
    before = weights(tmp_path)
    summary = train(recipe, tmp_path, "max_steps=3", "resume=true")
    assert (summary["precision"], summary["steps"], summary["skipped"]) == (precision, 3, 0)
    assert all(map(math.isfinite, summary["metrics"].values())) and incidents(tmp_path) == []
    assert not all(map(torch.equal, before.values(), weights(tmp_path).values()))
    size = sum(tensor.nbytes for tensor in before.values())
    assert torch.cuda.max_memory_allocated() > 3 * size  # Weights, gradients and Adam's state were on the device.
    assert run(recipe, tmp_path, "mode=predict", "predict.count=2") == 0
    assert list((tmp_path / "predictions").glob("*.png"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_ends_exactly_where_an_unbroken_one_does(simulator, tmp_path, recipe):
    """A real GPU's kernels are not deterministic, so only the simulated one can show this."""
    with simulator.counting() as cost:
        train_quickly(recipe, tmp_path / "unbroken", "device=cuda", "max_steps=3")
    assert cost.uploads and not cost.unpinned_uploads
    train_quickly(recipe, tmp_path / "resumed", "device=cuda", "max_steps=1")
    train(recipe, tmp_path / "resumed", "max_steps=3", "resume=true")
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ("wgan_gp", "optimizer_state"),
        ("yolo", "invalid_operation"),
        ("resnet_block", "singular_gradient"),
        ("diffusion_unet", "forward_overflow"),
    ],
)
def test_a_hazard_is_explained_and_leaves_finite_weights(tmp_path, recipe, kind):
    assert train_quickly(recipe, tmp_path, "device=cuda", "hazard=true", "max_steps=4")["steps"] == 4
    assert kind in [incident["kind"] for incident in incidents(tmp_path)]
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())
