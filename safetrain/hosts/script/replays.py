"""Runs recorded calls again on this rank alone, and leaves no trace in the script's models, tensors or gradients."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from ...diagnosis.blame import Finding, blame, blame_error
from ...diagnosis.tracer import Tracer
from ...parallel.ranks import all_ranks
from ...precision.promotion import PrecisionPlan
from ...replay.errors import may_be_numerical
from ...state import nests
from ...state.collectives import is_collective
from ...state.graph import graph_nodes
from ...state.modules import unwrap
from ...state.observer import Observer, uncompiled
from ...state.random_state import random_state_kept
from ...state.tensors import TOO_LARGE_TO_SQUARE, is_dense, is_finite, peak, values_of
from .calls import ModelCall, outputs_in
from .tape import TapeEntry
from .variables import variable_names
from .watched import ScriptModels

logger = logging.getLogger("safetrain")


class NeedsOtherRanks(Exception):
    """The model makes a collective, as SyncBatchNorm does, and the other ranks are not replaying."""


class _Alone(torch_private.DispatchMode):
    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_collective(op):
            raise NeedsOtherRanks
        return op(*args, **kwargs)


@dataclass
class ReplayedCall:
    """What a replay gave."""

    outputs: list[Tensor] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    bad_buffers: bool = False
    outer_gradients: list[Tensor] = field(default_factory=list)
    """Those that came from the script to outputs that feed no other output, as logits feed a model's own loss."""
    error: Exception | None = None
    finding: Finding | None = None

    @property
    def bad_outputs(self) -> bool:
        return not all(map(is_finite, self.outputs))

    @property
    def bad_gradients(self) -> bool:
        return not are_sound(list(self.gradients.values()))


def are_sound(gradients: Sequence[Tensor | None], scale: float = 1.0) -> bool:
    """Slower than a reading, but it needs no square of a scaled gradient to fit fp32."""
    values = (found for found in map(values_of, gradients) if found is not None)
    peaks = ((peak(each) / scale, each.numel()) for each in values)
    return sum(top * top * count for top, count in peaks) < TOO_LARGE_TO_SQUARE**2


