"""How close a pass comes to the ends of a dtype's range. Nothing is read from the device until it is asked for."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..precision.loss_scale import FP16_MAX
from ..state import nests
from ..state.collectives import is_collective
from ..state.graph import graph_nodes, track_real_gradients
from ..state.observer import Observer, after_forwards, uncompiled
from ..state.tensors import is_dense, values_of
from ..weak_table import WeakMarks
from . import custom_kernels, op_table
from .causes import MEANT_AS_A_MASK


class RangeObserver(Observer):
    """How close a pass comes to the ends of fp16's range, and which of `layers` ran."""

    def __init__(self, *, gradients: bool, outputs: bool = False, layers: Sequence[tuple[str, nn.Module]] = ()) -> None:
        self._gradients = gradients
        self._outputs = outputs
        self._layers = dict(layers)
        self._overflows = _Overflows()
        self._gradient_peaks: list[Tensor] = []
        self.ran: set[str] = set()

    def before_pass(self) -> None:
        self._gradient_peaks = []
        self._overflows.flags = []  # Only the last pass counts.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        overflows = self._overflows if self._outputs else contextlib.nullcontext()
        with uncompiled(), after_forwards(self._layers, lambda path, _: self.ran.add(path)), overflows:
            yield

    def before_backward(self, loss: Tensor) -> None:
        if self._gradients:
            nodes = graph_nodes(loss)
            is_real = track_real_gradients(nodes)
            for at, node in enumerate(nodes):
                node.register_prehook(functools.partial(self._note_gradients, is_real, at))

    def _note_gradients(self, is_real: list[bool], at: int, gradients: Sequence[Tensor | None]) -> None:
        if is_real[at]:
            self._gradient_peaks += [g.detach().abs().amax() for g in gradients if g is not None and _is_fp16(g)]

    def gradient_peaks(self) -> list[float]:
        """The largest magnitude in each fp16 gradient. One that is not finite was masked away, or the pass failed."""
        return [value for value in _read(self._gradient_peaks) if math.isfinite(value)]

    def saw_infinity(self) -> bool:
        """Whether a forward op put out an infinity in fp16, other than the -Inf of a mask."""
        return any(_read(self._overflows.flags))


class LayerPeaks(Observer):
    """The largest finite magnitude among each layer's outputs, and with `gradients` among their gradients."""

    def __init__(self, layers: Mapping[str, nn.Module], *, gradients: bool = False) -> None:
        self.paths = layers
        self._follows_gradients = gradients
        self._outputs: dict[str, list[Tensor]] = {}
        self._gradients: dict[str, list[Tensor]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with after_forwards(self.paths, self._note):
            yield

    def _note(self, path: str, output: Any) -> None:
        for tensor in nests.tensors_in(output):
            _add_peak(self._outputs, path, tensor)
            if self._follows_gradients and tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(_add_peak, self._gradients, path))

    def of_outputs(self) -> dict[str, float]:
        return {path: max(_read(peaks)) for path, peaks in self._outputs.items()}

    def of_gradients(self) -> dict[str, float]:
        return {path: max(_read(peaks)) for path, peaks in self._gradients.items()}


def _add_peak(peaks: dict[str, list[Tensor]], path: str, tensor: Tensor) -> None:
    values = values_of(tensor)
    if values is not None:
        peaks.setdefault(path, []).append(values.detach().abs().nan_to_num_(0.0, 0.0).amax())


class _Overflows(torch_private.DispatchMode):
    """Flags the infinities that forward puts out in fp16, those of kernels that the dispatcher does not see too."""

    def __init__(self) -> None:
        super().__init__()
        self.flags: list[Tensor] = []
        self._allocated = WeakMarks()

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or torch_private.running_node() is not None or is_collective(op):
            return op(*args, **kwargs)
        name = op_table.name_of(op)
        if name in op_table.UNINITIALISED:
            result = op(*args, **kwargs)
            if name in op_table.ALLOCATIONS and _is_fp16(result):
                custom_kernels.clear(result)
                self._allocated.add(result.untyped_storage())
            return result
        for tensor in filter(_is_fp16, nests.tensors_in(args) if self._allocated else ()):
            if tensor.untyped_storage() in self._allocated:
                with torch_private.unobserved():  # Another watch would take these ops for the user's.
                    self.flags.append(tensor.isposinf().any())
        result = op(*args, **kwargs)
        # What an op puts out beside its result, such as a workspace, may be padded with anything.
        results = [result[0]] if isinstance(result, tuple) and result else result
        for output in filter(_is_fp16, nests.tensors_in(results)):
            with torch_private.unobserved():
                self.flags.append(output.isposinf().any() | (output.isneginf().any() & ~_holds_a_mask(args, output)))
        return result


def _holds_a_mask(args: tuple[Any, ...], output: Tensor) -> Tensor:
    """Whether an op was given the lowest fp16 number, or one so low that it was meant as -Inf."""
    found = output.new_full(
        (), any(isinstance(arg, float) and arg <= MEANT_AS_A_MASK for arg in args), dtype=torch.bool
    )
    for tensor in nests.tensors_in(args):
        if tensor.is_floating_point() and is_dense(tensor) and tensor.numel() and tensor.device == output.device:
            found |= tensor.amin() <= (-FP16_MAX if tensor.dtype == torch.float16 else MEANT_AS_A_MASK)
    return found


def _is_fp16(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float16 and is_dense(tensor) and tensor.numel() > 0


def _read(scalars: list[Tensor]) -> list[float]:
    if not scalars:
        return []
    # An autocast to bf16 may have been left around the step, and its stack refuses fp16.
    with torch.autocast(scalars[0].device.type, enabled=False):
        return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()
