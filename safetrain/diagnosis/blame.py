"""From a finished trace to a finding: the incident, and the parts of the model that might cure it in fp32."""

from __future__ import annotations

import dataclasses
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..errors import ConfigurationError, TrainingHalted
from ..precision.promotion import EVERYTHING, LOSS_FUNCTION, Promotion
from .causes import TOO_LARGE_TO_SQUARE, Cause, listed
from .graph import graph_nodes
from .incident import Incident
from .sites import Site, SiteFinder
from .taint import is_finite, peak, values_of
from .tracer import Origin, Tracer

# These mask an infinity or saturate on it, and so give what the true value would have given.
_MASKING = ("softmax", "attention", "logsumexp", "where", "masked_fill", "index", "topk", "_like", "new_")
_SATURATING = ("min", "max", "amin", "amax", "sort", "kthvalue", "tanh", "sigmoid", "erf", "atan", "relu")
# What torch and its distributions say when a value, not the program, is wrong.
_ABOUT_VALUES = re.compile(
    r"\b(nans?|infs?|non-?finite|overflow)\b|satisfy the constraint|between 0 and 1|failed to converge", re.IGNORECASE
)
_ABOUT_DTYPES = re.compile(r"dtype|scalar type|type \(|Half|BFloat16")


@dataclass
class Finding:
    incident: Incident
    cures: list[tuple[Promotion, ...]] = field(default_factory=list)
    """What to try in fp32, smallest first."""
    is_guess: bool = False
    """The pass raised, and no bad value was seen. Unless fp32 cures it, it is an ordinary error."""


def may_be_numerical(error: BaseException | None, *, promoted: bool = False) -> bool:
    """Whether an error may stem from a bad value, or else from the fp32 output of a promoted part."""
    if not isinstance(error, (RuntimeError, ValueError)) or isinstance(error, (ConfigurationError, TrainingHalted)):
        return False
    return bool(_ABOUT_VALUES.search(str(error)) or (promoted and _ABOUT_DTYPES.search(str(error))))


def blame_error(tracer: Tracer, error: Exception) -> Finding:
    """Explain a pass that raised, as a distribution does when it is given NaN."""
    raised = f"{type(error).__name__}: {textwrap.shorten(str(error), 120, placeholder=' ...')}"
    if tracer.last_fault is not None and _ABOUT_VALUES.search(str(error)):
        finding = finding_from(tracer.last_fault, tracer.sites)
        finding.incident.detail = f"{finding.incident.detail} That led to {raised}"
        return finding
    kind = "forward_overflow" if "overflow" in str(error) else "invalid_operation"
    cause = Cause(kind, f"It raised {raised}", "take constants and casts from the dtype of the tensor at hand.")
    origin = Origin(cause, "forward", tracer.last_site, position=len(tracer.sites.finished))
    return dataclasses.replace(finding_from(origin, tracer.sites), is_guess=True)


def blame(tracer: Tracer, outputs: Sequence[Any], gradients: Mapping[str, Tensor], buffers: Sequence[Any]) -> Finding:
    """Explain a failed pass from its traced replay."""
    if tracer.failure is not None:
        return unexplained(tracer.failure)
    if origin := tracer.origin_of(outputs):
        return finding_from(origin, tracer.sites)
    if origin := tracer.origin_of(list(gradients.values())):
        finding = finding_from(origin, tracer.sites)
        if origin.phase != "backward":
            finding.incident.detail = f"{origin.cause.detail} The loss is finite, but they reach the gradients."
            if "where" in origin.swallowed_by or "masked_fill" in origin.swallowed_by:
                finding.incident.fix = "mask this op's input, not its output: backward multiplies the hidden NaN by 0."
        return finding
    if origin := tracer.origin_of(buffers):
        finding = finding_from(origin, tracer.sites)
        finding.incident.detail = f"{origin.cause.detail} The loss is finite, but they reach a buffer."
        if finding.incident.kind == "forward_overflow" and any(
            buffer.dtype == torch.float16 and not is_finite(buffer) for buffer in buffers
        ):
            finding.incident.fix = "keep the buffer in fp32: call .float() on its layer after model.half()."
        return finding
    return _too_large_to_square(tracer, gradients) or not_reproduced()


def not_reproduced() -> Finding:
    detail = "The step was not finite, but its replay with the same batch and random numbers did not fail again."
    fix = "look for state that a replay does not put back: counters, private generators, nondeterministic kernels."
    return Finding(Incident(kind="not_reproduced", detail=detail, fix=fix))


