import pytest
import torch

from safetrain_recipes.resnet_block.block import RestyleBlock
from safetrain_recipes.resnet_block.model import ResNet
from tests.recipes.runs import incidents, train


def test_the_source_sets_the_statistics_of_the_target():
    block, source, target = RestyleBlock(4, 16), torch.randn(2, 4, 5, 5), torch.randn(2, 4, 6, 6) * 3 + 7
    restyled, echo = block(source, target)

    def encode(x):
        return block.encoder(torch.cat([x.mean((2, 3)), x.std((2, 3), correction=0)], dim=1))

    code = encode(source)
    scale, shift = 1 + block.scale(code)[..., None, None], block.shift(code)[..., None, None]
    torch.testing.assert_close(restyled, torch.nn.functional.instance_norm(target) * scale + shift)
    torch.testing.assert_close(echo, encode(restyled))


@pytest.mark.parametrize("naive_std", [False, True])
def test_only_the_naive_std_fails_on_a_flat_channel(naive_std):
    source = torch.randn(2, 4, 5, 5)
    source[0, 1] = 2.0
    restyled, echo = RestyleBlock(4, 16, naive_std=naive_std)(source.requires_grad_(), torch.randn(2, 4, 5, 5))
    (restyled.square().mean() + echo.sum()).backward()
    assert restyled.isfinite().all()
    assert bool(source.grad.isfinite().all()) != naive_std


def test_without_custom_blocks_the_full_size_is_resnet_18():
    with torch.device("meta"):
        model = ResNet(
            3, 1000, widths=[64, 128, 256, 512], depth=2, stem_stride=4, block_after=2, blocks=0, block_hidden=1
        )
    assert sum(weight.numel() for weight in model.parameters()) == 11_689_512


@pytest.mark.parametrize(("block_after", "shape"), [(1, (4, 2, 2)), (2, (6, 1, 1))])
def test_stacked_blocks_follow_the_chosen_stage_and_all_learn(block_after, shape):
    model = ResNet(1, 5, widths=[4, 6], depth=2, stem_stride=2, block_after=block_after, blocks=3, block_hidden=8)
    seen = []
    for branch in model.custom:
        branch.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1:]))
    logits = model(torch.randn(3, 1, 3, 3))
    logits.square().sum().backward()
    assert logits.shape == (3, 5) and seen == [shape] * 3
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert all(branch.block.encoder[0].weight.grad.any() for branch in model.custom)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_chance_cancellations_in_its_statistics_raise_no_alarm_in_bf16(seed, tmp_path, device):
    train("resnet_block", tmp_path, "precision=bf16", "max_steps=5", f"seed={seed}", f"device={device}")
    assert incidents(tmp_path) == []
