"""A kernel that refuses fp32 stays in half precision inside a promoted part."""

import pytest
import torch
from torch import nn

from safetrain import Guard
from tests.helpers import is_finite


def require_half(x):
    if x.dtype == torch.float32:
        raise RuntimeError("Only fp16 and bf16 are supported.")


def plain_function(x):
    assert x.dtype != torch.float32
    return x.tanh()


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        require_half(x)
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        require_half(gradient)
        require_half(ctx.saved_tensors[0])
        return gradient * (1 - ctx.saved_tensors[0].tanh().square())


@torch.library.custom_op("safetrain_tests::half_only", mutates_args=())
def half_only_op(x: torch.Tensor) -> torch.Tensor:
    require_half(x)
    return x.clone()


half_only_op.register_autograd(lambda _, gradient: gradient)


class Layer(nn.Module):
    def forward(self, x):
        assert x.dtype != torch.float32
        return x.tanh()


class Block(nn.Linear):
    def __init__(self, kernel):
        super().__init__(8, 8)
        self.kernel = kernel

    def forward(self, x):
        hidden = self.kernel(super().forward(x).half()) * 2000
        return (hidden * hidden).float() / 1e6


@pytest.mark.parametrize("kernel", [lambda x: plain_function(x), Fused.apply, half_only_op, Layer()])
def test_an_overflow_beside_such_a_kernel_is_mended(kernel, device):
    torch.manual_seed(0)
    model = nn.Sequential(Block(kernel), nn.Linear(8, 1)).to(device)
    batch = torch.randn(16, 8, device=device)
    with pytest.raises((RuntimeError, AssertionError)):
        kernel(batch)
    originals = (plain_function, Fused.forward, Layer.forward)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 1e-4), precision="fp16")
    assert all(guard.step(lambda model, x: model(x).float().square().mean(), batch).applied for _ in range(5))
    assert [(each.kind, each.action) for each in guard.incidents] == [("forward_overflow", "promoted")]
    assert list(guard.promoted) == ["0"]
    assert is_finite(model)
    assert originals == (plain_function, Fused.forward, Layer.forward)


def test_code_that_raises_for_its_values_still_runs_in_fp32():
    class Checked(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x) * 2000
            hidden = hidden * hidden
            assert hidden.isfinite().all()
            return hidden / 1e6

    torch.manual_seed(0)
    model = nn.Sequential(Checked(8, 8), nn.Linear(8, 1))
    guard = Guard(model, torch.optim.SGD(model.parameters(), 1e-4), precision="fp16")
    batches = [torch.full((16, 8), torch.nan), torch.randn(16, 8)]
    assert [guard.step(lambda model, x: model(x).square().mean(), x).applied for x in batches] == [False, True]
