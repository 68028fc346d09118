"""Runs the benchmarks and prints their tables: `python -m benchmarks [TABLE ...]`. A GPU gets the full sizes."""

from __future__ import annotations

import argparse
import logging

import torch

from safetrain.compare.meters import describe_hardware, describe_tf32

from . import components, failures, faults, own_python, resources, speed
from .racing import StepPlan
from .workloads import catalogue

TABLES = {
    "guard": speed.guard,
    "python": own_python.own_python,
    "hosts": speed.hosts,
    "peers": speed.peers,
    "precisions": speed.precisions,
    "stock": speed.stock_autocast,
    "failures": failures.failures,
    "memory": resources.memory,
    "long-run": resources.long_run,
    "components": components.components,
    "faults": faults.faults,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=catalogue(full=False), metavar="WORKLOAD")
    options = parser.parse_args()
    if options.rounds < 2 or not set(options.tables) <= set(TABLES):
        parser.error(f"give at least 2 rounds, and tables from: {', '.join(TABLES)}")
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    print(f"torch {torch.__version__} on {describe_hardware(options.device)}. TF32: {describe_tf32(options.device)}.")
    print(f"Figures are means over {options.rounds} rounds, with 95% confidence intervals.")
    for name in options.tables or TABLES:
        TABLES[name](StepPlan(options.device, options.rounds, options.only))


if __name__ == "__main__":
    main()
