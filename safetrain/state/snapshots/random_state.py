"""The global random generators: capture and restore."""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import nests


class _NumpyState:
    """`np.random.get_state` is slow, and most steps draw nothing from NumPy: look at the raw state first."""

    _RAW_BYTES = 625 * 4  # The Mersenne Twister's key and position.

    def __init__(self) -> None:
        self._last: tuple[bytes, Any] = (b"", None)
        self._bits: Any = None

    def __call__(self) -> Any:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(bits) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        if bits is not self._bits:
            self._bits = bits
            self._view = (ctypes.c_char * self._RAW_BYTES).from_address(bits.ctypes.state_address)
        raw = self._view.raw
        (last_raw, state) = self._last
        # A spare normal number is held outside the raw state.
        if raw != last_raw or state["has_gauss"]:
            state = np.random.get_state(legacy=False)
            self._last = raw, state
        return state


_numpy_state = _NumpyState()


@dataclass
class RandomState:
    """The global generators of torch, Python and NumPy, and those of the accelerators."""

    cpu: Tensor
    python: Any
    numpy: Any
    accelerator: Tensor | None
    """That of the model's device, which may be another one when the state is loaded."""
    gpus: Sequence[Tensor] = ()
    """That of each GPU, if the process sees several or the model is on none of them."""

    @classmethod
    def capture(cls, device: torch.device) -> RandomState:
        kind = device.type
        accelerator = None if kind == "cpu" else torch.get_device_module(device).get_rng_state(device)
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        gpus = [torch.cuda.get_rng_state(index) for index in range(count)] if count > (kind == "cuda") else []
        return cls(torch.get_rng_state(), random.getstate(), _numpy_state(), accelerator, gpus)

    def equals(self, other: RandomState) -> bool:
        tensors = nests.tensors_in([self.cpu, self.accelerator, self.gpus])
        others = nests.tensors_in([other.cpu, other.accelerator, other.gpus])
        same_in_torch = len(tensors) == len(others) and all(map(torch.equal, tensors, others))
        return same_in_torch and self.python == other.python and pickle.dumps(self.numpy) == pickle.dumps(other.numpy)

    def restore(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for index, state in enumerate(self.gpus[: torch.cuda.device_count()] if self.gpus else ()):
            torch.cuda.set_rng_state(state, index)
        if self.accelerator is not None and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.accelerator, device)


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    state = RandomState.capture(device)
    try:
        yield
    finally:
        state.restore(device)
