"""Memory that is written out of the dispatcher's sight: by Triton or an extension's kernel, or by a collective.

The tracer sees such memory being handed over, and looks at it when the next op reads it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..incidents import advice
from ..incidents.wording import describe_non_finite
from ..precision.autocasting import NAMES
from ..state import nests
from ..state.collectives import is_collective
from ..state.tensors import is_dense, is_finite, peak, values_of
from ..weak_table import WeakTable
from . import op_table
from .lineage import Lineage, Lineages
from .origins import Cause, Labels, Origin, Origins, Sources
from .propagation import TracedOp
from .sites import Site, SiteFinder, variables_of

KERNEL = "a custom kernel"
"""What to call the op, if no autograd function gives it a name."""


@dataclass(frozen=True)
class Handover:
    """Who may write to a storage unseen, and what the writer was given."""

    site: Site
    position: int
    parents: tuple[Lineage, ...] = ()
    inherited: tuple[int, int] = (0, 0)
    """The label of the fault among the writer's inputs: for an output without NaN, and for one with."""
    is_collective: bool = False
    is_fresh: bool = False
    """The memory was allocated without being initialised."""

    def origin(self, values: Tensor) -> Origin:
        """The origin of non-finite `values` that the writer made from sound inputs."""
        site = self.site
        overflowed = bool(values.isinf().any())
        held = f"{describe_non_finite(values)}, in {NAMES[values.dtype]}"
        if self.is_collective:
            detail = f"It returned {held}, though this rank's part was finite."
        else:
            largest = max((each.peak for each in self.parents if math.isfinite(each.peak)), default=0.0)
            inputs = f" Its inputs reach {largest:.6g}." if largest else ""
            detail = f"Code that torch does not see, such as a Triton kernel or an extension, wrote {held}.{inputs}"
        if site.backward:
            cause = Cause("gradient_overflow" if overflowed else "singular_gradient", detail, None)
        else:
            fix = advice.COMPUTE_IN_FP32 if overflowed and values.dtype == torch.float16 else None
            cause = Cause("forward_overflow" if overflowed else "invalid_operation", detail, fix)
        return Origin(
            cause,
            site.phase,
            site,
            position=self.position,
            dtype=values.dtype,
            is_specific=True,
            is_side_output=not (self.is_collective or site.backward),
            is_relayed=self.is_collective,
            shrinks_with_the_loss=True,
        )


