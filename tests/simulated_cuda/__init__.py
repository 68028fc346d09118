"""Two simulated `cuda` devices for the CPU build of torch. tests/conftest.py says how tests use them.

Tensors live in host memory but carry CUDA's dispatch keys, so torch's own CUDA autocast, its autograd threads and
every `is_cuda` branch run. Each kernel checks CUDA's rules and then borrows the CPU's kernel. This proves logic and
never speed: there is no asynchrony, TF32, fused attention, Inductor or sparse tensor.
"""

import functools
import os
import sys
from pathlib import Path

from . import native
from .machine import simulator
from .native import Unavailable

__all__ = ["Unavailable", "environment", "install", "is_installed", "simulator"]


@functools.cache
def install():
    """Give this process the devices for good, or raise `Unavailable`. Call it before the first backward pass."""
    native.library().install()
    from . import collectives, cudnn, kernels, torch_api  # Another torch may lack what these import.

    for part in (kernels, cudnn, collectives, torch_api):
        part.install()
    # Beside a GPU it loads CUDA kernels of its own, which cannot run here. peft and TRL import it if they find it.
    sys.modules.setdefault("bitsandbytes", None)


def is_installed():
    return install.cache_info().currsize > 0


def environment():
    """The variables with which a new Python process gets the devices as it imports torch."""
    folders = [str(Path(__file__).with_name("autoload")), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, folders)))}
