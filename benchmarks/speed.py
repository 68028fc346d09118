"""What a healthy step costs by each way in, and what half precision gains."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

from . import contestants
from .contestants import AUDIT_EVERY, CONTESTANTS, hand_written, in_mid_run, installed
from .racing import race, ratio
from .tables import Figure, Row, Setup, Table, milliseconds
from .workloads import WORKLOADS

_audited_steps: dict[tuple[str, str], float] = {}
"""Each is timed in the first round only. Its noise counts once in AUDIT_EVERY steps."""


def _guard(setup: Setup) -> Iterator[Row]:
    """A round ends before the next audit is due, so audits are timed apart and added at their share of the steps."""
    workloads = setup.workloads("wide_mlp", "deep_mlp", "transformer", "conv_net")
    for name, precision in itertools.product(workloads, ("fp32", "fp16")):
        plain = hand_written, precision
        if (name, precision) not in _audited_steps:
            pair = {"plain": plain, "audit": (partial(contestants.with_guard, audit_every=1), precision)}
            _audited_steps[name, precision] = ratio(race(pair, WORKLOADS[name], setup, turns=2), "audit", "plain").value
        audit = _audited_steps[name, precision]
        entries = {"plain": plain, "Guard": (in_mid_run, precision), "norms": (contestants.norms_alone, precision)}
        times = race(entries, WORKLOADS[name], setup)
        usual = ratio(times, "Guard", "plain").value
        cells = {
            "Plain step, ms": milliseconds(times["plain"]),
            "Norms alone": ratio(times, "norms", "plain", 3),
            "Guard": Figure(usual + (audit - usual) / AUDIT_EVERY, 3),
            "An audited step": Figure(audit, 1, has_interval=False),
        }
        yield f"{name}, {precision}", cells


def _script(setup: Setup) -> Iterator[Row]:
    """A round has thousands of steps, and so its share of the audits."""
    entries = {
        "plain": (contestants.script, "fp32"),
        "bare": (contestants.script_with_bare_checks, "fp32"),
        "protected": (partial(contestants.script, protected=True), "fp32"),
    }
    for name in setup.workloads("policy"):
        times = race(entries, WORKLOADS[name], setup, turns=24)
        cells = {
            "Plain step, ms": milliseconds(times["plain"], 2),
            "Bare checks": ratio(times, "bare", "plain"),
            "Protected": ratio(times, "protected", "plain"),
        }
        yield name, cells


def _masters(setup: Setup) -> Iterator[Row]:
    entries = {
        "masters": (contestants.with_masters, "bf16"),
        "fp32": (in_mid_run, "bf16"),
        "plain": (contestants.with_bf16_weights, "bf16"),
    }
    for name in setup.workloads("wide_mlp", "transformer"):
        times = race(entries, WORKLOADS[name], setup)
        cells = {
            "Step with masters, ms": milliseconds(times["masters"]),
            "Masters / Guard with fp32 weights": ratio(times, "masters", "fp32"),
            "Masters / plain bf16 weights": ratio(times, "masters", "plain"),
        }
        yield name, cells


def _hosts(setup: Setup) -> Iterator[Row]:
    # On a CPU transformers turns fp16 into fp32 and Lightning turns it into bf16, so only fp32 is the same for all.
    precision = "fp32" if setup.device.type == "cpu" else "fp16"
    pairs = {"protected transformers": "transformers", "protected Lightning": "Lightning", "Trainer": "hand-written"}
    for name, ours in itertools.product(setup.workloads("transformer"), installed(*pairs)):
        times = race({each: (CONTESTANTS[each], precision) for each in (pairs[ours], ours)}, WORKLOADS[name], setup)
        cells = {"Plain step, ms": milliseconds(times[pairs[ours]]), "Ratio": ratio(times, ours, pairs[ours])}
        yield f"{ours} / {pairs[ours]}, on the {name} in {precision}", cells


def _precisions(setup: Setup) -> Iterator[Row]:
    entries = {each: (contestants.without_tf32, each) for each in ("fp32", "fp16", "bf16")}
    for name in setup.workloads("transformer", "conv_net"):
        times = race(entries, WORKLOADS[name], setup, turns=4)
        halves = {f"{each} / fp32": ratio(times, each, "fp32") for each in ("fp16", "bf16")}
        yield name, {"fp32 step, ms": milliseconds(times["fp32"]), **halves}


GUARD = Table("A Guard / a hand-written loop", "Workload", _guard, seconds=270)
SCRIPT = Table("A protected script / the same script", "Workload", _script, seconds=25)
MASTERS = Table("Master weights", "Workload", _masters, seconds=45)
HOSTS = Table("Trainers", "Compared", _hosts, seconds=60, imports=contestants.HOST_MODULES)
PRECISIONS = Table("Half precision / fp32", "Workload", _precisions, seconds=35)
