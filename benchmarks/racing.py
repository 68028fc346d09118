"""Times contestants in many short turns, each in a process of its own.

Pairing neighbouring turns cancels the machine's drift. A process to itself gives each contestant the heap and the
global state that it has in a user's run. Where a process's memory happens to lie moves its speed too, so every round
starts fresh ones with their heaps laid out at random, and the interval is taken over the rounds.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
import torch

from safetrain.compare.meters import synchronize

from . import heaps
from .contestants import Contestant, enter
from .workloads import Workload, catalogue

WARM_UP_STEPS = 5  # Covers the search for the loss scale and the first audits.
TURN_SECONDS = 0.04
DEFAULT, KEEPING = "default", "keeps memory"
_PRELOADED = ["benchmarks.contestants", "torch._dynamo", "safetrain.trainer.trainer", "sklearn.datasets"]
_PRELOADED += ["hydra", "chardet", "lxml.etree", "PIL.Image", "benchmarks.racing"]
_PRELOADED += ["lightning", "transformers.trainer"]  # One that is not installed is passed over.

Times = dict[str, list[list[float]]]
"""Each contestant's seconds per step, by round and turn."""


@dataclass(frozen=True)
class StepPlan:
    """What the command line asked for."""

    device: torch.device
    rounds: int
    only: list[str] | None

    @property
    def allocators(self) -> list[str]:
        return [DEFAULT, KEEPING] if self.device.type == "cpu" and heaps.CAN_KEEP_MEMORY else [DEFAULT]

    def names(self, usual: Sequence[str] | None = None) -> list[str]:
        return self.only or list(usual or catalogue(full=False))

    def workload(self, name: str) -> Workload:
        torch.manual_seed(0)
        return catalogue(full=self.device.type != "cpu")[name](self.device)


class _Turn(NamedTuple):
    untimed: int
    timed: int
    keeps_memory: bool = False


class _Turns:
    """A loader that waits for its turn and times the steps between its batches, so any loop is timed alike."""

    def __init__(self, batch: Any, device: torch.device, referee: Connection) -> None:
        self._batch, self._device, self._referee = batch, device, referee

    def __len__(self) -> int:
        return 10**6

    def __iter__(self) -> Iterator[Any]:
        self._referee.send(0.0)
        while True:
            turn: _Turn = self._referee.recv()
            if turn.keeps_memory:
                heaps.keep_memory()
            yield from [self._batch] * turn.untimed
            synchronize(self._device)
            started = time.perf_counter()
            yield from [self._batch] * turn.timed
            synchronize(self._device)
            self._referee.send((time.perf_counter() - started) / turn.timed)


def _run(
    contestant: Contestant, precision: str, plan: StepPlan, workload: str, folder: str, referee: Connection
) -> None:
    _held = heaps.scatter()
    tempfile.tempdir = folder
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    work = plan.workload(workload)
    enter(contestant, work, precision)(_Turns(work.batch, plan.device, referee))


class _Runner:
    """A contestant's process. It is suspended between its turns, or its idle threads would spin through the others'."""

    def __init__(self, process: psutil.Process, pipe: Connection) -> None:
        self._process, self._pipe = process, pipe

    def answer(self) -> float:
        seconds: float = self._pipe.recv()
        self._process.suspend()
        return seconds

    def take(self, turn: _Turn) -> float:
        """The seconds of each timed step."""
        self._pipe.send(turn)
        self._process.resume()
        return self.answer()


@contextlib.contextmanager
def _started(*arguments: Any) -> Iterator[_Runner]:
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(_PRELOADED)
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        (process := context.Process(target=_run, args=(*arguments, folder, theirs))).start()
        theirs.close()  # Then a contestant that dies ends the race, with its own traceback.
        try:
            yield _Runner(psutil.Process(process.pid), ours)
        finally:
            process.kill()  # No loop's way of ending is part of the race.
            process.join()


def race(
    entries: Mapping[str, tuple[Contestant, str]], workload: str, plan: StepPlan, *, turns: int = 8
) -> dict[str, Times]:
    """The times under each of the plan's allocators. `entries` gives each name its contestant and precision."""
    times: dict[str, Times] = {allocator: {name: [] for name in entries} for allocator in plan.allocators}
    if plan.device.type == "cpu":
        # Left free, two threads of a resumed process can wake on one core. Only new processes read the setting.
        os.environ.setdefault("OMP_PROC_BIND", "true")
    for _ in range(plan.rounds):
        with contextlib.ExitStack() as stack:
            runners = {name: stack.enter_context(_started(*entry, plan, workload)) for name, entry in entries.items()}
            for runner in runners.values():
                runner.answer()
            for allocator, own in times.items():
                for name, seconds in _heat(runners, turns, keeps_memory=allocator == KEEPING).items():
                    own[name].append(seconds)
    return times


def _heat(runners: Mapping[str, _Runner], turns: int, *, keeps_memory: bool) -> dict[str, list[float]]:
    usual, seconds = {}, defaultdict(list)
    for name, runner in runners.items():
        steps = max(1, round(TURN_SECONDS / runner.take(_Turn(1 if keeps_memory else WARM_UP_STEPS, 1, keeps_memory))))
        usual[name] = _Turn(untimed=int(steps > 2), timed=steps)  # A short step feels that the caches were another's.
    for name in in_turns(list(runners), turns):
        seconds[name].append(runners[name].take(usual[name]))
    return seconds


def race_here(calls: Mapping[str, Callable[[], float]], rounds: int, turns: int = 6) -> Times:
    """The same in this process, for calls that return their own seconds."""
    times: Times = {name: [] for name in calls}
    for name in in_turns(list(calls), 3):
        calls[name]()
    for _ in range(rounds):
        for each in times.values():
            each.append([])
        for name in in_turns(list(calls), turns):
            times[name][-1].append(calls[name]())
    return times


def in_turns(names: list[str], turns: int) -> Iterator[str]:
    """The order changes each time, so that no contestant always follows the same one."""
    for number in range(turns):
        order = names[number // 2 % len(names) :] + names[: number // 2 % len(names)]
        yield from reversed(order) if number % 2 else order


def ratios(times: Times, top: str, bottom: str) -> list[float]:
    """For each round, the ratio of the totals. A median would hide what is paid only in some steps."""
    return [sum(a) / sum(b) for a, b in zip(times[top], times[bottom], strict=True)]
