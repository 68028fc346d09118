"""Runs the benchmarks, and prints each table as Markdown: `python -m benchmarks [TABLE ...]`."""

from __future__ import annotations

import argparse
import sys
import time
from dataclasses import replace

import torch

import safetrain
from safetrain.compare.meters import describe_hardware, describe_tf32

from . import failures, faults, master_memory, memory, own_python, pretrained, processes, python_calls, speed
from .tables import Setup
from .workloads import WORKLOADS

TABLES = {
    "python": own_python.TABLE,
    "guard": speed.GUARD,
    "script": speed.SCRIPT,
    "calls": python_calls.TABLE,
    "pretrained": pretrained.TABLE,
    "masters": speed.MASTERS,
    "explain": failures.TABLE,
    "hosts": speed.HOSTS,
    "precisions": speed.PRECISIONS,
    "memory": memory.TABLE,
    "master-memory": master_memory.TABLE,
    "faults": faults.TABLE,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, help="the time for each table, in place of its own")
    parser.add_argument("--rounds", type=int, default=40, help="the most rounds of a table; default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="these workloads, in tables that have several")
    options = parser.parse_args()
    if options.rounds < 1 or not set(options.tables) <= set(TABLES):
        parser.error(f"give at least 1 round, and tables from: {', '.join(TABLES)}")
    started = time.monotonic()
    print(f"Measuring {safetrain.__path__[0]}", file=sys.stderr)
    print(f"torch {torch.__version__} on {describe_hardware(options.device)}. TF32: {describe_tf32(options.device)}.")
    setup = Setup(options.device, options.only)
    tables = []
    for table in map(TABLES.get, options.tables or TABLES):
        obstacle = table.obstacle(setup)
        if obstacle is None:
            tables.append(replace(table, seconds=options.seconds or table.seconds))
        else:
            print(f'\n"{table.title}" is left out: {obstacle}', flush=True)
    processes.start_server([name for table in tables for name in table.imports])
    measured = [table.run(setup, options.rounds) for table in tables]
    print(f"\n{time.monotonic() - started:.0f} s in all.")
    sys.exit(not all(measured))


if __name__ == "__main__":
    main()
