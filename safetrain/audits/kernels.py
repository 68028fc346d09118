"""The part of an audit that finds kernels whose results are finite and wrong."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import math
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import Note, find
from ..precision.exchanges import BACKWARD, FLOAT8, Exchange
from ..precision.promotion import PrecisionPlan
from ..precision.quantised import float8_layers
from ..replay.step import Step
from ..state.functions import custom_nodes, full_name
from ..state.observer import Observer, uncompiled
from ..state.tensors import values_of

_FLOAT8_IS_WRONG = 0.3  # Rounding to float8 leaves a product about 4% off.

Fault = tuple[Incident, Exchange | None, str]
"""With the exchange that mends it, if there is one, and what that does."""


class LossFunctions(Observer):
    """Notes, without running any op, the custom autograd functions that give one number, or one for each sample."""

    def __init__(self) -> None:
        self.found: dict[str, Any] = {}

    def before_backward(self, loss: Tensor) -> None:
        for node, kind in custom_nodes(loss):
            node.register_prehook(functools.partial(self._on_gradients, kind))

    def _on_gradients(self, kind: type, gradients: Sequence[Tensor | None]) -> None:
        if gradients and gradients[0] is not None and gradients[0].dim() <= 1:
            self.found[full_name(kind)] = kind


class KernelAudit:
    """Checks custom backwards once each, and float8 layers at every audit. A model with neither costs no pass."""

    def __init__(self) -> None:
        self._checked: set[str] = set()

    def examine(
        self,
        step: Step,
        precision_plan: PrecisionPlan,
        scale: float,
        seen: LossFunctions | None,
        known: Sequence[Incident],
        *,
        may_mend: bool,
    ) -> list[Note]:
        """What is `replaced` among the notes has been exchanged, and the step must be redone."""
        seen = seen or LossFunctions()
        exchanges = step.trained.exchanges
        exchanges.functions |= seen.found
        faults = [*self._backwards(step, precision_plan, scale, seen), *_float8(step, precision_plan, scale)]
        notes = []
        for incident, exchange, outcome in faults:
            if may_mend and exchange is not None:
                exchanges.made |= {exchange}
                notes.append(Note(incident, "replaced", f"{outcome} The batch was redone."))
            elif find(known, incident, "reported") is None:
                notes.append(Note(incident))
        return notes

    def _backwards(self, step: Step, precision_plan: PrecisionPlan, scale: float, seen: LossFunctions) -> list[Fault]:
        names = set().union(*step.ranks.gather(set(seen.found))) - self._checked
        self._checked |= names
        names -= {each.part for each in step.trained.exchanges.made if each.kernel == BACKWARD}
        if not names:
            return []
        # Any true derivative, a straight-through estimator and a gradient reversal all turn zeros into zeros.
        zeroed = _BackwardNorms(names, factor=0.0)
        step.trial(precision_plan, scale, zeroed)
        suspects = [name for name, calls in zeroed.calls.items() if any(map(_comes_from_nothing, calls))]
        if not step.ranks.any(bool(suspects)):
            return []
        usual = _BackwardNorms(names, factor=1.0)
        step.trial(precision_plan, scale, usual)
        faults = [
            _ignoring(name, usual.kinds[name], is_scalar=name not in usual.with_several_outputs)
            for name in suspects
            if name in usual.calls and _gives_the_same(zeroed.calls[name], usual.calls[name])
        ]
        return _of_all_ranks(step, faults)


Norms = tuple[float, list[float]]
"""That of all that one backward was given, and of each gradient that it returned."""


class _BackwardNorms(Observer):
    """Multiplies the loss's gradient by `factor`, and measures what some functions' backwards take and give."""

    def __init__(self, names: set[str], *, factor: float) -> None:
        self._names = names
        self._factor = factor
        self.calls: dict[str, list[Norms]] = {}
        self.kinds: dict[str, Any] = {}
        self.with_several_outputs: set[str] = set()

    def before_backward(self, loss: Tensor) -> None:
        if loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * self._factor)
        for node, kind in custom_nodes(loss):
            if full_name(kind) in self._names:
                self.kinds[full_name(kind)] = kind
                node.register_hook(functools.partial(self._measure, full_name(kind)))

    def _measure(self, name: str, returned: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        self.calls.setdefault(name, []).append((sum(_norms(given)), _norms(returned)))
        if given[0] is None or given[0].numel() != 1 or any(_norms(given[1:])):
            self.with_several_outputs.add(name)


def _norms(gradients: Sequence[Tensor | None]) -> list[float]:
    found = (values for values in map(values_of, gradients) if values is not None)
    return [
        float(torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32))) for each in found
    ]


def _comes_from_nothing(call: Norms) -> bool:
    return call[0] == 0 and 0 < sum(call[1]) < math.inf


def _gives_the_same(zeroed: list[Norms], usual: list[Norms]) -> bool:
    """A function that passes its gradient on, and adds noise or an auxiliary loss's, does not."""
    if len(zeroed) != len(usual) or not any(given for given, _ in usual):
        return False
    pairs = (pair for one, other in zip(zeroed, usual, strict=True) for pair in zip(one[1], other[1], strict=False))
    return all(math.isclose(one, other, rel_tol=1e-5) for one, other in pairs)


