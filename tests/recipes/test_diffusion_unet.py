import re

import pytest
import torch
from torch import nn

from safetrain import TrainingHalted
from safetrain_recipes.common.guarded import GuardedInference
from safetrain_recipes.diffusion_unet.model import UNet
from safetrain_recipes.diffusion_unet.process import PREDICTIONS, clean_estimate, corrupt, levels
from safetrain_recipes.diffusion_unet.sampling import Sampler, guided

MEANS, STD = torch.tensor([-0.3, 0.3, 0.0]), 0.15


class Oracle(nn.Module):
    """The exact denoiser for pixels that are normal about their class's mean."""

    no_class, predicts = 2, "velocity"

    def forward(self, noisy, timesteps, labels):
        (signal, spread), mean = levels(timesteps), MEANS[labels].view(-1, 1, 1, 1)
        image = mean + signal * STD**2 / (signal**2 * STD**2 + spread**2) * (noisy - signal * mean)
        return (signal * noisy - image) / spread


def small_unet(predicts="velocity"):
    return UNet(1, 2, widths=[8, 8], depth=1, attention_levels=1, predicts=predicts).eval()


def sample(model, *, method="ddim", steps=5, guidance=1.0, limit="clip", precision="fp16", seed=0):
    incidents = []
    sampler = Sampler(method, steps, guidance, limit, batch_size=8)
    infer = GuardedInference(precision, torch.device("cpu"), incidents.append)
    images = sampler.sample(model, torch.arange(16) % 2, (1, 16, 16), seed=seed, infer=infer)
    return images, incidents


@pytest.mark.parametrize(("size", "widths"), [(8, [16, 32]), (7, [6, 10, 14]), (1, [4, 128]), (5, [8])])
def test_the_unet_fits_any_size_and_every_weight_matters(size, widths):
    model = UNet(3, 2, widths=widths, depth=2, attention_levels=1)
    output = model(torch.randn(2, 3, size, size), torch.tensor([0, 999]), torch.tensor([1, model.no_class]))
    output.square().sum().backward()
    assert output.shape == (2, 3, size, size)
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("predicts", PREDICTIONS)
def test_the_training_target_leads_back_to_the_image(predicts):
    images, timesteps = torch.rand(4, 1, 3, 3), torch.tensor([0, 10, 500, 950])
    noisy, target = corrupt(images, timesteps, predicts)
    torch.testing.assert_close(clean_estimate(noisy, timesteps, target, predicts), images)


@pytest.mark.parametrize(("method", "steps"), [("ddim", 200), ("ddpm", 1000)])
def test_with_an_exact_denoiser_the_samplers_draw_from_the_data(method, steps):
    images, _ = sample(Oracle(), method=method, steps=steps, precision="fp32")
    for label in (0, 1):
        assert float(images[label::2].mean()) == pytest.approx(float(MEANS[label]), abs=0.015)
        assert float(images[label::2].std()) == pytest.approx(STD, rel=0.06)


@pytest.mark.parametrize("guidance", [0.0, 1.0, 2.0])
def test_guidance_moves_samples_from_no_class_past_their_class(guidance):
    images, _ = sample(Oracle(), guidance=guidance)
    assert float(images[1::2].mean()) == pytest.approx(0.3 * guidance, abs=0.015)


def test_thresholding_keeps_the_contrast_that_clipping_loses():
    clipped, thresholded = (sample(Oracle(), guidance=5, limit=limit)[0][1::2] for limit in ("clip", "threshold"))
    assert (clipped > 0.999).float().mean() > 0.9
    assert (thresholded > 0.999).float().mean() < 0.1


def test_sampling_depends_on_its_seed_and_leaves_the_global_random_state_alone():
    model, before = small_unet(), torch.get_rng_state()
    first, again, other = (sample(model, method="ddpm", steps=2, seed=seed)[0] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("limit", ["clip", "threshold"])
def test_a_limit_keeps_a_noise_predictor_within_fp16(limit):
    images, incidents = sample(small_unet("noise"), limit=limit)
    assert not incidents and images.dtype == torch.float32 and images.isfinite().all()


def test_without_a_limit_the_overflow_is_explained_once_and_sampling_goes_on():
    images, (incident,) = sample(small_unet("noise"), limit="none", guidance=2)
    assert (incident.kind, incident.module) == ("forward_overflow", "stem")
    assert re.search(r"timestep 799\b", str(incident))
    assert images.isfinite().all()


def test_a_fault_that_fp32_does_not_cure_stops_sampling():
    model = small_unet()
    model.stem.weight.data[0, 0, 0, 0] = float("nan")
    with pytest.raises(TrainingHalted, match="timestep 999") as halt:
        sample(model)
    assert halt.value.incident.kind == "bad_parameter"


def test_guidance_is_worked_out_in_fp32():
    with torch.autocast("cpu", torch.bfloat16):
        assert guided(small_unet(), torch.randn(1, 1, 4, 4), torch.ones(1), torch.tensor([0]), 2).dtype == torch.float32
