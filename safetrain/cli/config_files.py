"""The YAML files of safetrain and of the user's project, and their composition by Hydra."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import ConfigurationError, missing_folder, unknown_choice
from .overrides import quoted
from .schema import KEYS, unresolved

logger = logging.getLogger("safetrain")

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, and beside it in a checkout.
_BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
SHARED_KEYS = _BUILT_IN / "config.yaml"
# In this order, since a recipe overrides the choice of data, and Hydra overrides only what came before.
OUR_GROUPS = ("data", "recipe")
_PRIMARY = "safetrain_primary"


class ConfigFiles:
    """Finds the config files in their folders, and composes them with the primary config."""

    def __init__(self, config_dir: Path | None, config_name: str | None = None) -> None:
        if config_dir is None and config_name is not None:
            if not Path(config_name).is_file():
                raise ConfigurationError(f"--config-name {config_name} needs its folder. Add --config-dir DIR.")
            config_dir = Path(config_name).parent
            config_name = Path(config_name).name
        if config_dir is not None and not config_dir.is_dir():
            raise missing_folder("--config-dir", config_dir)
        own = [] if config_dir is None else [config_dir.resolve()]
        # As in Hydra, the primary config's folder is searched first.
        self._folders = [_BUILT_IN, *own] if config_name is None else [*own, _BUILT_IN]
        self.primary = self._folders[0] / f"{(config_name or 'config').removesuffix('.yaml')}.yaml"
        if not self.primary.is_file():
            names = [file.stem for file in sorted(self._folders[0].glob("*.yaml"))]
            raise unknown_choice(f"config in {config_dir}:", config_name, names or ["(it has no .yaml file)"])

    def choices(self, group: str) -> dict[str, Path]:
        """A group's files by name. One in a subfolder is named as in `vision/small`."""
        found = {
            file.relative_to(folder / group).with_suffix("").as_posix(): file
            for folder in reversed(self._folders)
            for file in (folder / group).rglob("*.yaml")
        }
        return dict(sorted(found.items()))

    def own_groups(self) -> list[str]:
        """The project's groups besides `data` and `recipe`."""
        names = {file.parent.name for folder in self._folders for file in folder.glob("*/*.yaml")}
        return sorted(names - {*OUR_GROUPS, "hydra"})

    def is_choice(self, override: Override) -> bool:
        """Whether the override picks a file of a group, and does not set a value."""
        group = override.key_or_group
        value = override.value()
        if group in OUR_GROUPS:
            return True
        choices = {} if "." in group or isinstance(value, dict) else self.choices(group)
        return str(value) in choices if group in KEYS else bool(choices)

    def compose(self, choices: Sequence[Override]) -> DictConfig:
        """The primary config with these choices, over the keys that every recipe shares."""
        for choice in choices:
            known = self.choices(choice.key_or_group)
            names = choice.value() if isinstance(choice.value(), list) else [choice.value()]
            for name in names:  # type: ignore[union-attr]
                if name is not None and str(name) not in known:
                    raise unknown_choice(choice.key_or_group, name, known)
        try:
            primary, data = self._primary_with_our_groups()
            ConfigStore.instance().store(_PRIMARY, primary)
            lines = {"data": f"data={data}"} if data else {}
            lines |= {each.get_key_element().lstrip("+~"): _line(each) for each in choices}
            search_path = ",".join(quoted(f"file://{folder}") for folder in self._folders[1:])
            with hydra.initialize_config_dir(str(self._folders[0]), version_base="1.3"):
                return with_shared_keys(hydra.compose(_PRIMARY, [*lines.values(), f"hydra.searchpath=[{search_path}]"]))
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
            cause = str(error).replace(_PRIMARY, self.primary.stem)
            raise ConfigurationError(f"The config files do not compose. Correct this:\n{cause}") from None

    def _primary_with_our_groups(self) -> tuple[dict[str, Any], str | None]:
        """The primary config with a place for `data` and `recipe` in its defaults, and the data that it chose."""
        primary = _load(self.primary)
        if {"run", "sweep"} & set(primary.get("hydra") or ()):
            logger.warning("hydra.run and hydra.sweep in %s are not used. Set output_dir there.", self.primary.name)
        defaults = [entry for entry in primary.get("defaults") or [] if self._included(entry) != SHARED_KEYS]
        # Given as an override, since the recipe's own choice of data would win over an entry of the list.
        data: dict[str, str] = next((entry for entry in defaults if _group_of(entry) == "data"), {})
        defaults = [entry for entry in defaults if entry is not data]
        places = [{group: None} for group in OUR_GROUPS if not self._names(group, defaults)]
        first = int(defaults[:1] == ["_self_"])  # A file that puts itself first wants every group to win over it.
        primary["defaults"] = [
            *defaults[:first],
            *places,
            *defaults[first:],
            *([] if "_self_" in defaults else ["_self_"]),
        ]
        return primary, next(iter(data.values()), None)

    def _included(self, entry: Any) -> Path | None:
        files = (folder / f"{str(entry).removesuffix('.yaml').lstrip('/')}.yaml" for folder in self._folders)
        return next((file for file in files if file.is_file()), None) if isinstance(entry, str) else None

    def _names(self, group: str, defaults: list[Any], seen: tuple[Path, ...] = ()) -> bool:
        files = (file for file in map(self._included, defaults) if file and file not in seen)
        return group in map(_group_of, defaults) or any(
            self._names(group, _load(file).get("defaults") or [], (*seen, file)) for file in files
        )


def with_shared_keys(config: DictConfig) -> DictConfig:
    """`config` with each key that it lacks at its default."""
    shared = _load(SHARED_KEYS)
    del shared["defaults"]
    return OmegaConf.create(shared | unresolved(config))


def _load(file: Path) -> dict[str, Any]:
    content: Any = OmegaConf.to_container(OmegaConf.load(file))
    if not isinstance(content, dict) or not isinstance(content.get("defaults") or [], list):
        raise ConfigurationError(f"{file} is no config. Write it as 'key: value' lines, with a list under 'defaults'.")
    return content


def _group_of(entry: Any) -> str | None:
    return str(next(iter(entry), "")).removeprefix("optional ").lstrip("/") if isinstance(entry, dict) else None


def _line(choice: Override) -> str:
    """The choice as Hydra wants it. Our groups are in every defaults list, so a plus makes no difference."""
    is_ours = choice.key_or_group in OUR_GROUPS and choice.package is None
    if is_ours and (choice.is_delete() or choice.value() is None):
        return f"~{choice.key_or_group}"
    return str(choice.input_line).lstrip("+" * is_ours)
