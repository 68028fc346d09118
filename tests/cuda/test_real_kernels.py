"""Flash, cuDNN and Triton kernels and CUDA graphs, of which the simulated device has none."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from safetrain import Guard
from tests import simulated_cuda

IS_REAL = torch.cuda.is_available() and not simulated_cuda.is_installed()
HAS_THE_KERNELS = IS_REAL and torch.cuda.get_device_capability() >= (8, 0)
pytestmark = pytest.mark.gpu if HAS_THE_KERNELS else pytest.mark.skip(reason="needs a real GPU, Ampere or later")


def mean_square(model, x):
    return model(x).float().square().mean()


def guard_for(model, precision):
    return Guard(model, torch.optim.SGD(model.parameters(), 1e-3), precision=precision)


class Attending(nn.Linear):
    def __init__(self, backend, gain=1.0):
        super().__init__(64, 192)
        self.backend = backend
        self.gain = gain

    def forward(self, x):
        with sdpa_kernel(self.backend) if self.backend else contextlib.nullcontext():
            hidden = F.scaled_dot_product_attention(*super().forward(x).chunk(3, -1)) * self.gain
        return (hidden * hidden).float() / self.gain**2


@pytest.mark.parametrize("backend", [None, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_a_healthy_run_is_quiet(backend):
    guard = guard_for(Attending(backend).cuda(), "bf16")
    assert all(guard.step(mean_square, torch.randn(2, 4, 64, 64, device="cuda")).applied for _ in range(5))
    assert not guard.incidents


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_attention_that_refuses_fp32_is_promoted_around(backend):
    guard = guard_for(Attending(backend, gain=1e4).cuda(), "fp16")
    assert all(guard.step(mean_square, torch.randn(2, 4, 64, 64, device="cuda")).applied for _ in range(3))
    assert [(each.kind, each.action) for each in guard.incidents] == [("forward_overflow", "promoted")]


def test_accumulation_with_triton_kernels_in_cuda_graphs_gives_the_eager_gradients():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).cuda()
    eager = copy.deepcopy(model)
    guards = [guard_for(torch.compile(model, mode="reduce-overhead"), "fp32"), guard_for(eager, "fp32")]
    for micro_batches in torch.randn(10, 3, 16, 64, device="cuda"):
        compiled, expected = (guard.step(mean_square, *micro_batches) for guard in guards)
        assert compiled.grad_norm == pytest.approx(expected.grad_norm, rel=1e-2)
    assert not guards[0].incidents
