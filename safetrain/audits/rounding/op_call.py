"""One op of the pass, as the local tests see it."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from ...diagnosis import op_table
from ...diagnosis.sites import Site, SiteFinder
from ...precision import tf32
from ...state import nests
from ...state.tensors import HALF
from .lineage import Place, RoundedOperand, RoundingLineage, Value
from .samples import ElementSampler, Sample, is_plain


def locate(sites: SiteFinder, op: Any) -> tuple[Site, Place]:
    """Where the op that is about to run is, for a message and for finding it again."""
    name = op_table.name_of(op)
    site = sites.locate(name)
    frame = sites.surroundings.user_frame
    columns = () if frame is None else _columns(frame.f_code, frame.f_lasti)
    return site, Place(name, site.file, site.line, site.module, columns)


@functools.lru_cache(maxsize=4096)
def _columns(code: CodeType, offset: int) -> tuple[int | None, ...]:
    # The offset itself changes as Python specialises the code. Python 3.10 knows no columns.
    positions = code.co_positions() if hasattr(code, "co_positions") else ()
    return tuple(next(itertools.islice(positions, offset // 2, None), ())[2:])


@dataclass
class SampledOp:
    """An op that is about to run. It holds the op's tensors, so nothing that outlasts the op may hold it."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    place: Place
    values: list[Value | None]
    """The lineage of each argument."""
    visit: int
    """How often this line has run this op, from 1."""
    lineage: RoundingLineage
    sampler: ElementSampler
    _awaited: list[tuple[int, Sample]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.place.op

    @property
    def cast_source(self) -> Tensor | None:
        """What it copies, if it is an op that can change a dtype."""
        if self.name not in op_table.CASTS:
            return None
        source = self.args[op_table.CASTS[self.name]]
        return source if is_plain(source) else None

    def operands(self, *positions: int) -> dict[RoundedOperand, Value]:
        """Those of the arguments that half precision has touched."""
        return {RoundedOperand(self.place, at): value for at in positions if (value := self.values[at]) is not None}

    def in_fp32(self) -> Any:
        """The op's result from fp32 copies of its arguments."""
        args = nests.map_tensors(lambda t: t.to(torch.float32, copy=True) if t.dtype in HALF else t, self.args)
        wide = {"dtype": torch.float32} if self.kwargs.get("dtype") in HALF else {}
        with tf32.turned_off():
            return self.op(*args, **self.kwargs | wide)

    def sample_result(self, position: int = 0) -> Sample:
        """A sample of one of the op's results, to be taken once it has run."""
        self._awaited.append((position, Sample()))
        return self._awaited[-1][1]

    def finish(self, result: Any) -> None:
        for position, sample in self._awaited:
            tensor = nests.tensors_in(result)[position]
            if is_plain(tensor):
                self.sampler.take(tensor, into=sample)
