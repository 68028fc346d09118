"""The state of the simulated devices, which is what a test reads and sets."""

import contextlib
import warnings
import weakref
from dataclasses import dataclass, field

import torch

DEVICE_COUNT = 2
TOTAL_MEMORY = 16 * 2**30
HOPPER = (9, 0)


@dataclass
class Cost:
    """What a block of code asked of the devices. Each field lists the ops' names, so a failed test shows them."""

    reads: list = field(default_factory=list)
    """The host waited for the device: `.item()`, `.cpu()`, `nonzero`, `synchronize`."""
    blocking_uploads: list = field(default_factory=list)
    """Copies from the host without `non_blocking`, which wait for the device too."""
    uploads: list = field(default_factory=list)
    """Copies from the host with `non_blocking`."""
    unpinned_uploads: list = field(default_factory=list)
    """Those of `uploads` that come from pageable memory, and so cannot overlap with kernels."""
    launches: list = field(default_factory=list)
    slow_foreach: list = field(default_factory=list)
    """List ops that fell back to a launch for each tensor."""


class Memory:
    """One device's bytes: `live`, `peak` and `limit`. Only what kernels return counts, not their workspace."""

    def __init__(self):
        self.live, self.peak, self.limit = 0, 0, TOTAL_MEMORY
        self._sizes = {}

    def hold(self, storage):
        """Count `storage` for as long as it lives, or refuse it."""
        key = storage._cdata
        growth = storage.nbytes() - self._sizes.get(key, 0)
        if growth > 0 and self.live + growth > self.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {growth} bytes.")
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key)
        self._sizes[key] = storage.nbytes()
        self.live += growth
        self.peak = max(self.peak, self.live)

    def _release(self, key):
        self.live -= self._sizes.pop(key)


class Simulator:
    """Both devices. Whatever a test sets here is undone after it.

    `capability` is the compute capability: below (8, 0), bf16 is only emulated. `asserted` turns True with a
    device-side assert, and every kernel then raises. Set it to False to undo that, or to True to plant one.
    """

    def __init__(self):
        self.memory = [Memory() for _ in range(DEVICE_COUNT)]
        self.generators = [torch.Generator() for _ in range(DEVICE_COUNT)]
        self.rnn_dropout = {}  # cuDNN's own generators, by device. Setting the device's generator drops them.
        self.capability, self.asserted = HOPPER, False
        self._costs, self._libraries = [], []

    @contextlib.contextmanager
    def counting(self):
        """`with simulator.counting() as cost:` gives the `Cost` of the block, from every thread."""
        self._costs.append(Cost())
        try:
            yield self._costs[-1]
        finally:
            self._costs.pop()

    def count(self, kind, op_name, times=1):
        """Add an op to the field `kind` of each `Cost` that is being counted."""
        for cost in self._costs:
            getattr(cost, kind).extend([op_name] * times)

    def limit_memory(self, free_bytes, device=0):
        """Leave `device` this much beyond what is live now. `gc.collect()` first, or garbage adds to it."""
        self.memory[device].limit = self.memory[device].live + free_bytes

    def register_kernel(self, op_name, kernel):
        """Make `kernel` the CUDA kernel of an aten op, such as "add.Tensor". It gets and returns CUDA tensors."""
        self._libraries.append(torch.library.Library("aten", "IMPL"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the first kernel that replaces another.
            self._libraries[-1].impl(op_name, kernel, "CUDA", allow_override=True)

    def raise_if_asserted(self):
        """As on a GPU, nothing works after a device-side assert."""
        if self.asserted:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered") from None

    def reset(self):
        """Undo what a test has set."""
        self.capability, self.asserted = HOPPER, False
        for memory in self.memory:
            memory.peak, memory.limit = memory.live, TOTAL_MEMORY
        while self._libraries:
            self._libraries.pop()._destroy()
        torch.cuda.set_device(0)


simulator = Simulator()