class UnseenWrites:
    """Notes the storages that may have changed since the tracer saw them, and labels what no op explains."""

    def __init__(self, origins: Origins, lineages: Lineages, sites: SiteFinder) -> None:
        self._origins = origins
        self._lineages = lineages
        self._sites = sites
        self._pending: WeakTable[Handover] = WeakTable()
        self.sent_to_other_ranks: Origin | None = None
        """The first fault that was given to a collective."""
        self.unwritten_read: Site | None = None
        """The first op that read memory which nothing had written."""

    def handover(self, call: TracedOp) -> Handover | None:
        """Who may write to the tensors of this op once it has run, if anyone."""
        site = call.site
        origins = self._origins
        around = self._sites.surroundings
        function = around.function()
        collective = is_collective(call.op)
        is_fresh = call.name in op_table.ALLOCATIONS
        if collective:
            given = call.tensors
        elif function is not None:
            given = nests.tensors_in(function[1])
        elif is_fresh:
            given = _tensors_of(around.user_frame)
        else:
            return None
        self.sources([values for values, _ in self._pending_among(given)], site)
        suspects = given
        if function is not None and origins.found:  # Its own ops may have made a fault before it calls its kernel.
            own = ((tensor, origins.fault_in([tensor])) for tensor in _tensors_of(around.user_frame))
            suspects = given + [tensor for tensor, label in own if label and not origins[label].is_side_output]
        inherited = origins.fault_in(suspects, nan_counts=False), origins.fault_in(suspects)
        if collective and inherited[1]:
            self.sent_to_other_ranks = self.sent_to_other_ranks or origins[inherited[1]]
        if not collective:
            site = dataclasses.replace(site, op=function[0] if function else KERNEL)
        handover = Handover(site, len(self._sites.finished), self._lineages.known(given), inherited, collective)
        if function is not None:
            self.expect(given, handover)
        return dataclasses.replace(handover, is_fresh=is_fresh)

    def expect(self, tensors: Sequence[Any], handover: Handover) -> None:
        for values in map(values_of, tensors):
            if values is not None:
                self._pending[values.untyped_storage()] = handover

    def before_reading(self, call: TracedOp) -> None:
        """Look at those of an op's inputs that were handed over."""
        for values, handover in self._pending_among(call.inputs):
            self.sources([values], call.site)
            if call.name not in op_table.ACCUMULATES and any(values is each for each in call.written):
                continue  # It fills in a part.
            if handover.is_fresh and self.unwritten_read is None and _has_unwritten(values):
                self.unwritten_read = call.site
            if values.numel() * values.element_size() >= values.untyped_storage().nbytes():
                self._pending.pop(values.untyped_storage())

    def after_return(self, results: Sequence[Tensor], function: str | None) -> None:
        """A module or an autograd function returns. A fault in its results that no op made is its own."""
        for values in map(values_of, results):
            if values is None or self._origins.labels_of(values) is not None or not self._was_sound(values):
                continue
            # A collective may still be running, and is looked at when its result is used.
            if not self._pending_among([values]) and not is_finite(values):
                self._labels_of(values, self._sites.here(), function)

    def sources(self, tensors: Sequence[Any], site: Site) -> Sources:
        """Those of `tensors` that are not finite, with their labels. `site` is the op that reads them."""
        dense = (values for values in map(values_of, tensors) if values is not None)
        return [(values, self._labels_of(values, site)) for values in dense if not math.isfinite(peak(values))]

    def _labels_of(self, values: Tensor, site: Site, function: str | None = None) -> Labels:
        labels = self._origins.labels_of(values)
        if labels is not None:
            return labels
        handover = self._pending.get(values.untyped_storage())
        if handover is None and self._was_sound(values):
            site = dataclasses.replace(site, op=function or KERNEL)
            handover = Handover(site, len(self._sites.finished), self._lineages.known([values]))
        if handover is None:
            what = f"A tensor of shape {tuple(values.shape)} from outside the batch and the model"
            cause = Cause("bad_input", f"{what} holds {describe_non_finite(values)}.", advice.REPAIR_OUTSIDER)
            return self._origins.label_outsider(values, Origin(cause, "input", None))
        label = handover.inherited[bool(values.isnan().any())]
        if not label:
            origin = handover.origin(values)
            label = self._origins.label(origin, (origin.site, origin.cause.kind))
        self._origins.assign(values, label)
        return label

    def _was_sound(self, values: Tensor) -> bool:
        """Whether an op of this pass made them, and they were finite then."""
        lineage = self._lineages.find(values)
        return lineage is not None and lineage.op is not None and math.isfinite(lineage.peak)

    def _pending_among(self, tensors: Sequence[Any]) -> list[tuple[Tensor, Handover]]:
        if not self._pending:
            return []
        dense = (values for values in map(values_of, tensors) if values is not None)
        return [(values, found) for values in dense if (found := self._pending.get(values.untyped_storage()))]


def clear(fresh: Any) -> None:
    """Make new memory harmless, so that what was left in it is never blamed.

    -0.0 acts as 0, and still shows which elements were never written.
    """
    if isinstance(fresh, Tensor) and is_dense(fresh) and (fresh.is_floating_point() or fresh.is_complex()):
        fresh.fill_(-0.0)


def _has_unwritten(values: Tensor) -> bool:
    return bool((values == 0).logical_and_(values.signbit()).any())


def _tensors_of(frame: FrameType | None) -> list[Tensor]:
    """The tensors among a frame's variables. A kernel's inputs are among those of the code that launches it."""
    return [] if frame is None else [value for value in variables_of(frame).values() if isinstance(value, Tensor)]
