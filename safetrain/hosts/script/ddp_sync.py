"""Which other ranks are known to be at the same backward. A collective that one of them left out would hang."""

from __future__ import annotations

import torch
from torch import nn

from ... import torch_private
from ...parallel.ranks import ALONE, Ranks, all_ranks
from ...parallel.strategies import ddp_of


class DdpSyncState:
    """Owns what the calls since the last backward showed of DDP."""

    def __init__(self) -> None:
        self._averaging: Ranks | None = None
        self._saw_ddp = False
        self.is_accumulating = False
        """Whether the last backward was inside `no_sync`."""

    def note_call(self, module: nn.Module) -> None:
        if torch.is_grad_enabled() and (ddp := ddp_of(module)) is not None and not torch_private.is_joining(ddp):
            self._saw_ddp = True
            if ddp.require_backward_grad_sync:
                self._averaging = Ranks(ddp.process_group, next(ddp.parameters()).device)

    def after_backward(self, device: torch.device) -> tuple[Ranks, bool]:
        """The ranks that have just averaged, and whether all will learn of a skip that this rank decides on."""
        ranks = self._averaging
        saw_ddp = self._saw_ddp
        self._averaging = None
        self._saw_ddp = False
        self.is_accumulating = saw_ddp and ranks is None
        return ranks or ALONE, saw_ddp or all_ranks(device).size == 1
