"""From a command line to one checked config: composed afresh, or the saved one of a run."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import ConfigurationError, missing_folder, nearest_to
from . import overrides
from .config_files import OUR_GROUPS, ConfigFiles, with_shared_keys
from .schema import KEYS, checked, escaped, own_keys, resume_value, unknown_key
from .targets import declares

logger = logging.getLogger("safetrain")

# An unused key of a config file that is this like one of ours is taken for a typo.
_TYPO_LIKENESS = 0.8


def compose(files: ConfigFiles, arguments: Sequence[str]) -> DictConfig:
    """The config of the one job that `arguments` describe."""
    parsed = [overrides.parse(argument) for argument in arguments]
    swept = next((override for override in parsed if override.is_sweep_override()), None)
    if swept is not None:
        raise ConfigurationError(f"{swept.input_line} lists several values. Add --multirun to run them all.")
    choices = [each for each in parsed if files.is_choice(each)]
    values = [each for each in parsed if each not in choices]
    config = files.compose(choices)
    asked = {each.key_or_group: each.value() for each in values}
    folder = _output_dir(config, asked)
    source = resume_value(asked.get("resume"))
    run = _run_with_settings(asked.get("mode"), source, folder)
    if run is not None:
        config = _saved(files, run, config, choices)
        # These describe this command, and not the run.
        config.merge_with({"mode": "train", "resume": False, "output_dir": folder and escaped(str(folder))})
        values = [each for each in values if each.key_or_group != "output_dir"]
    elif _target_of(config) is None and isinstance(source, str):
        raise ConfigurationError(
            f"resume: no config.yaml goes with {source}. Name a run folder or one of its checkpoints, or add the "
            "run's +recipe=NAME and settings."
        )
    elif _target_of(config) is None:
        raise _no_recipe(files, choices)
    from_files = own_keys(config)
    for override in values:
        overrides.apply(config, override)
    _check_use(config, from_files)
    return checked(config)


def _no_recipe(files: ConfigFiles, choices: list[Override]) -> ConfigurationError:
    recipes = files.choices("recipe")
    chosen = next((recipes.get(str(each.value())) for each in choices if each.key_or_group == "recipe"), None)
    if chosen is None:
        return ConfigurationError(f"No recipe. Add +recipe=NAME, with one of: {', '.join(recipes)}.")
    return ConfigurationError(
        f"{chosen} sets no recipe._target_. Start the file with '# @package _global_', and name the function "
        "that builds your Trainer."
    )


def _saved(files: ConfigFiles, run: Path, fresh: DictConfig, choices: list[Override]) -> DictConfig:
    """The run's own settings, with the groups that this command line chooses anew."""
    try:
        loaded = OmegaConf.load(run / "config.yaml")
    except (OmegaConfBaseException, yaml.YAMLError, UnicodeError, OSError) as error:
        raise ConfigurationError(f"{run}/config.yaml cannot be read. Correct it, as UTF-8: {error}") from None
    target = _target_of(loaded) if isinstance(loaded, DictConfig) else None
    if not isinstance(loaded, DictConfig) or target is None:
        raise ConfigurationError(f"{run}/config.yaml is no run's config. Choose another output_dir.")
    if _target_of(fresh) not in (None, target):
        raise ConfigurationError(f"{run} is a run of {target}. Leave out +recipe, or name another run.")
    saved = with_shared_keys(loaded)
    for choice in choices:
        _choose_anew(files, saved, fresh, choice, choices)
    logger.info("Using the settings in %s.", run / "config.yaml")
    return saved


def _choose_anew(
    files: ConfigFiles, saved: DictConfig, fresh: DictConfig, choice: Override, choices: list[Override]
) -> None:
    key = choice.package or choice.key_or_group.replace("/", ".")
    if key == "recipe" or (key == "data" and _target_of(saved, "data") == _target_of(fresh, "data")):
        return  # Naming the same one again must not lose what was set in it, such as data.root.
    node = OmegaConf.select(fresh, key, default=None)
    if node is not None or key in OUR_GROUPS:
        OmegaConf.update(saved, key, node, merge=False)
    elif choice.is_delete():
        saved.pop(key, None)
    else:  # Its file sets keys elsewhere, as with `# @package _global_`.
        without = files.compose([each for each in choices if each is not choice])
        saved.merge_with(_changes(OmegaConf.to_container(without), OmegaConf.to_container(fresh)))


def _changes(old: Any, new: Any) -> Any:
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return {key: _changes(old.get(key), value) for key, value in new.items() if key not in old or old[key] != value}


def _target_of(config: DictConfig, node: str = "recipe") -> str | None:
    target: str | None = OmegaConf.select(config, f"{node}._target_", default=None, throw_on_resolution_failure=False)
    return target


def _output_dir(fresh: DictConfig, asked: dict[str, Any]) -> Path | None:
    """The job's folder as far as it is known before any saved settings are. It may refer to other keys."""
    trial = fresh.copy()
    for key, value in asked.items():
        with contextlib.suppress(OmegaConfBaseException, ValueError):  # Applying it for real will say what is wrong.
            OmegaConf.update(trial, key, value)
    folder = OmegaConf.select(trial, "output_dir", throw_on_resolution_failure=False) or asked.get("output_dir")
    return Path(str(folder)).expanduser() if folder else None


def _run_with_settings(mode: object, resume: bool | str, folder: Path | None) -> Path | None:
    """The run folder whose config.yaml this job starts from."""
    if folder is None and (mode == "predict" or resume is True):
        raise ConfigurationError(
            f"{'mode=predict' if mode == 'predict' else 'resume=true'} needs a run. Add output_dir=RUN."
        )
    if folder is not None and mode == "predict" and not folder.is_dir():
        raise missing_folder("output_dir", folder)
    if isinstance(resume, str):
        source = Path(resume.replace("\\${", "${")).expanduser()
        if not source.exists():
            raise missing_folder("resume", source)
        inside = Path(os.path.abspath(source))
        folder = next((each.parent for each in (inside, inside.parent) if each.name == "checkpoints"), source)
        folder = source if (source / "config.yaml").is_file() else folder
    elif not resume and mode not in ("predict", "benchmark"):
        return None
    return folder if folder is not None and (folder / "config.yaml").is_file() else None


def _check_use(config: DictConfig, from_files: list[str]) -> None:
    """A key of the project's own must reach its code: through `${key}`, or as an argument of that name."""
    text = repr(OmegaConf.to_container(config))
    nodes = {name: config[name] for name in ("recipe", "predict") if isinstance(config.get(name), DictConfig)}
    for key in own_keys(config):
        is_interpolated = re.search(rf"\$\{{(?:[\w.]+:[^}}]*?)?\s*\.*{re.escape(key)}\b", text)
        if is_interpolated or any(key not in node and declares(name, node, key) for name, node in nodes.items()):
            continue
        is_node = OmegaConf.is_dict(OmegaConf.select(config, key, throw_on_resolution_failure=False))
        is_typo = nearest_to(key, KEYS, cutoff=_TYPO_LIKENESS) or key in (config.get("recipe") or ())
        if key not in from_files or (is_typo and not is_node):
            raise unknown_key(key, config)
        logger.warning("The key %r is not used. Refer to it as ${%s}, or give the recipe that argument.", key, key)
