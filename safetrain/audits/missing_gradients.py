"""The part of an audit that explains why weights get no gradient, or only zeros."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from ..diagnosis.sites import Site
from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import NOTED, Note
from ..incidents.wording import listed_modules
from ..monitors.silence import SilentLayers
from ..precision.promotion import PrecisionPlan
from ..replay.protocol import Replay
from ..replay.stats import StepStats
from ..state.model_index import ModelIndex
from .dead_ends import DeadEnd, DeadEndObserver

logger = logging.getLogger("safetrain")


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
    layers = [
        name if layer is None else layer for layer, name in zip(model_index.layers, model_index.names, strict=True)
    ]
    positions = [at for at, layer in enumerate(layers) if layer in dead]
    observer = DeadEndObserver(model_index.paths, [model_index.weights[at] for at in positions])
    if not replay.trial(precision_plan, stats.scale, observer).healthy:
        observer.used.update(range(len(positions)))
        observer.felt.update(range(len(positions)))
    felt = {positions[at] for ranks_felt in replay.ranks.gather(observer.felt) for at in ranks_felt}
    used = set[int]()
    ends = dict[int, DeadEnd]()
    for ranks_used, ranks_ends in replay.ranks.gather((observer.used, observer.dead_ends())):
        used.update(positions[at] for at in ranks_used)
        ends = {positions[at]: end for at, end in ranks_ends.items()} | ends
    unused = [at for at in positions if at not in used and at not in stats.measured]
    zeros = [at for at in positions if at in stats.measured]
    cut_off = [at for at in positions if at not in unused and at not in zeros and at in felt]
    ignored = [at for at in positions if at not in unused and at not in zeros and at not in felt]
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
        site = next((ends[at].site for at in zeros if at in ends), Site())
        notes.append(
            Note(_only_zeros(model_index, subjects(zeros), site, everywhere=stats.grad_norm == 0, in_fp32=in_fp32))
        )
    if ignored:
        notes.append(Note(_ignored(model_index, subjects(ignored)), NOTED))
    if cut_off:
        notes.append(Note(_cut_off(model_index, subjects(cut_off))))
    return notes


def _holds_others(model_index: ModelIndex, layer: str) -> bool:
    module = model_index.paths.get(layer)
    return module is not None and any(True for child in module.children() for _ in child.parameters())


def _incident(model_index: ModelIndex, subject: str, detail: str, fix: str, site: Site | None = None) -> Incident:
    module, tensor = (subject or None, None) if subject in model_index.paths else (None, subject)
    op, file, line = (site.op, site.file, site.line) if site else (None, None, None)
    return Incident(
        kind="no_gradient",
        phase="backward",
        module=module,
        tensor=tensor,
        op=op,
        file=file,
        line=line,
        detail=detail,
        fix=fix,
    )


def _unused(names: list[str]) -> Incident:
    detail = f"The step never uses {listed_modules(names)}, although its module runs. That does no harm."
    fix = advice.FREEZE_THE_UNUSED.format(which="those parameters" if names[1:] else "that parameter")
    return Incident(kind="no_gradient", phase="backward", tensor=names[0], detail=detail, fix=fix)


def _only_zeros(
    model_index: ModelIndex, subjects: list[str], site: Site, *, everywhere: bool, in_fp32: bool
) -> Incident:
    cause = f" The derivative of {site.op} is 0 for every element." if site.op else ""
    who = "Every layer" if everywhere else listed_modules(subjects)
    checked = " and in fp32 too" if in_fp32 else ""
    detail = f"{who} ran and got only zeros as its gradient, for several steps{checked}.{cause}"
    return _incident(model_index, subjects[0], detail, advice.FIND_THE_DEAD_END, site)


def _ignored(model_index: ModelIndex, subjects: list[str]) -> Incident:
    detail = f"{listed_modules(subjects)} ran, but the loss does not use the output. That need not be a fault."
    return _incident(model_index, subjects[0], detail, advice.CONNECT_THE_LAYER)


def _cut_off(model_index: ModelIndex, subjects: list[str]) -> Incident:
    detail = f"{listed_modules(subjects)} ran and got no gradient, for several steps: the loss is not connected to it."
    return _incident(model_index, subjects[0], detail, advice.CONNECT_THE_LAYER)
