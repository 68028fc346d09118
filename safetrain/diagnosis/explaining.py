"""Explaining outside a Guard: any function, or a saved incident."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor, nn

from .. import torch_private
from ..errors import CheckpointError
from ..precision.autocasting import DTYPES, default_device, resolve_precision
from ..precision.promotion import EVERYTHING, Arithmetic, Promotion
from ..state import nests
from ..state.losses import split_loss
from ..state.modules import module_paths, unwrap
from ..state.random_state import RandomState, random_state_kept
from ..state.snapshot import BatchSnapshot, BufferSnapshot
from ..state.storage import load_tree, save_tree
from . import rounding
from .backward_calls import BackwardCalls, BadGradients
from .blame import Finding, blame, blame_error, finding_from, may_be_numerical, swallowed_overflow, unexplained
from .incident import Incident, from_record
from .taint import is_finite
from .tracer import Origin, Tracer
from .watch import Watch, needs_the_compiler

CASE_FORMAT = 1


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
    arithmetic = Arithmetic(DTYPES[resolve_precision(precision, device)], device, paths)
    inputs = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
    arguments, buffers = BatchSnapshot(list(inputs.values()), copy=True), BufferSnapshot(paths.values())
    buffers.capture()

    def call() -> list[Any]:
        return numbers_in(function(*args, **kwargs))

    def run(
        arithmetic: Arithmetic, watch: Watch, call: Callable[[], list[Any]] = call, *, keep: bool = False
    ) -> Outcome:
        """One call. Its gradients outlast it only if it is healthy, and is to `keep` them."""
        outcome, backward = Outcome(), BackwardCalls(device, watch.before_backward)
        try:
            with (
                random_state_kept(device),
                arithmetic.installed(),
                watch.running(),
                torch_private.backward_seen_by_function_modes(),
                backward,
                arithmetic.forward(),
            ):
                outcome.results = call()
        except BadGradients as bad:
            outcome.results, outcome.gradients = [*bad.losses], bad.gradients
        except Exception as error:
            outcome.error = error
        finally:
            buffers.restore()
            arguments.restore()
        if not keep or not outcome.is_healthy:
            backward.restore()
        return outcome

    def replay(attempt: Arithmetic, trial: rounding.Trial) -> rounding.Outcome | None:
        outcome = run(attempt, trial, lambda: rounding.results_of(call, attempt))
        return None if outcome.error or outcome.gradients else trial.outcome(outcome.results)

    screen = rounding.RoundingWatch(paths)
    first = run(arithmetic, screen if arithmetic.half_dtypes else Watch(), keep=True)
    if first.error is not None and needs_the_compiler(first.error):
        first = run(arithmetic, Watch(), keep=True)
    if first.is_healthy:
        verdicts = rounding.investigate(arithmetic, screen.suspects(), replay, cure=False)
        return next((verdict.incident for verdict in verdicts if verdict.incident), None)
    if first.error is not None and not may_be_numerical(first.error):
        raise first.error
    tracer = Tracer(paths, {name: value for name, value in inputs.items() if nests.tensors_in(value)})
    finding = finding_of(tracer, traced := run(arithmetic, tracer))
    if first.error is not None and (
        traced.error is None or (finding.is_guess and run(arithmetic.promoting(EVERYTHING), Watch()).error)
    ):
        raise first.error
    return finding.incident


@dataclasses.dataclass
class Outcome:
    """How one call of the explained function ended."""

    results: list[Any] = dataclasses.field(default_factory=list)
    gradients: list[Tensor] = dataclasses.field(default_factory=list)
    """Those of a backward call, if any of them is not finite."""
    error: Exception | None = None

    @property
    def is_healthy(self) -> bool:
        return self.error is None and not self.gradients and all(map(is_finite, self.results))


def finding_of(tracer: Tracer, outcome: Outcome) -> Finding:
    """Explain a traced call that failed."""
    if outcome.error is not None:
        return blame_error(tracer, outcome.error) if may_be_numerical(outcome.error) else unexplained(outcome.error)
    # A float or an array has left the tracer's sight.
    if tracer.last_fault and not all(is_finite(value) for value in outcome.results if not isinstance(value, Tensor)):
        return finding_from(tracer.last_fault, tracer.sites)
    return blame(tracer, outcome.results, {str(at): each for at, each in enumerate(outcome.gradients)}, [])


def numbers_in(result: Any, objects_left: int = 2) -> list[Any]:
    """The tensors, floats and float arrays in a result."""
    if isinstance(result, (Tensor, float, np.ndarray, np.floating)):
        return [result]
    if parts := nests.children(result):
        return [value for _, part in parts for value in numbers_in(part, objects_left)]
    is_plain_object = objects_left and hasattr(result, "__dict__") and not callable(result)
    return numbers_in(vars(result), objects_left - 1) if is_plain_object else []


def save_case(
    path: Path,
    incident: Incident,
    model_states: Sequence[dict[str, Any]],
    batches: Sequence[Any],
    random_state: RandomState,
    arithmetic: Arithmetic,
    scale: float,
) -> None:
    """Store all that a step depends on, apart from its code."""
    case = {
        "format": CASE_FORMAT,
        "incident": dataclasses.asdict(incident),
        "models": list(model_states),
        "training": {path: module.training for path, module in arithmetic.paths.items()},
        "batches": list(batches),
        "elsewhere": {
            name: str(tensor.device)
            for name, tensor in nests.named_tensors(list(batches))
            if tensor.device != torch.empty(0, device=arithmetic.device).device
        },
        "random": dataclasses.asdict(random_state),
        "dtype": arithmetic.dtype,
        "promotions": [dataclasses.asdict(promotion) for promotion in arithmetic.promotions],
        "scale": scale,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_tree(case, path)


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
    case = _load_case(Path(path))
    models = [model, *also_restore]
    for each, state in zip(models, case["models"], strict=False):
        unwrap(each).load_state_dict(state)
    paths = module_paths(models)
    for name, module in paths.items():
        module.training = case["training"].get(name, module.training)
    device = next(model.parameters()).device
    batches = _placed(case["batches"], case.get("elsewhere", {}), device, model)
    arithmetic = Arithmetic(case["dtype"], device, paths, [Promotion(**saved) for saved in case["promotions"]])
    saved = from_record(case["incident"])
    tracer = _Stopper(paths, batch_names(batches), at=saved if stop else None)
    model.zero_grad()
    try:
        with random_state_kept(device), arithmetic.installed(), tracer.running():
            RandomState(**case["random"]).restore(device)
            for batch in batches:
                with arithmetic.forward():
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


def batch_names(batches: Sequence[Any]) -> dict[str, Any]:
    """The micro-batches of a step, by the names that incidents use for them."""
    if len(batches) == 1:
        return {"batch": batches[0]}
    return {f"micro_batches[{index}]": batch for index, batch in enumerate(batches)}


def _load_case(path: Path) -> dict[str, Any]:
    try:
        case: dict[str, Any] = load_tree(path)
        version = case["format"]
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is no saved incident ({error}). Pass an incident's `saved_to`.") from error
    if version > CASE_FORMAT:
        raise CheckpointError(f"{path} has format {version}, from a newer safetrain. Upgrade safetrain to open it.")
    return case


class _Stopper(Tracer):
    """Raises from inside the op at which the fault `at` is born."""

    def __init__(self, *args: Any, at: Incident | None) -> None:
        super().__init__(*args)
        self._at = at

    def on_birth(self, origin: Origin) -> None:
        if self._at and _is_same_fault(born := finding_from(origin, self.sites).incident, self._at):
            raise FloatingPointError(str(born))
