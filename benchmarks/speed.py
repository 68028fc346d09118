"""What the Guard, the Trainer and `protect` cost, and what half precision gains."""

from __future__ import annotations

import statistics
from functools import partial

from safetrain.recovery.decision import Policy

from .contestants import hand_written, installed, norm_only, with_guard, without_tf32
from .racing import Plan, race, ratios
from .tables import interval, milliseconds, print_header, print_row, ratio

_FEW_WORKLOADS = ("mlp", "transformer", "conv_net", "wgan_gp")
_HOSTS = {
    "hand-written": "protected loop",
    "transformers": "protected transformers",
    "Lightning": "protected Lightning",
}


def guard(plan: Plan) -> None:
    """A turn's median leaves the audits out, so they are timed apart and added at their share of the steps."""
    columns = "Workload", "Precision", "Step, ms", "Norms alone", "An audited step", "Guard, audits included"
    print_header("Time relative to the hand-written loop", *columns)
    for name in plan.names():
        for precision in ("fp32", "fp16"):
            contestants = {"hand": hand_written, "Guard": with_guard}
            contestants |= {"norms": norm_only} if precision == "fp32" else {}
            times = race({key: (each, precision) for key, each in contestants.items()}, name, plan)
            pair = {"hand": (hand_written, precision), "audit": (partial(with_guard, audit_every=1), precision)}
            audit = statistics.mean(ratios(race(pair, name, Plan(plan.device, 1, None), turns=3), "audit", "hand"))
            total = [each + (audit - each) / Policy().audit_every for each in ratios(times, "Guard", "hand")]
            norms = ratio(times, "norms", "hand") if "norms" in times else ""
            print_row(name, precision, milliseconds(times["hand"]), norms, f"{audit:.1f}", interval(total))


def peers(plan: Plan) -> None:
    # On a CPU accelerate turns fp16 into fp32 and Lightning turns it into bf16, so only fp32 is the same for all.
    precision = "fp32" if plan.device.type == "cpu" else "fp16"
    others = installed("accelerate", "Lightning", "transformers", "anomaly mode", "Trainer")
    contestants = {"hand": hand_written, "hand-written again": hand_written, **others}
    print_header(f"Time relative to the hand-written loop, {precision}", "Workload", *list(contestants)[1:])
    for name in plan.names(_FEW_WORKLOADS):
        times = race({key: (each, precision) for key, each in contestants.items()}, name, plan, turns=6)
        print_row(name, *(ratio(times, key, "hand", 2) for key in list(contestants)[1:]))


def hosts(plan: Plan) -> None:
    precision = "fp32" if plan.device.type == "cpu" else "fp16"
    pairs = {stock: installed(stock, protected) for stock, protected in _HOSTS.items() if installed(stock)}
    print_header(f"With protect / without, {precision}", "Workload", *pairs)
    for name in plan.names(("transformer", "conv_net")):
        times = race({key: (each, precision) for pair in pairs.values() for key, each in pair.items()}, name, plan)
        print_row(name, *(ratio(times, _HOSTS[stock], stock) for stock in pairs))


def precisions(plan: Plan) -> None:
    columns = "Workload", "fp32 step, ms", "fp16 / fp32", "bf16 / fp32"
    print_header("Half precision in a Guard, TF32 off", *columns)
    for name in plan.names(_FEW_WORKLOADS):
        times = race({each: (without_tf32, each) for each in ("fp32", "fp16", "bf16")}, name, plan, turns=6)
        print_row(name, milliseconds(times["fp32"]), ratio(times, "fp16", "fp32", 2), ratio(times, "bf16", "fp32", 2))


def stock_autocast(plan: Plan) -> None:
    if plan.device.type != "cpu":
        return
    print_header("fp16 on a CPU, relative to fp32", "Workload", "torch's autocast", "safetrain's")
    entries = {
        "fp32": (hand_written, "fp32"),
        "stock": (partial(hand_written, stock=True), "fp16"),
        "ours": (hand_written, "fp16"),
    }
    for name in plan.names(["mlp"]):
        times = race(entries, name, plan, turns=3)
        print_row(name, ratio(times, "stock", "fp32", 1), ratio(times, "ours", "fp32", 2))
