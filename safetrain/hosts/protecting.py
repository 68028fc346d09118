"""`protect`: finds out which host it was given, and hands over to it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from .. import own_use
from ..errors import ConfigurationError, unknown_choice
from ..precision.loss_scale import LossScale
from ..settings import Settings
from ..state.nests import as_list
from ..state.snapshots.model_snapshot import Stateful
from . import lightning, script
from .fallback import Fallback
from .protection import ProtectedRun, Protection

# A Guard's options for work that a host keeps doing itself.
_THE_HOSTS_OWN = {
    "scheduler": "steps the scheduler",
    "max_grad_norm": "clips the gradients",
    "ema_decay": "averages the weights",
    "before_update": "has its own hook before the optimizer's step",
}


def protect(
    target: Any,
    optimizer: Any = None,
    *,
    precision: str | None = None,
    policy: str = Settings.policy,
    audit_every: int | None = Settings.audit_every,
    max_skips: int | None = Settings.max_skips,
    skip_spikes: bool = Settings.skip_spikes,
    loss_scale: LossScale | None = None,
    also_restore: Sequence[nn.Module | Stateful] = (),
    output_dir: str | os.PathLike[str] | None = None,
    save_incidents: int = Settings.save_incidents,
    max_saved_bytes: int = Settings.max_saved_bytes,
    **others: Any,
) -> Protection:
    """Keep bad updates out of a training loop that is not safetrain's, and explain them. Call it before training.

    Args:
        target: A Trainer of transformers, TRL or Lightning, or the model of a plain loop, or a list of them.
        optimizer: The plain loop's optimizer, or a list of them. A Trainer has its own.
        precision: "fp32", "bf16", "fp16" or "auto". By default the host's.
        output_dir: Write incidents.jsonl here. By default in the host's output folder.

    The other options are those of `Guard`.
    """
    for name in others:
        raise _no_such_option(name)
    settings = Settings(
        precision=precision,
        policy=policy,
        audit_every=audit_every,
        max_skips=max_skips,
        skip_spikes=skip_spikes,
        loss_scale=loss_scale,
        also_restore=also_restore,
        output_dir=output_dir,
        save_incidents=save_incidents,
        max_saved_bytes=max_saved_bytes,
    )
    own_use.announce()
    return Protection(attach(target, optimizer, settings, Fallback()))


def _no_such_option(name: str) -> ConfigurationError:
    if name in _THE_HOSTS_OWN:
        return ConfigurationError(
            f"protect takes no {name}, since the training loop still {_THE_HOSTS_OWN[name]}. Set it up there."
        )
    known = [each.name for each in dataclasses.fields(Settings) if each.name not in _THE_HOSTS_OWN]
    return unknown_choice("option", name, known)


def attach(target: Any, optimizer: Any, settings: Settings, fallback: Fallback) -> ProtectedRun:
    """Hook into `target`, importing its framework's host only now."""
    if trainer_package(target) == "transformers":
        from .transformers import protect_trainer

        return protect_trainer(target, optimizer, settings, fallback)
    if trainer_package(target) in ("lightning", "pytorch_lightning"):
        if optimizer is not None:
            raise ConfigurationError("Lightning's Trainer gets its optimizers from configure_optimizers. Pass none.")
        return lightning.attach(target, settings, fallback)
    if (models := as_list(target)) and all(isinstance(model, nn.Module) for model in models):
        return script.attach(target, optimizer, settings)
    raise ConfigurationError(
        f"protect cannot protect a {type(target).__name__}. Pass a Trainer of transformers, TRL or Lightning, or a "
        "model and its optimizer."
    )


def trainer_package(target: Any) -> str | None:
    """The package whose Trainer `target` is: "transformers", "lightning" or "pytorch_lightning". It imports nothing."""
    for base in type(target).__mro__:
        package = base.__module__.partition(".")[0]
        if base.__name__ == "Trainer" and package in ("transformers", "lightning", "pytorch_lightning"):
            return package
    return None
