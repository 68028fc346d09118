"""Replays of what a script ran. One rank runs them alone, and they leave the script's tensors and gradients alone."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from ...parallel.ranks import ALONE, all_ranks
from ...precision.promotion import PrecisionPlan, Promotion
from ...replay.calls import is_sound
from ...replay.protocol import LocalReplay, PassValues
from ...replay.stats import LocalStats, StepStats, read
from ...state import nests
from ...state.collectives import before_collectives
from ...state.graph import graph_nodes
from ...state.model_snapshot import ModelSnapshot
from ...state.modules import unwrap
from ...state.observer import Observer
from ...state.random_state import random_state_kept
from ...state.tensors import TOO_LARGE_TO_SQUARE, is_dense, peak, values_of
from .calls import ModelCall, outputs_in
from .tape import TapeEntry
from .variables import variable_names
from .watched import ScriptModels


class NeedsOtherRanks(Exception):
    """The model makes a collective, as SyncBatchNorm does, and the other ranks are not replaying."""


def _refuse_collective(*_: Any) -> None:
    raise NeedsOtherRanks


def are_sound(gradients: Sequence[Tensor | None], scale: float = 1.0) -> bool:
    """Slower than `read`, but it needs no square of a scaled gradient to fit fp32."""
    values = (found for found in map(values_of, gradients) if found is not None)
    peaks = ((peak(each) / scale, each.numel()) for each in values)
    return sum(top * top * count for top, count in peaks) < TOO_LARGE_TO_SQUARE**2


class RecordedReplay(LocalReplay):
    """Runs a part of a script's step again, from the state at the start of the step, on copies of its tensors.

    The weights have stand-ins, since DDP's hooks and the script's gradients are on the real ones.

    Args:
        present: The models as the script has left them, which is what `rewind` goes back to.
        given: The script's tensors that the part reads, each with a name to use if the script has none for it.
    """

    def __init__(self, watched: ScriptModels, present: ModelSnapshot, given: list[tuple[str, Tensor]]) -> None:
        super().__init__(watched.model_index, _by_variable_name(given))
        self._watched = watched
        self._present = present
        self._given = [tensor for _, tensor in given]
        self._named = dict(self._inputs)
        self._copies: dict[int, Tensor] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._leaves: list[Tensor] = []
        """Other tensors whose gradients count, such as an argument that the script computed from its weights."""

    @abc.abstractmethod
    def _compute(self, scale: float, observer: Observer) -> list[Tensor]:
        """Run the part on `_copies`, and give its outputs."""

    @abc.abstractmethod
    def _are_healthy(self, outputs: list[Tensor]) -> bool: ...

    def rewind(self) -> None:
        self._present.restore()

    def _run_pass(self, precision_plan: PrecisionPlan, scale: float, observer: Observer) -> StepStats:
        device = self.model_index.device
        self._watched.restore()
        with contextlib.ExitStack() as stack:
            stack.enter_context(random_state_kept(device))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self._with_stand_ins())
            if precision_plan.promotions:  # Until then the script runs on torch's own kernels.
                stack.enter_context(precision_plan.installed())
            if all_ranks(device).size > 1:
                stack.enter_context(before_collectives(_refuse_collective))
            with observer.running():
                outputs = self._compute(scale, observer)
            gradients = self._gradients()
        found = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        buffers = self._watched.snapshot.checked_buffers()
        # Where backward is the question, an output may hold a mask's -Inf or a NaN that the loss leaves out.
        self._values = PassValues([each for each in outputs if each.numel() == 1 or not found], found, buffers)
        return read(
            scale=scale,
            loss=torch.full((), 0.0 if self._are_healthy(outputs) else math.nan, device=device),
            gradients=list(gradients.values()),
            buffers=buffers,
            metrics={},
            local_stats=LocalStats(),
            ranks=ALONE,
            device=device,
        )

    def _gradients(self) -> dict[str, Tensor | None]:
        """Those of the optimizers' weights, in their order, then those of the other leaves."""
        others = {id(leaf): leaf for leaf in (*self._stand_ins.values(), *self._leaves)}
        gradients: dict[str, Tensor | None] = {}
        for name, weight in zip(self.model_index.names, self.model_index.weights, strict=True):
            leaf = others.pop(id(self._stand_ins.get(id(weight))), None)
            gradients[name] = None if leaf is None else leaf.grad
        return gradients | {f"<input {at}>": leaf.grad for at, leaf in enumerate(others.values())}

    @contextlib.contextmanager
    def _with_stand_ins(self) -> Iterator[None]:
        tables = [torch_private.own_parameters(module) for module in self.model_index.modules]
        real = [(table, name, weight) for table in tables for name, weight in table.items() if weight is not None]
        try:
            for table, name, weight in real:
                table[name] = self._stand_in(weight)
            self._copies = {id(tensor): self._copy(tensor) for tensor in self._given}
            # In place, since a tracer holds this dict and must find the very tensors that the pass is given.
            self._inputs.update({name: self._copies[id(tensor)] for name, tensor in self._named.items()})
            yield
        finally:
            for table, name, weight in real:
                table[name] = weight
            self._copies = {}
            self._stand_ins = {}
            self._leaves = []

    def _copy(self, tensor: Tensor) -> Tensor:
        """What a pass gets for one of the script's tensors, and may write to."""
        if isinstance(tensor, nn.Parameter):
            return self._stand_in(tensor)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def _stand_in(self, weight: Tensor) -> Tensor:
        if not (weight.requires_grad and is_dense(weight)):
            return weight
        if id(weight) not in self._stand_ins:
            stand_in = nn.Parameter(weight.detach())
            vars(stand_in).update(vars(weight))
            self._stand_ins[id(weight)] = stand_in
        return self._stand_ins[id(weight)]


