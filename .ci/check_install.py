"""Builds the wheel, checks it against the tree, and tries the command from a clean install outside the checkout.

With --git, the install is from this repository's git URL instead.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INSTALLED_AS = {"safetrain": "safetrain", "conf": "safetrain/conf", "recipes": "safetrain_recipes"}
COMMANDS = ["--help", "+recipe=wgan_gp max_steps=20 output_dir=run", "inspect run", "report run", "run -m own_module"]


def build_wheel(folder: Path) -> Path:
    # By way of the sdist, so that a stale build/ folder cannot hide a missing package.
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, stdout=subprocess.DEVNULL)
    (wheel,) = folder.glob("*.whl")
    expected = {
        f"{installed}/{path.relative_to(ROOT / source).as_posix()}"
        for source, installed in INSTALLED_AS.items()
        for path in (ROOT / source).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        if missing := expected - set(archive.namelist()):
            sys.exit(f"The wheel lacks {sorted(missing)}. Add their packages to pyproject.toml.")
    return wheel


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = f"git+{ROOT.as_uri()}" if "--git" in sys.argv else build_wheel(folder)
        venv.create(folder / "venv", with_pip=True)
        python = folder / "venv/bin/python"
        subprocess.run([python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", source], check=True)
        (folder / "own_module.py").write_text("")
        for arguments in COMMANDS:
            subprocess.run([folder / "venv/bin/safetrain", *arguments.split()], cwd=folder, check=True)
        subprocess.run([python, "-m", "safetrain", "--version"], cwd=folder, check=True)
        summary = json.loads((folder / "run/summary.json").read_text())
        if (summary["precision"], summary["steps"]) != ("fp16", 20) or not (folder / "run/report.html").exists():
            sys.exit(f"The installed recipe did not finish as it should: {summary}")


if __name__ == "__main__":
    main()
