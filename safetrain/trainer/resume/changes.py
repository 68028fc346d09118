"""Carries what the user changed for a resume into the checkpoint's state, before that is loaded."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from ... import torch_private
from ...errors import CheckpointError
from ..models.declared_settings import Change, GroupChange, differences, group_differences, group_settings
from ..models.guarded_models import is_plateau
from ..run import TrainerRun

_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")  # What schedulers start from.
_NEED_STATE = ("amsgrad", "centered")  # Switched on, they need tensors that the saved state lacks.
_FIRST_STEP_ONLY = ("initial_accumulator_value",)
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch", "_last_lr")
_ROUNDING = 1e-6
_FOLLOW_THE_RATE = ("base_lrs", "max_lrs", "_last_lr")


def follow_changes(run: TrainerRun, state: dict[str, Any], changed: Mapping[str, tuple[Any, Any]]) -> None:
    """Rewrite a checkpoint's `state` to follow the program, and tell the user. `changed` are the Trainer's settings."""
    processes = run.processes
    if "declared" not in state:
        processes.warn(
            "This checkpoint is of format 1, so the optimizers and schedulers go on with the settings stored in "
            "it, whatever the program now asks for. To change those, start a new run with init_from."
        )
        return
    changes = _Changes(run, state["ensemble"])
    changes.apply(state["declared"], metric_changed="best" in changed and not run.settings.best_is_implied)
    plain = []
    for key, (old, new) in changed.items():
        if key == "seed":
            changes.refused.append(f"the random numbers go on from seed {old} and not {new}")
        elif key in run.settings.BOOKKEEPING:
            plain.append(f"{key} from {old} to {new}")
        else:
            changes.applied.append(f"{key} from {old} to {new}")
    if plain:
        processes.announce(f"This resume changes {', '.join(plain)}.")
    if changes.applied:
        processes.warn(" ".join([f"This resume changes {', '.join(changes.applied)}.", *changes.new_rates]))
    if changes.refused:
        advice = "To change that, start a new run with init_from."
        processes.warn(f"Some changes cannot take effect in a resume: {'; '.join(changes.refused)}. {advice}")


class _Changes:
    """Finds where the program differs from the one that wrote the checkpoint, and rewrites `ensemble` to follow it.

    A changed schedule is run from its start to the checkpoint's step, so it goes on as if it had always been so.
    """

    def __init__(self, run: TrainerRun, ensemble: dict[str, Any]) -> None:
        self._guarded = run.guarded
        self._declared = run.declared
        self._ensemble = ensemble
        self.applied: list[str] = []
        self.refused: list[str] = []
        self.new_rates: list[str] = []

    def apply(self, old: Mapping[str, Any], *, metric_changed: bool) -> None:
        """`old` is what the checkpoint's program declared."""
        schedulers = self._guarded.all_schedulers()
        in_schedulers = [
            differences(old["schedulers"][at], self._declared.schedulers[at]) + self._changed_rates(scheduler, at)
            for at, scheduler in enumerate(schedulers)
        ]
        edits = self._declared.edits_since_last_run()
        for index, groups in enumerate(self._declared.groups):
            in_groups = group_differences(old["groups"][index], groups)
            self._follow_optimizer(index, in_groups, edits.get(index, []), in_schedulers)
        for at, scheduler in enumerate(schedulers):
            if is_plateau(scheduler) and (in_schedulers[at] or metric_changed):
                self._renew_plateau(at, scheduler, in_schedulers[at], metric_changed)

    def _follow_optimizer(
        self, index: int, in_groups: list[GroupChange], edits: list[GroupChange], in_schedulers: list[list[Change]]
    ) -> None:
        optimizers = self._guarded.all_optimizers()
        optimizer = optimizers[index]
        saved = self._ensemble["optimizers"][index]["param_groups"]
        rates = [group_settings(group).get("lr") for group in saved]
        changed = {(group, key) for group, key, *_ in in_groups}
        schedules = {
            at: scheduler
            for at, scheduler in enumerate(self._guarded.all_schedulers())
            if not is_plateau(scheduler) and (len(optimizers) == 1 or _drives(scheduler, optimizer))
        }
        own = [each for at in schedules for each in in_schedulers[at] if _last(each[0]) not in _FOLLOW_THE_RATE]
        retimed = set(range(len(saved))) if own else {group for group, key in changed if key in _RATES}
        self._note_groups(index, in_groups + edits)
        self._note_scheduler(own)
        if retimed and schedules:
            moved = self._catch_up(optimizer, schedules)
            changed |= {(group, key) for group in retimed for key in (*_RATES, *moved)}
        for group, key in changed | {(group, key) for group, key, *_ in edits}:
            live = optimizer.param_groups[group]
            if key in live and not _cannot_change(optimizer, key, saved[group].get(key)):
                saved[group][key] = copy.deepcopy(live[key])
        now = [group_settings(group).get("lr") for group in saved]
        if schedules and now != rates:
            self.new_rates.append(f"The learning rate goes on at {_shown(now)}, and was {_shown(rates)}.")

    def _changed_rates(self, scheduler: Any, at: int) -> list[Change]:
        saved = self._ensemble["schedulers"][at]
        # A rollback lowers the groups' rates at once, and the scheduler's last ones only at its next step.
        in_groups = [group.get("lr", 0) for each in self._ensemble["optimizers"] for group in each["param_groups"]]
        changes = []
        for function, base, last in _rate_functions(scheduler, saved):
            factor = function(saved["last_epoch"])
            if factor == function(0):  # It may follow the Trainer or a metric, and not its argument.
                continue
            if not any(math.isclose(base * factor, rate, rel_tol=_ROUNDING) for rate in (last, *in_groups)):
                changes.append(("rate at this step", float(last), float(base * factor)))
        return changes

    def _note_groups(self, index: int, changes: list[GroupChange]) -> None:
        optimizer = self._guarded.all_optimizers()[index]
        saved = self._ensemble["optimizers"][index]["param_groups"]
        scheduled = {group for group, key, *_ in changes if key == "initial_lr"}
        for group, key, old, new in changes:
            if key == "lr" and group in scheduled:
                continue
            what = f"{self._group_name(index, group)}{'lr' if key == 'initial_lr' else key}"
            if _cannot_change(optimizer, key, saved[group].get(key)):
                self.refused.append(f"{what} stays {old} and does not become {new}")
                self._declared.groups[index][group][key] = old  # So that every later resume says so too.
            else:
                self.applied.append(f"{what} from {_shown(old)} to {_shown(new)}")

    def _note_scheduler(self, changes: list[Change]) -> None:
        # Private entries mostly follow from the arguments, so they are named only if nothing else differs.
        public = [each for each in changes if not each[0].startswith("_")] or changes
        told = (f"the scheduler's {_last(key)} from {_shown(old)} to {_shown(new)}" for key, old, new in public)
        self.applied += dict.fromkeys(told)

    def _group_name(self, index: int, group: int) -> str:
        guarded = self._guarded
        name = [name for name, optimizers in guarded.optimizers.items() for _ in optimizers][index]
        has_groups = len(guarded.all_optimizers()[index].param_groups) > 1
        owner = f"{name}'s " if guarded.is_named else ""
        return f"{owner}group {group}'s " if has_groups else owner

    def _catch_up(self, optimizer: Any, schedules: Mapping[int, Any]) -> set[str]:
        """Advance the program's new schedulers to the checkpoint's step. Return the groups' keys that they moved."""
        saved = self._ensemble["schedulers"]
        counts = {at: (_count(saved[at]), _count(each.state_dict())) for at, each in schedules.items()}
        if None in (count for pair in counts.values() for count in pair):
            raise CheckpointError(
                "The learning rate or its schedule has changed, but a scheduler has no last_epoch by which to find "
                "its place. Resume with the earlier settings, or start a new run with init_from."
            )
        missing = {at: max((then or 0) - (now or 0), 0) for at, (then, now) in counts.items()}
        groups = [{key: copy.deepcopy(v) for key, v in g.items() if key != "params"} for g in optimizer.param_groups]
        states = {at: copy.deepcopy(each.state_dict()) for at, each in schedules.items()}
        torch_private.mark_as_stepped(optimizer)
        longest = max(missing.values())
        try:
            for done in range(longest):  # An epoch scheduler's turns are spread between the others'.
                for at, scheduler in schedules.items():
                    if (done + 1) * missing[at] // longest > done * missing[at] // longest:
                        scheduler.step()
        except ValueError as error:
            for at, scheduler in schedules.items():
                scheduler.load_state_dict(states[at])
            for group, before in zip(optimizer.param_groups, groups, strict=True):
                group.update(before)
            raise CheckpointError(
                f"The changed schedule does not reach the checkpoint's {longest} updates ({error}). Make it longer."
            ) from error
        for at, scheduler in schedules.items():
            saved[at] = scheduler.state_dict()
        pairs = zip(groups, optimizer.param_groups, strict=True)
        return {key for pair in pairs for key, *_ in differences(*map(group_settings, pair))}

    def _renew_plateau(self, at: int, scheduler: Any, changes: list[Change], new_metric: bool) -> None:
        saved = self._ensemble["schedulers"][at]
        fresh = scheduler.state_dict()
        self._note_scheduler([each for each in changes if each[0] not in (*_PLATEAU_PROGRESS, "mode_worse")])
        is_comparable = not new_metric and saved.get("mode") == fresh["mode"]
        progress = {key: saved[key] for key in _PLATEAU_PROGRESS if key in saved and is_comparable}
        self._ensemble["schedulers"][at] = fresh | progress