class ModelCallReplay(RecordedReplay):
    """One call of a model. With `backward`, it goes on from those of its outputs' gradients that were sound.

    `script_scale` is the loss scale at which those gradients were recorded.
    """

    def __init__(
        self, watched: ScriptModels, present: ModelSnapshot, call: ModelCall, script_scale: float, *, backward: bool
    ) -> None:
        args, kwargs = call.arguments
        given = list(nests.named_tensors(args, "args"))
        for name, value in kwargs.items():
            given += nests.named_tensors(value, name)
        super().__init__(watched, present, given)
        self.call = call
        self.outer_gradients: list[Tensor] = []
        """After a pass, what the script gave to outputs that feed no other, as logits feed a model's own loss."""
        self._module = unwrap(call.module)
        self._script_scale = script_scale
        self._backward = backward
        self._sound = [at for at, each in call.gradients.items() if backward and are_sound([each], script_scale)]
        paths = (path for path, module in self.model_index.paths.items() if module is self._module)
        self.widest = Promotion(next(paths, ""))

    def _compute(self, scale: float, observer: Observer) -> list[Tensor]:
        call = self.call
        call.random_state.restore(self.model_index.device)
        with torch.set_grad_enabled(call.with_grad):
            args, kwargs = nests.map_tensors(self._argument, call.arguments)
            outputs = outputs_in(call.site.call(self._module, args, kwargs))
        behind = {node for at in call.gradients for node in graph_nodes(outputs[at])[1:]}
        self.outer_gradients = [each for at, each in call.gradients.items() if outputs[at].grad_fn not in behind]
        for at in self._sound:
            observer.before_backward(outputs[at])
        if self._sound:
            gradients = [call.gradients[at] / (self._script_scale / scale) for at in self._sound]
            torch.autograd.backward([outputs[at] for at in self._sound], gradients)
        return [outputs[at].detach() for at in call.gradients or range(len(outputs))]

    def _argument(self, tensor: Tensor) -> Tensor:
        copy = self._copies[id(tensor)]
        if id(tensor) not in self.call.computed:
            return copy
        leaf = copy.detach().requires_grad_()
        self._leaves.append(leaf)
        return leaf.clone()  # A model may write to its input.

    def _are_healthy(self, outputs: list[Tensor]) -> bool:
        return self._backward or is_sound(outputs, masks=True)


class TapeReplay(RecordedReplay):
    """All from the batch to the loss, which is the last entry's output at `position`, and its backward."""

    def __init__(self, watched: ScriptModels, present: ModelSnapshot, entries: list[TapeEntry], position: int) -> None:
        given = [
            ("", tensor)
            for entry in entries
            for tensor in nests.tensors_in(entry.arguments)
            if id(tensor) not in entry.sources
        ]
        super().__init__(watched, present, given)
        self._entries = entries
        self._position = position

    def _compute(self, scale: float, observer: Observer) -> list[Tensor]:
        made: dict[TapeEntry, list[Tensor]] = {}

        def argument(entry: TapeEntry, tensor: Tensor) -> Tensor:
            if id(tensor) not in entry.sources:
                return self._copies[id(tensor)]
            source, position = entry.sources[id(tensor)]
            return made[source][position]

        for entry in self._entries:
            if entry.random_state is not None:
                entry.random_state.restore(self.model_index.device)
            args, kwargs = nests.map_tensors(functools.partial(argument, entry), entry.arguments)
            made[entry] = entry.outputs_of(args, entry.site.call(entry.function, args, kwargs))
        loss = made[self._entries[-1]][self._position]
        self._leaves += [node.variable for node in graph_nodes(loss) if hasattr(node, "variable")]
        observer.before_backward(loss)
        total = loss.sum()
        (total if scale == 1 else total.float() * scale).backward()
        return [loss.detach()]

    def _are_healthy(self, outputs: list[Tensor]) -> bool:
        return is_sound(outputs)


def _by_variable_name(given: list[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors other than weights, by the script's own names for them where it has any."""
    data = [(name, tensor) for name, tensor in given if not isinstance(tensor, nn.Parameter)]
    variables = variable_names([tensor for _, tensor in data])
    named = {variables.get(id(tensor), name): tensor for name, tensor in data}
    named.pop("", None)
    return named
