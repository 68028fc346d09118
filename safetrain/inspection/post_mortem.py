"""Goes through the checkpoints in order, prints what is wrong in each, and ends with what to do next."""

from __future__ import annotations

import math
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..incidents.wording import listed
from ..trainer.logs.progress import printable
from . import checks, growth, layouts
from .checks import Examination
from .contents import SavedCheckpoint, number

_SHOWN = 5
_NUMBER_IN_NAME = re.compile(r"(?:step|iter|epoch|checkpoint|ckpt)[-_=]?(\d+)|(?:^|[-_])(\d+)(?:\.\D+)?$")
_PROTECTED = "`safetrain run train.py ARGS`"
_FIXES = {
    checks.MOMENTS: "After loading damaged moments, call safetrain.optim.repair_moments(optimizer).",
    checks.OTHER_STATE: "To do without the damaged optimizer state, load only the weights.",
    checks.SCALE: f"Start the loss scale afresh. {_PROTECTED} names the line at which the gradients overflow.",
    checks.COARSE: f"Keep the weights in fp32 and use autocast, or train with {_PROTECTED}, which adds master weights.",
}


def post_mortem(paths: Sequence[Path]) -> int:
    """Return the exit status."""
    found = {saved.path.resolve(): saved for path in paths for saved in layouts.find(path)}
    positions = {id(saved): _position(saved) for saved in found.values()}
    examined: list[Examination] = []
    series: list[Examination] = []
    in_order = sorted(found.values(), key=lambda saved: positions[id(saved)])
    resumable = [saved for saved in in_order if saved.error is None and (saved.is_protected or saved.slots)]
    for saved in in_order:
        each = checks.examine(saved)
        # A model that is exported beside numbered checkpoints may be of any step.
        if saved.error is None and (not series or positions[id(saved)][0] == positions[id(series[0].saved)][0]):
            if series:
                growth.check_runaway(series[-1], each)
            if resumable:
                growth.check_divergence(each, resumable[-1])
            series.append(each)
        for line in _findings(each, examined[-1] if examined else None):
            print(printable(line), file=sys.stderr if saved.error else sys.stdout, flush=True)
        examined.append(each)
    if not series:
        return 2
    print()
    if all(each.is_intact and checks.COARSE not in each.problems for each in examined):
        print("All is sound.")
        print(printable(f"Next: to train further, {_go_on_from(series[-1].saved)}"))
        if not series[-1].saved.is_protected:
            print(f"  If the run failed later, start it with {_PROTECTED}, which names the line at fault.")
        return 0
    for line in _conclusion(examined, series):
        print(printable(line))
    return 1


def _position(saved: SavedCheckpoint) -> tuple[int, float, float]:
    """By the best count that it has: the step, the optimizer's, the epoch, or a number in its name. Then by age."""
    optimizers = [number(slot.state.get("step")) for slot in saved.slots[:1] if not saved.error]
    in_name = [int(first or second) for first, second in _NUMBER_IN_NAME.findall(saved.path.name)[-1:]]
    counts = [saved.step, *(optimizers or [None]), saved.epoch, *in_name]
    kind, count = next(((at, each) for at, each in enumerate(counts) if each is not None), (len(counts) + 1, 0))
    written = saved.path.stat().st_mtime if saved.path.exists() else 0.0
    # One that cannot be read has only its name, which most likely gives the step.
    return 0 if kind == 1 or saved.error else kind, count, written


def _label(saved: SavedCheckpoint) -> str:
    return str(saved.path) if saved.step is None else f"{saved.path} (step {saved.step})"


