"""The functions of `torch.cuda` that a CPU build leaves out or makes raise."""

import contextlib
import types

import torch

from . import native
from .machine import DEVICE_COUNT, simulator
from .native import index_of

AMPERE = (8, 0)
_CUDA = {}


def _in_torch_cuda(function):
    _CUDA[function.__name__] = function
    return function


def install():
    """Put the functions in place, for the life of the process."""
    vars(torch.cuda).update(_CUDA, _initialized=True)
    vars(torch.cuda.random).update({name: each for name, each in _CUDA.items() if hasattr(torch.cuda.random, name)})
    vars(torch.cuda).update(memory_reserved=memory_allocated, max_memory_reserved=max_memory_allocated)
    vars(torch.cuda).update(dict.fromkeys(("_lazy_init", "empty_cache", "is_current_stream_capturing"), lambda: False))
    vars(torch._C).update(_cuda_getDevice=current_device, _scatter=_scatter, _gather=_gather)
    vars(torch._C).update(_broadcast_coalesced=_broadcast_coalesced)
    torch.accelerator.synchronize = lambda device=None: synchronize(device)  # The compiler wants two functions.
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = _new_storage, _resize_storage


@_in_torch_cuda
def is_available():
    return True


@_in_torch_cuda
def device_count():
    return DEVICE_COUNT


@_in_torch_cuda
def current_device():
    return index_of()


@_in_torch_cuda
def set_device(device):
    native.library().set_device(index_of(device))


@_in_torch_cuda
def _exchange_device(index):
    if index < 0:
        return -1
    previous = index_of()
    set_device(index)
    return previous


@_in_torch_cuda
def _maybe_exchange_device(index):
    return _exchange_device(index)


@_in_torch_cuda
def synchronize(device=None):
    simulator.raise_if_asserted()
    simulator.count("reads", "synchronize")


@_in_torch_cuda
def get_device_properties(device=None):
    major, minor = simulator.capability
    total = simulator.memory[index_of(device)].limit
    return types.SimpleNamespace(
        name="Simulated GPU", major=major, minor=minor, total_memory=total, multi_processor_count=1
    )


@_in_torch_cuda
def is_bf16_supported(including_emulation=True):
    return including_emulation or simulator.capability >= AMPERE


@_in_torch_cuda
def memory_allocated(device=None):
    return simulator.memory[index_of(device)].live


@_in_torch_cuda
def max_memory_allocated(device=None):
    return simulator.memory[index_of(device)].peak


@_in_torch_cuda
def reset_peak_memory_stats(device=None):
    memory = simulator.memory[index_of(device)]
    memory.peak = memory.live


@_in_torch_cuda
def mem_get_info(device=None):
    memory = simulator.memory[index_of(device)]
    return memory.limit - memory.live, memory.limit


@_in_torch_cuda
def get_rng_state(device="cuda"):
    return simulator.generators[index_of(device)].get_state()


@_in_torch_cuda
def get_rng_state_all():
    return [generator.get_state() for generator in simulator.generators]


@_in_torch_cuda
def set_rng_state(new_state, device="cuda"):
    simulator.generators[index_of(device)].set_state(new_state)
    simulator.rnn_dropout.pop(index_of(device), None)


@_in_torch_cuda
def set_rng_state_all(new_states):
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


@_in_torch_cuda
def manual_seed(seed, device=None):
    # As on a GPU, one seed gives other numbers on the device than on the host.
    simulator.generators[index_of(device)].manual_seed(int(seed) ^ 1)
    simulator.rnn_dropout.pop(index_of(device), None)


@_in_torch_cuda
def manual_seed_all(seed):
    for index in range(DEVICE_COUNT):
        manual_seed(seed, index)


@_in_torch_cuda
class Event(torch.Event):
    """Every kernel has ended when its call returns, so there is nothing to wait for."""

    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cpu")

    def record(self, stream=None):
        pass

    wait = synchronize = record

    def query(self):
        return True


@_in_torch_cuda
class Stream(torch.Stream):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cpu")

    def wait_stream(self, other=None):
        pass

    wait_event = synchronize = wait_stream

    def record_event(self, event=None):
        return event or Event()


@_in_torch_cuda
def current_stream(device=None):
    return Stream()


@_in_torch_cuda
def stream(stream):
    return contextlib.nullcontext()


def _scatter(tensor, devices, chunk_sizes, dim, streams):
    """With `_gather` and `_broadcast_coalesced`, this is what `DataParallel` needs."""
    chunks = tensor.split(chunk_sizes, dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return [chunk.to(f"cuda:{index}", non_blocking=True) for chunk, index in zip(chunks, devices, strict=False)]


def _gather(tensors, dim, destination):
    return torch.cat([tensor.to("cpu" if destination == -1 else f"cuda:{destination}") for tensor in tensors], dim)


def _broadcast_coalesced(tensors, devices, buffer_size):
    return [[tensor.to(f"cuda:{index}") for tensor in tensors] for index in devices]


def _new_storage(cls, *args, **kwargs):
    """`deepcopy` and `torch.load` make storages, for which the CPU build has no CUDA allocator."""
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size):
    """FSDP frees and refills its gathered weights in this way."""
    if (home := storage.device).type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    native.library().label_storage(storage._cdata, native.HOST)
    torch._C.StorageBase.resize_(storage, size)
    native.library().label_storage(storage._cdata, home.index)
    simulator.memory[home.index].hold(storage)
    return storage
