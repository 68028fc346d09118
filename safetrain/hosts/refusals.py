"""Set-ups in which no update can be held back, and host versions that have changed. Each is refused by name."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from packaging.version import Version
from torch import nn

from ..errors import ConfigurationError

_OLDEST = {"transformers": "4.50", "trl": "0.24", "accelerate": "1.0", "lightning": "2.4", "pytorch_lightning": "2.4"}
# Packages that run backward and the update themselves.
_OWN_ENGINES = {"deepspeed": "DeepSpeed", "megatron": "Megatron"}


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


def require_version(host: str, version: str) -> None:
    oldest = _OLDEST[host]
    if Version(version).release < Version(oldest).release:
        raise ConfigurationError(
            f"{host} {version} is too old for safetrain. Upgrade it: pip install '{host}>={oldest}'."
        )


def require_seam(host: str, version: str, owner: Any, members: Mapping[str, Sequence[str] | None]) -> None:
    """Refuse a host in which `owner` lacks one of `members`, or a method no longer starts with the listed arguments."""
    for name, expected in members.items():
        try:
            member = inspect.getattr_static(owner, name)
        except AttributeError:
            change = "is gone"
        else:
            if expected is None:
                continue
            parameters = [each for each in inspect.signature(member).parameters.values() if each.name != "self"]
            if _starts_with(parameters, expected):
                continue
            change = f"now takes ({', '.join(each.name for each in parameters)})"
        kind = owner if isinstance(owner, (type, ModuleType)) else type(owner)
        raise ConfigurationError(
            f"safetrain cannot protect {host} {version}: {kind.__name__}.{name}, which it relies on, {change}. "
            f"Upgrade safetrain, or install a version of {host} that docs/supported.md lists."
        )


def _starts_with(parameters: Sequence[inspect.Parameter], expected: Sequence[str]) -> bool:
    """Another library's wrapper may pass the rest on as *args."""
    for at, name in enumerate(expected):
        if at < len(parameters) and parameters[at].kind is inspect.Parameter.VAR_POSITIONAL:
            return True
        if at == len(parameters) or parameters[at].name != name:
            return False
    return True
