"""Samples what forward computes, so that two passes show the call at which a small error becomes a large one."""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ... import torch_private
from ...diagnosis import op_table
from ...diagnosis.sites import users_frame
from ...replay.errors import never_failing
from ...state import nests
from ...state.observer import Observer, uncompiled
from .samples import ElementSampler, Sample, is_plain, ratio, rms, typical

_SPOILED = 0.05
_RUINED_WAVE = 0.1
_JUMP = 5
"""A call has spoiled its result if that is this many times further off than any of its inputs."""
_NO_TIES = 1 / 3
"""If this share of its choices change, they were no near ties."""
_MASKED = -9000
"""A lower number may be a mask's, which depends on the dtype."""
_MOST_INPUTS = 3
FEW_NUMBERS = 8
"""Fewer may be sums that nearly cancel by chance."""
_NOT_COMPUTING = frozenset(
    {"__get__", "__set__", "backward", "grad", "size", "dim", "numel", "__len__", "stride", "is_contiguous"}
    | {"view", "reshape", "transpose", "permute", "contiguous", "squeeze", "unsqueeze", "expand", "detach"}
    | {"float", "untyped_storage", "data_ptr"}  # A pass in fp32 adds these.
)
_TO_INTEGERS = frozenset({"long", "int", "to", "type"})
_SIZES = frozenset({"square", "pow", "__pow__", "abs", "norm", "linalg_vector_norm"})
_WAVES = frozenset({"sin", "cos", "polar"})


class Call(NamedTuple):
    """A call of one of torch's functions, in terms that hold for a pass in another precision too."""

    file: str
    line: int
    name: str
    visit: int


@dataclass(frozen=True)
class SpoiledValue:
    """A result that is far off, though its inputs are not. It holds no tensor, so ranks can exchange it."""

    call: Call
    error: float
    input_error: float
    input_size: float
    is_residual: bool
    """Whether only its size is used, as that of a prediction's miss is. Half precision bounds any fit."""
    decides: bool
    """Whether it runs under `no_grad`, as matching and mining do."""

    @property
    def is_wave(self) -> bool:
        return self.call.name in _WAVES and self.error > _RUINED_WAVE


@dataclass
class _SampledCall:
    inputs: list[Sample]
    output: Sample
    decides: bool


