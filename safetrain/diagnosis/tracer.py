"""Follows non-finite values through a replay, from the op where they are born to wherever they end up."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..state import nests
from ..state.modules import named_state
from . import taint
from .causes import TOO_LARGE_TO_SQUARE, Birth, Cause, cause_of, describe_non_finite, describe_rows
from .sites import Site, SiteFinder, familiar_name
from .taint import Labels, Taint, is_finite, values_of
from .watch import UNINITIALISED, Watch, uncompiled

logger = logging.getLogger("safetrain")

_MOST_ORIGINS = 30_000  # Labels are 16-bit.
_ALSO_ELEMENTWISE = {"cast", "copy", "clone", "where", "masked_fill"}
_MOVES_ELEMENTS = {"index", "index_select", "gather", "masked_select", "cat", "stack", "flip", "roll", "repeat"}
_OVERWRITES = {"copy", "fill", "zero", "normal", "uniform", "bernoulli"}


@dataclass
class Origin:
    """Where some non-finite values came from."""

    cause: Cause
    phase: str
    site: Site | None
    """The op that made them. For values from outside the step, the first op that used them."""
    tensor: str | None = None
    module: str | None = None
    position: int = 0
    """How many entries `SiteFinder.finished` had at the time."""
    swallowed_by: dict[str, None] = field(default_factory=dict)


class Tracer(Watch, torch_private.DispatchMode):
    """Give `only` (pairs of file and line) to examine just the ops of known faults, which is far cheaper."""

    def __init__(
        self,
        paths: dict[str, nn.Module],
        inputs: dict[str, Any],
        *,
        only: Collection[tuple[str | None, int | None]] | None = None,
    ) -> None:
        torch_private.DispatchMode.__init__(self)
        self.sites = SiteFinder(paths)
        self.origins: list[Origin] = []
        self.losses: list[Tensor] = []
        self.first_huge_gradient: Site | None = None
        self.failure: Exception | None = None
        self.last_site = Site()
        self.last_fault: Origin | None = None
        """The origin of the latest non-finite result, for a failure that is no tensor: an error, or a float."""
        self._taint = Taint()
        self._numbers: dict[Any, int] = {}
        self._paths, self._inputs, self._only = paths, inputs, only
        self._batch_sizes = [nests.sample_count(batch) for batch in inputs.values()] or [0]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self._only is None:
            self._label_inputs()
        self.sites.start()
        try:
            # On one thread, autograd's node numbers are unique.
            with uncompiled(), torch.autograd.set_multithreading_enabled(False), self:
                yield
        finally:
            self.sites.stop()

    def before_backward(self, loss: Tensor) -> None:
        self.losses.append(loss.detach())

    def origin_of(self, tensors: Sequence[Any]) -> Origin | None:
        """The origin of the non-finite values among `tensors`, if they hold any."""
        label = taint.likeliest(self._sources(tensors))
        return self.origins[abs(label) - 1] if label else None

    def on_birth(self, origin: Origin) -> None:
        """Called inside the op at fault."""

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site, written, before = None, [], args
        with self._never_failing():
            site = self.sites.locate(name := torch_private.op_name(op))
            if op.is_view or name in UNINITIALISED or not self._is_watched(site):
                site = None
            elif written := _written(op, name, args, kwargs):
                before = nests.map_tensors(lambda t: self._kept(t) if any(t is w for w in written) else t, args)
        self.last_site = site or self.last_site
        try:
            result = op(*args, **kwargs)
        except Exception:
            with self._never_failing():
                self.last_fault = self.origin_of(nests.tensors_in(args)) or self.last_fault
            raise
        known = len(self.origins)
        if site is not None and self.failure is None:
            with self._never_failing():
                self._follow(op, before, kwargs, [*nests.tensors_in(result), *written], site)
        for origin in self.origins[known:]:
            self.on_birth(origin)
        return result

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        # The pass must go on whatever happens here: other ranks may be waiting inside it.
        try:
            yield
        except Exception as error:
            logger.debug("The tracer failed.", exc_info=True)
            self.failure = self.failure or error.with_traceback(None)

    def _is_watched(self, site: Site) -> bool:
        return self._only is None or (site.file, site.line) in self._only

    def _kept(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        if values_of(tensor) is tensor and (labels := self._taint.get(tensor)) is not None:
            self._taint.set(copy, labels)
        return copy

    def _label_inputs(self) -> None:
        for batch_name, batch in self._inputs.items():
            for name, tensor in nests.named_tensors(batch, batch_name):
                if (values := values_of(tensor)) is not None and not is_finite(values):
                    rows = describe_rows(~values.isfinite(), len(values) if values.dim() else None)
                    fix = "repair or drop these samples where they are loaded, or mask them before any arithmetic."
                    cause = Cause("bad_input", f"{name} arrived with {describe_non_finite(values)}{rows}.", fix)
                    self._label_outsider(values, Origin(cause, "input", None, name))
        for path, name, tensor in named_state(self._paths):
            if (values := values_of(tensor)) is not None and not is_finite(values):
                self._label_outsider(values, Origin(bad_weight(name, values), "forward", None, name, path))

    def _label_outsider(self, values: Tensor, origin: Origin) -> int:
        is_mask = not bool((values.isnan() | values.isposinf()).any())
        label = self._label(origin, origin.tensor or origin.cause, constant=is_mask)
        self._taint.set(values, label)
        return label

    def _label(self, origin: Origin, key: Any, *, constant: bool = False) -> int:
        if (key, constant) not in self._numbers:
            if len(self.origins) < _MOST_ORIGINS:
                self.origins.append(origin)
            self._numbers[key, constant] = len(self.origins) * (-1 if constant else 1)
        return self._numbers[key, constant]

    def _sources(self, tensors: Sequence[Any]) -> list[tuple[Tensor, Labels]]:
        sources: list[tuple[Tensor, Labels]] = []
        for values in map(values_of, tensors):
            if values is None or is_finite(values):
                continue
            labels = self._taint.get(values)
            if labels is None:
                what = f"A tensor of shape {tuple(values.shape)} from outside the batch and the model"
                fix = "check the tensors that the loss function takes from its surroundings, or from torch.empty."
                cause = Cause("bad_input", f"{what} holds {describe_non_finite(values)}.", fix)
                labels = self._label_outsider(values, Origin(cause, "input", None))
            sources.append((values, labels))
        return sources

    def _follow(self, op: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor], site: Site) -> None:
        spoiled = []
        for values in map(values_of, {id(output): output for output in outputs}.values()):
            if values is None:
                continue
            largest = taint.peak(values)
            if not math.isfinite(largest):
                spoiled.append(values)
            elif site.backward and largest > TOO_LARGE_TO_SQUARE and site.file:
                self.first_huge_gradient = self.first_huge_gradient or site
        for output in spoiled:
            self._taint.set(output, labels := self._labels_for(op, args, kwargs, output, site))
            if (label := labels if isinstance(labels, int) else taint.likeliest([(output, labels)])) > 0:
                self.last_fault = self.origins[label - 1]
        if self.origins and not site.backward and not spoiled and any(values_of(o) is not None for o in outputs):
            self._note_swallowed(args, site)

    def _note_swallowed(self, args: Any, site: Site) -> None:
        dense = [tensor for tensor in nests.tensors_in(args) if values_of(tensor) is tensor]
        if origin := self.origin_of([tensor for tensor in dense if self._taint.get(tensor) is not None]):
            origin.swallowed_by[site.op or ""] = None

    def _labels_for(self, op: Any, args: Any, kwargs: dict[str, Any], output: Tensor, site: Site) -> Labels:
        name = familiar_name(torch_private.op_name(op))
        tensors = nests.tensors_in((args[1:] if name in _OVERWRITES else args, {**kwargs, "out": None}))
        elementwise = (torch.Tag.pointwise in op.tags or name in _ALSO_ELEMENTWISE) and _broadcast(tensors, output)
        sources = self._sources(tensors)
        for label in {taint.likeliest([source]) for source in sources} - {0}:
            first_used = self.origins[abs(label) - 1]
            first_used.site = first_used.site or site
        sources += self._constants(args, site)

        def newborn(born: Tensor, *, elementwise: bool = elementwise) -> int:
            size = self._batch_sizes[min(len(self.losses) - site.backward, len(self._batch_sizes) - 1)]
            cause = cause_of(Birth(op, args, kwargs, output, born, elementwise, site, size))
            phase = "backward" if site.backward else "forward"
            return self._label(Origin(cause, phase, site, position=len(self.sites.finished)), (site, cause.kind))

        if elementwise and (label := taint.sole_cause(output, sources)):
            return label
        if elementwise:
            labels = taint.inherited(output, _selected(name, args, sources))
            born = taint.non_finite(output).logical_and_(labels == 0)
            return taint.simplified(labels.masked_fill_(born, newborn(born)) if bool(born.any()) else labels)
        if name in _MOVES_ELEMENTS and (len(sources) > 1 or any(isinstance(s[1], Tensor) for s in sources)):
            return taint.simplified(op(*nests.map_tensors(self._as_labels, args), **kwargs))
        has_nan = bool(output.isnan().any())
        label = taint.likeliest(sources, nan_counts=has_nan)
        if label > 0 or (label < 0 and not has_nan):
            return label
        return newborn(output.isnan() if label else taint.non_finite(output))

    def _as_labels(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        labels = self._taint.get(tensor)
        return taint.spread(tensor, 0 if labels is None else labels)

    def _constants(self, args: Any, site: Site) -> list[tuple[Tensor, Labels]]:
        found: list[tuple[Tensor, Labels]] = []
        for number in args:
            if isinstance(number, float) and not math.isfinite(number):
                fix = "use a finite number, or select the value away with torch.where before it reaches the loss."
                cause = Cause("invalid_operation", f"It brings in the constant {number}.", fix)
                origin = Origin(cause, "backward" if site.backward else "forward", site)
                found.append((torch.tensor(number), self._label(origin, site, constant=math.isinf(number))))
        return found


def bad_weight(name: str, values: Tensor) -> Cause:
    fix = "check what initialised or loaded it. torch.empty and decompositions of tiny values are the usual sources."
    return Cause("bad_parameter", f"{name!r} held {describe_non_finite(values)} before the step.", fix)


def _written(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    written = nests.tensors_in(torch_private.written_arguments(op, args, kwargs))
    # BatchNorm updates its running statistics without declaring it.
    undeclared = name in ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
    return written + nests.tensors_in(args[3:5]) if undeclared else written


def _broadcast(tensors: list[Tensor], output: Tensor) -> bool:
    if any(tensor.is_complex() or tensor.layout != torch.strided for tensor in tensors):
        return False
    pairs = (pair for t in tensors for pair in zip(reversed(t.shape), reversed(output.shape), strict=False))
    return all(tensor.dim() <= output.dim() for tensor in tensors) and all(have in (1, want) for have, want in pairs)


def _selected(name: str, args: Any, sources: list[tuple[Tensor, Labels]]) -> list[tuple[Tensor, Labels]]:
    """The sources without the elements that a selecting op leaves out."""
    if name == "where":
        return [(values.where(args[0] if values is args[1] else ~args[0], 0.0), labels) for values, labels in sources]
    if name == "masked_fill":
        chosen = [(v.to(args[1].device), ~args[1] if v is args[0] else args[1], labels) for v, labels in sources]
        return [(values.where(mask, 0.0), labels) for values, mask, labels in chosen]
    return sources
