"""The failures that the project started from, each first in plain PyTorch."""

import pytest
import torch
from torch import nn, optim

import safetrain
from safetrain import Guard, TrainingHalted
from tests.helpers import is_finite, marked_line, mse, plain_step


def detector():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5)).half()


def test_yolo_half_weights_with_adam():
    batch = torch.rand(8, 1, 4, 4).half(), torch.rand(8, 5)
    model = detector()
    plain_step(model, optim.Adam(model.parameters()), mse, batch)
    assert not is_finite(model)

    model = detector()
    guard = Guard(model, optim.Adam(model.parameters(), lr=1e-2), precision="fp16")
    losses = [guard.step(mse, batch).loss for _ in range(30)]
    assert losses[-1] < losses[0] / 3
    assert [incident.action for incident in guard.incidents] == ["master_weights"]


def test_yolo_clamped_loss():
    def clamped(model, batch):
        return mse(model, batch).clamp(0, 1)  # here

    model, batch = detector().float(), (torch.rand(8, 1, 4, 4), 5 + torch.rand(8, 5))
    optimizer = optim.Adam(model.parameters())
    assert [plain_step(model, optimizer, clamped, batch) for _ in range(5)] == [1.0] * 5

    guard = Guard(model, optimizer, precision="fp16")
    for _ in range(5):
        guard.step(clamped, batch)
    assert [(i.kind, i.op, i.line) for i in guard.incidents] == [("no_gradient", "clamp", marked_line(clamped))]


class Style(nn.Module):
    def forward(self, x):
        return x.var(dim=(2, 3)).sqrt() + 1e-5  # here


def test_resnet_flat_channel():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 4, 1, bias=False), Style(), nn.Linear(4, 1))

    batch = torch.randn(20, 1, 4, 4), torch.randn(20, 1)
    batch[0][[4, 17]] = 0
    model = build()
    plain_step(model, optim.SGD(model.parameters(), 0.1), mse, batch)
    assert not is_finite(model)

    model = build()
    guard = Guard(model, optim.SGD(model.parameters(), 0.1), precision="fp16")
    assert guard.step(mse, batch).applied and is_finite(model)
    message = str(guard.incidents[0]).splitlines()
    assert message[0] == "step 0: singular gradient in sqrt (backward), in module '1'"
    assert f"test_five_failures.py:{marked_line(Style)}   return x.var" in message[1]
    assert "8 of its 80 inputs are exactly 0 (samples 4 and 17)" in message[2]
    assert "safetrain.ops.std" in message[3]


@pytest.mark.parametrize("guarded", [False, True])
def test_wgan_negative_second_moment(guarded):
    def critic_loss(critic, batch):
        real, fake = batch
        return critic(fake).mean() - critic(real).mean() + 10 * safetrain.ops.gradient_penalty(critic, real, fake)

    critic = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
    optimizer = optim.Adam(critic.parameters(), betas=(0.0, 0.9))
    guard = Guard(critic, optimizer, precision="fp16")
    for step in range(12):
        if step == 8:
            optimizer.state[critic[0].weight]["exp_avg_sq"][0, 0] = -100.0
        batch = torch.randn(16, 4) + 1, torch.randn(16, 4)
        guard.step(critic_loss, batch) if guarded else plain_step(critic, optimizer, critic_loss, batch)
    assert is_finite(critic) == guarded
    assert [(i.step, i.kind, i.tensor) for i in guard.incidents] == [(8, "optimizer_state", "0.weight")] * guarded


def test_diffusion_sample_outgrows_fp16():
    @torch.no_grad()
    def sample(unet):
        x = torch.randn(2, 1, 4, 4)
        for _ in range(40):
            x = 1.5 * x - 0.01 * unet(x).float()  # here
        return x

    unet = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 1, 3, padding=1))
    with torch.autocast(torch.get_default_device().type, dtype=torch.float16):
        assert sample(unet).isnan().all()
    assert safetrain.explain(sample, unet, precision="fp32") is None
    incident = safetrain.explain(sample, unet, precision="fp16")
    # CUDA's autocast narrows the input before any op that the tracer could name it after.
    op = "cast" if unet[0].weight.is_cuda else "conv2d"
    assert (incident.kind, incident.op, incident.module) == ("forward_overflow", op, "0")
    assert incident.line == marked_line(sample)


def test_factorised_layer_initialised_with_nan():
    tiny = torch.randn(4, 4) * 1e-30
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    model[0].weight.data = (tiny / (tiny * tiny).sum(0).sqrt() * 0).permute(1, 0)
    batch = torch.randn(8, 4), torch.randn(8, 1)
    assert mse(model, batch).isnan()
    with pytest.raises(TrainingHalted) as halt:
        Guard(model, optim.SGD(model.parameters(), 0.1)).step(lambda *_: pytest.fail("a step was run"), batch)
    assert (halt.value.incident.kind, halt.value.incident.tensor) == ("bad_parameter", "0.weight")
