"""The models that the contestants train. A GPU gets sizes that keep it busy, but for the launch-bound cases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss: Callable[[Any, Any], Tensor]
    batches: list[Any]


Build = Callable[[torch.device], Workload]


def classify(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def _classifier(model: nn.Module, shape: tuple[int, ...], device: torch.device) -> Workload:
    batch = torch.randn(shape, device=device), torch.randint(10, shape[:1], device=device)
    return Workload(model.to(device), classify, [batch])


def mlp(device: torch.device, width: int = 384, depth: int = 4) -> Workload:
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU())]
    return _classifier(nn.Sequential(*layers, nn.Linear(width, 10)), (128, width), device)


def wide_mlp(device: torch.device) -> Workload:
    """Many weights for its batch, so that whatever is done for each weight counts most."""
    return mlp(device, 1216 if device.type == "cpu" else 8192)


def deep_mlp(device: torch.device) -> Workload:
    """Many small tensors, so that whatever is done for each tensor counts most."""
    return mlp(device, depth=44)


def transformer(device: torch.device) -> Workload:
    width, depth, rows = (128, 3, 16) if device.type == "cpu" else (1024, 8, 128)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
    blocks = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(256, width), blocks, nn.Linear(width, 256))
    return Workload(model.to(device), classify, [tuple(torch.randint(256, (2, rows, 64), device=device))])


def conv_net(device: torch.device) -> Workload:
    width, rows = (64, 32) if device.type == "cpu" else (256, 512)
    shapes = zip((3, width, width, width), (width,) * 4, strict=True)
    layers = [layer for a, b in shapes for layer in (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return _classifier(model, (rows, 3, 16, 16), device)


def policy(device: torch.device) -> Workload:
    """A policy-gradient update, of the size that control tasks have."""
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
    batches = [(torch.randn(64, 8), torch.randint(4, (64, 1)), torch.randn(64, 1)) for _ in range(64)]
    return Workload(model.to(device), _policy_gradient, [[each.to(device) for each in batch] for batch in batches])


def _policy_gradient(model: nn.Module, batch: list[Tensor]) -> Tensor:
    states, actions, advantages = batch
    return -(model(states).log_softmax(-1).gather(1, actions) * advantages).mean()


WORKLOADS: dict[str, Build] = {
    build.__name__: build for build in (mlp, wide_mlp, deep_mlp, transformer, conv_net, policy)
}
