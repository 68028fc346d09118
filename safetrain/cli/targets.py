"""Calls a config's `_target_`, after checking the config against its signature."""

from __future__ import annotations

import collections.abc
import inspect
import logging
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import hydra.utils
from omegaconf import DictConfig, OmegaConf

from ..errors import ConfigurationError, unknown_choice
from .schema import own_keys

_IN_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


def options_of(node: DictConfig) -> dict[str, Any]:
    """A node's keys as plain values."""
    plain: Any = OmegaConf.to_container(node, resolve=True)
    return {key: value for key, value in plain.items() if key != "_target_"}


def declares(name: str, node: DictConfig, argument: str) -> bool:
    """Whether the node's target has an argument of this name."""
    return argument in inspect.signature(_locate(name, node)).parameters


def call(name: str, config: DictConfig, offered: Mapping[str, Callable[[], Any]]) -> Any:
    """The target of `config[name]` gets that node's options, and those it declares of `offered` and the own keys."""
    node = config[name]
    target = _locate(name, node)
    options = options_of(node)
    parameters = inspect.signature(target).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    hints = _type_hints(target)
    own = [key for key in own_keys(config) if key in parameters and key not in (*offered, *options) and name != "data"]
    options |= {key: value for key, value in options_of(config).items() if key in own}
    for key, value in options.items():
        if key not in parameters and not takes_any:
            raise unknown_choice(
                "key", f"{name}.{key}", [f"{name}.{each}" for each in parameters if each not in offered]
            )
        if isinstance(value, dict) and "_target_" in value:
            options[key] = hydra.utils.instantiate((config if key in own else node)[key], _convert_="all")
        elif not _fits(value, hints.get(key, Any)):
            shown = key if key in own else f"{name}.{key}"
            raise ConfigurationError(f"{shown} is {value!r}. Set it to {_in_words(hints[key])}.")
    options = {key: make() for key, make in offered.items() if key in parameters} | options
    for key, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if key not in options and parameter.default is parameter.empty and not is_variadic:
            raise ConfigurationError(f"{node._target_} needs {key!r}. Add {name}.{key} to the config.")
    return target(**options)


def _locate(name: str, node: DictConfig) -> Callable[..., Any]:
    noisy = logging.getLogger("hydra.utils")
    was_disabled = noisy.disabled
    noisy.disabled = True
    try:
        return hydra.utils.get_method(node.get("_target_", ""))
    except (ImportError, ValueError) as error:
        raise ConfigurationError(
            f"Cannot load {name}._target_ {node.get('_target_')!r}: {error.__cause__ or error}. "
            "Check the name, and run from the folder that holds its module."
        ) from None
    finally:
        noisy.disabled = was_disabled


def _type_hints(target: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(target.__init__ if inspect.isclass(target) else target)
    except (NameError, TypeError):  # An annotation that is only imported for type checkers.
        return {}


def _fits(value: Any, hint: Any) -> bool:
    """False only where the annotation is plain enough to be sure."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (list, collections.abc.Sequence):
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    return hint not in _IN_WORDS or type(value) is hint or (hint is float and type(value) is int)


def _in_words(hint: Any) -> str:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_in_words, arguments))
    if origin is typing.Literal:
        return " or ".join(map(str, arguments))
    return _IN_WORDS.get(hint, "a list such as [1,2]")
