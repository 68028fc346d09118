"""Where a healthy step's Python is: function calls and bytecode instructions, by what they are for."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

import safetrain

from . import contestants
from .processes import result_of
from .tables import Row, Setup, Table
from .workloads import Build, mlp, policy

_STEPS = 32
_PAST_THE_EARLY_AUDITS = 230
_PACKAGE = f"{Path(safetrain.__file__).parent}/"
_REST = "The order of the stages, and counting"
_TORCH = "torch, the model and the standard library"
_PURPOSES = {
    "Hooks into the script": ("hosts/",),
    "Recording its ops": ("replay/tape", "replay/recording", "replay/op_kinds", "replay/script_lines", "state/user"),
    "Noting what to put back, and what has changed": ("state/", "update/state_checks"),
    "Reading the loss and norms": ("replay/stats", "replay/trained_models", "session/recorded/reading"),
    "Running the pass": ("replay/", "precision/", "parallel/"),
    "Monitors, and deciding": ("monitors/", "audits/", "recovery/"),
    "The update": ("update/", "optimizer_families"),
    "torch's private APIs": ("torch_private/",),
}
"""The first that matches a file of the package counts."""


@functools.cache
def _purpose_of(file: str) -> str:
    if not file.startswith(_PACKAGE):
        return _TORCH
    return next((name for name, starts in _PURPOSES.items() if file.removeprefix(_PACKAGE).startswith(starts)), _REST)


def _counted(contestant: contestants.Contestant, build: Build) -> dict[str, str]:
    torch.set_num_threads(1)  # Nothing is timed, and other threads would only wait.
    work = build(torch.device("cpu"))
    train = contestant(work, work.model, contestants.adamw(work.model), "fp32")
    batches = itertools.cycle(work.batches)
    train(itertools.islice(batches, _PAST_THE_EARLY_AUDITS))
    events: Counter[tuple[str, str]] = Counter()

    def count(frame: FrameType, event: str, _: Any) -> Callable[..., Any]:
        frame.f_trace_opcodes = True
        events[_purpose_of(frame.f_code.co_filename), event] += 1
        return count

    sys.settrace(count)
    train(itertools.islice(batches, _STEPS))
    sys.settrace(None)
    return {name: f"{events[name, 'call'] / _STEPS:.0f} / {events[name, 'opcode'] / _STEPS:.0f}" for name, _ in events}


def _one_round(setup: Setup) -> Iterator[Row]:
    loops = {
        "Guard, mlp": (contestants.in_mid_run, mlp),
        "Protected script, policy": (functools.partial(contestants.script, protected=True), policy),
        "Plain script, policy": (contestants.script, policy),
    }
    columns = {name: result_of(functools.partial(_counted, *loop), setup) for name, loop in loops.items()}
    for purpose in (*_PURPOSES, _REST, _TORCH):
        yield purpose, {name: counts.get(purpose, "") for name, counts in columns.items()}


TABLE = Table("Calls / bytecode instructions in a healthy step", "For", _one_round, seconds=30, is_timed=False)
