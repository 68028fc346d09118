"""The keys and types that a config may have."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import ConfigurationError, nearest_to, require_positive, unknown_choice

_CHOICES = {
    "mode": ("train", "predict", "benchmark"),
    "precision": ("fp16", "bf16", "fp32", "auto"),
    "policy": ("mend", "skip", "raise"),
}
_IN_WORDS = {"int": "a whole number", "bool": "true or false", "str": "text", "list": "a list such as [a,b]"}


@dataclass
class Schema:
    """conf/config.yaml explains these. The last three are checked against their `_target_`'s signature."""

    mode: str = "train"
    precision: str = "fp16"
    output_dir: str | None = None
    max_steps: int | None = None
    validate_every: int | None = None
    checkpoint_every: int | None = None
    keep_checkpoints: int = 3
    seed: int = 0
    resume: bool = False
    hazard: bool = False
    policy: str = "mend"
    save_incidents: int = 0
    rollback: bool = False
    trackers: list[str] = field(default_factory=list)
    compile: bool = False
    channels_last: bool = False
    device: str | None = None
    recipe: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    predict: dict[str, Any] | None = None


def checked(config: DictConfig) -> DictConfig:
    types = {each.name: str(each.type) for each in dataclasses.fields(Schema)}
    result = OmegaConf.structured(Schema)
    for key, value in dict(OmegaConf.to_container(config) or {}).items():  # type: ignore[arg-type]
        if key not in types:
            raise unknown_key(str(key), config)
        try:
            result[key] = [value] if key == "trackers" and isinstance(value, str) else value
        except OmegaConfBaseException:
            wanted = next((words for name, words in _IN_WORDS.items() if types[key].startswith(name)), "a mapping")
            raise ConfigurationError(f"{key} is {value!r}. Set it to {wanted}.") from None
    try:
        OmegaConf.to_container(result, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigurationError(f"{error.full_key}: {str(error).splitlines()[0]}. Give it a value.") from None
    for key, choices in _CHOICES.items():
        if result[key] not in choices:
            raise unknown_choice(key, result[key], choices)
    require_positive(**{key: result[key] for key in ("max_steps", "validate_every", "checkpoint_every")})
    if result.seed < 0:
        raise ConfigurationError(f"seed is {result.seed}. Set it to 0 or more.")
    assert isinstance(result, DictConfig)
    return result


def unknown_key(key: str, config: DictConfig) -> ConfigurationError:
    keys = [each.name for each in dataclasses.fields(Schema) if each.name not in ("recipe", "predict")]
    for node in ("recipe", "data", "predict"):
        if isinstance(config.get(node), DictConfig):
            keys += [f"{node}.{name}" for name in config[node] if name != "_target_"]
    # Compared by last part too, so that `lr` finds `recipe.lr`.
    nearest = nearest_to(key, keys) or nearest_to(f"recipe.{key.rpartition('.')[2]}", keys, cutoff=0.72)
    hint = f"Did you mean {nearest!r}? " if nearest else ""
    return ConfigurationError(f"Unknown key {key!r}. {hint}Add --cfg job in its place to list the keys.")
