"""The command line. It imports torch no sooner than the script does, which may first set variables that torch reads."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import time
import types
from collections.abc import Sequence
from pathlib import Path

from ..settings import POLICIES, Settings
from .finding import ScriptProtection


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="safetrain run",
        description="Run a training script as it is, keep bad updates from its weights, and explain them.",
        allow_abbrev=False,
    )
    parser.add_argument("--output-dir", help="where incidents.jsonl goes; by default a new folder in safetrain-runs/")
    parser.add_argument("--policy", choices=POLICIES, default=Settings.policy, help="what to do at a fault")
    parser.add_argument(
        "--max-skips", type=_positive, default=Settings.max_skips, metavar="N", help="halt at N skips in a row"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="all ARGS are its own")
    argv = list(sys.argv[1:] if argv is None else argv)
    flags = parser.parse_args(argv)
    if not (command := flags.command[flags.command[:1] == ["--"] :]):
        parser.error("name the script to run, as in: safetrain run train.py --lr 0.1")
    if not flags.is_module and not os.path.isfile(command[0]):
        parser.error(f"there is no file {command[0]!r}. Give the script's path, or -m and a module's name.")
    output_dir = flags.output_dir and os.path.abspath(flags.output_dir)
    finder = ScriptProtection(
        Settings(policy=flags.policy, max_skips=flags.max_skips, output_dir=output_dir or None),
        own_folder=Path("safetrain-runs", f"{Path(command[0]).stem}-{time.strftime('%Y%m%d-%H%M%S')}").absolute(),
        relaunch=[sys.executable, "-m", "safetrain.run", *argv[: len(argv) - len(command)]],
    )
    finder.install()
    sys.argv = command
    try:
        _run_module(command[0]) if flags.is_module else _run_file(command[0])
    except Exception as error:
        sys.excepthook(type(error), error.with_traceback(_from_the_script(error)), error.__traceback__)
        finder.end(error)
        sys.exit(1)
    except BaseException as error:
        finder.end(None if isinstance(error, SystemExit) and not error.code else error)
        raise
    finder.end(None)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _run_file(script: str) -> None:
    """As `python script` does. runpy would take `__main__` away again, which pickles and exit handlers need."""
    path = os.path.abspath(script)
    module = types.ModuleType("__main__")
    module.__file__ = path
    sys.path[: not getattr(sys.flags, "safe_path", False)] = [os.path.dirname(os.path.realpath(script))]
    sys.modules["__main__"] = module
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _run_module(name: str) -> None:
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _from_the_script(error: Exception) -> types.TracebackType | None:
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return traceback


if __name__ == "__main__":
    main()
