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
from . import clues, custom_kernels, op_table
from .causes import Birth, describe_rows, name_logdet, origin_of_birth
from .custom_kernels import UnseenWrites
from .lineage import Lineage, Lineages
from .op_observer import OpObserver
from .origins import Cause, Origin, Origins, likeliest
from .propagation import TracedOp
from .raised import ErrorClues, Raised
from .sample_rows import SampleRows
from .sites import Site

_NOWHERE = Site()


class Tracer(OpObserver):
    """Learns the origin of each fault in one pass, and the lineage of each tensor.

    Give `only` (pairs of file and line) to examine just the ops of known faults, which is far cheaper.

    Give the trained `weights` to leave out the rest of a backward once it cannot change what is blamed: when its loss
    is not finite, or when NaN from the earliest fault is sent to a weight's gradient. An error in that rest is then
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
        self.origins = Origins()
        self.unseen = UnseenWrites(self.origins, self.lineages, self.sites)
        self.attending: dict[str | None, None] = {}
        """The modules that call `scaled_dot_product_attention` themselves."""
        self.first_huge_gradient: Lineage | None = None
        self.sent_to_a_weight: Origin | None = None
        """The fault after which backward was left out. The gradients have no labels then."""
        self.raised: Raised | None = None
        """What is known about the error that ended the pass."""
        self.has_left_out = False
        self._rows = SampleRows(inputs.values())
        self._errors = ErrorClues(self.origins, self.sites)
        self._paths = paths
        self._inputs = inputs
        self._only = only
        self._weights = weights
        self._batch_sizes = [nests.sample_count(batch) for batch in inputs.values()] or [0]
        self._forward_ends: list[int] = []
        self._hooks = contextlib.ExitStack()
        self._leaves_out_backward = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._hooks:
            with self.keeping_failure():
                self._rows.start()
                if self._only is None:
                    self._label_inputs()
            if self._only is None:
                self._hooks.enter_context(after_forwards(self._paths, lambda _, output: self._on_return(None, output)))
            with super().running():
                yield

    def on_error(self, error: Exception) -> None:
        self.raised = self._errors.conclude(error, self.sites.of_error(error))

    def before_backward(self, loss: Tensor) -> None:
        self._forward_ends.append(self.sites.ops_seen)
        nodes = graph_nodes(loss) if self._only is None else []
        for node in nodes:
            if hasattr(type(node), "saved_tensors"):  # A custom function's.
                node.register_hook(functools.partial(self._on_return, node.name().removesuffix("Backward")))
        if self._weights is not None and nodes:
            self._hooks.enter_context(nodes[0].register_prehook(functools.partial(self._on_first_node, loss.detach())))
            for node, positions in _edges_to_weights(nodes, self._weights):
                self._hooks.enter_context(node.register_hook(functools.partial(self._on_sending, positions)))

    def _on_first_node(self, loss: Tensor, _: Any) -> None:
        with self._in_a_hook():
            self._leaves_out_backward = not is_finite(loss)

    def _on_sending(self, positions: list[int], sent: Sequence[Tensor | None], _: Any) -> None:
        # A weight that is used many times gets its gradient only at the end, but NaN in any term stays in the sum.
        if self.origins.found and not self._leaves_out_backward:
            with self._in_a_hook():
                labelled = self.origins.labelled([sent[at] for at in positions])
                label = likeliest([source for source in labelled if source[0].isnan().any()])
                if self.origins.is_earliest_fault(label):
                    self.sent_to_a_weight = self.origins[label]
                    self._leaves_out_backward = True

    def _on_return(self, function: str | None, result: Any, *_: Any) -> None:
        if not (self._leaves_out_backward and torch_private.running_node()):
            with self._in_a_hook():
                # Inside vmap or grad, a function gives wrappers that have no storage to label.
                self.unseen.after_return(list(map(torch.func.debug_unwrap, nests.tensors_in(result))), function)

    @contextlib.contextmanager
    def _in_a_hook(self) -> Iterator[None]:
        """A hook is outside the dispatcher, so the tracer would see its own ops."""
        with self.keeping_failure(), torch_private.unobserved(), torch.no_grad():
            yield

    def losses_before(self, site: Site) -> int:
        """How many micro-batches ran before the one that an op belongs to."""
        return bisect.bisect_left(self._forward_ends, site.number)

    def origin_of(self, tensors: Sequence[Any]) -> Origin | None:
        """The origin of the non-finite values among `tensors`, if they hold any."""
        label = likeliest(self.unseen.sources(tensors, Site()))
        return self.origins[label] if label else None

    def on_birth(self, origin: Origin) -> None:
        """Called inside the op at fault, or the first that reads what a custom kernel spoiled."""

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.failure is not None:
            return op(*args, **kwargs)
        if self._leaves_out_backward and torch_private.running_node() is not None:
            self.has_left_out = True
            self.sites.ops_seen += 1
            return op(*args, **kwargs)
        self._leaves_out_backward = False
        known = len(self.origins.found)
        site = _NOWHERE
        finish = None
        with self.keeping_failure():
            name = op_table.name_of(op)
            site = self.sites.locate(name)
            if name == "detach":
                self._errors.on_detach(args[0])
            # Labels and lineages belong to storages, so a view matters only if a custom function may write to it.
            if not op.is_view or self.sites.surroundings.function_frame:
                finish = self._begin(TracedOp(op, args, kwargs, site))
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            with self.keeping_failure():
                self._errors.refused(error, site, op, args, kwargs)
            raise
        if finish is not None:
            with self.keeping_failure():
                finish(result)
            for origin in self.origins.found[known:]:
                self.on_birth(origin)
        return result

    def _begin(self, call: TracedOp) -> Callable[[Any], None]:
        """Look at an op's inputs, and give the function that looks at its result."""
        site = call.site
        if op_table.is_attention(call.op):
            self.attending[site.module] = None
        is_watched = self._only is None or (site.file, site.line) in self._only
        is_passive = call.op.is_view or call.name in op_table.UNINITIALISED or is_collective(call.op)
        computes = not (is_passive or self.sites.surroundings.printing)
        if computes:
            self.unseen.before_reading(call)
            if is_watched and call.written:
                call.keep_inputs(self._kept)
        handover = self.unseen.handover(call) if is_watched else None

        def finish(result: Any) -> None:
            call.results = nests.tensors_in(result)
            if call.name in op_table.ALLOCATIONS:
                custom_kernels.clear(result)
            if computes and is_watched:
                self._follow(call)
                self._errors.after_op(call)
            self._rows.follow(call)
            if handover is not None:
                self.unseen.expect(call.results + ([] if handover.is_fresh else call.tensors), handover)

        return finish

    def _kept(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        if values_of(tensor) is tensor:
            self.lineages.assign(copy, self.lineages.of(tensor))
            labels = self.origins.labels_of(tensor)
            if labels is not None:
                self.origins.assign(copy, labels, is_result=False)
        return copy

    def _label_inputs(self) -> None:
        for batch_name, batch in self._inputs.items():
            for name, tensor in nests.named_tensors(batch, batch_name):
                values = values_of(tensor)
                if values is not None and not math.isfinite(self.lineages.start(values, name).peak):
                    rows = describe_rows(~values.isfinite(), len(values) if values.dim() else None)
                    detail = f"{name} arrived with {describe_non_finite(values)}{rows}."
                    cause = Cause("bad_input", detail, advice.REPAIR_SAMPLES)
                    self.origins.label_outsider(values, Origin(cause, "input", None, name))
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
            self.origins.label_outsider(values, Origin(cause, "forward", None, name, path, is_relayed=is_elsewhere))
        elif lineage.peak >= clues.HUGE_WEIGHT and clues.is_a_mask(values):
            lineage.name = None

    def _follow(self, call: TracedOp) -> None:
        site = call.site
        distinct = {id(output): output for output in call.results + call.written}
        outputs = [values for values in map(values_of, distinct.values()) if values is not None]
        made = self.lineages.record(call, outputs)
        spoiled = False
        for output, lineage in zip(outputs, made, strict=True):
            if not math.isfinite(lineage.peak):
                spoiled = True
                is_side_output = math.isfinite(made[0].peak) and any(output is each for each in call.results[1:])
                newborn = functools.partial(self._label_birth, call, output, lineage, is_side_output)
                labels = call.labels_of(output, self.unseen.sources(call.inputs, site), self.origins, newborn)
                self.origins.assign(output, labels, is_result=not is_side_output)
            elif lineage.peak > TOO_LARGE_TO_SQUARE and site.backward and site.file:
                self.first_huge_gradient = self.first_huge_gradient or lineage
        if spoiled and call.name == "where" and self.origins.latest:
            name_logdet(self.origins.latest, made[0])
        nothing_spread = self.origins.found and made and not spoiled and not site.backward
        if nothing_spread and (label := likeliest(self.origins.labelled(call.inputs))):
            origin = self.origins[label]
            origin.swallowed_by[site.op or ""] = None
            origin.is_used = True
            origin.is_masked = origin.is_masked or call.name in op_table.SELECTIONS

    def _label_birth(self, call: TracedOp, output: Tensor, made: Lineage, is_side_output: bool, born: Tensor) -> int:
        site = call.site
        size = self._batch_sizes[min(len(self._forward_ends) - site.backward, len(self._batch_sizes) - 1)]
        origin = origin_of_birth(Birth(call, output, born, made, size), self.lineages)
        origin.position = len(self.sites.finished)
        origin.is_side_output = is_side_output
        origin.is_elementwise = call.is_elementwise(output)
        origin.rows = None if is_side_output else self._rows.samples_in(call, born)
        if site.backward and (forward := self.origins.of_op(site)):
            origin.is_masked = forward.is_masked
        return self.origins.label(origin, (site, origin.cause.kind, is_side_output))


def bad_weight(name: str, values: Tensor) -> Cause:
    """The cause for a weight or buffer that is not finite."""
    detail = f"{name!r} held {describe_non_finite(values)} before the step."
    return Cause("bad_parameter", detail, advice.INITIALISE_WEIGHT)


def _edges_to_weights(nodes: list[Any], weights: Sequence[Tensor]) -> Iterator[tuple[Any, list[int]]]:
    """The nodes that send gradients to `weights` or to their casts, with the positions of those gradients."""
    plain = {id(weight) for weight in weights if not torch_private.has_gradient_hooks(weight)}  # One may take NaN away.
    ends = {node for node in nodes if id(getattr(node, "variable", None)) in plain}
    ends |= {node for node in nodes if node.name() == "ToCopyBackward0" and node.next_functions[0][0] in ends}
    for node in nodes:
        positions = [at for at, (following, _) in enumerate(node.next_functions) if following in ends]
        if positions and node not in ends:
            yield node, positions
