"""The command line's KEY=VALUE arguments: reading them, sweeping over them, and applying them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from ..errors import ConfigurationError
from .schema import unknown_key

_PATH_KEYS = ("output_dir", "resume", "init_from", "data.root", "predict.inputs")
_HYDRA_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir")


def sweep(arguments: Sequence[str]) -> list[list[str]]:
    """Each combination of the overrides' values."""
    choices = []
    for argument in arguments:
        override = parse(argument, sweeping=True)
        if not override.is_sweep_override():
            choices.append([argument])
        elif override.is_discrete_sweep():
            choices.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
        else:
            raise ConfigurationError(f"{argument} has no end of values. List them, as in seed=0,1,2 or seed=range(3).")
    return [list(combination) for combination in itertools.product(*choices)]


def quoted(text: str) -> str:
    """`text` as one value of Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def parse(argument: str, *, sweeping: bool = False) -> Override:
    """One argument. A path needs no quotes."""
    key, equals, value = argument.partition("=")
    if not key or (not equals and not key.startswith("~")):
        raise ConfigurationError(f"{argument!r} is no setting. Write KEY=VALUE, or +recipe={argument} for a recipe.")
    key = "output_dir" if key in _HYDRA_FOLDERS else key
    if key.lstrip("+~").startswith(("hydra.", "hydra/")):
        raise ConfigurationError(f"{argument} has no effect: Hydra only composes the config here. Leave it out.")
    # Hydra's grammar refuses much that paths hold: brackets, commas, letters outside ASCII.
    is_bare = value != "null" and not value.startswith(("'", '"')) and not (sweeping and "," in value)
    if key.lstrip("+") in _PATH_KEYS and is_bare:
        value = quoted(os.path.expanduser(value))
    try:
        return OverridesParser.create().parse_overrides([f"{key}{equals}{value}"])[0]
    except HydraException as error:
        reason = str(error).splitlines()[0]
        raise ConfigurationError(f"Cannot read {argument!r}: {reason}. Put quotes around the value.") from None


def apply(config: DictConfig, override: Override) -> None:
    """Set, add or delete one value."""
    key = override.key_or_group
    parent_key, _, name = key.rpartition(".")
    parent = OmegaConf.select(config, parent_key, default=None) if parent_key else config
    adds = override.is_add() or override.is_force_add()
    if not isinstance(parent, DictConfig) or (name not in parent.keys() and not adds):  # noqa: SIM118
        raise unknown_key(key, config)
    if override.is_delete():
        del parent[name]
    else:
        OmegaConf.update(config, key, override.value())
