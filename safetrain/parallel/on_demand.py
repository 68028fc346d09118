"""Lets each rank run a sharded model as often as it likes, as validation and generation need.

Ordinarily a rank that runs one batch more than the others waits for ever for their parts of the weights. Here every
rank says on the host what it wants next, and those that want nothing of the model hand over their parts meanwhile.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from .. import torch_private
from ..state.collectives import before_collectives
from .ranks import Ranks

_NOTHING = -1
_POINT_TO_POINT_OR_LOCAL = ("send", "recv", "wait_tensor", "_wrap_tensor")  # As ops' names begin.
_is_active = contextvars.ContextVar("is_active", default=False)


@contextlib.contextmanager
def gathering_on_demand(units: Sequence[nn.Module], on_host: Ranks) -> Iterator[None]:
    """Spans forward passes without gradients. Every rank must enter it, with the units outermost first."""
    if not units or on_host.size == 1 or _is_active.get():
        yield
        return
    groups = torch_private.gathering_groups(units)

    def lowest_of_all(wanted: int) -> int:
        urgency = on_host.highest(0 if wanted == _NOTHING else len(groups) - wanted)
        return len(groups) - urgency if urgency else _NOTHING

    def serve_until(wanted: int) -> None:
        """Return when all ranks are about to gather the group numbered `wanted`, or when none wants any."""
        with torch_private.unobserved():
            # The lowest first, so that ranks that are at different layers fall into step.
            while (chosen := lowest_of_all(wanted)) != wanted:
                torch_private.join_gather(groups[chosen])

    def serve_before(op: Any, _: Any) -> None:
        """The other ranks may need weights before they can reach a collective of the user's own."""
        if not torch_private.op_name(op).startswith(_POINT_TO_POINT_OR_LOCAL):
            serve_until(_NOTHING)

    token = _is_active.set(True)
    try:
        with before_collectives(serve_before), torch_private.announcing_gathers(groups, serve_until):
            yield
        serve_until(_NOTHING)
    finally:
        _is_active.reset(token)
        for unit in units:
            torch_private.discard_sharded_pass(unit)
