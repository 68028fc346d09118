"""Whether a device still works, and how much of its memory training needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

LOST_DEVICE = (
    "The GPU stopped working, and nothing can run on it until the process is started again, so the step was neither "
    "replayed nor saved. A device-side assert does that. Its usual causes are NaN given to binary_cross_entropy or "
    "multinomial, and an index or label that is out of range. Run with CUDA_LAUNCH_BLOCKING=1, or on a CPU, to see the "
    "line."
)


def is_lost(device: torch.device) -> bool:
    """After a device-side assert every call fails, and not always with the same error. So make one."""
    if device.type == "cpu":
        return False
    try:
        torch.zeros((), device=device).item()
    except torch.OutOfMemoryError:
        return False
    except RuntimeError:
        return True
    return False


_peaks_around_audit: dict[torch.device, tuple[int, int]] = {}
"""torch's peak before and after the last audit. It is the whole process's, and not ours to reset."""


def gpus_of(weights: Iterable[Tensor]) -> set[torch.device]:
    return {weight.device for weight in weights if weight.is_cuda}


def peak_without_audits(gpu: torch.device) -> int:
    """The most memory that the process has needed. An audit takes more, and does with less if it must."""
    peak = torch.cuda.max_memory_allocated(gpu)
    before, after = _peaks_around_audit.get(gpu, (peak, peak))
    return before if peak == after else peak


@contextlib.contextmanager
def left_out_of_the_peak(gpus: Iterable[torch.device]) -> Iterator[None]:
    before = {gpu: peak_without_audits(gpu) for gpu in gpus}
    try:
        yield
    finally:
        for gpu, peak in before.items():
            _peaks_around_audit[gpu] = peak, torch.cuda.max_memory_allocated(gpu)
