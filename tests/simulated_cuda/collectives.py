"""Collectives on device tensors, and an "nccl" backend that is gloo with NCCL's rules."""

import functools
import types

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .calls import tensors_in
from .kernels import on_host, register
from .machine import DEVICE_COUNT, simulator

_nccl_backends = []  # torch holds only their C++ half.


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """torch registers it for `cuda` alone, so it refuses host tensors as NCCL does."""

    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        _nccl_backends.append(self)


def install():
    """Put the backend and the kernels in place, for the life of the process."""
    vars(distributed_c10d).update(_NCCL_AVAILABLE=True, ProcessGroupNCCL=ProcessGroupNCCL)
    distributed_c10d.default_pg_nccl_timeout = dist.default_pg_timeout
    dist.ProcessGroupNCCL = ProcessGroupNCCL
    torch.cuda.nccl.version = lambda: (0, 0, 0)  # A failed collective logs it.
    torch.cuda.nccl.is_available = lambda tensors: False  # DataParallel then adds gradients by itself.
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP times itself with CUDA's events.
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            # Above CUDA's kernel, and not in its place: `redispatch` frees the GIL, which gloo's threads need.
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            register(name, functools.partial(_run, op), "BackendSelect", with_keyset=True)


def _run(op, keys, *args, **kwargs):
    tensors, keys = tensors_in(args), keys.remove(torch._C.DispatchKey.BackendSelect)
    if not any(tensor.is_cuda for tensor in tensors):
        return op.redispatch(keys, *args, **kwargs)
    simulator.raise_if_asserted()
    simulator.count("launches", op.name())
    if op is not torch.ops.c10d.barrier.default:  # NCCL finds the device of a barrier by itself.
        _require_own_device(tensors, next(value for value in args if isinstance(value, torch.ScriptObject)))
    with on_host(tensors):
        result = op.redispatch(keys, *args, **kwargs)
        (result[-1] if isinstance(result, tuple) else result).wait()
    return result


def _require_own_device(tensors, group):
    """NCCL fails or hangs when two ranks use one GPU, as they do with `cuda` and no `set_device`."""
    own = torch.device("cuda", dist.get_rank() % DEVICE_COUNT)
    is_nccl = dist.ProcessGroup.unbox(group)._get_backend(own) in _nccl_backends
    if is_nccl and (others := {tensor.device for tensor in tensors} - {own}):
        raise dist.DistBackendError(f"NCCL error: Duplicate GPU detected: rank {dist.get_rank()} is on {others.pop()}")
