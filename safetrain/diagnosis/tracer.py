"""Follows non-finite values through a replay, from the op where they are born to wherever they end up."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..incidents import advice
from ..incidents.wording import describe_non_finite
from ..state import nests
from ..state.collectives import is_collective
from ..state.graph import graph_nodes
from ..state.modules import named_state
from ..state.observer import after_forwards
from ..state.shards import mesh_of
from ..state.tensors import TOO_LARGE_TO_SQUARE, is_finite, values_of
from . import clues, custom_kernels, op_table, taint
from .causes import Birth, describe_rows, name_logdet, origin_of_birth
from .custom_kernels import UnseenWrites
from .lineage import Lineage, Lineages
from .op_observer import OpObserver
from .origins import Cause, Origin, Origins
from .propagation import TracedOp
from .raised import ErrorClues, Raised
from .sample_rows import SampleRows
from .sites import Site

_NOWHERE = Site()

FindSamples = Callable[[Tensor], list[int] | None]
"""The samples that have marked elements in the result of an op."""


class Tracer(OpObserver):
    """Learns the origin of each fault in one pass, and the lineage of each tensor.

    Give `only` (pairs of file and line) to examine just the ops of known faults, which is far cheaper.

    Give the trained `weights` to leave out the rest of a backward once it cannot change what is blamed: when its loss
    is not finite, or when NaN from the earliest fault has reached a weight's gradient. An error in that rest is then
    not explained.
    """

    follows_backward = True

    def __init__(
        self,
        paths: dict[str, nn.Module],
        inputs: dict[str, Any],
        *,
        only: Collection[tuple[str | None, int | None]] | None = None,
        weights: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__(paths)
        self.lineages = Lineages()
        self._origins = Origins()
        self.unseen = UnseenWrites(self._origins, self.lineages, self.sites)
        self.losses: list[Tensor] = []
        self.first_huge_gradient: Lineage | None = None
        self.raised: Raised | None = None
        """What is known about the error that ended the pass."""
        self._rows = SampleRows(inputs.values())
        self._errors = ErrorClues(self._origins, self.sites)
        self._paths = paths
        self._inputs = inputs
        self._only = only
        self._batch_sizes = [nests.sample_count(batch) for batch in inputs.values()] or [0]
        self._is_paused = False
        self._forward_ends: list[int] = []
        self._weights = None if weights is None else set(map(id, weights))
        self._hooks = contextlib.ExitStack()
        self._leaves_out_backward = False
        self.has_left_out = False

    @property
    def origins(self) -> list[Origin]:
        return self._origins.found

    @property
    def last_fault(self) -> Origin | None:
        """The origin of the latest non-finite result, for a failure that is no tensor, such as a float."""
        return self._origins.latest

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._hooks)
            with self.keeping_failure():
                self._rows.start()
            if self._only is None:
                with self.keeping_failure():
                    self._label_inputs()
                stack.enter_context(after_forwards(self._paths, lambda _, output: self._on_return(None, output)))
            with super().running():
                yield

    def on_error(self, error: Exception) -> None:
        self.raised = self._errors.conclude(error, self.sites.of_error(error))

    def before_backward(self, loss: Tensor) -> None:
        self.losses.append(loss.detach())
        self._forward_ends.append(self.sites.ops_seen)
        for node in graph_nodes(loss) if self._only is None else ():
            if hasattr(type(node), "saved_tensors"):  # A custom function's.
                node.register_hook(functools.partial(self._on_return, node.name().removesuffix("Backward")))
            elif self._weights and id(getattr(node, "variable", None)) in self._weights:
                self._hooks.enter_context(
                    node.register_hook(functools.partial(self._after_accumulation, node.variable))
                )
        if self._weights is not None and loss.grad_fn is not None:
            self._hooks.enter_context(loss.grad_fn.register_prehook(self._as_backward_begins))

    def _as_backward_begins(self, _: Any) -> None:
        with self._unobserved():
            self._leaves_out_backward = not is_finite(self.losses[-1])

    def _after_accumulation(self, weight: Tensor, *_: Any) -> None:
        if self.origins and not self._leaves_out_backward:
            with self._unobserved():
                with_nan = [source for source in self._origins.labelled([weight.grad]) if source[0].isnan().any()]
                self._leaves_out_backward = self._origins.is_earliest_fault(taint.likeliest(with_nan))

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        """A hook is outside the dispatcher, so the tracer would see its own ops."""
        self._is_paused = True
        with self.keeping_failure(), torch.no_grad():
            yield
        self._is_paused = False

    def losses_before(self, site: Site) -> int:
        """How many micro-batches ran before the one that an op belongs to."""
        return bisect.bisect_left(self._forward_ends, site.number)

    def origin_of(self, tensors: Sequence[Any]) -> Origin | None:
        """The origin of the non-finite values among `tensors`, if they hold any."""
        label = taint.likeliest(self.unseen.sources(tensors, Site()))
        return self._origins[label] if label else None

    def on_birth(self, origin: Origin) -> None:
        """Called inside the op at fault, or the first that reads what a custom kernel spoiled."""

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_paused or self.failure is not None:
            return op(*args, **kwargs)
        if self._leaves_out_backward and torch_private.running_node() is not None:
            self.has_left_out = True
            self.sites.ops_seen += 1
            return op(*args, **kwargs)
        self._leaves_out_backward = False
        return self._traced(op, args, kwargs)

    def _traced(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = None
        handover = None
        origins = self._origins.found
        known = len(origins)
        site = _NOWHERE
        name = op_table.name_of(op)
        inputs = []
        with self.keeping_failure():
            site = self.sites.locate(name)
            if op_table.is_attention(op):
                self.sites.attending[site.module] = None
            inputs = nests.tensors_in((*args, *kwargs.values()))
            is_watched = self._only is None or (site.file, site.line) in self._only
            is_passive = op.is_view or name in op_table.UNINITIALISED or is_collective(op)
            if not (is_passive or self.sites.surroundings.printing):
                call = TracedOp(op, args, kwargs, site)
                self.unseen.before_reading(call)
                call = call.with_inputs_kept(self._kept) if is_watched else None
            if is_watched:
                handover = self.unseen.handover(op, inputs, site)
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            with self.keeping_failure():
                self._errors.refused(error, site, op, args, kwargs)
            raise
        with self.keeping_failure():
            if name in op_table.ALLOCATIONS:
                custom_kernels.clear(result)
            elif name == "detach":
                self._errors.after_detach(result)
            if call is not None:
                self._follow(call, result, functools.partial(self._rows.samples_in, op, args, kwargs, result))
                self._errors.after_op(call.name, site, inputs, result)
            self._rows.follow(op, args, kwargs, result, backward=site.backward)
            if handover is not None:
                self.unseen.expect(nests.tensors_in(result) + ([] if handover.is_fresh else inputs), handover)
        for origin in origins[known:]:
            self.on_birth(origin)
        return result

    def _on_return(self, function: str | None, result: Any, *_: Any) -> None:
        if not (self._leaves_out_backward and torch_private.running_node()):
            with self._unobserved():
                self.unseen.after_return(_without_transforms(result), function)

    def _kept(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        if values_of(tensor) is tensor:
            self.lineages.assign(copy, self.lineages.of(tensor))
            labels = self._origins.taint.get(tensor)
            if labels is not None:
                self._origins.taint.set(copy, labels)
        return copy

    def _label_inputs(self) -> None:
        for batch_name, batch in self._inputs.items():
            for name, tensor in nests.named_tensors(batch, batch_name):
                values = values_of(tensor)
                if values is not None and not math.isfinite(self.lineages.start(values, name).peak):
                    rows = describe_rows(~values.isfinite(), len(values) if values.dim() else None)
                    detail = f"{name} arrived with {describe_non_finite(values)}{rows}."
                    cause = Cause("bad_input", detail, advice.REPAIR_SAMPLES)
                    self._origins.label_outsider(values, Origin(cause, "input", None, name))
        for path, name, tensor in named_state(self._paths):
            if mesh_of(tensor) is None:
                self._label_state(path, name, tensor, tensor)

    def on_gathered(self, path: str, name: str, shard: Tensor, whole: Tensor) -> None:
        if self._only is None:
            with self.keeping_failure(), torch.no_grad():
                self._label_state(path, name, shard, whole)

    def _label_state(self, path: str, name: str, stored: Tensor, used: Tensor) -> None:
        values = values_of(used)
        if values is None:
            return
        is_weight = isinstance(stored, nn.Parameter)
        lineage = self.lineages.start(values, name, path) if is_weight else self.lineages.start(values)
        if not math.isfinite(lineage.peak):
            cause = bad_weight(name, values)
            own = values_of(stored)
            is_elsewhere = own is None or is_finite(own.to(used.dtype))
            if not is_elsewhere and is_finite(own):
                detail = f"{name!r} is finite, and too large for the fp16 in which its MixedPrecisionPolicy gathers it."
                cause = Cause("bad_parameter", detail, advice.GATHER_WIDER)
            self._origins.label_outsider(values, Origin(cause, "forward", None, name, path, is_relayed=is_elsewhere))
        elif lineage.peak >= clues.HUGE_WEIGHT and clues.is_a_mask(values):
            lineage.name = None

    def _follow(self, call: TracedOp, result: Any, find_samples: FindSamples) -> None:
        site = call.site
        results = nests.tensors_in(result)
        distinct = {id(output): output for output in [*results, *call.written]}
        outputs = [values for values in map(values_of, distinct.values()) if values is not None]
        made = self.lineages.record(call.name, site, [*call.args, *call.kwargs.values()], call.inputs, outputs)
        if all(each.peak <= TOO_LARGE_TO_SQUARE for each in made) and (site.backward or not self.origins):
            return
        if site.backward and site.file and self.first_huge_gradient is None:
            self.first_huge_gradient = next((m for m in made if TOO_LARGE_TO_SQUARE < m.peak < math.inf), None)
        spoiled = [(output, each) for output, each in zip(outputs, made, strict=True) if not math.isfinite(each.peak)]
        for output, lineage in spoiled:
            is_side_output = math.isfinite(made[0].peak) and any(output is each for each in results[1:])
            newborn = functools.partial(self._label_birth, call, output, lineage, is_side_output, find_samples)
            labels = call.labels_of(output, self.unseen.sources(call.inputs, site), self._origins, newborn)
            self._origins.assign(output, labels, is_result=not is_side_output)
        if spoiled and call.name == "where" and self._origins.latest:
            name_logdet(self._origins.latest, made[0])
        nothing_spread = self.origins and made and not spoiled and not site.backward
        if nothing_spread and (label := taint.likeliest(self._origins.labelled(call.inputs))):
            origin = self._origins[label]
            origin.swallowed_by[site.op or ""] = None
            origin.is_used = True
            origin.is_masked = origin.is_masked or call.name in op_table.SELECTIONS

    def _label_birth(
        self,
        call: TracedOp,
        output: Tensor,
        made: Lineage,
        is_side_output: bool,
        find_samples: FindSamples,
        born: Tensor,
    ) -> int:
        site = call.site
        size = self._batch_sizes[min(len(self.losses) - site.backward, len(self._batch_sizes) - 1)]
        birth = Birth(call.op, call.args, call.kwargs, output, born, call.is_elementwise(output), made, size)
        origin = origin_of_birth(birth, self.lineages)
        origin.position = len(self.sites.finished)
        origin.is_side_output = is_side_output
        origin.is_elementwise = birth.elementwise
        origin.rows = None if is_side_output else find_samples(born)
        if site.backward and (forward := self._origins.of_op(site)):
            origin.is_masked = forward.is_masked
        return self._origins.label(origin, (site, origin.cause.kind, is_side_output))


def bad_weight(name: str, values: Tensor) -> Cause:
    """The cause for a weight or buffer that is not finite."""
    detail = f"{name!r} held {describe_non_finite(values)} before the step."
    return Cause("bad_parameter", detail, advice.INITIALISE_WEIGHT)


def _without_transforms(result: Any) -> list[Tensor]:
    """Inside vmap or grad, a function gives wrappers that have no storage to label."""
    return list(map(torch.func.debug_unwrap, nests.tensors_in(result)))
