"""A replay that can be compared with one in another precision, and in which one rounding can be tried alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import torch_private
from ...diagnosis import op_table
from ...diagnosis.op_observer import OpObserver
from ...state import nests
from ...state.tensors import HALF
from .lineage import Place
from .op_call import locate
from .samples import ROUND_BITS, Values, is_plain, largest_whole, view_of
from .suspect import Suspect

_SKETCH_SIZE = 251
"""Distances between sketches are those between the tensors, give or take 5%. A prime lines up with no layer's width."""
CHOICES = "choices"
"""In `TrialResults.local` of a trial without suspects: all the indices that forward used."""
_PIECES = 16
"""A large tensor is sketched in this many pieces, to keep the temporaries small."""
_SMALLEST_PIECE = 2**16
_IRRATIONAL = (math.sqrt(5) - 1) / 2


@dataclass
class TrialResults:
    """What a trial gave, in sketches: a few numbers for each tensor, to be subtracted or sent to other ranks."""

    results: dict[str, Values]
    """Gradients or outputs, by what a message calls them."""
    local: dict[str, Values]
    """What each suspect's own ops computed, by its key."""
    loss: float = 0.0

    @property
    def norm(self) -> float:
        return math.hypot(*(np.linalg.norm(each) for each in self.results.values()))

    @staticmethod
    def of_ranks(outcomes: Sequence[TrialResults]) -> TrialResults:
        def summed(sketches: Sequence[Mapping[str, Values]]) -> dict[str, Values]:
            names = dict.fromkeys(name for each in sketches for name in each)
            return {name: np.sum([each[name] for each in sketches if name in each], axis=0) for name in names}

        results = summed([each.results for each in outcomes])
        local = summed([each.local for each in outcomes])
        return TrialResults(results, local, sum(each.loss for each in outcomes) / len(outcomes))


class Trial(OpObserver):
    """Draws the same random numbers in every precision, and records what `suspects` compute.

    With `rounding`, that suspect's operands are rounded as half precision would round them, whatever their dtype.
    """

    def __init__(
        self, paths: dict[str, nn.Module], suspects: Sequence[Suspect], rounding: Suspect | None = None
    ) -> None:
        super().__init__(paths)
        self._rounding = rounding
        self._watched: dict[Place, dict[str, tuple[Suspect, list[int]]]] = {}
        for suspect in suspects:
            for place in suspect.shown_by | {operand.place for operand in suspect.operands}:
                positions = sorted(operand.position for operand in suspect.operands if operand.place == place)
                self._watched.setdefault(place, {})[suspect.key] = suspect, positions
        self._names = {place.op for place in self._watched}
        self._were_rounded: dict[int, set[Any]] = {}
        """By the number of an op's autograd node, where its rounded operands lie."""
        self._local = _Sketches()

    @property
    def changes_nothing(self) -> bool:
        """Whether the pass computes just what its precision plan says."""
        return self._rounding is None

    def outcome(self, results: Sequence[tuple[str, Tensor]], *, scale: float = 1.0, loss: float = 0.0) -> TrialResults:
        """Sketch the pass's results, which are `scale` times too large. It reads the device once."""
        sketches = _Sketches()
        for name, tensor in results:
            sketches.add(name, tensor)
        every = [*sketches.sums.values(), *self._local.sums.values()]
        rows = np.array(torch.stack([each.to(every[0].device) for each in every]).tolist() if every else [])
        found = dict(zip(sketches.sums, rows / scale, strict=False))
        return TrialResults(found, dict(zip(self._local.sums, rows[len(found) :], strict=True)), loss)

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op_table.name_of(op)
        if torch.Tag.nondeterministic_seeded in op.tags and not op_table.is_fused_with_dropout(name):
            return _in_dtype(torch.float32, op, args, kwargs)
        node = torch_private.running_node()
        in_backward = node is not None
        if not (in_backward or self._watched or op.is_view or name in op_table.CASTS):
            for indices in (each for each in nests.tensors_in(args) if each.dtype == torch.int64):
                self._local.add(CHOICES, indices)
        saved = node and self._were_rounded.get(node[0])
        if saved:  # Autograd saved them before they were rounded.
            again = [at for at, arg in enumerate(args) if is_plain(arg) and _address(arg) in saved]
            args = self._with_rounding(op, args, kwargs, again)
        if name not in self._names:
            return op(*args, **kwargs)
        site, place = locate(self.sites, op)
        watched = {
            key: (each, positions)
            for key, (each, positions) in ({} if site.backward else self._watched.get(place, {})).items()
            if each.decides is None or in_backward or each.decides != torch.is_grad_enabled()
        }
        _, positions = watched.get(self._rounding.key if self._rounding else "", (None, []))
        args = self._with_rounding(op, args, kwargs, positions)
        result = op(*args, **kwargs)
        for key, (each, at) in () if in_backward else watched.items():
            if place in each.shown_by:
                self._local.add(key, next(iter(nests.tensors_in(result)), None))
            for position in () if each.shown_by else at:
                self._local.add(key, args[position] if position < len(args) else None)
        return result

    def _with_rounding(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], positions: list[int]
    ) -> tuple[Any, ...]:
        suspect = self._rounding
        if suspect is None or not positions:
            return args
        written = torch_private.written_arguments(op, args, kwargs)
        changed = list(args)
        has_node = torch.is_grad_enabled() and any(each.requires_grad for each in nests.tensors_in(args))
        for at in positions:
            if at < len(args) and is_plain(exact := args[at]):
                rounded = _rounded_again(exact, suspect.half) if suspect.stored else exact.to(suspect.half)
                # A mask's value would overflow, which is another kind of fault.
                changed[at] = rounded.to(exact.dtype).where(rounded.isfinite(), exact)
                if any(exact is each for each in written):
                    changed[at] = exact.copy_(changed[at])
                elif has_node:
                    self._were_rounded.setdefault(torch_private.newest_node_number(), set()).add(_address(exact))
        return tuple(changed)


