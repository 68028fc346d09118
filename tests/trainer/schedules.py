"""Runs that are odd but healthy: a plain loop learns each of them, though its loss jumps."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 400


@dataclass
class Schedule:
    batch: Callable
    """From the step's number."""
    loss: Callable
    test_batch: Callable
    """The batch on which the finished model is judged, by the same loss."""
    lr: float = 1e-2
    rate: Callable = lambda step: 1.0
    optimizer: type = torch.optim.Adam
    max_grad_norm: float | None = None
    steps: int = STEPS


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))


def inputs(rows=32):
    return torch.randn(rows, 8)


def two_tasks(model, batch):
    x, first, second = batch
    out = model(x)
    return first * F.cross_entropy(out[:, :3], x[:, :3].argmax(1)) + second * F.mse_loss(out[:, 3], 10 * x[:, 4])


def weighted(weights, **options):
    return Schedule(lambda step: (inputs(), *weights(step)), two_tasks, lambda: (inputs(2000), 1, 0.1), **options)


def regression(model, batch):
    return F.mse_loss(model(batch[0])[:, 0], batch[1])


def targets(size, rows=32):
    x = inputs(rows)
    return x, size * (x[:, 0].sin() + 0.5 * x[:, 1])


def scaled(size, **options):
    return Schedule(lambda step: targets(size(step)), regression, lambda: targets(size(STEPS), 2000), **options)


def rare_labels(share, weight, rows):
    threshold = torch.distributions.Normal(0.0, 1.0).icdf(torch.tensor(1 - share))

    def loss(model, x):
        labels = (x[:, 0] > threshold).float()
        return F.binary_cross_entropy_with_logits(model(x)[:, 0], labels, pos_weight=torch.tensor(weight))

    return Schedule(lambda step: inputs(rows), loss, lambda: inputs(20000), lr=3e-3)


def bandit(reward):
    """REINFORCE, with the draws in the batch so that every loop sees the same ones."""

    def loss(model, batch):
        x, gumbel, luck = batch
        log_chances = model(x)[:, :4].log_softmax(1)
        if gumbel is None:
            return 1 - log_chances.exp().gather(1, x[:, :4].argmax(1, keepdim=True)).mean()
        action = (log_chances.detach() + gumbel).argmax(1)
        earned = reward(action == x[:, :4].argmax(1), luck)
        return -(earned * log_chances.gather(1, action[:, None])[:, 0]).mean()

    def batch(step):
        return inputs(16), -torch.empty(16, 4).exponential_().log(), torch.rand(16)

    return Schedule(batch, loss, lambda: (inputs(2000), None, None), lr=3e-3)


def classes(known):
    def loss(model, batch):
        x, count = batch
        return F.cross_entropy(model(x), x[:, :count].argmax(1))

    return Schedule(lambda step: (inputs(), known(step)), loss, lambda: (inputs(2000), 8))


def diffusion(rows):
    """Denoising, weighted by the signal-to-noise ratio, which has a heavy tail."""

    def loss(model, batch):
        clean, noise, sigma, weight = batch
        guess = model(torch.cat([(clean + sigma * noise) / (1 + sigma**2).sqrt(), sigma.log() / 2], 1))[:, :7]
        return (weight * (guess - clean).square()).mean()

    def batch(rows, *, weighs=True):
        sigma = (1.2 * torch.randn(rows, 1) - 0.6).exp()
        return torch.randn(rows, 1).expand(rows, 7), torch.randn(rows, 7), sigma, 1 + sigma**-2 if weighs else 1

    return Schedule(lambda step: batch(rows), loss, lambda: batch(2000, weighs=False), lr=2e-3)


def summed_tokens():
    def loss(model, x):
        return F.cross_entropy(model(x), x.argmax(1), reduction="sum")

    return Schedule(lambda step: inputs(int(2 ** (9 * torch.rand(())))), loss, lambda: inputs(500), lr=3e-3)


def heavy_tailed_noise():
    def batch(step):
        x, y = targets(1.0, 8)
        return x, y + 0.1 * torch.distributions.StudentT(2.0).sample((8,))

    return Schedule(batch, regression, lambda: targets(1.0, 2000), lr=3e-3)


SCHEDULES = {
    "a task every 15th batch": weighted(lambda step: (0, 1) if step % 15 == 14 else (1, 0), max_grad_norm=1.0),
    "a task every 40th batch": weighted(lambda step: (0, 1) if step % 40 == 39 else (1, 0), lr=4e-3, steps=1000),
    "tasks in blocks": weighted(lambda step: (0, 1) if step // 50 % 2 else (1, 0)),
    "tasks drawn at random": weighted(lambda step: (0, 1) if torch.rand(()) < 0.1 else (1, 0), max_grad_norm=1.0),
    "a loss term that starts late": weighted(lambda step: (1, int(step >= 120)), max_grad_norm=1.0),
    "a loss weight that ramps up": weighted(lambda step: (1, min(1.0, 1e-4 * 1.04**step))),
    "a regulariser every 16th step": weighted(lambda step: (1, 0.16 * (step % 16 == 0))),
    "rare positive labels": rare_labels(0.005, 200.0, 16),
    "rare positive labels, one at a time": rare_labels(0.05, 4.0, 1),
    "sparse rewards": bandit(lambda right, luck: 100.0 * (right & (luck < 0.03))),
    "rewards with a jackpot": bandit(lambda right, luck: right * (1 + 50.0 * (luck < 0.005)) - 0.25),
    "a curriculum in stages": scaled(lambda step: 3.0 ** min(step // 80, 3)),
    "a smooth curriculum": scaled(lambda step: 0.1 + min(step, 300) / 10),
    "a new data set, thirty times as large": scaled(lambda step: 30.0 if step >= 150 else 1.0),
    "added classes": classes(lambda step: min(8, 2 + 2 * (step // 90))),
    "diffusion weights at batch size 1": diffusion(1),
    "diffusion weights at batch size 8": diffusion(8),
    "a loss summed over 1 to 512 tokens": summed_tokens(),
    "heavy-tailed noise": heavy_tailed_noise(),
    "warm restarts": weighted(
        lambda step: (1, 0.1), lr=2e-2, rate=lambda t: (1 + math.cos(math.pi * (t % 100) / 100)) / 2
    ),
    "a late warm-up under SGD": scaled(
        lambda step: 1.0, lr=5e-2, optimizer=torch.optim.SGD, rate=lambda t: 1e-3 if t < 60 else 1.0
    ),
}
