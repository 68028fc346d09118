import pytest
import torch
from torch import nn

from safetrain import ops

from .cases import value_and_gradients


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"affine": True, "track_running_stats": True, "momentum": 0.3}])
def test_loads_torchs_state_and_follows_it(rank, options, device):
    plain, ours = (getattr(module, f"InstanceNorm{rank}d")(3, device=device, **options) for module in (nn, ops))
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(2, 3, *[4] * rank, device=device) * 3 + 1
    plain(x)
    ours.load_state_dict(plain.state_dict())
    for training, batch in ((True, x), (True, x[0]), (False, x)):
        seed = torch.randn_like(batch)
        results = [value_and_gradients(layer.train(training), batch, seed=seed) for layer in (ours, plain)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    plain.load_state_dict(ours.state_dict())


def test_fp32_layer_keeps_half_activations_and_exact_running_statistics():
    layer = ops.InstanceNorm1d(1, affine=True, track_running_stats=True, momentum=1.0)
    assert layer(torch.tensor([[[-300.0, 300.0]]]).half()).dtype == torch.float16
    assert layer.running_var == 180000


def test_channels_last_input():
    x = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    seed = torch.randn_like(x)
    results = [value_and_gradients(module.InstanceNorm2d(3), x, seed=seed) for module in (ops, nn)]
    torch.testing.assert_close(*results)


def test_wrong_rank_gets_torchs_error():
    with pytest.raises(ValueError, match="expected 3D or 4D input"):
        ops.InstanceNorm2d(3)(torch.ones(3, 4))
