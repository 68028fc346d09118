"""Composes a checked config with Hydra, and turns Hydra's errors into short ones."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import ConfigurationError, missing_folder, unknown_choice
from .schema import checked, unknown_key

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, and beside it in a checkout.
_BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_GROUPS = ("recipe", "data")
_PATH_KEYS = ("output_dir", "data.root", "predict.inputs")
_HYDRA_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir")


class Configs:
    def __init__(self, config_dir: Path | None) -> None:
        if config_dir is not None and not config_dir.is_dir():
            raise missing_folder("--config-dir", config_dir)
        self._extra = [] if config_dir is None else [config_dir.resolve()]
        self.primary = _BUILT_IN / "config.yaml"

    def choices(self, group: str) -> dict[str, Path]:
        files = (file for folder in (*self._extra, _BUILT_IN) for file in (folder / group).glob("*.yaml"))
        return dict(sorted({file.stem: file for file in files}.items()))

    def recipes(self) -> dict[str, str]:
        """Each recipe with the comment that opens its file."""

        def about(file: Path) -> str:
            lines = file.read_text(encoding="utf-8-sig").splitlines()
            return next((line[1:].strip() for line in lines[:3] if line.startswith("#") and "@package" not in line), "")

        return {name: about(file) for name, file in self.choices("recipe").items()}

    def compose(self, arguments: Sequence[str]) -> DictConfig:
        overrides = [_parse(argument) for argument in arguments]
        if swept := next((override for override in overrides if override.is_sweep_override()), None):
            raise ConfigurationError(f"{swept.input_line} lists several values. Add --multirun to run them all.")
        groups = {each.key_or_group: str(each.value()) for each in overrides if each.key_or_group in _GROUPS}
        values = [each for each in overrides if each.key_or_group not in _GROUPS]
        for group, name in groups.items():
            if name not in self.choices(group):
                raise unknown_choice(group, name, self.choices(group))
        config = self._saved(groups, {each.key_or_group: each.value() for each in values}) or self._fresh(groups)
        for override in values:
            _apply(config, override)
        return checked(config)

    def _fresh(self, groups: dict[str, str]) -> DictConfig:
        if "recipe" not in groups:
            raise ConfigurationError(f"No recipe. Add +recipe=NAME, with one of: {', '.join(self.choices('recipe'))}.")
        config = self._with_hydra(groups)
        if not isinstance(config.get("recipe"), DictConfig) or "_target_" not in config.recipe:
            raise ConfigurationError(
                f"{self.choices('recipe')[groups['recipe']]} sets no recipe._target_. Start the file with "
                "'# @package _global_', and name the function that builds your Trainer."
            )
        return config

    def _with_hydra(self, groups: dict[str, str]) -> DictConfig:
        overrides = [f"{'+' * (group == 'recipe')}{group}={name}" for group, name in groups.items()]
        overrides += [f"hydra.searchpath=[{_quoted(f'file://{folder}')}]" for folder in self._extra]
        try:
            with hydra.initialize_config_dir(str(_BUILT_IN), version_base="1.3"):
                config = hydra.compose("config", overrides)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise ConfigurationError(f"The config files do not compose. Correct this:\n{error}") from None
        OmegaConf.set_struct(config, False)
        return config

    def _saved(self, groups: dict[str, str], values: dict[str, object]) -> DictConfig | None:
        """A run's own settings, when it is resumed or predicts."""
        predicting = values.get("mode") == "predict"
        if not predicting and values.get("resume") is not True:
            return None
        if not values.get("output_dir"):
            raise ConfigurationError(
                f"{'mode=predict' if predicting else 'resume=true'} needs a run. Add output_dir=RUN."
            )
        folder = Path(str(values["output_dir"]).replace("\\${", "${")).expanduser()
        if predicting and not folder.is_dir():
            raise missing_folder("output_dir", folder)
        if not (folder / "config.yaml").is_file():
            return None
        try:
            saved = OmegaConf.load(folder / "config.yaml")
            target = saved.recipe._target_
        except (OmegaConfBaseException, yaml.YAMLError, UnicodeError):
            raise ConfigurationError(f"{folder}/config.yaml is no run's config. Choose another output_dir.") from None
        if "recipe" in groups and self._fresh(groups).recipe._target_ != target:
            raise ConfigurationError(f"{folder} is a run of {target}. Leave out +recipe, or choose another output_dir.")
        if "data" in groups and (data := self._with_hydra({"data": groups["data"]}).data) is not None:
            is_same_source = saved.data is not None and saved.data.get("_target_") == data.get("_target_")
            saved.data = saved.data if is_same_source else data
        saved.resume = False
        assert isinstance(saved, DictConfig)
        return saved


def sweep(arguments: Sequence[str]) -> list[list[str]]:
    """Each combination of the overrides' values."""
    choices = []
    for argument in arguments:
        override = _parse(argument, sweeping=True)
        if not override.is_sweep_override():
            choices.append([argument])
        elif override.is_discrete_sweep():
            choices.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
        else:
            raise ConfigurationError(f"{argument} has no end of values. List them, as in seed=0,1,2 or seed=range(3).")
    return [list(combination) for combination in itertools.product(*choices)]


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parse(argument: str, *, sweeping: bool = False) -> Override:
    key, equals, value = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise ConfigurationError(f"{argument!r} is no setting. Write KEY=VALUE, or +recipe={argument} for a recipe.")
    key = "output_dir" if key in _HYDRA_FOLDERS else key
    # Hydra's grammar refuses much that paths hold: brackets, commas, letters outside ASCII.
    is_bare = value != "null" and not value.startswith(("'", '"')) and not (sweeping and "," in value)
    if key.lstrip("+") in _PATH_KEYS and is_bare:
        value = _quoted(os.path.expanduser(value))
    try:
        return OverridesParser.create().parse_overrides([f"{key}{equals}{value}"])[0]
    except HydraException as error:
        reason = str(error).splitlines()[0]
        raise ConfigurationError(f"Cannot read {argument!r}: {reason}. Put quotes around the value.") from None


def _apply(config: DictConfig, override: Override) -> None:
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
