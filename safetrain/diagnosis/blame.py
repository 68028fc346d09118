"""From a finished trace to a finding: the incident, and the parts of the model that might cure it in fp32."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..incidents import advice
from ..incidents.incident import Incident, site_of
from ..incidents.wording import listed
from ..precision.promotion import EVERYTHING, LOSS_FUNCTION, Promotion
from ..replay.protocol import PassValues
from ..state.tensors import TOO_LARGE_TO_SQUARE, is_finite, peak, values_of
from . import op_table
from .causes import from_a_huge_weight, too_large_a_gradient
from .origins import UNKNOWN, Cause, Origin
from .raised import LIN_ALG_ERROR, Raised
from .sites import Site, SiteFinder
from .tracer import Tracer

Candidate = tuple[Promotion, ...]
"""Parts that are tried in fp32 together."""

# How many layers before the fault are tried with it. Doubling keeps the trials few.
_EARLIER_LAYERS = (1, 2, 4)
# Enough for the first sentence of an error's message.
_QUOTED_CHARACTERS = 160
_FROM_OUTSIDE = ("bad_input", "bad_parameter")


@dataclass
class Finding:
    """A fault as one rank sees it, with what the search for a cure needs to know."""

    incident: Incident
    cures: list[Candidate] = field(default_factory=list)
    """What to try in fp32, smallest first."""
    raised: bool = False
    """The pass ended in an error."""
    is_guess: bool = False
    """The pass raised, and no bad value was seen. Unless fp32 cures it, it is an ordinary error."""
    is_relayed: bool = False
    """The values came through a collective, so another rank's finding is the better one."""
    shrinks_with_the_loss: bool = False
    dtype: torch.dtype | None = None
    """That of the op at fault."""
    born_at: Site | None = None
    """Where the values stopped being finite, which need not be the op that is blamed."""
    is_sole_singular_call: bool = False
    """Its derivative is singular, and its module makes that op on no other line. A sound one changes this call only."""
    attending: tuple[str | None, ...] = ()
    """The modules that call `scaled_dot_product_attention`."""

    @property
    def place(self) -> tuple[Any, ...]:
        """It changes when a promotion moves the fault on."""
        return *site_of(self.incident), self.born_at

    @property
    def has_culprit(self) -> bool:
        return self.incident.kind not in ("not_reproduced", "unexplained")


def blame_error(tracer: Tracer, error: Exception) -> Finding:
    """Explain a traced pass that raised. If the finding `is_guess`, it holds only once fp32 is seen to cure it."""
    message = textwrap.shorten(str(error), _QUOTED_CHARACTERS, placeholder=" ...")
    quoted = f"{type(error).__name__.lstrip('_')}: {message}".rstrip(": ")
    quoted += "" if quoted.endswith(".") else "."
    raised = tracer.raised or Raised(Site())
    if raised.origin is not None:
        return dataclasses.replace(finding_from(raised.origin, tracer, f"That led to {quoted}"), raised=True)
    # A factorisation fails on its matrix's values, so the next batch may well be sound.
    is_guess = not isinstance(error, LIN_ALG_ERROR)
    cause = raised.cause or Cause("invalid_operation", "", advice.RUN_IN_FP32 if is_guess else None)
    origin = Origin(cause, raised.site.phase, raised.site, position=len(tracer.sites.finished))
    finding = finding_from(origin, tracer, f"It raised {quoted}")
    return dataclasses.replace(finding, raised=True, is_guess=is_guess)


def blame(tracer: Tracer, values: PassValues) -> Finding:
    """Explain a failed pass from its traced replay, which left these `values`."""
    gradients = values.gradients
    buffers = values.buffers
    if tracer.failure is not None:
        return unexplained(tracer.failure)
    # A float or an array has left the tracer's sight.
    latest = tracer.origins.latest
    if latest and not all(is_finite(each) for each in values.outputs if not isinstance(each, Tensor)):
        return finding_from(latest, tracer)
    if origin := tracer.origin_of(values.outputs):
        return finding_from(origin, tracer)
    has_arrived = tracer.sent_to_a_weight and not all(map(is_finite, gradients.values()))
    if origin := tracer.sent_to_a_weight if has_arrived else tracer.origin_of(list(gradients.values())):
        hidden = "" if origin.phase == "backward" else "The loss is finite, but they reach the gradients."
        return finding_from(origin, tracer, hidden)
    if origin := tracer.origin_of(buffers):
        in_fp16 = any(buffer.dtype == torch.float16 and not is_finite(buffer) for buffer in buffers)
        if origin.cause.kind == "forward_overflow" and in_fp16:
            origin.cause = dataclasses.replace(origin.cause, fix=advice.KEEP_BUFFER_IN_FP32)
        return finding_from(origin, tracer, "The loss is finite, but they reach a buffer.")
    if origin := tracer.unseen.sent_to_other_ranks:
        return finding_from(origin, tracer, "A collective took them to the other ranks.")
    return _too_large_to_square(tracer, gradients) or not_reproduced(tracer.unseen.unwritten_read)


def not_reproduced(unwritten_read: Site | None = None) -> Finding:
    """The finding for a replay that did not fail. It had cleared memory, which is the reason if it read any."""
    detail = "The step was not finite, but its replay with the same batch and random numbers did not fail again."
    site = unwritten_read
    if site is None:
        detail += " Something differs between two runs of it."
        return Finding(Incident(kind="not_reproduced", detail=detail, fix=advice.MAKE_REPLAYABLE))
    detail += " This line reads memory from torch.empty that was never written, and the replay had cleared it."
    where: dict[str, Any] = {"module": site.module or None, "file": site.file, "line": site.line}
    return Finding(Incident(kind="not_reproduced", detail=detail, fix=advice.ALLOCATE_ZEROS, **where))


