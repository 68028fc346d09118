"""The command line's arguments, help and exit status."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from omegaconf import OmegaConf

from ..errors import ConfigurationError, unknown_choice
from .composing import compose
from .config_files import SHARED_KEYS, ConfigFiles
from .overrides import sweep


def main(argv: Sequence[str] | None = None) -> int:
    """Run a recipe with these arguments, and return its exit status."""
    parser = argparse.ArgumentParser(prog="safetrain", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", type=Path)
    parser.add_argument("-cn", "--config-name")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    try:
        with _logging_to_stderr():
            first = arguments.overrides[0] if arguments.overrides else ""
            if first.isalpha():
                raise unknown_choice("command", first, ["run", "inspect", "report", "+recipe=NAME"])
            if first.endswith(".py") and "=" not in first:
                raise ConfigurationError(f"{first!r} is a script. Start it with `safetrain run SCRIPT [ARGS ...]`.")
            if unknown:
                flags = ["--help", "--version", "--multirun", "--config-dir", "--config-name", "--cfg", "--resolve"]
                raise unknown_choice("flag", unknown[0], flags)
            return _run(arguments)
    except ConfigurationError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(arguments: argparse.Namespace) -> int:
    files = ConfigFiles(arguments.config_dir, arguments.config_name)
    if arguments.help:
        print(_help(files))
        return 0
    jobs = sweep(arguments.overrides) if arguments.multirun else [arguments.overrides]
    # All are composed first, so that a typo in the last job does not wait for the others.
    composed = [compose(files, overrides) for overrides in jobs]
    if arguments.cfg:
        print("---\n".join(OmegaConf.to_yaml(each, resolve=arguments.resolve) for each in composed), end="")
        return 0
    from .jobs import run_job, run_jobs

    return run_jobs(composed, jobs) if arguments.multirun else run_job(composed[0])


def _help(files: ConfigFiles) -> str:
    def about(file: Path) -> str:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
        return next((line[1:].strip() for line in lines[:3] if line.startswith("#") and "@package" not in line), "")

    recipes = "\n".join(f"  {name:22}{about(file)}" for name, file in files.choices("recipe").items())
    choices = {f"{group}=NAME": ", ".join(files.choices(group)) for group in ("data", *files.own_groups())}
    groups = "\n".join(f"  {usage:22}{names}" for usage, names in choices.items())
    keys = re.findall(r"^(\w+): (.*?)  # (.*)$", SHARED_KEYS.read_text(encoding="utf-8"), re.MULTILINE)
    options = "\n".join(f"  {f'{key}={default}':22}{meaning}" for key, default, meaning in keys)
    return f"""usage: safetrain run SCRIPT [ARGS ...]          protect a training script as it is
       safetrain inspect PATH [PATH ...]        find what is wrong in saved checkpoints
       safetrain report RUN_DIR                 write a run's report.html
       safetrain +recipe=NAME [KEY=VALUE ...]   train a recipe, with the options below
       safetrain --version

run, inspect and report each have a --help of their own. `python -m safetrain` is the same as `safetrain`.

recipes:
{recipes}

options:
{options}
{groups}
  data.root=PATH        where the data's files are
  recipe.KEY=VALUE      the recipe's own settings, which --cfg job lists

flags:
  -m, --multirun        run every combination, as in: -m +recipe=yolo seed=0,1 precision=fp16,fp32
  --config-dir DIR      also look in DIR for recipe/NAME.yaml, data/NAME.yaml and groups of your own
  --config-name NAME    start from DIR/NAME.yaml
  --cfg job             print the settings and stop; --resolve fills in their ${{...}}"""


class _CurrentStderr(logging.Handler):
    # Looked up for each record, since the progress bar replaces it while it is drawn.
    def emit(self, record: logging.LogRecord) -> None:
        logging.StreamHandler(sys.stderr).emit(record)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("safetrain")
    handler = _CurrentStderr()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
