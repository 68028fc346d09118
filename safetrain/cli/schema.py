"""The keys and types that a config may have."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, cast

from omegaconf import BooleanNode, Container, DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from ..errors import ConfigurationError, nearest_to, require_positive, unknown_choice
from ..settings import POLICIES, PRECISIONS

_CHOICES = {
    "mode": ("train", "predict", "benchmark"),
    "precision": PRECISIONS,
    "policy": POLICIES,
}
_COUNTS = ("max_steps", "max_epochs", "accumulate", "validate_every", "checkpoint_every")
_IN_WORDS = {"int": "a whole number", "bool": "true or false", "str": "text", "list": "a list such as [a,b]"}


@dataclass
class Schema:
    """conf/config.yaml explains these. The last three are checked against their `_target_`'s signature."""

    mode: str = "train"
    precision: str = "fp16"
    output_dir: str | None = None
    max_steps: int | None = None
    max_epochs: int | None = None
    accumulate: int | None = None
    validate_every: int | None = None
    checkpoint_every: int | None = None
    keep_checkpoints: int = 3
    best: str | None = None
    seed: int = 0
    resume: Any = False
    init_from: str | None = None
    hazard: bool = False
    policy: str = "mend"
    save_incidents: int = 0
    rollback: bool = False
    trackers: list[str] = field(default_factory=list)
    compile: bool = False
    channels_last: bool = False
    fsdp: bool = False
    device: str | None = None
    recipe: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    predict: dict[str, Any] | None = None


KEYS = [each.name for each in dataclasses.fields(Schema)]


def unresolved(config: Container) -> dict[str, Any]:
    """The config as plain values, with each `${...}` as it is written."""
    return cast(dict[str, Any], OmegaConf.to_container(config))


def own_keys(config: DictConfig) -> list[str]:
    """The top-level keys that the user's project has added."""
    return [str(key) for key in config if key not in KEYS]


def escaped(text: str) -> str:
    """`text` as a config value in which nothing is interpolated."""
    return text.replace("${", "\\${")


def resume_value(value: object) -> bool | str:
    """True or false in any spelling that OmegaConf knows. Anything else is a checkpoint's path."""
    try:
        return bool(OmegaConf.create({"resume": BooleanNode(value or False)}).resume)
    except OmegaConfBaseException:
        return str(value)


def checked(config: DictConfig) -> DictConfig:
    """`config` with our keys converted to their types, or an error that names the one that is wrong."""
    types = {each.name: str(each.type) for each in dataclasses.fields(Schema)}
    result = OmegaConf.structured(Schema)
    for key, value in unresolved(config).items():
        try:
            with open_dict(result):
                result[key] = [value] if key == "trackers" and isinstance(value, str) else value
        except OmegaConfBaseException:
            wanted = next((words for name, words in _IN_WORDS.items() if types[key].startswith(name)), "a mapping")
            raise ConfigurationError(f"{key} is {value!r}. Set it to {wanted}.") from None
    try:
        OmegaConf.to_container(result, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigurationError(f"{error.full_key}: {str(error).splitlines()[0]}. Give it a value.") from None
    result.resume = resume_value(result.resume)
    for key, choices in _CHOICES.items():
        if result[key] not in choices:
            raise unknown_choice(key, result[key], choices)
    require_positive(**{key: result[key] for key in _COUNTS})
    if result.seed < 0:
        raise ConfigurationError(f"seed is {result.seed}. Set it to 0 or more.")
    assert isinstance(result, DictConfig)
    return result


def unknown_key(key: str, config: DictConfig) -> ConfigurationError:
    """The error for a key that nothing reads, naming the nearest that exists."""
    keys = []
    for node, value in (dict.fromkeys(KEYS) | unresolved(config)).items():
        keys += [] if node in ("recipe", "predict", key) else [node]
        keys += [f"{node}.{name}" for name in value if name != "_target_"] if isinstance(value, dict) else []
    # Compared by last part too, so that `lr` finds `recipe.lr`.
    nearest = nearest_to(key, keys) or nearest_to(f"recipe.{key.rpartition('.')[2]}", keys, cutoff=0.72)
    hint = f"Did you mean {nearest!r}? " if nearest else ""
    return ConfigurationError(f"Unknown key {key!r}. {hint}Add --cfg job in its place to list the keys.")
