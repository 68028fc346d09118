"""Explaining outside a Guard: any function, or a saved incident."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import torch_private
from ..audits import rounding
from ..diagnosis.blame import Finding, blame, blame_error, finding_from, swallowed_overflow
from ..diagnosis.origins import Origin
from ..diagnosis.tracer import Tracer
from ..incidents.incident import Incident, from_record
from ..precision.autocasting import DTYPES, default_device, resolve_precision
from ..precision.promotion import EVERYTHING, PrecisionPlan, Promotion
from ..replay.errors import may_be_numerical
from ..replay.step import batch_names
from ..search.calls import CallOutcome, finding_of, numbers_in
from ..session.reproducers import load_case
from ..state import nests
from ..state.losses import split_loss
from ..state.modules import module_paths, unwrap
from ..state.observer import Observer, needs_the_compiler
from ..state.random_state import RandomState, random_state_kept
from ..state.snapshot import BatchSnapshot, BufferSnapshot
from .backward_calls import BackwardCalls, BadGradients


def explain(function: Callable[..., Any], *args: Any, precision: str = "auto", **kwargs: Any) -> Incident | None:
    """Run `function(*args, **kwargs)` in `precision`. Return None if its result is sound, else the reason.

    Modules among the arguments give the incident its module path. Their buffers, the tensor arguments and the
    global random state are left as they were. If the function calls `backward`, the gradients are checked too, and
    bad ones end it there. An error that bad values or half precision caused is explained, and any other is raised.
    A finite result that rounding made materially wrong is a `precision_loss`. To confirm one, the function is called
    again, as far as its first `backward`.

    >>> import torch
    >>> incident = explain(lambda x: x @ x, torch.full((2, 2), 300.0), precision="fp16")
    >>> incident.kind, incident.op
    ('forward_overflow', 'matmul')
    """
    owner = getattr(function, "__self__", function)
    models = [value for value in (owner, *args, *kwargs.values()) if isinstance(value, nn.Module)]
    tensors = [*(weight for model in models for weight in model.parameters()), *nests.tensors_in((args, kwargs))]
    device = tensors[0].device if tensors else default_device()
    paths = module_paths(models)
    precision_plan = PrecisionPlan(DTYPES[resolve_precision(precision, device)], device, paths)
    inputs = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
    arguments = BatchSnapshot(list(inputs.values()), copy=True)
    buffers = BufferSnapshot(paths.values())
    buffers.capture()

    def call() -> list[Any]:
        return numbers_in(function(*args, **kwargs))

    def run(
        precision_plan: PrecisionPlan, observer: Observer, call: Callable[[], list[Any]] = call, *, keep: bool = False
    ) -> CallOutcome:
        """One call. Its gradients outlast it only if it is healthy, and is to `keep` them."""
        outcome = CallOutcome()
        backward = BackwardCalls(device, observer.before_backward)
        try:
            with (
                random_state_kept(device),
                precision_plan.installed(),
                observer.running(),
                torch_private.backward_seen_by_function_modes(),
                backward,
                precision_plan.forward(),
            ):
                outcome.results = call()
        except BadGradients as bad:
            outcome.results = [*bad.losses]
            outcome.gradients = bad.gradients
        except Exception as error:
            outcome.error = error
        finally:
            buffers.restore()
            arguments.restore()
        if not keep or not outcome.is_healthy:
            backward.restore()
        return outcome

    def replay(attempt: PrecisionPlan, trial: rounding.Trial) -> rounding.TrialResults | None:
        outcome = run(attempt, trial, lambda: rounding.results_of(call, attempt))
        return None if outcome.error or outcome.gradients else trial.outcome(outcome.results)

    screen = rounding.RoundingObserver(paths)
    first = run(precision_plan, screen if precision_plan.half_dtypes else Observer(), keep=True)
    if first.error is not None and needs_the_compiler(first.error):
        first = run(precision_plan, Observer(), keep=True)
    if first.is_healthy:
        verdicts = rounding.investigate(precision_plan, screen.suspects(), replay, cure=False)
        return next((verdict.incident for verdict in verdicts if verdict.incident), None)
    if first.error is not None and not may_be_numerical(first.error):
        raise first.error
    tracer = Tracer(paths, {name: value for name, value in inputs.items() if nests.tensors_in(value)})
    finding = finding_of(tracer, traced := run(precision_plan, tracer))
    if first.error is not None and (
        traced.error is None or (finding.is_guess and run(precision_plan.promoting(EVERYTHING), Observer()).error)
    ):
        raise first.error
    return finding.incident


def reproduce(
    path: str | os.PathLike[str],
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Any],
    *,
    also_restore: Sequence[nn.Module] = (),
    stop: bool = False,
) -> Incident | None:
    """Run a step that `Guard(save_incidents=...)` saved, and explain it. Return None if it no longer fails.

    The saved weights are loaded into `model` and `also_restore`. With `stop=True`, FloatingPointError is raised
    from inside the op at fault, so that a post-mortem debugger opens on your own frames.
    """
    case = load_case(Path(path))
    models = [model, *also_restore]
    for each, state in zip(models, case["models"], strict=False):
        unwrap(each).load_state_dict(state)
    paths = module_paths(models)
    for name, module in paths.items():
        module.training = case["training"].get(name, module.training)
    device = next(model.parameters()).device
    batches = _placed(case["batches"], case.get("elsewhere", {}), device, model)
    precision_plan = PrecisionPlan(case["dtype"], device, paths, [Promotion(**saved) for saved in case["promotions"]])
    saved = from_record(case["incident"])
    tracer = _Stopper(paths, batch_names(batches), at=saved if stop else None)
    model.zero_grad()
    try:
        with random_state_kept(device), precision_plan.installed(), tracer.running():
            RandomState(**case["random"]).restore(device)
            for batch in batches:
                with precision_plan.forward():
                    loss, _ = split_loss(loss_fn(model, batch))
                tracer.before_backward(loss)
                (loss.float() * (case["scale"] / len(batches))).backward()
    except Exception as error:
        if stop or not may_be_numerical(error):
            raise
        finding: Finding | None = blame_error(tracer, error)
        # Only fp32 could vouch for a guess, and it did so when this very fault was saved.
        if finding and finding.is_guess and not _is_same_fault(finding.incident, saved):
            raise
    else:
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        finding = blame(tracer, tracer.losses, gradients, list(model.buffers()))
        if finding.incident.kind == "not_reproduced":
            finding = swallowed_overflow(tracer)
    if finding and stop:
        raise FloatingPointError(str(finding.incident))
    return None if finding is None else dataclasses.replace(finding.incident, step=saved.step)


def _placed(batches: list[Any], elsewhere: dict[str, str], device: torch.device, model: nn.Module) -> Any:
    """The batches on the model's `device`, but for the tensors that the step had kept `elsewhere`, such as lengths."""
    usable = {"cpu", *(str(weight.device) for weight in model.parameters())}
    homes = {id(tensor): elsewhere.get(name) for name, tensor in nests.named_tensors(batches)}
    return nests.map_tensors(lambda t: t.to(homes[id(t)] if homes[id(t)] in usable else device), batches)


def _is_same_fault(one: Incident, other: Incident) -> bool:
    return (one.kind, one.op, one.module, one.source) == (other.kind, other.op, other.module, other.source)


class _Stopper(Tracer):
    """Raises from inside the op at which the fault `at` is born."""

    def __init__(self, *args: Any, at: Incident | None) -> None:
        super().__init__(*args)
        self._at = at

    def on_birth(self, origin: Origin) -> None:
        if self._at and _is_same_fault(born := finding_from(origin, self.sites).incident, self._at):
            raise FloatingPointError(str(born))
