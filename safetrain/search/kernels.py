"""The search for a kernel that is to blame for a fault, in any replay: the same math is tried by another one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import torch_private
from ..diagnosis.blame import Finding
from ..diagnosis.op_observer import OpObserver
from ..diagnosis.op_table import is_attention, name_of
from ..diagnosis.sites import Site
from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.wording import listed
from ..precision.exchanges import FLOAT8, Exchange, KernelExchanges, attention_backends
from ..precision.promotion import LOSS_FUNCTION, PrecisionPlan
from ..precision.quantised import float8_layers
from ..replay.protocol import Replay
from ..state import nests
from ..state.graph import graph_nodes
from ..state.observer import Observer
from .cures import smallest_set
from .faults import FaultSearch, describe_part


class KernelCure(NamedTuple):
    """The exchanges that take a fault away, and what to tell the user once they are made."""

    exchanges: list[Exchange]
    incident: Incident
    outcome: str


class ExchangeSearch:
    """Tries other attention backends, and float8 layers in their weights' dtype. Each rank comes to the same result.

    The passes of `search` must run with `exchanges`.
    """

    def __init__(
        self, search: FaultSearch[Replay], exchanges: KernelExchanges, precision_plan: PrecisionPlan, scale: float
    ) -> None:
        self._search = search
        self._exchanges = exchanges
        self._paths = search.replay.model_index.paths
        self._precision_plan = precision_plan
        self._scale = scale

    def examine(self, finding: Finding) -> KernelCure | Finding:
        """The cure for a traced fault. Or else the best finding that there is."""
        return self._attention(finding) or self._float8(finding)

    def _cures(self, exchanges: Iterable[Exchange]) -> bool:
        with self._exchanges.trying(exchanges):
            return self._search.trial(self._precision_plan).healthy

    def _attention(self, finding: Finding) -> KernelCure | None:
        site = finding.born_at
        if site is None or site.module not in finding.attending:
            return None
        here = [_part(site.module)]
        everywhere = list(map(_part, finding.attending))
        fused = attention_backends(without=())[:-1]
        if not fused or not self._cures(_without(fused, everywhere)):
            return None
        faulty = next(([name] for name in fused if self._cures(_without([name], everywhere))), fused)
        parts = here if everywhere == here or self._cures(_without(faulty, here)) else everywhere
        call, shapes = self._attention_call(finding)
        names = listed([f"SDPBackend.{name}" for name in faulty])
        sound = ", ".join(f"SDPBackend.{name}" for name in attention_backends(without=faulty))
        detail = (
            f"With {names}, its {site.phase} pass gives values that are not finite{shapes}. With another backend the "
            "same step is sound."
        )
        incident = _blaming_a_kernel(finding, detail, advice.OTHER_ATTENTION_BACKEND.format(backends=sound))
        incident = dataclasses.replace(
            incident, op="scaled_dot_product_attention", file=call.file, line=call.line, source=None
        )
        outcome = f"From now on attention in {_named(parts)} does without {names}. The batch was redone."
        return KernelCure(_without(faulty, parts), incident, outcome)

    def _attention_call(self, finding: Finding) -> tuple[Site, str]:
        site = finding.born_at or Site()
        observer = _AttentionCalls(self._paths)
        self._search.replay.trial(self._precision_plan, self._scale, observer)
        calls = [each for each in observer.calls if each[0].module == site.module]
        nearest = min(calls, key=lambda each: abs(each[0].number - site.number), default=(site, ""))
        return self._search.replay.ranks.gather(nearest)[finding.incident.rank or 0]

    def _float8(self, finding: Finding) -> KernelCure | Finding:
        everywhere = [Exchange(FLOAT8, path) for path in float8_layers(self._paths)]
        needed = [each for each in everywhere if each not in self._exchanges.made]
        if not needed:
            return finding
        with self._exchanges.trying(needed):
            # The tracer cannot see into float8 tensors, so a fault of any other cause is traced without them.
            remaining = self._search.failure_in(self._precision_plan)
        if remaining is not None:
            return remaining
        if len(needed) > 1:
            needed = sorted(smallest_set(needed, self._cures, most=len(needed)) or needed, key=needed.index)
        layers = [each.part for each in needed]
        shapes = listed([str(tuple(self._paths[path].get_parameter("weight").shape)) for path in layers])
        detail = (
            f"In float8, {_named(layers)} (weight {shapes}) gives values that are not finite. In the weight's own "
            "dtype the same step is sound."
        )
        incident = _blaming_a_kernel(finding, detail, advice.LEAVE_OUT_OF_FLOAT8.format(layers=layers))
        incident.op = "Float8Linear"
        incident.module = layers[0] or None
        return KernelCure(needed, incident, f"From now on float8 is off in {_named(layers)}. The batch was redone.")


def compiled_paths(replay: Replay) -> list[str]:
    return [path for path, module in replay.model_index.paths.items() if torch_private.is_compiled(module)]


def blaming_the_compiler(replay: Replay, batch: Any) -> Incident:
    """For a computation that fails compiled, whatever its random numbers, and is sound eagerly."""
    shapes = [tuple(tensor.shape) for tensor in nests.tensors_in(batch)]
    return Incident(
        kind="faulty_kernel",
        op="torch.compile",
        module=next(iter(compiled_paths(replay)), None) or None,
        detail=f"Compiled, the step failed twice. Run eagerly, it is sound. The batch's shapes are {shapes}.",
        fix=advice.DO_NOT_COMPILE,
    )


class CompiledNodes(Observer):
    """Notes whether compiled code ran, which no module shows if it is the loss function that was compiled."""

    found = False

    def before_backward(self, loss: Tensor) -> None:
        self.found |= any(node.name() == "CompiledFunctionBackward" for node in graph_nodes(loss))


class _AttentionCalls(OpObserver):
    """Notes where attention is called, and with which shapes."""

    def __init__(self, paths: dict[str, nn.Module]) -> None:
        super().__init__(paths)
        self.calls: list[tuple[Site, str]] = []

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.keeping_failure():
            site = self.sites.locate(name_of(op))
            if is_attention(op) and not site.backward:
                shapes = listed([str(tuple(each.shape)) for each in args[:3] if isinstance(each, Tensor)])
                self.calls.append((site, f" for the shapes {shapes}"))
        return op(*args, **kwargs)


def _blaming_a_kernel(finding: Finding, detail: str, fix: str) -> Incident:
    return dataclasses.replace(finding.incident, kind="faulty_kernel", detail=detail, fix=fix, tensor=None, rows=None)


def _part(module: str | None) -> str:
    return LOSS_FUNCTION if module is None else module


def _without(backends: Sequence[str], parts: Sequence[str]) -> list[Exchange]:
    return [Exchange(backend, part) for backend in backends for part in parts]


def _named(parts: Sequence[str]) -> str:
    return listed([describe_part(part) for part in parts])
