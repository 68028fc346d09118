"""Measures time and memory, and describes the hardware."""

from __future__ import annotations

import contextlib
import platform
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import torch_private
from ..precision.autocasting import emulates_bf16
from ..precision.tf32 import has_tf32
from ..state import nests
from ..state.observer import uncompiled
from ..state.tensors import is_dense
from ..weak_table import WeakMarks


def synchronize(device: torch.device) -> None:
    """Wait until `device` has done all that it was given."""
    if device.type == "mps":  # There is only one, and its function takes no argument.
        torch.mps.synchronize()
    else:
        torch.get_device_module(device).synchronize(device)


def seconds_for(function: Callable[[], Any], device: torch.device) -> float:
    """How long `function` takes, with the work that it leaves queued on `device`."""
    synchronize(device)
    started = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - started


def peak_bytes(function: Callable[[], Any], device: torch.device) -> int:
    """The most tensor memory that `function` holds at once, beyond what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return int(torch.cuda.max_memory_allocated(device) - before)
    with uncompiled(), _LiveStorages() as storages:
        function()
    return int(storages.peak)


class _LiveStorages(torch_private.DispatchMode):
    """The CPU's allocator keeps no statistics, and that of MPS no peak."""

    def __init__(self) -> None:
        super().__init__()
        self._known = WeakMarks()
        self._live = 0
        self.peak = 0

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in filter(is_dense, nests.tensors_in((args, kwargs))):
            self._known.add(tensor.untyped_storage())
        result = op(*args, **kwargs)
        for tensor in filter(is_dense, nests.tensors_in(result)):
            storage = tensor.untyped_storage()
            if storage not in self._known:
                self._known.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)


def describe_hardware(device: torch.device) -> str:
    """The name of `device`, for the line above a table of measurements."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device) + (" (bf16 is emulated)" if emulates_bf16(device) else "")
    if device.type != "cpu":
        return str(device)
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} thread(s)"


def describe_tf32(device: torch.device) -> str:
    """Which fp32 ops round their operands to TF32 on `device`, which makes the fp32 row faster and less exact."""
    if not has_tf32(device):
        return "not used on this device"
    backends: Any = torch.backends
    settings = {
        "matrix products": backends.cuda.matmul.fp32_precision,
        "convolutions": backends.cudnn.conv.fp32_precision,
        "RNNs": backends.cudnn.rnn.fp32_precision,
    }
    return ", ".join(f"{'on' if value == 'tf32' else 'off'} for {name}" for name, value in settings.items())
