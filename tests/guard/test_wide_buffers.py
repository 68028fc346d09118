"""A running statistic that outgrows fp16 in a `model.half()` is kept in fp32."""

import copy

import pytest
import torch
from torch import nn, optim

import safetrain
from tests.helpers import assert_identical, is_finite


class RunningScale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x):
        if self.training:
            self.running_var.lerp_(x.detach().var(0), 0.1)
        return x * self.running_var.rsqrt()


def network(norm=nn.BatchNorm1d):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), norm(16), nn.ReLU(), nn.Linear(16, 1)).half()


def batches(count=12, device="cpu"):
    return list((torch.randn(count, 32, 8, generator=torch.Generator().manual_seed(1)) * 900).half().to(device))


def mean_square(model, x):
    return model(x).float().square().mean()


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, RunningScale])
def test_it_trains_and_then_evaluates_without_the_guard(norm, device):
    data, plain, exact = batches(device=device), network(norm).to(device), network(norm).to(device).float()
    for batch in data:
        plain(batch), exact(batch.float())
    assert not is_finite(plain)

    model = network(norm).to(device)
    guard = safetrain.Guard(model, optim.SGD(model.parameters(), 1e-9), precision="fp16", ema_decay=0.9)
    assert all(guard.step(mean_square, batch).applied for batch in data)
    assert ("forward_overflow", "promoted", "1") in [(each.kind, each.action, each.module) for each in guard.incidents]
    torch.testing.assert_close(model[1].running_var, exact[1].running_var, rtol=1e-2, atol=0)
    for each in (model, copy.deepcopy(model)):
        output = each.eval()(data[0])
        torch.testing.assert_close(output, exact.eval()(data[0].float()).half(), rtol=0, atol=2e-2)
    with guard.ema_weights():
        assert is_finite(model)


def test_a_trainer_resumes_exactly(tmp_path):
    class Fit(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return mean_square(model, batch)

    def fit(folder, steps):
        model = network()
        options = {"precision": "fp16", "device": "cpu", "progress": False, "ema_decay": 0.9}
        Fit(model, optim.AdamW(model.parameters()), output_dir=folder, max_steps=steps, **options).fit(
            batches(), resume=True
        )
        return model.state_dict()

    fit(tmp_path / "broken", 8)
    assert_identical(fit(tmp_path / "broken", 12), fit(tmp_path / "whole", 12))
