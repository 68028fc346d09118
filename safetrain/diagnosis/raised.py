"""Whether an error came from the values of a pass, from its precision or from a bug. No message's text is read.

Values caused it if the op that raised runs once they are made finite, or if the program raised straight after it
read a test of them, as a distribution does. Precision caused it if the pass runs in fp32, which the caller tries.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..incidents import advice
from ..incidents.wording import listed
from ..precision.autocasting import NAMES
from ..replay.errors import ABOUT_NUMBERS, may_be_numerical
from ..state import nests
from ..state.tensors import HALF, is_dense
from ..weak_table import WeakTable
from . import op_table
from .causes import MEANT_AS_A_MASK
from .origins import Cause, Origin, Origins
from .propagation import TracedOp
from .sites import Site, SiteFinder

LIN_ALG_ERROR: type[Exception] = torch.linalg.LinAlgError  # type: ignore[attr-defined]
# Inside every domain that torch checks: it is a probability, a scale and a logit.
_HARMLESS = 0.5
# A matrix whose lowest eigenvalue is within this share of its mean diagonal from 0 is cured by the advised jitter.
_NEARLY_SINGULAR = 1e-3


@dataclass(frozen=True)
class Raised:
    """Where a traced pass raised, and what the values there showed."""

    site: Site
    origin: Origin | None = None
    """The non-finite values that caused it."""
    cause: Cause | None = None
    """Otherwise, what else the op's arguments show."""


class ErrorClues:
    """Keeps, through a traced pass, what is needed to explain an error that ends it."""

    def __init__(self, origins: Origins, sites: SiteFinder) -> None:
        self._origins = origins
        self._sites = sites
        self._tests: WeakTable[int] = WeakTable()
        self._just_read: int | None = None
        """If the last op read a number out to Python: the fault behind that number, or 0."""
        self._just_exported = 0
        self._refusal: tuple[BaseException, Raised] | None = None

    def after_op(self, call: TracedOp) -> None:
        """Follow faults into the masks, counts and flags that are made from them, and out to Python."""
        name = call.name
        outputs = call.results
        if not (call.tensors or outputs):  # Such as the profiler's mark, which DDP sets as an error passes through it.
            return
        flags = [output for output in outputs if not output.is_floating_point() and is_dense(output)]
        label = self._fault_behind(call.tensors) if flags or name in op_table.READS else 0
        # A factorisation only returns a flag, and what reads the flag raises.
        if not label and name in op_table.FACTORISATIONS and bool(outputs[-1].any()):
            site = replace(call.site, op=name.removesuffix("_ex"))
            cause = _singular(name, call.tensors[0], outputs[-1])
            label = self._origins.label(Origin(cause, site.phase, site, position=len(self._sites.finished)), site)
        if label:
            self._tests.update((flag.untyped_storage(), label) for flag in flags)
        self._just_read = label if name in op_table.READS else None
        self._just_exported = 0

    def on_detach(self, tensor: Tensor) -> None:
        """A tensor leaves for NumPy by way of detach, and SciPy or scikit-learn may refuse it."""
        label = self._origins.fault_in([tensor])
        self._just_exported = label if label and self._origins[label].phase != "input" else 0

    def _fault_behind(self, inputs: Sequence[Tensor]) -> int:
        tested = (self._tests.get(tensor.untyped_storage(), 0) for tensor in inputs if is_dense(tensor))
        return (self._origins.fault_in(inputs) or max(tested, default=0)) if self._origins.found else 0

    def refused(self, error: Exception, site: Site, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """An op raised. See whether it refuses the values or the dtypes."""
        if not may_be_numerical(error):
            return

        inputs = nests.tensors_in((args, kwargs))
        label = self._fault_behind(inputs)
        if label and (isinstance(error, LIN_ALG_ERROR) or _runs_on_finite_values(op, args, kwargs)):
            raised = Raised(site, self._origins[label])
        else:
            raised = Raised(site, cause=_about_dtypes(site, inputs, args, kwargs))
        self._refusal = error, raised

    def conclude(self, error: BaseException, site: Site) -> Raised:
        """Explain the `error` that ended the pass. `site` is where its traceback points."""
        refusal = self._refusal
        self._refusal = None
        if refusal is not None and refusal[0] is error:
            return refusal[1]
        label = self._just_read or (self._just_exported if isinstance(error, ValueError) else 0)
        if label:
            return Raised(site, self._origins[label])
        if self._just_read is not None:  # A check failed on finite values, which may have been rounded anywhere.
            return Raised(site, cause=Cause("invalid_operation", "", None))
        if site.op == "binary_cross_entropy":
            return Raised(site, cause=Cause("invalid_operation", "Autocast refuses this op.", advice.LOGITS_FOR_BCE))
        return Raised(site)


def _runs_on_finite_values(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    def made_finite(tensor: Tensor) -> Tensor:
        return tensor.nan_to_num(_HARMLESS, _HARMLESS, _HARMLESS) if tensor.is_floating_point() else tensor.clone()

    args, kwargs = nests.map_tensors(made_finite, (args, kwargs))
    try:
        op(*args, **kwargs)
    except ABOUT_NUMBERS:
        return False
    return True


def _about_dtypes(site: Site, inputs: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cause | None:
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in inputs if tensor.dtype in NAMES))
    if (kwargs.get("dtype") or next(iter(dtypes), None)) == torch.float16:
        numbers = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, (int, float))]
        numbers += [float(tensor) for tensor in inputs[1:] if tensor.dim() == 0 and tensor.is_floating_point()]
        for number in numbers:
            if torch.finfo(torch.float16).max < abs(number) < math.inf:
                is_a_mask = number < 0 and (site.op in op_table.FILLS or number <= MEANT_AS_A_MASK)
                detail = f"The constant {number:g} is beyond fp16's limit of 65504."
                return Cause("forward_overflow", detail, advice.FILL_THE_MASK if is_a_mask else advice.RUN_IN_FP32)
    if len(dtypes) > 1 and any(dtype in HALF for dtype in dtypes):
        detail = f"Its inputs are in {listed([NAMES[dtype] for dtype in dtypes])}, and it needs one dtype."
        if site.backward and not site.is_derived:
            return Cause("invalid_operation", f"{detail} Autocast does not reach backward.", advice.CUSTOM_BACKWARD)
        return Cause("invalid_operation", detail, advice.MATCH_DTYPES.format(op=site.op))
    return None


def _singular(name: str, matrices: Tensor, failures: Tensor) -> Cause:
    """What is wrong with the first matrix that a factorisation gave up on."""
    matrix = matrices.detach().reshape(-1, *matrices.shape[-2:])[int(failures.flatten().ne(0).int().argmax())].cpu()
    if matrix.is_complex() or not bool(matrix.isfinite().all()):
        return Cause("invalid_operation", "A matrix could not be factorised.", None)
    if name != "linalg_cholesky_ex":
        return Cause("invalid_operation", "A matrix is singular.", advice.PSEUDO_INVERSE)
    spectrum = torch.linalg.eigvalsh(matrix.double())
    lowest = float(spectrum[0])
    highest = float(spectrum[-1])
    detail = f"A matrix's eigenvalues run from {lowest:.3g} to {highest:.3g}"
    if lowest >= -_NEARLY_SINGULAR * float(spectrum.mean()) / 2:
        return Cause("invalid_operation", f"{detail}: it is singular to within its rounding.", advice.SCALE_THE_JITTER)
    return Cause("invalid_operation", f"{detail}: it is not positive definite.", None)
