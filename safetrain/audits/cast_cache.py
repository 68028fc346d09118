"""Notices when an op is given the cast of a weight that has changed since, as autocast's cache would do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..diagnosis.sites import Site, SiteFinder
from ..state.observer import Observer
from ..state.tensors import HALF, is_dense
from ..weak_table import WeakTable


@dataclass
class _Cast:
    weight: Tensor
    address: int
    """It changes when the weight's `.data` is replaced, which is no op."""
    written_at: Site | None = None


class StaleCasts(Observer):
    """A cast that the user has kept on purpose looks the same, so what it finds is only a suspect."""

    def __init__(self) -> None:
        self.before_pass()

    def before_pass(self) -> None:
        self._casts: WeakTable[_Cast] = WeakTable()
        self._by_address: dict[int, _Cast] = {}
        self.found: tuple[Tensor, Site] | None = None
        """The weight, and the line that wrote to it, or else the one that used the cast."""

    def after_op(self, op: Any, given: list[Tensor], written: list[Tensor], result: Any, sites: SiteFinder) -> None:
        """Take note of one of forward's ops."""
        if self.found is not None:
            return
        if op is torch.ops.aten._to_copy.default and result.dtype in HALF:
            weight = given[0]
            if weight.requires_grad and weight.is_leaf and weight.dtype == torch.float32 and is_dense(weight):
                cast = _Cast(weight, weight.untyped_storage().data_ptr())
                self._casts[result.untyped_storage()] = self._by_address[cast.address] = cast
                return
        for tensor in given if self._by_address else ():
            used = self._casts.get(tensor.untyped_storage()) if tensor.dtype in HALF and is_dense(tensor) else None
            if used is not None and (used.written_at or used.weight.untyped_storage().data_ptr() != used.address):
                self.found = used.weight, used.written_at or sites.here()
        for tensor in filter(is_dense, written):
            changed = self._by_address.get(tensor.untyped_storage().data_ptr())
            if changed is not None:
                changed.written_at = sites.here()
