"""Precisions by name, and the context in which each runs."""

from __future__ import annotations

import contextlib
import functools
import logging

import torch

from ..errors import ConfigurationError, unknown_choice
from . import cpu_path, recurrent

logger = logging.getLogger("safetrain")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NAMES = {dtype: name for name, dtype in DTYPES.items()} | {torch.float64: "fp64"}
NOTHING = contextlib.nullcontext()


def resolve_precision(precision: str, device: torch.device) -> str:
    """The precision that `precision` means on `device`. One that the device cannot run is refused."""
    if precision == "auto":
        if device.type == "cpu":
            return "fp32"
        return "bf16" if _has_bf16(device, emulated=False) else "fp16"
    if precision not in DTYPES:
        raise unknown_choice("precision", precision, [*DTYPES, "auto"])
    if precision == "bf16" and emulates_bf16(device):
        if not _has_bf16(device, emulated=True):
            raise ConfigurationError(f"{torch.cuda.get_device_name(device)} cannot run bf16. Use precision='fp16'.")
        _say_that_bf16_is_emulated(torch.cuda.get_device_name(device))
    return precision


def emulates_bf16(device: torch.device) -> bool:
    """Whether `device` is a GPU without bf16 hardware: one before Ampere, such as a T4 or V100."""
    return device.type == "cuda" and not _has_bf16(device, emulated=False)


def _has_bf16(device: torch.device, *, emulated: bool) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):  # torch answers for the current device.
        return bool(torch.cuda.is_bf16_supported(including_emulation=emulated))


@functools.cache  # Once for each kind of GPU.
def _say_that_bf16_is_emulated(gpu_name: str) -> None:
    logger.warning("%s has no bf16 hardware, so bf16 is emulated and gains no speed. Use precision='fp16'.", gpu_name)


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def kernels(device: torch.device, *, half: bool) -> contextlib.AbstractContextManager[None]:
    """The kernels that half precision needs on `device`. It should span backward too, which may recompute."""
    if half and device.type == "cpu":
        return cpu_path.enabled()
    if half and device.type == "cuda":
        return recurrent.kept_out_of_fp16()
    return NOTHING


def casting(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """torch's autocast to `dtype`, or switched off for fp32."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype=dtype)