def _ignoring(name: str, kind: Any, *, is_scalar: bool) -> Fault:
    code = getattr(inspect.unwrap(kind.backward), "__code__", None)
    incident = Incident(
        kind="faulty_kernel",
        phase="backward",
        op=kind.__name__,
        file=code and code.co_filename,
        line=code and _line_of_def(code),
        detail=f"{kind.__name__}.backward returns the same gradients whatever gradient it is given. They are wrong "
        "under any loss scale, gradient accumulation or weight on that loss.",
        fix=advice.USE_THE_INCOMING_GRADIENT,
    )
    outcome = "From now on its results are multiplied by its incoming gradient."
    return incident, Exchange(BACKWARD, name) if is_scalar else None, outcome


def _line_of_def(code: CodeType) -> int:
    """A function's first line is that of its decorators."""
    line = code.co_firstlineno
    while linecache.getline(code.co_filename, line).lstrip().startswith("@"):
        line += 1
    return line


class _Float8Errors(Observer):
    """Compares each float8 layer's output with what its weight's own dtype gives for the same input."""

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        self._layers = layers
        self.worst: dict[str, tuple[float, tuple[int, ...]]] = {}
        """The error of the typical row, and the input's shape."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(uncompiled())
            for path, layer in self._layers.items():
                # First, while a sharded weight is still gathered.
                stack.enter_context(layer.register_forward_hook(functools.partial(self._compare, path), prepend=True))
            yield

    def _compare(self, path: str, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if not inputs or type(output) is not Tensor or not output.numel():
            return
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            bias = None if layer.bias is None else layer.bias.float()
            exact = F.linear(inputs[0].float(), layer.weight.float(), bias)
            errors = (output.float() - exact).norm(dim=-1) / exact.norm(dim=-1)
            error = float(errors.nanmedian())
        if error > self.worst.get(path, (_FLOAT8_IS_WRONG,))[0]:
            self.worst[path] = error, tuple(inputs[0].shape)


def _float8(step: Step, precision_plan: PrecisionPlan, scale: float) -> list[Fault]:
    paths = step.model_index.paths
    made = step.trained.exchanges.made
    layers = {path: paths[path] for path in float8_layers(paths) if Exchange(FLOAT8, path) not in made}
    if not layers:
        return []
    observer = _Float8Errors(layers)
    step.trial(precision_plan, scale, observer)
    faults: list[Fault] = []
    for path, (error, shape) in observer.worst.items():
        incident = Incident(
            kind="faulty_kernel",
            phase="forward",
            op="Float8Linear",
            module=path or None,
            detail=f"For an input of shape {shape}, its output in float8 is {error:.0%} wrong. One scale cannot hold "
            "both the largest values and the rest.",
            fix=advice.LEAVE_OUT_OF_FLOAT8.format(layers=[path]),
        )
        faults.append((incident, Exchange(FLOAT8, path), "From now on this layer computes without float8."))
    return _of_all_ranks(step, faults)


def _of_all_ranks(step: Step, faults: list[Fault]) -> list[Fault]:
    """Each fault that any rank has found, once."""
    found: dict[Any, Fault] = {}
    for fault in (fault for theirs in step.ranks.gather(faults) for fault in theirs):
        found.setdefault((fault[0].op, fault[0].module), fault)
    return list(found.values())