def unexplained(error: object) -> Finding:
    detail = f"The step was not finite, and tracing it failed: {error!r}"
    fix = "run the batch under torch.autograd.detect_anomaly. The 'safetrain' logger has the traceback at DEBUG level."
    return Finding(Incident(kind="unexplained", detail=detail, fix=fix), [(EVERYTHING,)])


def swallowed_overflow(tracer: Tracer) -> Finding | None:
    """The first overflow of a finite pass that changed the result."""
    for origin in tracer.origins:
        swallowers = [op for op in origin.swallowed_by if op not in _SATURATING and not any(w in op for w in _MASKING)]
        if origin.cause.kind == "forward_overflow" and swallowers:
            finding = finding_from(origin, tracer.sites)
            hidden = f"Then {listed(swallowers)} swallowed the Inf, so the loss is finite but wrong."
            finding.incident.detail = f"{origin.cause.detail} {hidden}"
            return finding
    return None


def finding_from(origin: Origin, sites: SiteFinder) -> Finding:
    site = origin.site or Site()
    from_outside = origin.cause.kind in ("bad_input", "bad_parameter")
    incident = Incident(
        **dataclasses.asdict(origin.cause),
        phase=origin.phase,
        op=None if from_outside else site.op,
        module=(origin.module if from_outside else site.module) or None,
        file=site.file,
        line=site.line,
        tensor=origin.tensor,
    )
    if incident.op in ("sqrt", "pow") and incident.kind == "singular_gradient" and "var" in (incident.source or ""):
        incident.fix = (
            "use safetrain.ops.std in place of the root of a variance. An eps outside the root does not help."
        )
    return Finding(incident, [] if from_outside else list(dict.fromkeys(_cures(site, sites, origin.position))))


def _cures(site: Site, sites: SiteFinder, position: int) -> Iterator[tuple[Promotion, ...]]:
    def own_code(path: str | None) -> Promotion:
        return Promotion(LOSS_FUNCTION if path is None else path, tuple(sites.calls.get(path, ())))

    yield (own_code(site.module),)
    # The damage may have been done by rounding just before, as when a sigmoid gives exactly 1 to a log.
    earlier = [path for path in dict.fromkeys(reversed(sites.finished[:position])) if path != site.module]
    for count in (1, 2, 4):
        yield own_code(site.module), *map(own_code, earlier[:count])
    for path in reversed(site.modules):
        yield (Promotion(path),)
    yield (EVERYTHING,)


def _too_large_to_square(tracer: Tracer, gradients: Mapping[str, Tensor]) -> Finding | None:
    values = {name: found for name, gradient in gradients.items() if (found := values_of(gradient)) is not None}
    peaks = {name: peak(found) for name, found in values.items()}
    bound = sum(peaks[name] * peaks[name] * found.numel() for name, found in values.items())
    if bound < TOO_LARGE_TO_SQUARE**2:
        return None
    name = max(peaks, key=peaks.__getitem__)
    site = tracer.first_huge_gradient or Site()
    incident = Incident(
        kind="gradient_overflow",
        phase="backward",
        op=site.op,
        module=site.module or None,
        file=site.file,
        line=site.line,
        detail=f"The gradient of {name!r} reaches {peaks[name]:.3g}, too large to square for a norm or for Adam.",
        fix="scale the loss or the targets down, or lower the learning rate if the weights have grown.",
    )
    return Finding(incident)


class DeadEndTracer(Tracer):
    """Finds the op whose derivative turns a live gradient into zeros on its way to `weights`."""

    def __init__(self, *args: Any, weights: Sequence[Tensor]) -> None:
        super().__init__(*args, only=())
        self._weights = {id(weight) for weight in weights}
        self.dead_end: Site | None = None

    def before_backward(self, loss: Tensor) -> None:
        for node in graph_nodes(loss):
            # The hook must not hold its own node, or the graph would never be freed.
            edges = [following for following, _ in node.next_functions]
            node.register_hook(lambda passed_on, received, edges=edges: self._check(edges, passed_on, received))

    def _check(self, edges: list[Any], passed_on: Sequence[Any], received: Sequence[Any]) -> None:
        if self.dead_end is not None or not any(map(_has_nonzero, received)):
            return
        for following, gradient in zip(edges, passed_on, strict=False):
            if following is None or gradient is None or _has_nonzero(gradient):
                continue
            reached = any(id(getattr(node, "variable", None)) in self._weights for node in graph_nodes(following))
            if reached and (running := torch_private.running_node()):
                self.dead_end = self.sites.of_node(running[0])


def _has_nonzero(gradient: Any) -> bool:
    values = values_of(gradient)
    return values is not None and peak(values) != 0
