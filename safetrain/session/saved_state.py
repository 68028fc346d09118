"""One optimizer's part of the saved state: a Guard's state dict."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import CheckpointError
from ..incidents.incident import from_record
from ..monitors.divergence import DivergenceMonitor
from ..parallel.ranks import all_ranks
from ..precision import wide_buffers
from ..precision.autocasting import DTYPES, resolve_precision
from ..precision.promotion import PrecisionPlan
from ..state import nests
from ..update.master_store import Level
from ..update.saved_masters import load_masters, saved_masters
from .cures import Cures
from .engine import Engine

logger = logging.getLogger("safetrain")

FORMAT = 1
_COUNTERS = ("steps", "skipped", "redone", "skipped_in_a_row", "loss_fn_changes_batch")


def state_dict(engine: Engine, *, of_all_ranks: bool = False) -> dict[str, Any]:
    if engine.torn is not None:
        raise CheckpointError(f"{engine.torn.detail} That state is not saved. Go back to a checkpoint.")
    ema = engine.updater.ema
    return {
        "format": FORMAT,
        "precision": engine.precision,
        **engine.cures.state_dict(),
        "wide_buffers": wide_buffers.state_dict(engine.model_index.paths, computes_in_fp32=True),
        "wide_weights": wide_buffers.state_dict(engine.model_index.paths, computes_in_fp32=False),
        "written": sorted(engine.trained.snapshot.written),
        "loss_scale": engine.scaler.scale.state_dict(),
        "penalty_scales": list(engine.penalty_scales.values),
        "masters": _masters_of_all_ranks(engine) if of_all_ranks else saved_masters(engine.updater),
        "masters_level": int(engine.updater.masters.level),
        "checks_next_update": engine.movement.wants_the_next,
        "ema": None if ema is None else ema.state_dict(),
        "counters": {name: getattr(engine.counters, name) for name in _COUNTERS},
        "dropped": engine.counters.dropped,
        "recent_skips": list(engine.counters.recent_skips),
        "audit": engine.monitors.audits.state_dict(),
        "divergence": engine.monitors.divergence.state_dict(),
        "bad_inputs": {name: list(held) for name, held in engine.monitors.bad_inputs.items()},
        "incidents": [dataclasses.asdict(incident) for incident in engine.log.incidents],  # Its fields are public.
    }


def _masters_of_all_ranks(engine: Engine) -> dict[str, Any]:
    masters = saved_masters(engine.updater)
    if not any(adapter.is_partitioned for adapter in engine.updater.adapters):
        return masters
    parts = all_ranks(engine.model_index.device).gather(nests.map_tensors(Tensor.cpu, masters))
    return {name: master for part in parts for name, master in part.items()}


def load_state_dict(engine: Engine, state: Mapping[str, Any]) -> None:
    if "format" not in state:
        raise CheckpointError(
            "This is not a Guard's state dict. A GradScaler's goes to guard.loss_scale.load_state_dict."
        )
    if state["format"] > FORMAT:
        raise CheckpointError(f"This Guard state has format {state['format']}. Upgrade safetrain to load it.")
    engine.trained.snapshot.written.update(state.get("written", ()))
    engine.start_afresh()
    model_index = engine.model_index
    saved_in = state["precision"]
    adopts = engine.settings.precision in (None, "auto") and engine.trained.strategy.precision is None
    precision = resolve_precision(saved_in, model_index.device) if adopts else engine.precision
    if precision != saved_in:
        logger.warning("The state was saved in %s and goes on in %s, without its promotions.", saved_in, precision)
    cures = Cures.from_state_dict(state)
    promotions = cures.promotions if precision == saved_in else ()
    dtype = DTYPES[precision] if adopts else engine.precision_plan.dtype
    engine.precision_plan = PrecisionPlan(dtype, model_index.device, model_index.paths, promotions)
    engine.trained.derivatives.ops = cures.derivatives
    engine.trained.exchanges.made = cures.exchanges
    wide_buffers.load_state_dict(model_index.paths, state.get("wide_buffers", {}), computes_in_fp32=True)
    wide_buffers.load_state_dict(model_index.paths, state.get("wide_weights", {}), computes_in_fp32=False)
    load_masters(engine.updater, state["masters"], state.get("masters_level", Level.FULL))
    engine.movement.wants_the_next = state.get("checks_next_update", False)
    if (ema := engine.updater.ema) is not None and state["ema"] is not None:
        ema.load_state_dict(state["ema"])
    engine.updater.track_weights()
    engine.scaler.scale.load_state_dict(state["loss_scale"])
    engine.penalty_scales.values = list(state.get("penalty_scales", ()))
    counts = {name: state["counters"][name] for name in _COUNTERS}
    engine.counters = dataclasses.replace(engine.counters, **counts, recent_skips=list(state["recent_skips"]))
    engine.counters.dropped = state.get("dropped", 0.0)
    engine.monitors.audits.load_state_dict(state["audit"])
    engine.monitors.divergence = DivergenceMonitor.from_state_dict(state["divergence"])
    engine.monitors.bad_inputs = {name: (nan, inf) for name, (nan, inf) in state.get("bad_inputs", {}).items()}
    engine.log.incidents = [from_record(record) for record in state["incidents"]]
