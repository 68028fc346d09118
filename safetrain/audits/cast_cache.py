"""Notices when an op is given the cast of a weight that has changed since, as autocast's cache would do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..diagnosis.op_observer import OpObserver
from ..diagnosis.sites import Site
from ..state import nests
from ..state.tensors import HALF, is_dense
from ..weak_table import WeakTable


@dataclass
class _Cast:
    weight: Tensor
    address: int
    """It changes when the weight's `.data` is replaced, which is no op."""
    written_at: Site | None = None


class StaleCasts(OpObserver):
    """A cast that the user has kept on purpose looks the same, so what it finds is only a suspect."""

    def __init__(self, paths: dict[str, nn.Module]) -> None:
        super().__init__(paths)
        self.before_pass()

    def before_pass(self) -> None:
        self._casts: WeakTable[_Cast] = WeakTable()
        self._by_address: dict[int, _Cast] = {}
        self.found: tuple[Tensor, Site] | None = None
        """The weight, and the line that wrote to it, or else the one that used the cast."""

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if self.found is None and self.failure is None and torch_private.running_node() is None:
            with self.keeping_failure():
                self._note(op, args, kwargs, result)
        return result

    def _note(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if op is torch.ops.aten._to_copy.default and result.dtype in HALF:
            weight = args[0]
            if weight.requires_grad and weight.is_leaf and weight.dtype == torch.float32 and is_dense(weight):
                cast = _Cast(weight, weight.untyped_storage().data_ptr())
                self._casts[result.untyped_storage()] = self._by_address[cast.address] = cast
                return
        for tensor in filter(is_dense, nests.tensors_in(args)) if self._casts else ():
            used = self._casts.get(tensor.untyped_storage())
            if used is not None and (used.written_at or used.weight.untyped_storage().data_ptr() != used.address):
                self.found = used.weight, used.written_at or self.sites.here()
        for tensor in filter(is_dense, nests.tensors_in(torch_private.written_arguments(op, args, kwargs))):
            written = self._by_address.get(tensor.untyped_storage().data_ptr())
            if written is not None:
                written.written_at = self.sites.here()
