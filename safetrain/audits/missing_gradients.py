"""The part of an audit that explains why weights get no gradient, or only zeros."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from ..diagnosis.sites import Site
from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import NOTED, Note
from ..incidents.wording import listed_modules
from ..monitors.silence import SilentLayers, layer_of_each_weight
from ..precision.promotion import PrecisionPlan
from ..replay.protocol import Replay
from ..replay.stats import StepStats
from ..state.model_index import ModelIndex
from .dead_ends import DeadEnd, DeadEndObserver

logger = logging.getLogger("safetrain")

_NOWHERE = Site()


def explain_silence(
    replay: Replay,
    precision_plan: PrecisionPlan,
    stats: StepStats,
    dead: Sequence[str],
    silence: SilentLayers,
    *,
    in_fp32: bool,
) -> list[Note]:
    """Notes on the `dead` layers, which ran and whose gradients are absent or zero, `in_fp32` too if that can run."""
    model_index = replay.model_index
    layers = layer_of_each_weight(model_index)
    weights = {at: model_index.weights[at] for at, layer in enumerate(layers) if layer in dead}
    observer = DeadEndObserver(model_index.paths, weights)
    if not replay.trial(precision_plan, stats.scale, observer).healthy:
        observer.used.update(weights)
        observer.felt.update(weights)
    used = set[int]()
    felt = set[int]()
    ends = dict[int, DeadEnd]()
    for ranks_used, ranks_felt, ranks_ends in replay.ranks.gather((observer.used, observer.felt, observer.dead_ends())):
        used |= ranks_used
        felt |= ranks_felt
        ends = ranks_ends | ends
    zeros = [at for at in weights if at in stats.measured]
    # What forward moves by itself, as a codebook's running average does, needs no gradient.
    absent = [at for at in weights if at not in stats.measured and model_index.names[at] not in replay.written_weights]
    unused = [at for at in absent if at not in used]
    cut_off = [at for at in absent if at in used and at in felt]
    ignored = [at for at in absent if at in used and at not in felt]
    # If nothing at all is learned, even a factor of 0 is a fault.
    idle = [at for at in zeros if stats.grad_norm != 0 and at in ends and ends[at].is_idle]
    zeros = [at for at in zeros if at not in idle]

    def subjects(chosen: list[int]) -> list[str]:
        # A module that holds others is not to be blamed, or frozen, for a parameter of its own.
        names = (model_index.names[at] if _holds_others(model_index, layers[at]) else layers[at] for at in chosen)
        return list(dict.fromkeys(names))

    if idle and not silence.told_of_idleness:
        silence.told_of_idleness = True
        if replay.ranks.rank == 0:
            logger.info("%s is idle: its gradient is 0 for now. Nothing need be wrong.", listed_modules(subjects(idle)))
    notes = [Note(_unused([model_index.names[at] for at in unused]), NOTED)] if unused else []
    if zeros:
        site = next((ends[at].site for at in zeros if at in ends), _NOWHERE)
        who = "Every layer" if stats.grad_norm == 0 else listed_modules(subjects(zeros))
        checked = " and in fp32 too" if in_fp32 else ""
        cause = f" The derivative of {site.op} is 0 for every element." if site.op else ""
        detail = f"{who} ran and got only zeros as its gradient, for several steps{checked}.{cause}"
        notes.append(Note(_incident(model_index, subjects(zeros)[0], detail, advice.FIND_THE_DEAD_END, site)))
    if names := subjects(ignored):
        detail = f"{listed_modules(names)} ran, but the loss does not use the output. That need not be a fault."
        notes.append(Note(_incident(model_index, names[0], detail, advice.CONNECT_THE_LAYER), NOTED))
    if names := subjects(cut_off):
        detail = f"{listed_modules(names)} ran and got no gradient, for several steps: the loss is not connected to it."
        notes.append(Note(_incident(model_index, names[0], detail, advice.CONNECT_THE_LAYER)))
    return notes


def _holds_others(model_index: ModelIndex, layer: str) -> bool:
    module = model_index.paths.get(layer)
    return module is not None and any(True for child in module.children() for _ in child.parameters())


def _incident(model_index: ModelIndex, subject: str, detail: str, fix: str, site: Site = _NOWHERE) -> Incident:
    module, tensor = (subject or None, None) if subject in model_index.paths else (None, subject)
    return Incident(
        kind="no_gradient",
        phase="backward",
        module=module,
        tensor=tensor,
        op=site.op,
        file=site.file,
        line=site.line,
        detail=detail,
        fix=fix,
    )


def _unused(names: list[str]) -> Incident:
    detail = f"The step never uses {listed_modules(names)}, although its module runs. That does no harm."
    fix = advice.FREEZE_THE_UNUSED.format(which="those parameters" if names[1:] else "that parameter")
    return Incident(kind="no_gradient", phase="backward", tensor=names[0], detail=detail, fix=fix)
