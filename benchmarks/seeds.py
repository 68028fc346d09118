"""Trains each default recipe in each precision with several seeds, and prints the table of docs/recipes.md.

Finished runs in the output folder are reused and unfinished ones resumed, so it can be stopped at any time.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

RECIPES = ("wgan_gp", "yolo", "resnet_block", "diffusion_unet")
PRECISIONS = ("fp32", "fp16", "bf16")


class Job(NamedTuple):
    recipe: str
    precision: str
    seed: int


def train(job: Job, output_dir: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """The summary of the job's run."""
    folder = output_dir / "_".join([*map(str, job), *overrides]).replace(os.sep, "_")
    file = folder / "summary.json"
    if not file.is_file() or json.loads(file.read_text())["status"] != "finished":
        settings = [f"+recipe={job.recipe}", f"precision={job.precision}", f"seed={job.seed}", *overrides]
        # The thread count changes the order of sums, and so the result.
        done = subprocess.run(
            [sys.executable, "-m", "safetrain", *settings, f"output_dir='{folder}'", "resume=true"],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"{' '.join(settings)} failed:\n{done.stderr}")
    summary: dict[str, Any] = json.loads(file.read_text())
    print(*job, summary["metrics"], file=sys.stderr, flush=True)
    return summary


def table(summaries: Mapping[Job, Mapping[str, Any]]) -> Iterator[str]:
    """A precision is within the spread if its mean is no further from fp32's than fp32's seeds are from each other."""
    yield "| Recipe | Metric | Precision | Each seed | Mean | From fp32 | fp32's spread | Within it |"
    yield "|---|---|---|---|---|---|---|---|"
    results: dict[tuple[str, str], dict[str, list[float]]] = {}
    for job, summary in summaries.items():
        for metric, value in summary["metrics"].items():
            results.setdefault((job.recipe, metric), {}).setdefault(job.precision, []).append(value)
    for (recipe, metric), by_precision in results.items():
        reference = by_precision["fp32"]
        spread = max(reference) - min(reference)
        for precision, values in by_precision.items():
            mean = statistics.mean(values)
            shift = mean - statistics.mean(reference)
            verdict = f"{shift:+.3f} | | {'yes' if abs(shift) <= spread else 'no'}"
            start, end = (f"{recipe} | {metric}", f"| {spread:.3f} |") if precision == "fp32" else ("|", verdict)
            each = ", ".join(f"{value:.3f}" for value in values)
            yield f"| {start} | {precision} | {each} | {mean:.3f} | {end} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.seeds", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every run, such as max_steps=100")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, of one thread each")
    parser.add_argument("--output-dir", type=Path, default=Path("benchmarks/results/seeds"))
    options = parser.parse_args(argv)

    jobs = list(itertools.starmap(Job, itertools.product(options.recipes, PRECISIONS, range(options.seeds))))
    with ThreadPoolExecutor(options.jobs) as pool:
        summaries = list(pool.map(lambda job: train(job, options.output_dir, options.overrides), jobs))
    print("\n".join(table(dict(zip(jobs, summaries, strict=True)))))
    skipped, incidents = (sum(summary[key] for summary in summaries) for key in ("skipped", "incidents"))
    print(f"\n{len(jobs)} runs, {skipped} skipped steps, {incidents} incidents.")


if __name__ == "__main__":
    main()
