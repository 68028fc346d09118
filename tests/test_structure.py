"""Rules of the source that import-linter cannot see. It checks the layers and the circles."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = [path for folder in ("safetrain", "recipes") for path in sorted((ROOT / folder).rglob("*.py"))]
NAMED_TUPLES_OWN = ("_fields", "_replace", "_asdict")
COLLECTIVES = {"all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "gather", "reduce", "scatter"}


def package_of(path):
    return "/".join(path.relative_to(ROOT).parts[:2])


def is_private(name):
    return name.startswith("_") and not name.endswith("_") and name not in NAMED_TUPLES_OWN


def is_own(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr


def used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_own(node):
            yield node.lineno, node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (
                (node.lineno, name) for name in [*(node.module or "").split("."), *(a.name for a in node.names)]
            )


def trespasses(sources):
    """Uses of a private name that only other packages define. `sources` maps (package, file) to a tree."""
    owners = defaultdict(set)
    for (package, file), tree in sources.items():
        for name in filter(is_private, [Path(file).stem, *defined_in(tree)]):
            owners[name].add(package)
    return [
        f"{file}:{line} uses {name} of {sorted(owners[name])}"
        for (package, file), tree in sources.items()
        for line, name in used_in(tree)
        if owners.get(name) and package not in owners[name] and "_private" not in file
    ]


@pytest.fixture(scope="module")
def sources():
    return {(package_of(path), str(path.relative_to(ROOT))): ast.parse(path.read_text("utf-8")) for path in FILES}


def test_no_package_touches_anothers_private_names(sources):
    assert trespasses(sources) == []


@pytest.mark.parametrize("use", ["guard._engine.log", "guard._engine = None", "from ..guard import _engine"])
def test_a_trespass_is_noticed(use):
    owner = ast.parse("class Guard:\n    def __init__(self):\n        self._engine = 1")
    assert len(trespasses({("guard", "a.py"): owner, ("trainer", "b.py"): ast.parse(use)})) == 1
    assert trespasses({("guard", "a.py"): owner, ("guard", "b.py"): ast.parse(use)}) == []


def test_collectives_are_made_only_in_parallel(sources):
    found = [
        f"{file}:{node.lineno}"
        for (package, file), tree in sources.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value) in ("dist", "torch.distributed")
        and any(node.attr.startswith(name) for name in COLLECTIVES)
        and package != "safetrain/parallel"
    ]
    assert found == []


def hard_to_read(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield node.lineno, "write one assignment a line"
        elif isinstance(node, ast.IfExp):
            if any(isinstance(part, ast.IfExp) for part in (node.test, node.body, node.orelse)):
                yield node.lineno, "write if and elif in place of stacked conditional expressions"
        elif isinstance(node, ast.ClassDef) and (ast.get_docstring(node) or "").startswith("Owns"):
            yield node.lineno, "say what the class is for"


def test_the_source_is_not_packed(sources):
    found = [f"{file}:{line}: {fix}" for (_, file), tree in sources.items() for line, fix in hard_to_read(tree)]
    assert found == []


@pytest.mark.parametrize("code", ["a, b = 1, 2", "a = 1 if b else 2 if c else 3", 'class A:\n    """Owns it."""'])
def test_packed_source_is_noticed(code):
    assert len(list(hard_to_read(ast.parse(code)))) == 1


def test_no_class_name_is_used_twice(sources):
    files = defaultdict(list)
    for (_, file), tree in sources.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(file)
    assert {name: each for name, each in files.items() if len(each) > 1} == {}


def test_the_wheel_gets_every_package():
    """A checkout and an editable install both hide a package that pyproject.toml does not list."""
    listed = re.findall(r'^    "([\w.]+)",$', (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE)
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in FILES}
    assert {re.sub("^recipes", "safetrain_recipes", folder) for folder in folders} - set(listed) == set()
