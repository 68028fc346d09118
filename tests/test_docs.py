"""The code in the README, the docs, the docstrings and examples/ runs."""

import doctest
import importlib
import os
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import safetrain
from safetrain.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    assert runpy.run_path("page.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_own_trainer_of_the_command_lines_page_runs(tmp_path):
    page = ROOT / "docs/command-line.md"
    (tmp_path / "my_project.py").write_text(blocks(page, "python")[0])
    (tmp_path / "conf/recipe").mkdir(parents=True)
    (tmp_path / "conf/recipe/regressor.yaml").write_text(blocks(page, "yaml")[0])
    assert main(shlex.split(blocks(page, "sh")[1])[1:]) == 0


def test_the_readme_shows_what_its_commands_print(tmp_path):
    (console,) = blocks(ROOT / "README.md", "console")
    before, after = console.split("$ ")[1:]
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    for example in before, after:
        command, shown = example.split("\n", 1)
        arguments = command.replace("safetrain run", "python -m safetrain run").split()[1:]
        printed = subprocess.check_output(
            [sys.executable, *arguments], stderr=subprocess.STDOUT, text=True, env=environment, timeout=120
        )
        assert doctest.OutputChecker().check_output(f"...{shown.rstrip()}...", printed, doctest.ELLIPSIS), printed


def test_the_example_of_a_guard_cures_its_fault():
    guard = runpy.run_path(str(ROOT / "examples/own_loop.py"))["guard"]
    assert [(each.step, each.kind, each.action) for each in guard.incidents] == [(13, "singular_gradient", "replaced")]


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(safetrain.__path__, "safetrain.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
