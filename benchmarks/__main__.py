"""Runs the benchmarks and prints their tables: `python -m benchmarks [TABLE ...]`. A GPU gets the full sizes."""

from __future__ import annotations

import argparse
import ctypes
import logging
import platform

import torch

from safetrain.compare.meters import describe_hardware, describe_tf32

from . import components, faults, resources, speed

TABLES = {
    "guard": speed.guard,
    "audits": speed.audits,
    "peers": speed.peers,
    "precisions": speed.precisions,
    "stock": speed.stock_autocast,
    "memory": resources.memory,
    "explaining": resources.explaining,
    "long-run": resources.long_run,
    "components": components.components,
    "faults": faults.faults,
}


def keep_freed_memory() -> None:
    """glibc returns the top of its heap to the system, so whoever lands there pays for page faults on every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD")
    options = parser.parse_args()
    if options.rounds < 2 or not set(options.tables) <= set(TABLES):
        parser.error(f"give at least 2 rounds, and tables from: {', '.join(TABLES)}")
    keep_freed_memory()
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    print(f"torch {torch.__version__} on {describe_hardware(options.device)}. TF32: {describe_tf32(options.device)}.")
    print("Ratios are medians over interleaved rounds, with their quartiles.")
    for name in options.tables or TABLES:
        TABLES[name](speed.Plan(options.device, options.rounds, options.only))


if __name__ == "__main__":
    main()
