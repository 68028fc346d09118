"""What the Guard and the Trainer cost, and what half precision gains."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .contestants import CONTESTANTS, enter, hand_written, norm_only, with_guard
from .racing import WARM_UP_STEPS, milliseconds, print_header, print_row, race, ratio
from .workloads import Workload, catalogue


@dataclass(frozen=True)
class Plan:
    device: torch.device
    rounds: int
    only: list[str] | None

    def workloads(self) -> Iterator[tuple[str, Workload]]:
        for name, build in catalogue(full=self.device.type != "cpu").items():
            if not self.only or name in self.only:
                torch.manual_seed(0)
                yield name, build(self.device)


def guard(plan: Plan) -> None:
    columns = "Workload", "fp32 step, ms", "Norm alone", "Guard, fp32", "Guard, fp16"
    print_header("Time relative to the hand-written loop", *columns)
    for name, work in plan.workloads():
        times = {}
        for precision, extra in (("fp32", {"norm": norm_only}), ("fp16", {})):
            contestants = {"hand": hand_written, "Guard": with_guard, **extra}
            entered = {each: enter(contestant, work, precision) for each, contestant in contestants.items()}
            times[precision] = race(entered, work.batch, plan.device, rounds=4 * plan.rounds, turn=0.05, warm_up=1)
        ratios = [
            ratio(times[precision], top, "hand")
            for precision, top in (("fp32", "norm"), ("fp32", "Guard"), ("fp16", "Guard"))
        ]
        print_row(name, milliseconds(times["fp32"]["hand"]), *ratios)


def audits(plan: Plan) -> None:
    """Short turns cancel drift. They are added up until they span an audit, which their median would leave out."""
    print_header("Guard / hand-written loop on the MLP, over spans of 500 steps", "Precision", "Ratio")
    steps, turns = 20, 25
    work = catalogue(full=False)["mlp"](plan.device)
    for precision in ("fp32", "fp16"):
        pair = {"hand": enter(hand_written, work, precision), "Guard": enter(with_guard, work, precision)}
        times = race(pair, work.batch, plan.device, rounds=turns * plan.rounds, steps=steps)
        spans = {
            name: [sum(each[at : at + turns]) for at in range(0, len(each), turns)] for name, each in times.items()
        }
        print_row(precision, ratio(spans, "Guard", "hand"))


def peers(plan: Plan) -> None:
    # On a CPU accelerate turns fp16 into fp32 and Lightning turns it into bf16, so only fp32 is the same for all.
    precision = "fp32" if plan.device.type == "cpu" else "fp16"
    names = list(CONTESTANTS)
    versus = [("Trainer", "Lightning")] if "Lightning" in names else []
    columns = *names[1:], *(" / ".join(pair) for pair in versus)
    print_header(f"Time relative to the hand-written loop, {precision}", "Workload", *columns)
    for name, work in plan.workloads():
        entered = {each: enter(CONTESTANTS[each], work, precision) for each in names}
        times = race(entered, work.batch, plan.device, rounds=plan.rounds, turn=0.2, warm_up=WARM_UP_STEPS)
        print_row(name, *(ratio(times, *pair) for pair in [*((each, names[0]) for each in names[1:]), *versus]))


def precisions(plan: Plan) -> None:
    print_header(
        "Half precision in the hand-written loop, TF32 off", "Workload", "fp32 step, ms", "fp16 / fp32", "bf16 / fp32"
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for name, work in plan.workloads():
            entered = {precision: enter(hand_written, work, precision) for precision in ("fp32", "fp16", "bf16")}
            times = race(entered, work.batch, plan.device, rounds=2 * plan.rounds, turn=0.05, warm_up=1)
            print_row(name, milliseconds(times["fp32"]), ratio(times, "fp16", "fp32"), ratio(times, "bf16", "fp32"))


def stock_autocast(plan: Plan) -> None:
    if plan.device.type != "cpu":
        return
    print_header("Stock CPU fp16 autocast / ours", "Workload", "Stock step, ms", "Ratio")
    for name, work in Plan(plan.device, plan.rounds, ["mlp", "conv_net"]).workloads():
        pair = {"stock": enter(hand_written, work, "fp16", stock=True), "ours": enter(hand_written, work, "fp16")}
        times = race(pair, work.batch, plan.device, rounds=plan.rounds, turn=0.2, warm_up=0)
        print_row(name, milliseconds(times["stock"]), ratio(times, "stock", "ours", 1))
