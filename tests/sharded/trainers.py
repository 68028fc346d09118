"""Trainers for the sharded tests. `program` also wrote the stored checkpoint, so its numbers must not change."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import safetrain
from safetrain.optim import GuardedAdamW
from safetrain.state.shards import mesh_of
from tests.sharded.models import device, mesh, whole


class Counting(nn.Module):
    """A buffer that differs from rank to rank, and bears on training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean().to(self.mean.dtype), 0.5)
            self.calls += 1
        return x - self.mean.clone()


class Tied(nn.Module):
    """Uneven shards, empty ones, a tied weight, a frozen one and an integer buffer."""

    def __init__(self, noisy=True):
        super().__init__()
        self.frozen, self.first, self.last = nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 5), nn.Linear(5, 5)
        self.last.weight = self.first.weight
        middle = (lambda: [Counting(), nn.Dropout(0.1)]) if noisy else list
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh(), *middle()) for _ in range(2))
        self.head = nn.Linear(5, 1)

    def forward(self, x):
        x = self.first(self.frozen(x.to(self.head.weight.dtype)))
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.last(x)).float()


class Regressor(safetrain.Trainer):
    def compute_loss(self, model, x):
        return (model(x) - x[:, :1]).square().mean()


def batches(count, size=4):
    return list(torch.randn(count, size, 5, generator=torch.Generator().manual_seed(1)))


def program(
    folder=None,
    *,
    shard=True,
    replicas=None,
    kind=Regressor,
    optimizer=GuardedAdamW,
    dtype=torch.float32,
    noisy=True,
    weights_seed=0,
    **options,
):
    torch.manual_seed(weights_seed)
    model = Tied(noisy).to(device(), dtype)
    for unit in (*model.blocks, model) if shard else ():
        fully_shard(unit, mesh=mesh(replicas))
    optimizer = optimizer([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    options = {"precision": "fp32", "max_steps": 4, "ema_decay": 0.9, "seed": 0, "progress": False} | options
    trainer = kind(model, optimizer, scheduler=scheduler, output_dir=folder, device=device(), **options)
    trainer.adam = optimizer
    return trainer


def learned(trainer):
    """The weights, the optimizer's state, the masters and the averages, all whole."""
    saved, weights = trainer.guards["model"].state_dict(), trainer.model.state_dict()
    weights = {name: weights[name] for name, _ in trainer.model.named_parameters()}
    return whole([weights, trainer.adam.state_dict()["state"], saved["masters"], saved["ema"]])


def is_sharded(trainer):
    return all(mesh_of(weight) is not None for weight in trainer.model.parameters())
