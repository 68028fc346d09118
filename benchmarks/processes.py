"""Every measurement runs in a fresh process, which is killed if its table's time runs out."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from .tables import OutOfTime, Setup

_CONTEXT = multiprocessing.get_context(
    "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
)


def start_server(imports: Sequence[str]) -> None:
    """Import once what all processes need, before any table's time starts. What is not installed is passed over."""
    # Left free, two threads of a resumed process can wake on one core. Only new processes read the setting.
    os.environ.setdefault("OMP_PROC_BIND", "true")
    _CONTEXT.set_forkserver_preload(["benchmarks.__main__", "torch._dynamo", "safetrain.guard.guard", *imports])
    process = _CONTEXT.Process()
    process.start()
    process.join()


class Worker:
    """A process and the pipe to it. It is suspended once it has answered, or its idle threads would go on spinning."""

    def __init__(self, process: psutil.Process, pipe: Connection, deadline: float) -> None:
        self._process = process
        self._pipe = pipe
        self._deadline = deadline

    def answer(self) -> Any:
        if not self._pipe.poll(max(0.0, self._deadline - time.monotonic())):
            raise OutOfTime
        answer = self._pipe.recv()
        self._process.suspend()
        return answer

    def ask(self, question: Any) -> Any:
        self._pipe.send(question)
        self._process.resume()
        return self.answer()


@contextlib.contextmanager
def started(job: Callable[[Connection], Any], setup: Setup) -> Iterator[Worker]:
    ours, theirs = _CONTEXT.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = _CONTEXT.Process(target=_work, args=(job, folder, theirs))
        process.start()
        theirs.close()  # Then a process that dies ends the run, with its own traceback.
        try:
            yield Worker(psutil.Process(process.pid), ours, setup.deadline)
        finally:
            process.kill()
            process.join()


def _work(job: Callable[[Connection], Any], folder: str, pipe: Connection) -> None:
    _held = _scattered_blocks()
    gc.freeze()  # One collection of all that was imported takes several steps, and would hit the same turn each round.
    tempfile.tempdir = folder
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    torch.manual_seed(0)
    job(pipe)


def _scattered_blocks() -> list[bytearray]:
    """Leave holes of random sizes in the heap, for as long as the returned blocks are held.

    glibc gives freed memory back to the system and faults it in again in the next step. How much of it depends on where
    each tensor happens to lie, and processes that are forked alike would get the same luck every time.
    """
    draw = random.SystemRandom()
    # Under 128 KiB each, since freeing a larger block would raise the allocator's thresholds.
    blocks = [bytearray(int(2 ** draw.uniform(9, 16))) for _ in range(draw.randrange(100, 400))]
    return draw.sample(blocks, len(blocks) // 2)


def result_of(function: Callable[[], Any], setup: Setup) -> Any:
    """What `function` returns in a fresh process."""
    with started(functools.partial(_send_result, function), setup) as worker:
        return worker.answer()


def _send_result(function: Callable[[], Any], pipe: Connection) -> None:
    pipe.send(function())
    pipe.recv()  # It must still be there to be suspended.
