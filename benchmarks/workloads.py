"""What the contestants train: the four recipes' first update, a small transformer, and MLPs."""

from __future__ import annotations

import copy
import itertools
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safetrain.cli.composing import Configs
from safetrain.cli.jobs import first_step
from safetrain.ops.penalty_scales import PenaltyScales
from safetrain.parallel.ranks import ALONE
from safetrain.session.penalty_scales import KeptPenaltyScales

# The recipes' default batches make steps of about 10 ms, and the targets are for 20 ms or more.
_BATCH_SIZES = {"wgan_gp": 768, "yolo": 64, "resnet_block": 256, "diffusion_unet": 256}
_FULL_BATCH_SIZES = {"wgan_gp": 64, "yolo": 16, "resnet_block": 128, "diffusion_unet": 64}


def any_update() -> int:
    """Where a short round begins, so that work which is done every few updates is timed at its true share."""
    return 1 + secrets.randbelow(64)


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss_fn: Callable[[Any, Any], Any]
    batch: Any
    others: Sequence[nn.Module] = ()

    def fresh_model(self) -> nn.Module:
        return copy.deepcopy(self.model)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        result = self.loss_fn(model, batch)
        return result if isinstance(result, Tensor) else result["loss"]

    def keeping_penalty_scales(self, precision: str) -> Workload:
        """A GAN that chooses its penalty's scale no more often than in a Guard, since that takes two more passes."""
        if not self.others or precision != "fp16":
            return self
        kept, calls = KeptPenaltyScales(), itertools.count(any_update())

        def loss_fn(model: nn.Module, batch: Any) -> Any:
            scales = PenaltyScales(known := kept.for_step(next(calls), audited=False))
            with scales:
                result = self.loss_fn(model, batch)
            if not known:
                kept.keep(scales.used, ALONE, audited=False)
            return result

        return replace(self, loss_fn=loss_fn)


def classify(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def mlp(device: torch.device, *, width: int = 384, depth: int = 4, rows: int = 128) -> Workload:
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU())]
    batch = torch.randn(rows, width, device=device), torch.randint(10, (rows,), device=device)
    return Workload(nn.Sequential(*layers, nn.Linear(width, 10)).to(device), classify, batch)


def transformer(device: torch.device, *, width: int = 128, depth: int = 3, rows: int = 16) -> Workload:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
    blocks = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    tokens = torch.randint(256, (2, rows, 64), device=device)
    return Workload(
        nn.Sequential(nn.Embedding(256, width), blocks, nn.Linear(width, 256)).to(device), classify, tuple(tokens)
    )


def conv_net(device: torch.device, *, width: int = 64, rows: int = 32) -> Workload:
    shapes = zip((3, width, width, width), (width,) * 4, strict=True)
    layers = [layer for a, b in shapes for layer in (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    batch = torch.randn(rows, 3, 16, 16, device=device), torch.randint(10, (rows,), device=device)
    return Workload(model.to(device), classify, batch)


def recipe(name: str, device: torch.device, *, full: bool) -> Workload:
    size = (_FULL_BATCH_SIZES if full else _BATCH_SIZES)[name]
    overrides = [f"+recipe={name}{'_full' * full}", f"device={device}", f"recipe.batch_size={size}", "recipe.workers=0"]
    update = first_step(Configs(None).compose(overrides))[0]
    return Workload(update.models[0], update.loss_fn, update.batch, update.models[1:])


def catalogue(*, full: bool) -> dict[str, Callable[[torch.device], Workload]]:
    """`full` gives the sizes that keep a GPU busy. The MLP stays small there, as the launch-bound case."""
    return {
        "mlp": mlp,
        "mlp_10x_parameters": partial(mlp, width=1216),
        "mlp_10x_tensors": partial(mlp, depth=44),
        "transformer": partial(transformer, width=1024, depth=8, rows=128) if full else transformer,
        "conv_net": partial(conv_net, width=256, rows=512) if full else conv_net,
        **{name: partial(recipe, name, full=full) for name in _BATCH_SIZES},
    }
