"""Stores a module's state in fp32 once an audit has seen that writes to it do not arrive."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..audits.stored import Stall
from ..incidents.log import Note
from ..incidents.wording import listed
from ..precision import wide_buffers
from ..replay.step import Step
from ..state.modules import half_precision_state
from ..state.tensors import HALF

_STAYS = "It cannot be widened while the run goes on, so it stays as it is."


def widen_stalled(
    step: Step, in_pass: Sequence[Stall], between_steps: Sequence[Stall], runs: Callable[[], bool] | None
) -> list[Note]:
    """Widen what the stalls of any rank name, if the step still `runs` with it. With None they are only reported."""
    by_rank = step.ranks.gather((in_pass, between_steps))
    replayed = {_line(stall): stall for stalls, _ in by_rank for stall in stalls}
    stalls = {_line(stall): stall for _, stalls in by_rank for stall in stalls} | replayed
    if runs is None:
        return [Note(stall.incident) for stall in stalls.values()]
    if stalls:
        step.rewind()  # A trial in fp32 may have bound wider tensors in their place.
    paths = step.model_index.paths
    stalls = {line: _with_tied_names(paths, stall) for line, stall in stalls.items()}
    # No replay can try a line that runs between steps, and it must not raise.
    safe = [stall for line, stall in stalls.items() if line in replayed or not stall.needs_one_dtype]
    chosen = [
        stall for stall in safe if stall.tensors and all(_can_widen(paths, each, stall) for each in stall.tensors)
    ]
    halves = {name: _tensor(paths, name).dtype for stall in chosen for name in stall.tensors}

    def has_more_digits(stall: Stall) -> bool:
        """A line that casts its result to half precision itself gains nothing."""
        wide = ((_tensor(paths, name), halves[name]) for name in stall.tensors)
        return step.ranks.any(any(not torch.equal(each, each.to(half).to(each.dtype)) for each, half in wide))

    to_check = [stall for stall in chosen if _line(stall) in replayed and not stall.is_worn]
    if chosen and not _widened(step, chosen, halves, lambda: runs() and all(map(has_more_digits, to_check))):
        chosen = []
    return [
        Note(stall.incident, "promoted", _outcome(paths, stall), counted=False)
        if any(stall is each for each in chosen)
        else Note(stall.incident, outcome=_STAYS)
        for stall in stalls.values()
    ]


def _widened(step: Step, stalls: Sequence[Stall], halves: dict[str, torch.dtype], works: Callable[[], bool]) -> bool:
    paths = step.model_index.paths
    names: dict[str, list[str]] = defaultdict(list)
    for name in sorted(halves):
        path, _, own_name = name.rpartition(".")
        names[path].append(own_name)
    in_fp32 = {name.rpartition(".")[0] for each in stalls for name in each.tensors if _needs_fp32(paths, name, each)}
    step.rewind()
    layers = [paths[path] for path in names]
    fits = False
    with contextlib.suppress(torch.OutOfMemoryError):
        for path, own_names in names.items():
            half = halves[f"{path}.{own_names[0]}".lstrip(".")]
            wide_buffers.widen(paths[path], half, own_names, computes_in_fp32=path in in_fp32)
        layers += wide_buffers.cover_parents(paths)
        step.trained.snapshot.capture(thorough=True)
        fits = True
    if not step.ranks.any(not fits) and works():
        return True
    step.rewind()
    for layer in layers:
        wide_buffers.narrow(layer)
    step.trained.snapshot.capture(thorough=True)
    return False


def _with_tied_names(paths: dict[str, nn.Module], stall: Stall) -> Stall:
    """Each layer that holds a widened tensor must round it, as an embedding that is tied to the head does."""
    state = half_precision_state(paths)
    written = {id(tensor) for name, tensor in state if name in stall.tensors}
    return dataclasses.replace(stall, tensors=stall.tensors | {name for name, each in state if id(each) in written})


def _line(stall: Stall) -> tuple[str | None, int | None]:
    return stall.incident.file, stall.incident.line


def _tensor(paths: dict[str, nn.Module], name: str) -> Tensor:
    path, _, own_name = name.rpartition(".")
    tensor: Tensor = getattr(paths[path], own_name)
    return tensor


def _needs_fp32(paths: dict[str, nn.Module], name: str, stall: Stall) -> bool:
    """Whether the layer's own forward may write to it, which a rounded copy would lose."""
    return name.rpartition(".")[0] in stall.modules or not isinstance(_tensor(paths, name), nn.Parameter)


def _can_widen(paths: dict[str, nn.Module], name: str, stall: Stall) -> bool:
    """A trained weight's dtype is its optimizer's, and a forward that is set on the layer would be lost."""
    layer = paths[name.rpartition(".")[0]]
    if _tensor(paths, name).requires_grad or "forward" in vars(layer):
        return False
    # Outside a step, a half-precision layer within it would refuse fp32.
    inner = (tensor for child in layer.children() for tensor in (*child.parameters(), *child.buffers()))
    return not (_needs_fp32(paths, name, stall) and any(tensor.dtype in HALF for tensor in inner))


def _outcome(paths: dict[str, nn.Module], stall: Stall) -> str:
    names = listed([repr(name) for name in sorted(stall.tensors)], most=3)
    added = 2 * sum(tensor.numel() for tensor in {_tensor(paths, name) for name in stall.tensors})
    return f"From now on safetrain stores {names} in fp32, which adds {added / 1e6:.2g} MB."