def unexplained(error: object) -> Finding:
    """The finding for a trace that failed."""
    detail = (
        f"The step was not finite, and tracing it failed: {error!r}. "
        "The 'safetrain' logger has the traceback at DEBUG level."
    )
    return Finding(Incident(kind="unexplained", detail=detail, fix=advice.DETECT_ANOMALY), [(EVERYTHING,)])


def swallowed_overflow(tracer: Tracer) -> Finding | None:
    """The first overflow of a finite pass that changed the result."""
    for origin in tracer.origins.found:
        is_padding = origin.is_side_output and origin.dtype != torch.float16
        swallowers = [op for op in origin.swallowed_by if not op_table.is_right_on_infinity(op)]
        is_overflow = origin.cause.kind == "forward_overflow" or (origin.cause.kind == "bad_parameter" and origin.dtype)
        if is_overflow and swallowers and not is_padding:
            hidden = f"Then {listed(swallowers)} swallowed the Inf, so the loss is finite but wrong."
            return finding_from(origin, tracer, hidden)
    return None


def finding_from(origin: Origin, tracer: Tracer, consequence: str = "") -> Finding:
    """The finding for an origin, with a sentence on what its values led to."""
    born_at = origin.site or Site()
    cause = _with_its_mask(origin)
    site = origin.culprit or born_at
    from_outside = cause.kind in _FROM_OUTSIDE
    incident = Incident(
        kind=cause.kind,
        phase=origin.phase,
        op=None if from_outside else site.op,
        module=(origin.module if from_outside else site.module) or None,
        file=site.file,
        line=site.line,
        tensor=origin.tensor,
        rows=origin.rows,
        detail=" ".join(filter(None, [cause.detail, consequence, "" if cause.fix else UNKNOWN])),
        fix=cause.fix,
    )
    return Finding(
        incident,
        [] if from_outside else _cures(born_at, tracer.sites, origin.position),
        is_relayed=origin.is_relayed,
        shrinks_with_the_loss=origin.shrinks_with_the_loss,
        dtype=origin.dtype,
        born_at=born_at,
        is_sole_singular_call=cause.kind == "singular_gradient" and tracer.lineages.is_sole_call(born_at),
        attending=tuple(tracer.attending),
    )


def _with_its_mask(origin: Origin) -> Cause:
    """If a mask came too late for the values, that is their cause."""
    op = origin.site and origin.site.op
    if not origin.is_masked or origin.cause.kind in _FROM_OUTSIDE:
        return origin.cause
    if op in op_table.EXPONENTIALS:
        fix = advice.MASK_BEFORE_EXP
    elif origin.is_specific or not origin.is_elementwise:
        return origin.cause
    else:
        fix = advice.MASK_THE_INPUT.format(op=op)
    words = "They are masked only afterwards, and 0 times Inf or NaN is NaN, in backward too."
    return Cause(origin.cause.kind, f"{origin.cause.detail} {words}", fix)


def _cures(site: Site, sites: SiteFinder, position: int) -> list[Candidate]:
    # The damage may have been done by rounding just before, as when a sigmoid gives exactly 1 to a log.
    earlier = [path for path in dict.fromkeys(reversed(sites.finished[:position])) if path != site.module]
    near = [[site.module, *earlier[:count]] for count in (0, *_EARLIER_LAYERS)]
    return list(dict.fromkeys(candidates(near, site.modules, sites.calls)))


def candidates(
    near: Iterable[Iterable[str | None]],
    enclosing: Sequence[str],
    calls: Mapping[str | None, Iterable[str]],
    *,
    beside_enclosing: Iterable[str | None] = (),
) -> list[Candidate]:
    """The own code of each group of modules that is `near` the fault, then each enclosing module, then everything.

    Args:
        near: Ever larger groups of module paths. None stands for the loss function.
        enclosing: The modules around the fault, outermost first.
        calls: The modules that each module calls. They are not its own code.
        beside_enclosing: Modules whose own code is promoted together with each enclosing one.
    """

    def own_code(paths: Iterable[str | None]) -> Candidate:
        return tuple(
            Promotion(LOSS_FUNCTION if path is None else path, tuple(calls.get(path, ())))
            for path in dict.fromkeys(paths)
        )

    beside = own_code(beside_enclosing)
    return [*map(own_code, near), *((*beside, Promotion(path)) for path in reversed(enclosing)), (EVERYTHING,)]


def huge_gradient(tracer: Tracer, detail: str = "") -> Finding | None:
    """The finding for the first gradient of a pass that was too large to square. fp32 cures none."""
    made = tracer.first_huge_gradient
    if made is None:
        return None
    origin = from_a_huge_weight(made, tracer.lineages) or too_large_a_gradient(made, tracer.lineages, detail)
    return dataclasses.replace(finding_from(origin, tracer), cures=[])


def _too_large_to_square(tracer: Tracer, gradients: Mapping[str, Tensor]) -> Finding | None:
    values = {name: found for name, gradient in gradients.items() if (found := values_of(gradient)) is not None}
    peaks = {name: peak(found) for name, found in values.items()}
    bound = sum(peaks[name] * peaks[name] * found.numel() for name, found in values.items())
    if bound < TOO_LARGE_TO_SQUARE**2:
        return None
    name = max(peaks, key=peaks.__getitem__)
    detail = f"The gradient of {name!r} reaches {peaks[name]:.3g}, too large to square for a norm or for Adam."
    incident = Incident(kind="gradient_overflow", phase="backward", detail=detail, fix=advice.SMALLER_LOSS)
    return huge_gradient(tracer, detail) or Finding(incident, shrinks_with_the_loss=True)
