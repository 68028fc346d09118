"""With this folder on PYTHONPATH, `import torch` ends by calling `load`, as it does for any out-of-tree backend."""

import os
import sys
from pathlib import Path


def load():
    """Install the simulated devices, unless they are hidden in the way that real ones are."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return
    sys.path.insert(0, root := str(Path(__file__).parents[3]))
    try:
        from tests import simulated_cuda
    finally:
        sys.path.remove(root)
    simulated_cuda.install()