def has_lower_rate(run: TrainerRun, ensemble: Mapping[str, Any]) -> bool:
    """Whether a schedule's function now gives a lower rate at the checkpoint's step than it did then."""
    return any(
        base * function(saved["last_epoch"]) < (1 - _ROUNDING) * last
        for scheduler, saved in zip(run.guarded.all_schedulers(), ensemble["schedulers"], strict=False)
        for function, base, last in _rate_functions(scheduler, saved)
    )


def _rate_functions(scheduler: Any, saved: Mapping[str, Any]) -> list[tuple[Any, Any, Any]]:
    """Each group's function, with its saved base rate and last rate.

    A state dict leaves out a LambdaLR's functions, so a changed one shows only in the rate that it gives.
    """
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate's wrapper.
    if not isinstance(scheduler, LambdaLR) or any(saved.get("lr_lambdas", [True])):  # Objects are in the state.
        return []
    return list(zip(scheduler.lr_lambdas, saved["base_lrs"], saved["_last_lr"], strict=False))


def _drives(scheduler: Any, optimizer: Any) -> bool:
    own = getattr(getattr(scheduler, "scheduler", scheduler), "optimizer", None)
    return getattr(own, "param_groups", None) is optimizer.param_groups


def _cannot_change(optimizer: Any, key: str, saved: Any) -> bool:
    needs_state = key in _NEED_STATE or (key == "momentum" and "centered" in optimizer.defaults)  # RMSprop's.
    return key in _FIRST_STEP_ONLY or (needs_state and not saved)


def _count(state: Mapping[str, Any]) -> int | None:
    """How often a scheduler has advanced. A ChainedScheduler leaves the counting to its parts."""
    count = state.get("last_epoch")
    if isinstance(count, (int, float)):
        return int(count)
    return next(map(_count, state.get("_schedulers", ())), None)


def _last(path: str) -> str:
    return path.rpartition(".")[2]


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return _shown(value[0]) if len(value) == 1 else f"({', '.join(map(_shown, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
