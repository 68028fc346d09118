"""Times contestants in many short turns, each in a process of its own.

Pairing neighbouring turns cancels the machine's drift. A process to itself gives each contestant the heap and the
global state that it has in a user's run.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from safetrain.compare.meters import synchronize

from .contestants import Contestant, adamw
from .processes import Worker, started
from .tables import Figure, Setup
from .workloads import Build

WARM_UP_STEPS = 5  # Covers the search for the loss scale and the first audits.
_TURN_SECONDS = 0.04

Entries = Mapping[str, tuple[Contestant, str]]
"""Each name's contestant and precision."""
Times = dict[str, list[float]]
"""Each contestant's seconds per step, by turn."""


class _Turn(NamedTuple):
    untimed: int
    timed: int


class _Turns:
    """A loader that waits for its turn and times the steps between its batches, so any loop is timed alike."""

    def __init__(self, batches: list[Any], device: torch.device, referee: Connection) -> None:
        self._batches = itertools.cycle(batches)
        self._device = device
        self._referee = referee

    def __len__(self) -> int:
        return 10**6

    def __iter__(self) -> Iterator[Any]:
        self._referee.send(0.0)
        while True:
            turn: _Turn = self._referee.recv()
            yield from itertools.islice(self._batches, turn.untimed)
            synchronize(self._device)
            began = time.perf_counter()
            yield from itertools.islice(self._batches, turn.timed)
            synchronize(self._device)
            self._referee.send((time.perf_counter() - began) / turn.timed)


def _compete(contestant: Contestant, precision: str, build: Build, device: torch.device, referee: Connection) -> None:
    work = build(device)
    contestant(work, work.model, adamw(work.model), precision)(_Turns(work.batches, device, referee))


@contextlib.contextmanager
def _at_the_start(entries: Entries, build: Build, setup: Setup) -> Iterator[dict[str, Worker]]:
    with contextlib.ExitStack() as stack:
        workers = {}
        # One at a time: their threads are bound to the same cores, and would spin against each other.
        for name, entry in entries.items():
            job = functools.partial(_compete, *entry, build, setup.device)
            workers[name] = stack.enter_context(started(job, setup))
            workers[name].answer()
        yield workers


def race(entries: Entries, build: Build, setup: Setup, *, turns: int = 8) -> Times:
    """One round, after a warm-up."""
    with _at_the_start(entries, build, setup) as workers:
        usual = {}
        for name, worker in workers.items():
            steps = max(1, round(_TURN_SECONDS / worker.ask(_Turn(WARM_UP_STEPS, 1))))
            usual[name] = _Turn(untimed=int(steps > 2), timed=steps)  # A short step feels that the caches are cold.
        return _take_turns(workers, usual, turns)


def race_from_the_first_step(entries: Entries, build: Build, setup: Setup, *, steps: int) -> Times:
    """One round in which every step is timed, and is a turn."""
    with _at_the_start(entries, build, setup) as workers:
        return _take_turns(workers, dict.fromkeys(workers, _Turn(0, 1)), steps)


def _take_turns(workers: Mapping[str, Worker], usual: Mapping[str, _Turn], turns: int) -> Times:
    times: Times = {name: [] for name in workers}
    for name in in_turns(list(workers), turns):
        times[name].append(workers[name].ask(usual[name]))
    return times


def in_turns(names: list[str], turns: int) -> Iterator[str]:
    """The order changes each time, so that no contestant always follows the same one."""
    for number in range(turns):
        order = names[number // 2 % len(names) :] + names[: number // 2 % len(names)]
        yield from reversed(order) if number % 2 else order


def ratio(times: Times, top: str, bottom: str, digits: int = 2) -> Figure:
    """That of the totals. A median would hide what is paid only in some steps."""
    return Figure(sum(times[top]) / sum(times[bottom]), digits)
