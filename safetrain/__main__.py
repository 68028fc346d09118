"""The `safetrain` command, and `python -m safetrain`. Each part is imported only if it is asked for."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

_COMMANDS = {"run": ".run.__main__", "inspect": ".inspection.command", "report": ".report.__main__"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv == ["--version"]:
        from importlib.metadata import version

        print(f"safetrain {version('safetrain')}")
        return 0
    if argv and argv[0] in _COMMANDS:
        return importlib.import_module(_COMMANDS[argv[0]], "safetrain").main(argv[1:]) or 0
    from . import cli

    return cli.main(argv)


def console() -> int:
    """The installed command. As under `python -m`, a user's own modules are found in the working folder."""
    runs_users_code = sys.argv[1:2] not in (["inspect"], ["report"])
    if runs_users_code and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd()
    return main()


if __name__ == "__main__":
    sys.exit(main())
