"""Times contestants in many short turns, each in a process of its own.

Pairing neighbouring turns cancels the machine's drift. A process to itself gives each contestant the heap and the
global state that it has in a user's run. Where a process's memory happens to lie moves its speed too, so every round
starts fresh ones, and the interval is taken over the rounds.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from safetrain.compare.meters import synchronize

from .contestants import Contestant, enter
from .workloads import Workload, catalogue

WARM_UP_STEPS = 5  # Covers the search for the loss scale and the first audits.
TURN_SECONDS = 0.04
_PRELOADED = ["benchmarks.contestants", "torch._dynamo", "safetrain.trainer.trainer", "sklearn.datasets"]
_PRELOADED += ["lightning", "transformers.trainer"]  # One that is not installed is passed over.

Times = dict[str, list[list[float]]]
"""Each contestant's seconds per step, by round and turn."""


@dataclass(frozen=True)
class Plan:
    """What the command line asked for."""

    device: torch.device
    rounds: int
    only: list[str] | None

    def names(self, usual: Sequence[str] | None = None) -> list[str]:
        return self.only or list(usual or catalogue(full=False))

    def workload(self, name: str) -> Workload:
        torch.manual_seed(0)
        return catalogue(full=self.device.type != "cpu")[name](self.device)


class _Turns:
    """A loader that waits for its turn and times the steps between its batches, so any loop is timed alike."""

    def __init__(self, batch: Any, device: torch.device, referee: Connection) -> None:
        self._batch, self._device, self._referee = batch, device, referee

    def __len__(self) -> int:
        return 10**6

    def __iter__(self) -> Iterator[Any]:
        yield from [self._batch] * WARM_UP_STEPS
        steps = 1
        while steps:
            yield self._batch  # Not timed: the last contestant's threads are still spinning, and the caches are its.
            synchronize(self._device)
            started = time.perf_counter()
            yield from [self._batch] * steps
            synchronize(self._device)
            self._referee.send((time.perf_counter() - started) / steps)
            steps = self._referee.recv()
        os._exit(0)  # No loop's way of ending is part of the race.


def _run(contestant: Contestant, precision: str, plan: Plan, workload: str, folder: str, referee: Connection) -> None:
    tempfile.tempdir = folder
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    work = plan.workload(workload)
    enter(contestant, work, precision)(_Turns(work.batch, plan.device, referee))


@contextlib.contextmanager
def _started(*arguments: Any) -> Iterator[Connection]:
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(_PRELOADED)
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        (process := context.Process(target=_run, args=(*arguments, folder, theirs))).start()
        theirs.close()  # Then a contestant that dies ends the race, with its own traceback.
        try:
            yield ours
            ours.send(0)
            process.join()
        finally:
            process.kill()


def race(entries: Mapping[str, tuple[Contestant, str]], workload: str, plan: Plan, *, turns: int = 8) -> Times:
    """`entries` gives each name its contestant and precision."""
    times: Times = {name: [] for name in entries}
    for _ in range(plan.rounds):
        with contextlib.ExitStack() as stack:
            pipes, steps = {}, {}
            for name, entry in entries.items():  # One at a time, or they would slow each other's warm-up.
                pipes[name] = stack.enter_context(_started(*entry, plan, workload))
                steps[name] = max(1, round(TURN_SECONDS / pipes[name].recv()))
                times[name].append([])
            for name in in_turns(list(entries), turns):
                pipes[name].send(steps[name])
                times[name][-1].append(pipes[name].recv())
    return times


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
    """For each round, the median over its pairs of turns."""
    rounds = zip(times[top], times[bottom], strict=True)
    return [statistics.median(a / b for a, b in zip(*pair, strict=True)) for pair in rounds]