def _address(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage().data_ptr(), *view_of(tensor)


class _Sketches:
    """Folds tensors into `_SKETCH_SIZE` sums with random signs, which keeps norms and distances."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self._rows: dict[str, int] = {}

    def add(self, name: str, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if not is_plain(tensor):
            return
        for piece in tensor.detach().reshape(-1).split(max(_SMALLEST_PIECE, math.ceil(tensor.numel() / _PIECES))):
            self._add_flat(name, piece.float().nan_to_num(0.0, 0.0, 0.0))

    def _add_flat(self, name: str, flat: Tensor) -> None:
        rows = nn.functional.pad(flat, (0, -len(flat) % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE)
        first = self._rows.get(name, 0)
        self._rows[name] = first + len(rows)
        numbers = torch.arange(first, first + len(rows), device=flat.device)
        # A hash of the row's number: the same in every trial, and no generator is touched.
        hashed = (numbers % 65_521) ** 2 * 48_271 % 2_147_483_647
        sketch = (rows * (hashed * 69_621 % 2_147_483_647 % 2 * 2 - 1)[:, None]).sum(0)
        self.sums[name] = self.sums[name] + sketch.to(self.sums[name].device) if name in self.sums else sketch


def _in_dtype(dtype: torch.dtype, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op in `dtype`, and give the result the dtype that it would have had."""
    floats = [each for each in nests.tensors_in(args) if each.is_floating_point()]
    own = kwargs.get("dtype") or (floats[0].dtype if floats else dtype)
    if own == dtype or own not in (*HALF, torch.float32) or "out" in kwargs or not all(map(is_plain, floats)):
        return op(*args, **kwargs)
    written = torch_private.written_arguments(op, args, kwargs)
    cast = nests.map_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, args)
    result = op(*cast, **kwargs | ({"dtype": dtype} if kwargs.get("dtype") else {}))
    if written and written[0] is args[0]:
        return args[0].copy_(result)
    for original, changed in zip(args, cast, strict=True):
        if any(original is each for each in written):
            original.copy_(changed)
    return nests.map_tensors(lambda each: each.to(own) if each.dtype == dtype else each, result)


def _rounded_again(stored: Tensor, half: torch.dtype) -> Tensor:
    """Values that `stored` may have had before it was rounded. Equal elements stay equal, and none grows."""
    if not stored.is_floating_point():
        return stored
    wide = stored.float()
    eps = torch.finfo(half).eps
    unit = wide.abs().clamp(min=torch.finfo(half).tiny).log2().floor().exp2()
    digits = wide.abs() / unit
    are_small_wholes = ((wide == wide.round()) & (wide.abs() < largest_whole(half))).all()
    are_round = are_small_wholes | (digits * 2 ** (ROUND_BITS - 1) % 1 == 0).all()
    error = wide.sign() * unit * eps / 2 * ((digits / eps + 1) * _IRRATIONAL % 1)
    return (wide - error).where((wide == wide.to(half)) & ~are_round, wide)
