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

from ..errors import ConfigurationError, TrainingHalted, unknown_choice
from .composing import Configs, sweep


def main(argv: Sequence[str] | None = None) -> int:
    """Run `python -m safetrain` with these arguments, and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m safetrain", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-c", "--cfg", choices=["job"])
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    try:
        with _logging_to_stderr():
            if unknown:
                raise unknown_choice("flag", unknown[0], ["--help", "--multirun", "--config-dir", "--cfg"])
            return _run(arguments)
    except ConfigurationError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(arguments: argparse.Namespace) -> int:
    configs = Configs(arguments.config_dir)
    if arguments.help:
        print(_help(configs))
        return 0
    jobs = sweep(arguments.overrides) if arguments.multirun else [arguments.overrides]
    # All are composed first, so that a typo in the last job does not wait for the others.
    composed = [configs.compose(overrides) for overrides in jobs]
    if arguments.cfg:
        print("---\n".join(map(OmegaConf.to_yaml, composed)), end="")
        return 0
    from .jobs import assign_folders, run_job  # Importing torch takes seconds, which help and typos are spared.

    status = 0
    for number, config in enumerate(assign_folders(composed, multirun=arguments.multirun)):
        if arguments.multirun:
            logging.getLogger("safetrain").info("Job %d of %d: %s", number + 1, len(jobs), " ".join(jobs[number]))
        try:
            run_job(config)
        except TrainingHalted:  # Its incident has been logged.
            status = 1
    return status


def _help(configs: Configs) -> str:
    recipes = "\n".join(f"  {name:22}{about}" for name, about in configs.recipes().items())
    keys = re.findall(r"^(\w+): (.*?)  # (.*)$", configs.primary.read_text(encoding="utf-8"), re.MULTILINE)
    options = "\n".join(f"  {f'{key}={default}':22}{about}" for key, default, about in keys)
    return f"""usage: python -m safetrain +recipe=NAME [KEY=VALUE ...]

recipes:
{recipes}

options:
{options}
  data=NAME             {", ".join(configs.choices("data"))}
  data.root=PATH        where the data's files are
  recipe.KEY=VALUE      the recipe's own settings, which --cfg job lists

flags:
  -m, --multirun        run every combination, as in: -m +recipe=yolo seed=0,1 precision=fp16,fp32
  --config-dir DIR      also look for recipe/NAME.yaml and data/NAME.yaml in DIR
  --cfg job             print the settings and stop"""


class _CurrentStderr(logging.Handler):
    # Looked up for each record, since the progress bar replaces it while it is drawn.
    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"{self.format(record)}\n")


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("safetrain"), _CurrentStderr()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
