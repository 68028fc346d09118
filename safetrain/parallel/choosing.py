"""Picks the strategy for a model."""

from __future__ import annotations

import os
from collections.abc import Sequence

from torch import nn

from ..errors import ConfigurationError
from ..state.modules import sharded_units
from .sharded import Sharded
from .strategies import Replicated, Strategy, ddp_of, refuse_unsupported


def strategy_for(models: Sequence[nn.Module]) -> Strategy:
    """The strategy of the first model."""
    for model in models:
        refuse_unsupported(model)
    model, *others = models
    if sharded_units(model):
        return Sharded(model, others)
    if sharded := [type(other).__name__ for other in others if sharded_units(other)]:
        raise ConfigurationError(
            f"The loss runs a sharded model ({sharded[0]}), and the model that it trains is not sharded. Call "
            "fully_shard on both or on neither. A gradient penalty through a sharded model is not supported."
        )
    ddp = ddp_of(model)
    if ddp is not None and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        raise ConfigurationError(
            "accelerate launch asks for FSDP, and the model is wrapped in DDP, as accelerate does without a word on a "
            "CPU. Call torch.distributed.fsdp.fully_shard on it, or launch without the FSDP config."
        )
    return Strategy(model, others) if ddp is None else Replicated(model, others, ddp)