class ValueTrace(Observer, TorchFunctionMode):
    """Samples the inputs and results of forward's calls. It reads the device once, when asked.

    A line is sampled at its visits 1, 2, 3, 4, 6, 8, 12 and so on, so the cost grows with the logarithm of the depth.
    """

    def __init__(self) -> None:
        super().__init__()
        self._given_constants: dict[Call, dict[object, float]] = {}
        self.before_pass()

    def before_pass(self) -> None:
        self._sampler = ElementSampler()
        self._visits: collections.Counter[tuple[str, int, str]] = collections.Counter()
        self._calls: dict[Call, _SampledCall] = {}
        self._loss: Callable[[], Any] = object
        self._attention_drops = False
        self._constants: dict[Call, dict[object, float]] = {}

    def before_backward(self, loss: torch.Tensor) -> None:
        self._loss = weakref.ref(loss)  # It is about to be scaled, and not by the same factor in each pass.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with uncompiled(), self:
            yield

    def repeated_by(self, trial: ValueTrace) -> contextlib.AbstractContextManager[None]:
        """Spans a trial of this step, which is to differ from it only by rounding.

        It gets this pass's constants, since an eps may be taken from the dtype. Attention's math backend is the only
        one whose dropout is the same in any dtype.
        """
        trial._given_constants = self._constants
        return sdpa_kernel(SDPBackend.MATH) if self._attention_drops else contextlib.nullcontext()

    def compute(self, call: Call | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call, which is None if it computes nothing."""
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_aside = name in _NOT_COMPUTING or (args and args[0] is self._loss())
        if is_aside or torch_private.running_node() is not None or torch_private.inside_sharding():
            return self.compute(None, func, args, kwargs)
        frame = users_frame()
        place = (frame.f_code.co_filename, frame.f_lineno, name)
        del frame
        self._visits[place] += 1
        call = Call(*place, self._visits[place])
        args, kwargs = self._with_constants(call, args, kwargs)
        odd_part = call.visit // (call.visit & -call.visit)
        if odd_part > 3 or name.strip("_") in op_table.UNINITIALISED:
            return self.compute(call, func, args, kwargs)
        is_a_fill = name.strip("_") in op_table.OVERWRITES and name.endswith("_")  # Its target may hold leftovers.
        inputs = self._samples(nests.tensors_in((args[is_a_fill:], kwargs))[:_MOST_INPUTS])
        result = self.compute(call, func, args, kwargs)
        for output in self._samples(nests.tensors_in(result)[:1]):
            self._calls[call] = _SampledCall(inputs, output, not torch.is_grad_enabled())
        return result

    def _with_constants(self, call: Call, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        own = {key: value for key, value in (*enumerate(args), *kwargs.items()) if type(value) is float}
        if not own:
            return args, kwargs
        self._constants[call] = own
        if "attention" in call.name:
            self._attention_drops |= any(value for key, value in own.items() if key != "scale")
        given = self._given_constants.get(call, own)
        given = given if given.keys() == own.keys() else own
        positional = tuple(given.get(at, value) for at, value in enumerate(args))
        return positional, {key: given.get(key, value) for key, value in kwargs.items()}

    def _samples(self, tensors: list[torch.Tensor]) -> list[Sample]:
        if not tensors:
            return []
        with never_failing(), torch_private.unobserved():
            return [self._sampler.take(each) for each in tensors if is_plain(each)]
        return []

    def _read(self) -> dict[Call, _SampledCall]:
        with never_failing():
            self._sampler.read()
        return self._calls

    def inputs_at(self, file: str | None, line: int | None) -> list[Sample]:
        """What the calls of that line were given."""
        calls = self._read().items()
        return [each for call, sampled in calls if (call.file, call.line) == (file, line) for each in sampled.inputs]

    def error_at(self, call: Call, exact: ValueTrace) -> float | None:
        """How far off the call's result is. None if either pass did not make it."""
        own = self._read().get(call)
        other = exact._read().get(call)
        return None if own is None or other is None else _error(own.output, other.output)

    def spoiled(self, exact: ValueTrace) -> list[SpoiledValue]:
        """In the order in which they ran, as far as both passes made the same choices."""
        found = []
        calls = self._read()
        references = exact._read()
        next_names = [call.name for call in calls][1:]
        for (call, own), next_name in zip(calls.items(), [*next_names, ""], strict=False):
            other = references.get(call)
            if other is None or len(own.inputs) != len(other.inputs) or not own.inputs:
                continue
            pairs = list(zip(own.inputs, other.inputs, strict=True))
            if any(given.is_discrete and _error(given, wanted) for given, wanted in pairs):
                break
            error = _error(own.output, other.output)
            if error <= _SPOILED:
                continue
            errors = [_error(*pair) for pair in pairs]
            may_be_ties = call.name == "argsort" or error**2 < _NO_TIES
            is_a_choice = own.output.is_discrete and call.name not in _TO_INTEGERS and may_be_ties
            if error > _JUMP * max(errors) and not is_a_choice:
                size = typical(np.nan_to_num(other.inputs[int(np.argmax(errors))].values))
                is_residual = own.output.size < FEW_NUMBERS or next_name in _SIZES
                found.append(SpoiledValue(call, error, max(errors), size, is_residual, own.decides))
        return found


def _error(own: Sample, exact: Sample) -> float:
    """The relative error. For indices, that of the rows which they would select."""
    if own.size != exact.size or own.values.shape != exact.values.shape:
        return 1.0
    if own.is_discrete:
        return rms((own.values != exact.values).astype(float))
    both = np.array([own.values, exact.values])
    found, wanted = both[:, ((both > _MASKED) & (both < math.inf)).all(0)]
    return ratio(rms(found - wanted), rms(wanted))