def _findings(each: Examination, before: Examination | None) -> Iterator[str]:
    saved = each.saved
    if saved.error is not None:
        yield f"error: {saved.path}: {saved.error}"
        return
    parts = {"weights and buffers": saved.weights, "optimizer states": saved.slots, "loss scales": saved.scales}
    read = ", ".join(f"{what}: {len(part)}" for what, part in parts.items() if part)
    verdict = "sound" if checks.COARSE not in each.problems else "intact, but it loses updates"
    yield f"{_label(saved)}: {verdict if each.is_intact else 'DAMAGED'}  [{read}]"
    if before is not None and each.problems and each.problems == before.problems:
        yield "  The same as in the one before."
        return
    for heading, items in each.problems.items():
        yield f"  {heading}:"
        yield from (f"    {item}" for item in items[:_SHOWN])
        if len(items) > _SHOWN:
            yield f"    and {len(items) - _SHOWN} more"


def _conclusion(examined: list[Examination], series: list[Examination]) -> Iterator[str]:
    intact = [each for each in series if each.is_intact] or [each for each in examined if each.is_intact]
    start = intact[-1] if intact else None
    if len(examined) > 1:
        yield f"The last sound checkpoint is {_label(start.saved)}." if start else "No checkpoint is sound."
    at = growth.onset(series)
    if at is not None:
        yield from _first_to_grow(series[at - 1], series[at])
        start = series[at - 1] if series[at - 1].is_intact else start
    repairable = [each for each in series if checks.BAD_WEIGHTS.isdisjoint(each.problems)]
    if start is None and not repairable:
        yield f"Next: these weights are lost. Start from earlier ones, with {_PROTECTED}."
        yield "  It keeps bad updates from the weights, and names the line that makes them."
        return
    start = start or repairable[-1]
    saved = start.saved
    has_grown = at is not None and any(map(math.isfinite, growth.factors(series[at - 1], series[at]).values()))
    needs_a_lower_rate = has_grown or checks.DIVERGED in series[-1].problems
    # Other trainers than ours would resume with the stored rate.
    yield f"Next: load {saved.path}" if needs_a_lower_rate and not saved.is_ours else f"Next: {_go_on_from(saved)}"
    if start.is_intact and intact[-1] is not start:
        yield "  The weights were already growing in the later ones."
    if needs_a_lower_rate:
        stored = "" if saved.is_ours else " A loaded optimizer or scheduler has the old rate, so load only the weights."
        yield f"  Lower the learning rate, or the weights may well grow again.{stored}"
    yield from (f"  {fix}" for heading, fix in _FIXES.items() if heading in start.problems)
    if all(each.is_intact for each in examined if each.saved.error is None):
        return
    if series[-1].saved.is_protected:
        is_in_its_run = saved.is_ours and saved.path.parent.name == "checkpoints"
        folder = shlex.quote(str(saved.path.parent.parent)) if is_in_its_run else "OUTPUT_DIR"
        yield f"  First see the run's incidents, with `safetrain report {folder}`."
    else:
        yield f"  Start it with {_PROTECTED}, which keeps bad updates from the weights and names their line."
    if not saved.is_ours and not series[-1].is_intact and series[-1] is not start:
        yield "  Move the later checkpoints away first, or a job that resumes from the latest may load a damaged one."


def _go_on_from(saved: SavedCheckpoint) -> str:
    return f"resume with {saved.resume.format(str(saved.path))}" if saved.resume else f"load {saved.path}"


def _first_to_grow(before: Examination, after: Examination) -> Iterator[str]:
    grown = growth.factors(before, after)
    if not grown:
        return
    lost = [name for name, factor in grown.items() if math.isinf(factor)]
    yield f"The first to grow, between {_label(before.saved)} and {_label(after.saved)}:"
    if len(lost) > _SHOWN and 2 * len(lost) > len(after.peaks):
        yield f"  {len(lost)} of {len(after.peaks)} were lost at once, so the checkpoints do not show where it began."
        return
    if lost:
        yield f"  {listed(list(map(repr, lost)), most=_SHOWN)}: no longer finite"
    for name in [name for name in grown if name not in lost][:_SHOWN]:
        yield f"  {name!r}: from {before.peaks[name]:.3g} to {after.peaks[name]:.3g}"
