"""Builds and loads backend.cpp, and says why where it cannot."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

# backend.cpp reaches into torch's C++ objects, where a mismatch is a crash. Move this with constraints.txt.
TORCH_SERIES = "2.13"
HOST = -1
"""The index of the CPU, as `Tensor.get_device` gives it."""


class Unavailable(Exception):
    """This machine cannot simulate the devices."""


@functools.cache
def library():
    """The compiled backend. Its calls keep the GIL, as they change objects that Python threads share."""
    if sys.platform != "linux":
        raise Unavailable("the simulated device needs Linux")
    if torch.backends.cuda.is_built() or not torch.__version__.startswith(f"{TORCH_SERIES}."):
        raise Unavailable(f"the simulated device needs the CPU build of torch {TORCH_SERIES}, not {torch.__version__}")
    loaded = ctypes.PyDLL(str(_built()))
    loaded.label_tensor.argtypes = loaded.label_storage.argtypes = (ctypes.c_void_p, ctypes.c_int)
    loaded.mark_as_number.argtypes = (ctypes.c_void_p,)
    return loaded


def _built():
    source, torch_folder = Path(__file__).with_name("backend.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "safetrain-tests")
    target = cache / f"simulated-cuda-{digest}.so"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            if not shutil.which("g++"):
                raise Unavailable("the simulated device needs g++")
            partial = target.with_suffix(".partial")
            command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include", source, "-o", partial]
            command += [f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
            compiler = subprocess.run(command, capture_output=True, text=True)
            if compiler.returncode:
                raise Unavailable(f"g++ could not build the simulated device:\n{compiler.stderr[-2000:]}")
            partial.rename(target)
    return target


def index_of(device=None):
    """The index that `device` means: a number, a name, a `torch.device`, or None for this thread's current one."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return library().current_device() if index is None or index < 0 else index
