"""The installed `safetrain` command behaves as `python -m safetrain` does."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from safetrain.__main__ import main

ENTRY = re.search(r'^safetrain = "(.*):(.*)"', (Path(__file__).parents[2] / "pyproject.toml").read_text(), re.MULTILINE)


@pytest.fixture
def python(tmp_path):
    """With bin/safetrain as pip writes it."""
    (tmp_path / "bin").mkdir()
    text = f"import sys\nfrom {ENTRY[1]} import {ENTRY[2]}\nif __name__ == '__main__':\n    sys.exit({ENTRY[2]}())\n"
    (tmp_path / "bin/safetrain").write_text(text)
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 200}
    return lambda *arguments: subprocess.run([sys.executable, *arguments], **options)


@pytest.mark.parametrize("script", [["own/show.py", "--version"], ["-m", "own.show", "-h"]])
def test_a_script_sees_what_python_would_show_it(script, python, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/show.py").write_text("import sys\nprint(sys.argv, sys.path, __name__)\nexit(3)")
    stock = python(*script)
    for command in (["bin/safetrain"], ["-m", "safetrain"]):
        ours = python(*command, "run", *script)
        assert (ours.stdout, ours.returncode) == (stock.stdout, 3)


@pytest.mark.parametrize("arguments", ["--version", "--help", "inspect --help", "run --help", "report --help"])
def test_help_needs_no_torch(arguments, python):
    result = python("-X", "importtime", "bin/safetrain", *arguments.split())
    assert result.returncode == 0
    assert re.match(r"usage: safetrain |safetrain \d", result.stdout)
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_a_misspelt_command_is_named(capsys):
    assert main(["inspct", "runs"]) == 2
    assert "Did you mean 'inspect'?" in capsys.readouterr().err
