"""Explaining outside a Guard: any function, or a saved incident."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from torch import Tensor, nn

from ..errors import CheckpointError
from ..precision.autocasting import DTYPES, default_device, resolve_precision
from ..precision.promotion import Arithmetic, Promotion
from ..state import nests
from ..state.losses import split_loss
from ..state.modules import module_paths, unwrap
from ..state.random_state import RandomState, random_state_kept
from ..state.snapshot import BatchSnapshot, BufferSnapshot
from ..state.storage import load_tree, save_tree
from .blame import Finding, blame, blame_error, finding_from, may_be_numerical, swallowed_overflow, unexplained
from .incident import Incident, from_record
from .taint import is_finite
from .tracer import Origin, Tracer

CASE_FORMAT = 1


def explain(function: Callable[..., Any], *args: Any, precision: str = "auto", **kwargs: Any) -> Incident | None:
    """Run `function(*args, **kwargs)` in `precision`. Return None if its result is finite, else the reason.

    Modules among the arguments give the incident its module path. Their buffers, the tensor arguments and the
    global random state are left as they were.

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

    def outputs() -> list[Any]:
        try:
            with random_state_kept(device), arithmetic.installed(), arithmetic.forward():
                return _numbers(function(*args, **kwargs))
        finally:
            buffers.restore()

    error = None
    try:
        try:
            if all(map(is_finite, outputs())):
                return None
        except Exception as raised:
            if not may_be_numerical(error := raised):
                raise
        arguments.restore()
        with_tensors = {name: value for name, value in inputs.items() if nests.tensors_in(value)}
        finding = _traced(Tracer(paths, with_tensors), outputs)
    finally:
        arguments.restore()
    if error is not None and finding.is_guess and finding.incident.kind != "forward_overflow":
        raise error
    return finding.incident


def _traced(tracer: Tracer, outputs: Callable[[], list[Any]]) -> Finding:
    try:
        with tracer.running():
            result = outputs()
    except Exception as error:
        return blame_error(tracer, error) if may_be_numerical(error) else unexplained(error)
    # A float or an array has left the tracer's sight.
    if tracer.last_fault and not all(is_finite(value) for value in result if not isinstance(value, Tensor)):
        return finding_from(tracer.last_fault, tracer.sites)
    return blame(tracer, result, {}, [])


def _numbers(result: Any, objects_left: int = 2) -> list[Any]:
    """The tensors, floats and float arrays in a result."""
    if isinstance(result, (Tensor, float, np.ndarray, np.floating)):
        return [result]
    if parts := nests.children(result):
        return [value for _, part in parts for value in _numbers(part, objects_left)]
    is_plain_object = objects_left and hasattr(result, "__dict__") and not callable(result)
    return _numbers(vars(result), objects_left - 1) if is_plain_object else []


def save_case(
    path: Path,
    incident: Incident,
    models: Sequence[nn.Module],
    batches: Sequence[Any],
    random_state: RandomState,
    arithmetic: Arithmetic,
    scale: float,
) -> None:
    """Store all that a step depends on, apart from its code."""
    case = {
        "format": CASE_FORMAT,
        "incident": dataclasses.asdict(incident),
        "models": [unwrap(model).state_dict() for model in models],
        "training": {path: module.training for path, module in arithmetic.paths.items()},
        "batches": list(batches),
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
    batches = nests.map_tensors(lambda tensor: tensor.to(device), case["batches"])
    arithmetic = Arithmetic(case["dtype"], device, paths, [Promotion(**saved) for saved in case["promotions"]])
    saved = from_record(case["incident"])
    tracer = _Stopper(paths, batch_names(batches), at=saved if stop else None)
    model.zero_grad()
    with random_state_kept(device), arithmetic.installed(), tracer.running():
        RandomState(**case["random"]).restore(device)
        for batch in batches:
            with arithmetic.forward():
                loss, _ = split_loss(loss_fn(model, batch))
            tracer.before_backward(loss)
            (loss.float() * (case["scale"] / len(batches))).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    finding: Finding | None = blame(tracer, tracer.losses, gradients, list(model.buffers()))
    if finding and finding.incident.kind == "not_reproduced":
        finding = swallowed_overflow(tracer)
    if finding and stop:
        raise FloatingPointError(str(finding.incident))
    return None if finding is None else dataclasses.replace(finding.incident, step=saved.step)


def batch_names(batches: Sequence[Any]) -> dict[str, Any]:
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
    def __init__(self, *args: Any, at: Incident | None) -> None:
        super().__init__(*args)
        self._at = at

    def on_birth(self, origin: Origin) -> None:
        born = finding_from(origin, self.sites).incident
        if self._at and all(getattr(born, key) == getattr(self._at, key) for key in ("kind", "op", "module", "source")):
            raise FloatingPointError(str(born))
