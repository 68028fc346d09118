"""`safetrain report RUN_DIR`, and `python -m safetrain.report RUN_DIR`"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from ..errors import ConfigurationError
from ._page import write_report
from ._text import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="safetrain report", description="Write RUN_DIR/report.html and print its path."
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's output_dir; the run may still be going")
    try:
        path = write_report(parser.parse_args(argv).run_dir)
    except ConfigurationError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    print(printable(str(path)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
