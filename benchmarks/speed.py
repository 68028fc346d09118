"""What the Guard, the Trainer and `protect` cost, and what half precision gains."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial

from safetrain.settings import Settings

from .contestants import hand_written, installed, norm_only, with_guard, without_tf32
from .racing import DEFAULT, StepPlan, race, ratios
from .tables import milliseconds, print_header, print_row, ratio, ratio_interval

_FEW_WORKLOADS = ("mlp", "transformer", "conv_net", "wgan_gp")
_HOSTS = {
    "hand-written": "protected loop",
    "transformers": "protected transformers",
    "Lightning": "protected Lightning",
}


def guard(plan: StepPlan) -> None:
    """A round ends before the next audit is due, so audits are timed apart and added at their share of the steps."""
    columns = [f"{who}, {allocator}" for allocator in plan.allocators for who in ("Norms alone", "Guard")]
    print_header("Time relative to the hand-written loop", "Workload", "Precision", "Step, ms", "Audit", *columns)
    for name, precision in itertools.product(plan.names(), ("fp32", "fp16")):
        contestants = {"hand": hand_written, "Guard": partial(with_guard, in_mid_run=True)}
        contestants |= {"Norms alone": norm_only} if precision == "fp32" else {}
        raced = race({key: (each, precision) for key, each in contestants.items()}, name, plan)
        audit, cells = _audited_step(name, precision, plan), {}
        for allocator, times in raced.items():
            steps = ratios(times, "Guard", "hand")
            cells[f"Guard, {allocator}"] = [each + (audit - each) / Settings().audit_every for each in steps]
            if "Norms alone" in times:
                cells[f"Norms alone, {allocator}"] = ratios(times, "Norms alone", "hand")
        figures = (ratio_interval(cells[column]) if column in cells else "" for column in columns)
        print_row(name, precision, milliseconds(raced[DEFAULT]["hand"]), f"{audit:.1f}", *figures)


def _audited_step(workload: str, precision: str, plan: StepPlan) -> float:
    pair = {"hand": (hand_written, precision), "audit": (partial(with_guard, audit_every=1), precision)}
    return ratios(race(pair, workload, replace(plan, rounds=1), turns=3)[DEFAULT], "audit", "hand")[0]


def peers(plan: StepPlan) -> None:
    # On a CPU accelerate turns fp16 into fp32 and Lightning turns it into bf16, so only fp32 is the same for all.
    precision = "fp32" if plan.device.type == "cpu" else "fp16"
    others = {"hand-written again": hand_written}
    others |= installed("accelerate", "Lightning", "transformers", "anomaly mode", "Trainer")
    entries = {key: (each, precision) for key, each in {"hand": hand_written, **others}.items()}
    print_header(f"Time relative to the hand-written loop, {precision}", "Workload", "Allocator", *others)
    for name in plan.names(_FEW_WORKLOADS):
        for allocator, times in race(entries, name, plan, turns=4).items():
            print_row(name, allocator, *(ratio(times, key, "hand", 2) for key in others))


def hosts(plan: StepPlan) -> None:
    precision = "fp32" if plan.device.type == "cpu" else "fp16"
    pairs = {stock: installed(stock, protected) for stock, protected in _HOSTS.items() if installed(stock)}
    entries = {key: (each, precision) for pair in pairs.values() for key, each in pair.items()}
    print_header(f"With protect / without, {precision}", "Workload", "Allocator", *pairs)
    for name in plan.names(("transformer", "conv_net")):
        for allocator, times in race(entries, name, plan).items():
            print_row(name, allocator, *(ratio(times, _HOSTS[stock], stock) for stock in pairs))


def precisions(plan: StepPlan) -> None:
    columns = "Workload", "Allocator", "fp32 step, ms", "fp16 / fp32", "bf16 / fp32"
    print_header("Half precision in a Guard, TF32 off", *columns)
    entries = {each: (without_tf32, each) for each in ("fp32", "fp16", "bf16")}
    for name in plan.names(_FEW_WORKLOADS):
        for allocator, times in race(entries, name, plan, turns=4).items():
            halves = (ratio(times, each, "fp32", 2) for each in ("fp16", "bf16"))
            print_row(name, allocator, milliseconds(times["fp32"]), *halves)


def stock_autocast(plan: StepPlan) -> None:
    if plan.device.type != "cpu":
        return
    print_header("fp16 on a CPU, relative to fp32", "Workload", "torch's autocast", "safetrain's")
    entries = {
        "fp32": (hand_written, "fp32"),
        "stock": (partial(hand_written, stock=True), "fp16"),
        "ours": (hand_written, "fp16"),
    }
    for name in plan.names(["mlp"]):
        times = race(entries, name, plan, turns=2)[DEFAULT]
        print_row(name, ratio(times, "stock", "fp32", 1), ratio(times, "ours", "fp32", 2))
