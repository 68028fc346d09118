"""Set-ups in which no update can be held back, and host versions that have changed. Each is refused by name."""

from __future__ import annotations

import inspect
import itertools
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from packaging.version import Version
from torch import nn

from ..errors import ConfigurationError

_OLDEST = {"transformers": "4.50", "trl": "0.24", "accelerate": "1.0", "lightning": "2.4", "pytorch_lightning": "2.4"}
# Packages that run backward and the update themselves.
_OWN_ENGINES = {"deepspeed": "DeepSpeed", "megatron": "Megatron"}
_MARK = "safetrain_protects_it"


def own_engine(name: str) -> ConfigurationError:
    """The error for DeepSpeed or Megatron."""
    return ConfigurationError(
        f"{name} runs backward and the update itself, so safetrain cannot hold a bad update back. Train with "
        "DistributedDataParallel or FSDP2 instead, or without safetrain.protect."
    )


def steps_in_backward(name: str) -> ConfigurationError:
    """The error for an optimizer that has moved the weights by the time that backward returns."""
    return ConfigurationError(
        f"{name} updates the weights inside backward, before the gradients can be checked. Use an optimizer that "
        "updates them in its step(), such as AdamW or Adafactor."
    )


def refuse_foreign_updates(model: nn.Module, optimizers: Sequence[Any]) -> None:
    """Refuse a model or optimizer whose weights move anywhere but in an `optimizer.step()` that can be left out."""
    inner = [getattr(optimizer, "optimizer", None) for optimizer in optimizers]
    for each in (model, *optimizers, *inner):
        for base in type(each).__mro__:
            package, *inside = base.__module__.split(".")
            if package in _OWN_ENGINES and inside[:1] != ["ops"]:  # deepspeed.ops holds ordinary optimizers.
                raise own_engine(_OWN_ENGINES[package])
            if base.__name__ == "LayerWiseDummyOptimizer":
                raise steps_in_backward("A layer-wise optimizer")
    for optimizer in (*inner, *optimizers):
        if hasattr(optimizer, "fused_backward"):  # LOMO and AdaLomo.
            raise steps_in_backward(type(optimizer).__name__)


def mark_as_protected(trainer: Any) -> None:
    """Refuse a Trainer that was marked before."""
    if _MARK in vars(trainer):
        raise ConfigurationError("This Trainer is protected already. Call safetrain.protect once, with all options.")
    vars(trainer)[_MARK] = True


def require_versions(*parts: Any) -> list[str]:
    """Refuse an old version of any host from whose classes these objects derive. Return the hosts' names."""
    packages = {base.__module__.partition(".")[0] for part in parts for base in type(part).__mro__}
    hosts = sorted(packages & _OLDEST.keys())
    for host in hosts:
        version = sys.modules[host].__version__
        if Version(version).release < Version(_OLDEST[host]).release:
            raise ConfigurationError(
                f"{host} {version} is too old for safetrain. Upgrade it: pip install '{host}>={_OLDEST[host]}'."
            )
    return hosts


def require_members(host: str, owner: Any, members: str) -> None:
    """Refuse a host in which `owner` lacks one of `members`, such as "scaler backward(loss, optimizer)".

    A method's arguments must start with those in its brackets.
    """
    for name, arguments in re.findall(r"(\w+)(?:\((.*?)\))?", members):
        if (change := _change_in(owner, name, arguments)) is not None:
            kind = owner if isinstance(owner, (type, ModuleType)) else type(owner)
            raise ConfigurationError(
                f"safetrain cannot protect {host} {sys.modules[host].__version__}: {kind.__name__}.{name}, which it "
                f"relies on, {change}. Upgrade safetrain, or install a version of {host} that docs/supported.md lists."
            )


def _change_in(owner: Any, name: str, arguments: str) -> str | None:
    try:
        member = inspect.getattr_static(owner, name)
    except AttributeError:
        return "is gone"
    if not arguments:
        return None
    parameters = [each for each in inspect.signature(member).parameters.values() if each.name != "self"]
    for expected, parameter in itertools.zip_longest(arguments.split(", "), parameters):
        # Another library's wrapper may pass the rest on as *args.
        if expected is None or (parameter is not None and parameter.kind is parameter.VAR_POSITIONAL):
            break
        if parameter is None or parameter.name != expected:
            return f"now takes ({', '.join(each.name for each in parameters)})"
    return None
