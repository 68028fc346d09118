"""Runs a test's body on several real processes, over gloo on 127.0.0.1 and with a time limit.

The processes are forked from one that has imported torch, and serve one test after another.
"""

import contextlib
import datetime
import functools
import importlib
import logging
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.launching import free_port

SECONDS = 240
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "safetrain.trainer", "pytest"])
_jobs = {}


class Job:
    """The processes of one group. With `size` 0 it is one process with no group."""

    def __init__(self, size, device="cpu"):
        port = free_port()
        pipes = [_context.Pipe() for _ in range(size or 1)]
        self.pipes = [ours for ours, _ in pipes]
        self.processes = [
            _context.Process(target=_serve, args=(theirs, rank, size, port, device), daemon=True)
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process, (_, theirs) in zip(self.processes, pipes, strict=True):
            process.start()
            theirs.close()

    def start(self, function, *args, **kwargs):
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, args, kwargs))

    def outcomes(self):
        """Yields a rank, whether it succeeded, and its result or traceback, as each finishes."""
        waiting, deadline = list(self.pipes), time.monotonic() + SECONDS
        while waiting:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, "The ranks hung."
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    yield self.pipes.index(pipe), *pipe.recv()
                except (EOFError, ConnectionError):
                    yield self.pipes.index(pipe), False, "The process died."

    def run(self, function, /, *args, **kwargs):
        """Each rank's result."""
        self.start(function, *args, **kwargs)
        results = {}
        for rank, succeeded, result in self.outcomes():
            assert succeeded, f"On rank {rank}:\n{result}"
            results[rank] = result
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def run(size, function, /, *args, **kwargs):
    """Call a module's function on `size` ranks, and return their results. Processes that failed are not used again."""
    job = _jobs.pop(size, None) or Job(size)
    try:
        results = job.run(function, *args, **kwargs)
    except BaseException:
        job.close()
        raise
    _jobs[size] = job
    return results


def on_ranks(size):
    """Makes a test run on `size` ranks, unless it has an argument `size`."""

    def decorate(test):
        @functools.wraps(test)
        def sent(**arguments):
            run(arguments.get("size", size), test, **arguments)

        return sent

    return decorate


def _serve(pipe, rank, size, port, device):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        torch.cuda.set_device(rank)
    if size:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({key: str(value) for key, value in place.items()})
        os.environ.update({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
        dist.init_process_group("gloo" if device == "cpu" else "nccl", timeout=datetime.timedelta(seconds=SECONDS))
    with contextlib.suppress(EOFError):
        while True:
            module, name, args, kwargs = pipe.recv()
            try:
                function = getattr(importlib.import_module(module), name)
                torch.manual_seed(0)
                pipe.send((True, getattr(function, "__wrapped__", function)(*args, **kwargs)))
            except BaseException as error:
                pipe.send((False, traceback.format_exc() + _variables(error)))
                return  # As a program would, which tells the other ranks.


def _variables(error):
    # pytest does not explain an assertion in this process. Printing a sharded tensor would take a collective.
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    shown = {name: value for name, value in frame.f_locals.items() if type(value).__module__.startswith("safetrain")}
    shown |= {name: value for name, value in frame.f_locals.items() if isinstance(value, (str, int, float))}
    return "\n".join(f"{name} = {getattr(value, 'incidents', value)!r}" for name, value in shown.items())


@contextlib.contextmanager
def warnings_logged():
    """What `caplog` would give, which a rank does not have."""
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("safetrain").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("safetrain").removeHandler(handler)
