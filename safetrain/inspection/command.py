"""The arguments of `safetrain inspect`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="safetrain inspect",
        description="Find what is wrong in saved weights and optimizer state, and name the last sound checkpoint.",
        epilog="The exit status is 0 if all is sound, 1 if not, and 2 if no checkpoint could be read.",
    )
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a checkpoint, or a run's folder")
    paths = parser.parse_args(argv).paths
    from .post_mortem import post_mortem  # It imports torch, which --help can do without.

    try:
        return post_mortem(paths)
    except KeyboardInterrupt:
        return 130
