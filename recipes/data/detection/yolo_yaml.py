"""The data.yaml of the Ultralytics layout."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from ..errors import DataError, quoted
from ..files import VAL_NAMES
from ..source import MAX_CLASSES
from ..text import MB, read_text

MAX_YAML_BYTES = 1 * MB
YAML_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")


@dataclass(frozen=True)
class DataYaml:
    """`train` and `val` hold each path as written, with the place where it is written."""

    file: Path
    base: str
    train: list[tuple[str, str]]
    val: list[tuple[str, str]]
    names: list[str] | None
    count: int | None
    keypoints: bool


def read_data_yaml(path: Path) -> DataYaml:
    # Nodes and not values: they know their line, and a class called `no` or `007` stays text.
    keys = {key.lower(): node for key, node in _mapping(_compose(path), path).items() if not _is_null(node)}
    if "train" not in keys and (odd := next((key for key in keys if re.search("train|^val", key)), None)):
        raise DataError(f"{_at(keys[odd], path)}: there is {quoted(odd)} but no 'train'. Add 'train: images/train'.")
    val = next((keys[name] for name in VAL_NAMES if name in keys), None)
    names = _names(keys["names"], path) if "names" in keys else None
    return DataYaml(
        file=path,
        base=_text(keys["path"], path) if "path" in keys else "",
        train=_paths(keys.get("train"), path),
        val=_paths(val, path),
        names=names,
        count=_count(keys["nc"], names, path) if "nc" in keys else None,
        keypoints="kpt_shape" in keys,
    )


def _compose(path: Path) -> yaml.Node | None:
    # YAML forbids tabs and does not take a pasted no-break space for a space, but both can only mean one.
    text = read_text(path, MAX_YAML_BYTES).expandtabs(4).replace("\xa0", " ")
    try:
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = _fix_for(error, text)
        raise DataError(f"{path}{line}: this is not valid YAML ({error.problem}).{fix}") from None
    except (yaml.YAMLError, RecursionError):
        raise DataError(f"{path}: this is not valid YAML; it has control characters or endless nesting.") from None
    return documents[0] if len(documents) == 1 else None


def _fix_for(error: yaml.MarkedYAMLError, text: str) -> str:
    """Advice for the two usual mistakes, told apart by the construct in which the parser stopped."""
    if error.context_mark is None or error.problem_mark is None:
        return ""
    read = text[error.context_mark.index : error.problem_mark.index]
    if isinstance(error, yaml.scanner.ScannerError) and read.startswith('"') and "\\" in read[-2:]:
        return " Write Windows paths without double quotes."
    in_a_block = isinstance(error, yaml.parser.ParserError) and read and not read.startswith(("[", "{"))
    return " Indent the entries of a list alike, with spaces." if in_a_block else ""


def _count(node: yaml.Node, names: list[str] | None, path: Path) -> int:
    count = _text(node, path)
    where = _at(node, path)
    if not re.fullmatch(r"\d{1,6}(\.0*)?", count) or not 1 <= float(count) <= MAX_CLASSES:
        raise DataError(f"{where}: nc must be a whole number from 1 to {MAX_CLASSES:,}, not {quoted(count)}.")
    if names is not None and len(names) != float(count):
        raise DataError(f"{where}: nc is {count}, but there are {len(names)} names. Correct one of the two.")
    return int(float(count))


def _names(node: yaml.Node, path: Path) -> list[str] | None:
    if isinstance(node, yaml.SequenceNode):
        return [_text(item, path) for item in node.value] or None
    by_label = _mapping(node, path, example="names: [cat, dog]")
    labels = [str(label) for label in range(len(by_label))]
    if missing := [label for label in labels if label not in by_label]:
        raise DataError(f"{_at(node, path)}: names has no class {missing[0]}. Number them from 0, without gaps.")
    return [_text(by_label[label], path) for label in labels] or None


def _paths(node: yaml.Node | None, path: Path) -> list[tuple[str, str]]:
    if node is None:
        return []
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [(_text(item, path), _at(item, path)) for item in items]


def _mapping(node: yaml.Node | None, path: Path, example: str = "train: images/train") -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise DataError(f"{_at(node, path) if node else path}: expected entries such as '{example}'.")
    entries: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if (name := _text(key, path)) in entries:
            raise DataError(f"{_at(key, path)}: {quoted(name)} is given twice. Remove one.")
        entries[name] = value
    return entries


def _text(node: yaml.Node, path: Path) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise DataError(f"{_at(node, path)}: expected one name or path here, not a list or a mapping.")
    if not (text := str(node.value).strip()):
        raise DataError(f"{_at(node, path)}: a name or path is empty. Fill it in.")
    return text


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and (node.tag.endswith(":null") or node.value in ("", "None"))


def _at(node: yaml.Node, path: Path) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
