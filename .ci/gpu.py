"""Runs the tests and benchmarks on a GPU machine that has no network, and no time to spare.

    python .ci/gpu.py prepare    where there is a network: gathers pure-Python wheels in .gpu-wheels/
    python .ci/gpu.py run        on the GPU machine, in a copy of this folder, with the Python that has CUDA's torch

It installs nothing for good. Results are written as they come, so a run that is cut off loses none.
"""

import argparse
import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".gpu-wheels"
# What machine-learning images tend to lack. Tests that need some other package skip, and name it.
NEEDED = ["hydra-core", "omegaconf", "antlr4-python3-runtime==4.9.*", "chardet"]
FOR_SOME_TESTS = ["torchdata", "schedulefree", "torch-optimi", "diffusers", "importlib-metadata", "zipp"]
FIRST_TESTS = ["tests/cuda", "tests/guard", "tests/precision", "tests/test_torch_private.py"]
SECONDS_TO_WIND_UP = 10  # For pytest to print the failures so far.
SECONDS_TO_IMPORT = 20  # Before a benchmark's own time starts.
DESCRIBE = """import sys, torch
if not torch.cuda.is_available(): sys.exit("torch sees no GPU. Use the Python that has a CUDA build of torch.")
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, {torch.cuda.get_device_name()}")"""


class Stage(NamedTuple):
    """Arguments for Python, and their claim on the time that is left."""

    title: str
    share: int
    log: str
    arguments: list[str]
    takes_seconds: bool = False
    """It is told its time, and prints what it has by then."""


def stages(rehearsal: bool) -> list[Stage]:
    """The most valuable first."""

    def tests(title: str, share: int, *paths: str) -> Stage:
        options = ["-m", "gpu and not long", "-v", "--tb=short", "-rfEs", "-p", "tests.missing_packages"]
        options += [] if rehearsal else ["-n", "auto", "--maxprocesses=4"]
        return Stage(title, share, "tests.log", ["-m", "pytest", *options, *paths])

    def table(title: str, share: int, name: str) -> Stage:
        options = ["--rounds=1", "--only", "policy"] if rehearsal else ["--rounds=4"]
        return Stage(title, share, "benchmarks.md", ["-m", "benchmarks", name, *options], takes_seconds=True)

    return [
        tests("Tests of the Guard, precision and the recipes", 6, *FIRST_TESTS),
        table("What the Guard costs", 3, "guard"),
        table("What half precision gains", 2, "precisions"),
        tests("The other tests", 6, "tests", *(f"--ignore={path}" for path in FIRST_TESTS)),
        table("Memory", 2, "memory"),
        table("What master weights cost", 2, "masters"),
        table("What protecting a trainer costs", 2, "hosts"),
        table("Faults", 2, "faults"),
    ]


def prepare() -> None:
    """`pip wheel` also builds those that come only as source."""
    for stale in WHEELS.glob("*.whl"):
        stale.unlink()
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", WHEELS]
    pip += ["--no-binary", "chardet"]  # Its ready-made wheel is compiled for one Python.
    subprocess.run([*pip, "--constraint", ROOT / "constraints.txt", *NEEDED, *FOR_SOME_TESTS], check=True)
    if bound := [wheel.name for wheel in WHEELS.glob("*.whl") if not wheel.name.endswith("py3-none-any.whl")]:
        sys.exit(f"{', '.join(bound)} may not fit the GPU machine's Python. Take it out of the lists in .ci/gpu.py.")
    print(f"Copy this folder, with {WHEELS.name}/, to the GPU machine and run there: python3 .ci/gpu.py run")


def is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name.partition("==")[0]))


def environment_with_packages(folder: Path) -> dict[str, str]:
    """Put what this Python lacks into `folder`. The project itself runs from its source."""
    wheels = [wheel for wheel in WHEELS.glob("*.whl") if not is_installed(wheel.name.partition("-")[0])]
    if wheels:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, *wheels], check=True)
    elif missing := [name for name in NEEDED if not is_installed(name)]:
        sys.exit(f"{', '.join(missing)}: not installed. Run `make gpu-prepare` with a network, and bring .gpu-wheels/.")
    (folder / "safetrain_recipes").symlink_to(ROOT / "recipes")
    paths = [str(ROOT), str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}


def run_stage(stage: Stage, seconds: float, environment: dict[str, str], out: Path) -> str:
    """Run `stage` for at most `seconds`, copying each line of its output to its log and to ours. Says how it ended."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    command = [sys.executable, *stage.arguments]
    if stage.takes_seconds:
        command.append(f"--seconds={max(1, seconds - SECONDS_TO_WIND_UP - SECONDS_TO_IMPORT):.0f}")
    with (
        (out / stage.log).open("a", buffering=1) as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process,
    ):

        def copy_lines() -> None:
            for line in process.stdout:
                log.write(line)
                print(line, end="", flush=True)

        log.write(f"\n## {stage.title}\n\n")
        (copier := threading.Thread(target=copy_lines, daemon=True)).start()
        try:
            return "failed" if process.wait(seconds - SECONDS_TO_WIND_UP) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_WIND_UP)
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Workers that outlive it would hold the GPU.
            copier.join(1)


def run(plan: list[Stage], deadline: float, environment: dict[str, str], out: Path, heading: str) -> bool:
    """Run the stages until `deadline`, and say whether all passed. summary.md gains a line after each."""
    out.mkdir(parents=True, exist_ok=True)
    for stage in plan:
        (out / stage.log).unlink(missing_ok=True)
    outcomes = []
    with (out / "summary.md").open("w", buffering=1) as summary:
        summary.write(f"{heading}\n| Stage | Outcome | Seconds | Output |\n| --- | --- | --- | --- |\n")
        for position, stage in enumerate(plan):
            started = time.monotonic()
            # Up to twice its share, so that if time runs short it is the last stages that go without.
            fraction = min(1, 2 * stage.share / sum(later.share for later in plan[position:]))
            seconds = fraction * (deadline - started)
            outcome = run_stage(stage, seconds, environment, out) if seconds > SECONDS_TO_WIND_UP else "had no time"
            summary.write(f"| {stage.title} | {outcome} | {time.monotonic() - started:.0f} | {stage.log} |\n")
            outcomes.append(outcome)
    print(f"\n{(out / 'summary.md').read_text()}\nThe results are in {out}")
    return set(outcomes) == {"passed"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["prepare", "run"])
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results", help="the folder for the results")
    parser.add_argument("--minutes", type=float, default=9, help="the run ends by then; default: %(default)s")
    parser.add_argument("--rehearsal", action="store_true", help="only the smallest workload, for the simulated device")
    options = parser.parse_args()
    if options.step == "prepare":
        return prepare()
    deadline = time.monotonic() + 60 * options.minutes
    machine = subprocess.run([sys.executable, "-c", DESCRIBE], stdout=subprocess.PIPE, text=True)
    if machine.returncode:
        sys.exit(machine.returncode)
    with tempfile.TemporaryDirectory() as folder:
        environment = environment_with_packages(Path(folder))
        sys.exit(not run(stages(options.rehearsal), deadline, environment, options.out, machine.stdout))


if __name__ == "__main__":
    main()