class Replayer:
    """Replays from the state at the start of the step, with stand-ins for the weights: DDP's hooks are on the real."""

    def __init__(self, watched: ScriptModels, scale: float) -> None:
        self._watched = watched
        self._model_index = watched.model_index
        self._scale = scale
        self._stand_ins: dict[int, Tensor] = {}
        self._leaves: list[Tensor] = []

    def call(
        self, call: ModelCall, precision_plan: PrecisionPlan | None, *, backward: bool, traced: bool = False
    ) -> ReplayedCall:
        """One call of a model, then backward from those of its outputs' gradients that were sound, unscaled."""

        def run(observer: Observer, copy_of: Callable[[Tensor], Tensor], outcome: ReplayedCall) -> None:
            def argument(tensor: Tensor) -> Tensor:
                return self._leaf(copy_of(tensor)) if id(tensor) in call.computed else copy_of(tensor)

            call.random_state.restore(self._model_index.device)
            with torch.set_grad_enabled(call.with_grad):
                outputs = outputs_in(
                    call.setting.call(unwrap(call.module), *nests.map_tensors(argument, call.arguments))
                )
            pairs = [(outputs[at], gradient) for at, gradient in call.gradients.items()]
            outcome.outputs = [output.detach() for output, _ in pairs] or [output.detach() for output in outputs]
            behind = {node for output, _ in pairs for node in graph_nodes(output)[1:]}
            outcome.outer_gradients = [gradient for output, gradient in pairs if output.grad_fn not in behind]
            if backward and (sound := [pair for pair, fit in zip(pairs, usable, strict=True) if fit]):
                for output, _ in sound:
                    observer.before_backward(output)
                torch.autograd.backward([output for output, _ in sound], [g / self._scale for _, g in sound])

        usable = [are_sound([gradient], self._scale) for gradient in call.gradients.values()]
        args, kwargs = call.arguments
        named = [*nests.named_tensors(args, "args"), *(p for k, v in kwargs.items() for p in nests.named_tensors(v, k))]
        return self._replay(run, named, precision_plan, traced)

    def tape(
        self, entries: list[TapeEntry], position: int, precision_plan: PrecisionPlan | None, *, traced: bool
    ) -> ReplayedCall:
        """All from the batch to the loss, and backward with no loss scale."""

        def run(observer: Observer, copy_of: Callable[[Tensor], Tensor], outcome: ReplayedCall) -> None:
            made: dict[TapeEntry, list[Tensor]] = {}
            for entry in entries:

                def argument(tensor: Tensor, entry: TapeEntry = entry) -> Tensor:
                    source = entry.sources.get(id(tensor))
                    return copy_of(tensor) if source is None else made[source[0]][source[1]]

                if entry.random_state is not None:
                    entry.random_state.restore(self._model_index.device)
                args, kwargs = nests.map_tensors(argument, entry.arguments)
                made[entry] = entry.outputs_of(args, entry.setting.call(entry.function, args, kwargs))
            loss = made[entries[-1]][position]
            outcome.outputs = [loss.detach()]
            self._leaves += [node.variable for node in graph_nodes(loss) if hasattr(node, "variable")]
            observer.before_backward(loss)
            loss.sum().backward()

        given = [t for entry in entries for t in nests.tensors_in(entry.arguments) if id(t) not in entry.sources]
        return self._replay(run, [("", tensor) for tensor in given], precision_plan, traced)

    def _replay(
        self, run: Any, given: list[tuple[str, Tensor]], precision_plan: PrecisionPlan | None, traced: bool
    ) -> ReplayedCall:
        outcome = ReplayedCall()
        snapshot = self._watched.snapshot
        has_other_ranks = all_ranks(self._model_index.device).size > 1
        with self._leaving_no_trace(), precision_plan.installed() if precision_plan else contextlib.nullcontext():
            copies = {id(tensor): self._copy(tensor) for _, tensor in given}
            inputs = _by_name([(name, t) for name, t in given if not isinstance(t, nn.Parameter)], copies)
            observer = Tracer(self._model_index.paths, inputs) if traced else Observer()
            try:
                with _Alone() if has_other_ranks else contextlib.nullcontext(), observer.running():
                    run(observer, lambda tensor: copies[id(tensor)], outcome)
            except Exception as error:
                logger.debug("A replay failed.", exc_info=True)
                outcome.error = error.with_traceback(None)
            outcome.gradients = self._gradients()
            buffers = snapshot.checked_buffers()
            outcome.bad_buffers = not all(map(is_finite, buffers))
            if isinstance(observer, Tracer) and outcome.error is None:
                # Where backward is the question, an output may hold a mask's -Inf or a NaN that the loss leaves out.
                losses = [output for output in outcome.outputs if output.numel() == 1 or not outcome.gradients]
                outcome.finding = blame(observer, losses, outcome.gradients, buffers)
            elif isinstance(observer, Tracer) and outcome.error is not None and may_be_numerical(outcome.error):
                outcome.finding = blame_error(observer, outcome.error)
        return outcome

    def _gradients(self) -> dict[str, Tensor]:
        pairs = zip(self._model_index.names, self._model_index.weights, strict=True)
        names = {id(self._stand_ins.get(id(weight))): name for name, weight in pairs}
        leaves = enumerate([*self._stand_ins.values(), *self._leaves])
        return {names.get(id(leaf), f"<input {at}>"): leaf.grad for at, leaf in leaves if leaf.grad is not None}

    def _copy(self, tensor: Tensor) -> Tensor:
        """What a replay gets for one of the script's tensors, and may write to."""
        if isinstance(tensor, nn.Parameter):
            return self._stand_in(tensor)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def _leaf(self, tensor: Tensor) -> Tensor:
        self._leaves.append(leaf := tensor.detach().requires_grad_())
        return leaf.clone()  # A model may write to its input.

    def _stand_in(self, weight: Tensor) -> Tensor:
        if not (weight.requires_grad and is_dense(weight)):
            return weight
        if id(weight) not in self._stand_ins:
            self._stand_ins[id(weight)] = stand_in = nn.Parameter(weight.detach())
            vars(stand_in).update(vars(weight))
        return self._stand_ins[id(weight)]

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        device = self._model_index.device
        now = self._watched.another_snapshot()
        tables = [torch_private.own_parameters(module) for module in self._model_index.modules]
        real = [(table, name, weight) for table in tables for name, weight in table.items() if weight is not None]
        self._watched.restore()
        try:
            for table, name, weight in real:
                table[name] = self._stand_in(weight)
            with (
                random_state_kept(device),
                uncompiled(),
                torch.enable_grad(),
                torch.autocast(device.type, enabled=False),
            ):
                yield
        finally:
            for table, name, weight in real:
                table[name] = weight
            self._stand_ins = {}
            self._leaves = []
            now.restore()
            torch.clear_autocast_cache()


def _by_name(given: list[tuple[str, Tensor]], copies: dict[int, Tensor]) -> dict[str, Any]:
    """The copies, by the script's own names for their tensors where it has any."""
    names = variable_names([tensor for _, tensor in given])
    return {name: copies[id(tensor)] for fallback, tensor in given if (name := names.get(id(tensor), fallback))}
