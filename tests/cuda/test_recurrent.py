"""cuDNN's RNNs under bf16, and their dropout. On the simulated device a stand-in has the same faults."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain

pytestmark = pytest.mark.gpu
LAYERS = [nn.LSTM, nn.GRU, nn.RNN]


def faint(model, x):
    """Gradients near 1e-9: ordinary in bf16, and zero in fp16. A mean over many tokens gets there."""
    return model(x)[0].float().square().mean() * 1e-7


def gradients(model):
    return torch.cat([weight.grad.float().flatten() for weight in model.parameters()]).double()


def error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


def one_gradient(model, x, context):
    model.zero_grad()
    with context:
        faint(model, x).backward()
    return gradients(model)


@pytest.mark.parametrize("layer", LAYERS)
def test_stock_bf16_loses_the_gradient_and_ours_does_not(simulator, layer):
    model, x = layer(8, 8).cuda(), torch.randn(5, 4, 8, device="cuda")
    exact = one_gradient(model, x, torch.autocast("cuda", enabled=False))
    assert error(one_gradient(model, x, safetrain.autocast("bf16", "cuda")), exact) < 0.02
    assert error(one_gradient(model, x, torch.autocast("cuda", torch.bfloat16)), exact) > 0.9


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_guard_that_picks_bf16_gets_the_gradient(layer, weights):
    model, x = layer(8, 8).cuda(), torch.randn(5, 4, 8, device="cuda")
    exact = one_gradient(model, x, torch.autocast("cuda", enabled=False)).norm().item()
    guard = safetrain.Guard(model.to(weights), torch.optim.SGD(model.parameters(), 1e6), precision="bf16")
    result = guard.step(faint, x)
    assert result.applied and result.grad_norm == pytest.approx(exact, rel=0.03, abs=0)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_results_have_the_dtype_that_was_asked_for_and_can_be_fed_back(precision, dtype):
    model = nn.LSTM(4, 4, 2, bidirectional=True).cuda()
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(3, 2, 4, device="cuda"), [3, 2])
    with safetrain.autocast(precision, "cuda"):
        output, (hidden, cell) = model(packed, model(packed)[1])
        in_fp64 = copy.deepcopy(model).double()(packed.double())[0]
    assert {output.data.dtype, hidden.dtype, cell.dtype} == {dtype}
    assert in_fp64.data.dtype == torch.float64


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_is_recomputed_in_the_same_way(reentrant):
    model, x = nn.GRU(8, 8).cuda(), torch.randn(5, 4, 8, device="cuda", requires_grad=True)
    guard = safetrain.Guard(model, torch.optim.SGD(model.parameters(), 0.0), precision="bf16")
    plain = guard.step(faint, x).grad_norm
    recomputed = guard.step(lambda model, x: checkpoint(faint, model, x, use_reentrant=reentrant), x).grad_norm
    assert 0 < plain == pytest.approx(recomputed, rel=1e-4, abs=0)


class Stacked(nn.Module):
    """What the docs advise in place of `nn.LSTM(dropout=...)`."""

    def __init__(self):
        super().__init__()
        self.first, self.dropout, self.second = nn.LSTM(8, 8), nn.Dropout(0.5), nn.LSTM(8, 8)

    def forward(self, x):
        return self.second(self.dropout(self.first(x)[0]))


@pytest.mark.parametrize(("build", "exact"), [(lambda: nn.LSTM(8, 8, 2, dropout=0.5), False), (Stacked, True)])
def test_replays_agree_with_each_other_but_only_plain_dropout_with_the_first_pass(build, exact):
    model, x, seen = build().cuda(), torch.randn(5, 4, 8, device="cuda"), []
    guard = safetrain.Guard(model, torch.optim.SGD(model.parameters(), 0.1), precision="bf16")
    for _ in range(4):
        guard.step(faint, x)

    def failing(model, x):
        output = model(x)[0].float()
        seen.append(output.detach().clone())
        return (output * 0).log().sum()

    assert not guard.step(failing, x).applied
    assert guard.incidents[-1].op == "log"
    first, replay, *others = seen
    assert torch.equal(first, replay) == exact
    assert all(torch.allclose(replay, other, atol=0.01) for other in others)


@pytest.mark.parametrize(("build", "exact"), [(lambda: nn.LSTM(8, 8, 2, dropout=0.5), False), (Stacked, True)])
def test_resumed_runs_agree_with_each_other_but_only_plain_dropout_with_an_unbroken_one(tmp_path, build, exact):
    class Training(safetrain.Trainer):
        def compute_loss(self, model, x):
            return model(x)[0].float().square().mean()

    def weights_after(name, *stops):
        for steps in stops:
            torch.manual_seed(0)
            model, batches = build(), list(torch.randn(8, 5, 4, 8))
            options = {"precision": "fp32", "device": "cuda", "output_dir": tmp_path / name, "max_steps": steps}
            Training(model, torch.optim.SGD(model.parameters(), 1.0), **options).fit(batches, resume=True)
        return nn.utils.parameters_to_vector(model.parameters())

    resumed = weights_after("resumed", 6, 8)
    assert torch.equal(resumed, weights_after("again", 6, 8))
    assert torch.equal(resumed, weights_after("unbroken", 8)) == exact
