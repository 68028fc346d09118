"""Whether a device still works."""

from __future__ import annotations

import torch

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
