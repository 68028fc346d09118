"""One exchange between the ranks of a run that is failing. Unlike a collective, it gives up on a rank that is stuck."""

from __future__ import annotations

import datetime
from typing import Any

import torch.distributed as dist

from .ranks import ALONE, Ranks, host_ranks

_PATIENCE = datetime.timedelta(seconds=10)  # torchrun kills the others 30 s after one rank exits.
_groups: dict[Any, Ranks] = {}


class FailureHandshake:
    """Lets failing ranks compare their errors. Every rank must create it.

    It has a process group of its own, since the others may be in the middle of a collective. Unlike
    `Ranks.all_arrive_within`, that sees at once that a rank has died, which leaves the others more time to save.
    """

    def __init__(self, size: int) -> None:
        self._ranks = ALONE
        if size > 1:
            # After a timeout a group is of no more use, and ranks may differ in whether they saw one.
            if host_ranks().any(dist.group.WORLD not in _groups):
                _groups[dist.group.WORLD] = Ranks(dist.new_group(backend="gloo", timeout=_PATIENCE))
            self._ranks = _groups[dist.group.WORLD]

    def are_alike(self, value: Any) -> bool:
        """Whether every rank calls this soon, and with an equal value."""
        try:
            return all(each == value for each in self._ranks.gather(value))
        except RuntimeError:  # A rank has died, or is waiting elsewhere.
            _groups.clear()
            return False
