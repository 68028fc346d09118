import pytest
import torch

from safetrain_recipes.common.guarded import GuardedInference
from safetrain_recipes.wgan_gp.model import Critic, Generator


@pytest.mark.parametrize(("size", "channels"), [(1, 1), (8, 1), (13, 3), (28, 1), (64, 3)])
def test_the_networks_fit_any_size(size, channels):
    images = Generator(size, channels, width=4, hidden=8, latent=5)(torch.randn(2, 5) * 100)
    assert images.shape == (2, channels, size, size) and images.abs().max() <= 1
    assert Critic(size, channels, width=4, hidden=8)(images).shape == (2,)


def test_a_score_depends_on_every_pixel_of_its_own_image_and_on_no_other():
    images = torch.randn(2, 3, 13, 13, requires_grad=True)
    Critic(13, 3, width=4, hidden=8)(images)[0].backward()
    assert images.grad[0].all() and not images.grad[1].any()


def test_samples_depend_on_the_seed_alone():
    generator = Generator(8, 1, width=4, hidden=8, latent=5)
    infer = GuardedInference("fp32", torch.device("cpu"), print)
    first = generator.sample(7, seed=1, batch_size=3, infer=infer)
    torch.testing.assert_close(generator.sample(7, seed=1, batch_size=7, infer=infer), first)
    assert not torch.equal(generator.sample(7, seed=2, batch_size=3, infer=infer), first)
