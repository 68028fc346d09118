"""Watches an ordinary pass for places where rounding may spoil the result. It reads the device once, when asked."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from ... import torch_private
from ...diagnosis import op_table
from ...diagnosis.op_observer import OpObserver
from ...diagnosis.sites import SiteFinder
from ...state import nests
from ...state.tensors import HALF
from .lineage import Made, Place, RoundedOperand, RoundingLineage, Value
from .op_call import SampledOp, locate
from .probes import Probe, probes_for
from .samples import ElementSampler, is_plain
from .suspect import Suspect, merged


class RoundingObserver(OpObserver):
    """Samples the operands of the forward ops that can lose information. It may be entered many times."""

    def __init__(self, paths: dict[str, nn.Module]) -> None:
        super().__init__(paths)
        self._paths = paths
        self.before_pass()

    def before_pass(self) -> None:
        self.sites = SiteFinder(self._paths)
        self._lineage = RoundingLineage(self._paths)
        self._sampler = ElementSampler()
        self._visits: collections.Counter[Place] = collections.Counter()
        self._probes: list[tuple[Probe, Value | None]] = []
        self.failure = None
        self.needs_math_attention = False
        """Whether a trial must use attention's math backend, the only one whose dropout is the same in any dtype."""

    def suspects(self) -> list[Suspect]:
        """One for each line, in the order in which they ran."""
        found: list[Suspect] = []
        with self.keeping_failure(), np.errstate(all="ignore"):
            self._sampler.read()
            found += (suspect for probe, made in self._probes for suspect in probe(made, self.sites.calls))
        return merged(found)

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        finish = None
        if self.failure is None and torch_private.running_node() is None and not _is_aside(op):
            with self.keeping_failure():
                finish = self._begin(op, args, kwargs)
        result = op(*args, **kwargs)
        if finish is not None:
            with self.keeping_failure():
                finish(result)
        return result

    def _begin(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None]:
        """Look at the operands before an in-place op changes them. Returns what is left to do with its result."""
        site, place = locate(self.sites, op)
        self.needs_math_attention |= _needs_math_attention(op, args, kwargs)
        written = nests.tensors_in(torch_private.written_arguments(op, args, kwargs))
        values = [self._lineage.of(arg, site) for arg in args]
        self._visits[place] += 1
        call = SampledOp(op, args, kwargs, site, place, values, self._visits[place], self._lineage, self._sampler)
        probes = probes_for(call)

        def finish(result: Any) -> None:
            outputs = written or nests.tensors_in(result)
            made = self._trace(call, [output for output in outputs if is_plain(output)])
            call.finish(result)
            self._probes += ((probe, made) for probe in probes)

        return finish

    def _trace(self, call: SampledOp, outputs: list[Tensor]) -> Value | None:
        """Note the op in its operands' lineage and in that of its outputs. Returns the first output's value."""
        name = call.name
        args = call.args
        if not outputs:
            return None
        parents = [value for value in (call.values[1:] if name == "copy" else call.values) if value is not None]
        listed = (self._lineage.of(each, call.site) for arg in args if isinstance(arg, list) for each in arg)
        parents += filter(None, listed)
        made = self._how_made(call, outputs[0], parents)
        if made is not Made.MOVED:
            for position, value in enumerate(call.values):
                for root in value.roots if value else ():
                    root.uses.setdefault(RoundedOperand(call.place, position), call.site)
        takes_root = name == "pow" and isinstance(args[1], (int, float)) and args[1] < 1
        magnifies = takes_root or name in op_table.MAGNIFYING
        small = call.values[op_table.CRITICAL_ARGUMENT[name]] if magnifies else None
        if small:
            for earlier in small.ancestry():
                earlier.magnified = True
        found = [self._lineage.record(each, made, call.site, parents) for each in outputs]
        return found[0]

    def _how_made(self, call: SampledOp, output: Tensor, parents: list[Value]) -> Made:
        if call.name in op_table.RANGES:
            return Made.CAST
        source = call.cast_source
        if source is not None and source.dtype != output.dtype:
            if output.dtype in HALF and not parents and not self._lineage.is_weight(source):
                return Made.CAST
            # Widening changes nothing, and neither does narrowing what has only been widened.
            unchanged = all(root.rounded_here for parent in parents for root in parent.roots)
            is_exact = output.is_floating_point() and (unchanged or output.dtype not in HALF)
            return Made.MOVED if is_exact else Made.ELEMENTWISE
        if call.name in op_table.EXACT:
            return Made.MOVED
        return Made.ELEMENTWISE if op_table.is_elementwise(call.op) else Made.MIXED


def _needs_math_attention(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the op is a part of attention's math backend, or a fused attention kernel that draws a mask."""
    name = torch_private.op_name(op)
    if "attention" not in name:
        return name.endswith("safe_softmax")
    # The rate of dropout is the only positional argument that is a float.
    return bool(kwargs.get("dropout_p")) or any(arg > 0 for arg in args if isinstance(arg, float))


def _is_aside(op: Any) -> bool:
    """Views compute nothing, and a check for infinities, such as another watch makes, is no use of a value."""
    return bool(op.is_view) or op_table.name_of(op) in op_table.CHECKS
