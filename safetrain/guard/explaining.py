"""Explaining outside a Guard: any function, or a saved incident."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..audits import rounding
from ..audits.schedule import AuditObserver
from ..audits.stored import StateWrites, stalls_in
from ..diagnosis.blame import Finding, finding_from, swallowed_overflow
from ..diagnosis.origins import Origin
from ..diagnosis.tracer import Tracer
from ..incidents.incident import Incident, from_record
from ..parallel.ranks import ALONE
from ..precision.autocasting import DTYPES, default_device, resolve_precision
from ..precision.exchanges import ExchangedPlan, KernelExchanges
from ..precision.promotion import PrecisionPlan, Promotion
from ..replay.calls import CalledModels
from ..replay.errors import may_be_numerical
from ..replay.loss_function import add_batches
from ..replay.step import Step, StepOptions
from ..replay.trained_models import TrainedModels
from ..search.faults import FaultSearch
from ..search.kernels import CompiledNodes, ExchangeSearch, blaming_the_compiler, compiled_paths
from ..session.reproducers import load_case
from ..state import nests
from ..state.modules import module_paths, named_state, unwrap
from ..state.observer import needs_the_compiler
from ..state.snapshots.random_state import RandomState, random_state_kept
from ..state.tensors import is_dense
from .backward_calls import FunctionReplay


def explain(function: Callable[..., Any], *args: Any, precision: str = "auto", **kwargs: Any) -> Incident | None:
    """Run `function(*args, **kwargs)` in `precision`. Return None if its result is sound, else the reason.

    Modules among the arguments give the incident its module path. Their buffers and tensor attributes, the tensor
    arguments and the global random state are left as they were. If the function calls `backward`, the gradients are
    checked too, and bad ones end it there. An error that bad values or half precision caused is explained, and any
    other is raised.
    A finite result that rounding made materially wrong is a `precision_loss`. To look for one, the function is called
    again, as far as its first `backward`.

    Pass the precision that failed: "auto" is fp32 on a CPU. No loss scale is applied.

    >>> import torch
    >>> incident = explain(lambda x: x @ x, torch.full((2, 2), 300.0), precision="fp16")
    >>> incident.kind, incident.op
    ('forward_overflow', 'matmul')
    """
    owner = getattr(function, "__self__", function)
    models = [value for value in (owner, *args, *kwargs.values()) if isinstance(value, nn.Module)]
    tensors = [*(weight for model in models for weight in model.parameters()), *nests.tensors_in((args, kwargs))]
    device = tensors[0].device if tensors else default_device()
    called = CalledModels(models, device)
    paths = called.model_index.paths
    precision_plan = PrecisionPlan(DTYPES[resolve_precision(precision, device)], device, paths)
    arguments = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
    replay_of = functools.partial(_replay_of, called, arguments)

    def call() -> Any:
        return function(*args, **kwargs)

    replay = replay_of(call)
    writes = StateWrites(paths)
    values = rounding.ValueTrace()
    observer = AuditObserver(writes=writes, values=values)
    with replay.rewinding():
        first = replay.run(precision_plan, 1.0, observer if precision_plan.half_dtypes else None)
        was_uncompiled = first.healthy and precision_plan.half_dtypes and compiled_paths(replay)
        if was_uncompiled or (first.error is not None and needs_the_compiler(first.error)):
            first = replay.run(precision_plan, 1.0)
        if not first.healthy:
            return _why_failed(replay, precision_plan, first.error)
        replay.keep_gradients()

    def run_trial(attempt: PrecisionPlan, trial: rounding.ValueTrace) -> rounding.TrialResults | None:
        results: list[tuple[str, Tensor]] = []
        until_backward = replay_of(lambda: results.extend(rounding.results_of(call, attempt)))
        with until_backward.rewinding(), values.repeated_by(trial):
            return rounding.sketch(results) if until_backward.trial(attempt, 1.0, trial).healthy else None

    stalled = next((each.incident for each in stalls_in(writes)), None)
    if stalled is not None or not precision_plan.can_promote:
        return stalled
    found = rounding.Fp32Comparison(precision_plan, run_trial, ALONE).find()
    return found.incident if found else None


def _replay_of(called: CalledModels, arguments: dict[str, Any], call: Callable[[], Any]) -> FunctionReplay:
    model_index = called.model_index
    inputs = {name: value for name, value in arguments.items() if nests.tensors_in(value)}
    # A snapshot copies a large attribute only once an earlier step has written to it, and here there is none.
    attributes = [value for module in model_index.modules for value in vars(module).values() if type(value) is Tensor]
    writable = [*arguments.values(), *filter(is_dense, attributes)]
    counts_writes = not any(tensor.is_inference() for _, _, tensor in named_state(model_index.paths))
    return FunctionReplay(called, lambda _: call(), writable, inputs, thorough=counts_writes)


def _why_failed(replay: FunctionReplay, precision_plan: PrecisionPlan, error: Exception | None) -> Incident:
    """The incident of a call that was not finite, or ended in an `error`. A bug is raised."""
    if error is not None and not may_be_numerical(error):
        raise error
    search = FaultSearch(replay)
    finding = search.why_failed(precision_plan, 1.0)
    if error is None:
        return _with_kernels_tried(search, precision_plan, finding)
    fault = search.behind_error(finding, precision_plan, will_cure=False)
    if fault is None:
        raise error
    return fault.incident


def _with_kernels_tried(
    search: FaultSearch[FunctionReplay], precision_plan: PrecisionPlan, finding: Finding
) -> Incident:
    """A `faulty_kernel` if the same math is sound another way, or else the best incident that there is."""
    replay = search.replay
    if finding.incident.kind != "not_reproduced":
        exchanges = KernelExchanges()
        return (
            ExchangeSearch(search, exchanges, ExchangedPlan(precision_plan, exchanges), 1.0).examine(finding).incident
        )
    if finding.incident.file is not None:  # It reads memory that was never written.
        return finding.incident
    replay.rewind()
    before = RandomState.capture(precision_plan.device)
    graph = CompiledNodes()
    fails_compiled = not replay.run(precision_plan, 1.0, graph).healthy and (graph.found or compiled_paths(replay))
    # Compiled code draws other dropout masks, and then the fault may be the model's.
    if fails_compiled and RandomState.capture(precision_plan.device).equals(before):
        return blaming_the_compiler(replay, replay.inputs)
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
    shares = case.get("shares")
    if shares is not None and not (min(shares) >= 0 and 0 < sum(shares) < math.inf):  # As when all weights were 0.
        shares = None
    with random_state_kept(device):
        RandomState(**case["random"]).restore(device)
        step = Step(TrainedModels(models, model.parameters), StepOptions(copy_batches=True, thorough=True))
        add_batches(step, loss_fn, batches, shares)
        # On one of several ranks, the shares need not add up to 1.
        scale = case["scale"] * (1.0 if shares is None else sum(shares))
        # A debugger must find the model and the batch as they were at the fault.
        with contextlib.nullcontext() if stop else step.rewinding():
            finding = _run_saved(step, precision_plan, scale, saved, stop=stop)
        step.rewind()
    if finding is None:
        return None
    if stop:
        raise FloatingPointError(str(finding.incident))
    return dataclasses.replace(finding.incident, step=saved.step)


def _run_saved(
    step: Step, precision_plan: PrecisionPlan, scale: float, saved: Incident, *, stop: bool
) -> Finding | None:
    """The step's fault, from a single pass, so that a breakpoint is met once."""
    search = FaultSearch(step)
    paths = precision_plan.paths
    tracer = _StoppingTracer(paths, step.inputs, at=saved) if stop else Tracer(paths, step.inputs)
    try:
        step.run_uncaught(precision_plan, scale, tracer)
    except Exception as error:
        if stop or not may_be_numerical(error):
            raise
        finding = search.finding_of(tracer, error, precision_plan, 1.0)
        # Only fp32 could vouch for a guess, and it did so when this very fault was saved.
        if finding.is_guess and not _is_same_fault(finding.incident, saved):
            raise
        return finding
    finding = search.finding_of(tracer, None, precision_plan, 1.0)
    return swallowed_overflow(tracer) if finding.incident.kind == "not_reproduced" else finding


def _placed(batches: list[Any], elsewhere: dict[str, str], device: torch.device, model: nn.Module) -> Any:
    """The batches on the model's `device`, but for the tensors that the step had kept `elsewhere`, such as lengths."""
    usable = {"cpu", *(str(weight.device) for weight in model.parameters())}
    homes = {id(tensor): elsewhere.get(name) for name, tensor in nests.named_tensors(batches)}
    return nests.map_tensors(lambda t: t.to(homes[id(t)] if homes[id(t)] in usable else device), batches)


def _is_same_fault(one: Incident, other: Incident) -> bool:
    return (one.kind, one.op, one.module, one.source) == (other.kind, other.op, other.module, other.source)


class _StoppingTracer(Tracer):
    """Raises from inside the op at which the fault `at` is born."""

    def __init__(self, *args: Any, at: Incident) -> None:
        super().__init__(*args)
        self._at = at

    def on_birth(self, origin: Origin) -> None:
        born = finding_from(origin, self).incident
        if _is_same_fault(born, self._at):
            raise FloatingPointError(str(born))
