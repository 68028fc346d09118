"""What each call would cost on CUDA: a read, an upload, or some launches."""

import torch

from .calls import tensors_in
from .machine import simulator

_NO_KERNEL = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"}
# These give the host a value, or need one to size their result.
_READ = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount"}
_READ |= {"repeat_interleave", "unique_consecutive"}


def count(call):
    """Add `call` to whatever is being counted."""
    name = call.op.name
    indices = tensors_in(call.named.get("indices")) if name in ("index", "_index_put_impl_") else []
    simulator.count("blocking_uploads", name, sum(index.is_cpu for index in indices))
    if name == "copy_":
        _count_copy(*call.args)
    elif name.startswith(("_foreach", "_fused_adam")):
        _count_list_op(call)
    elif name in _READ or (name == "index" and any(index.dtype == torch.bool and index.is_cuda for index in indices)):
        simulator.count("reads", name)
    elif not call.op.overload.is_view and name not in _NO_KERNEL:
        simulator.count("launches", name)


def _count_copy(target, source, non_blocking=False):
    if target.is_cpu:
        simulator.count("reads", "copy_")
    elif getattr(source, "is_cuda", False):
        simulator.count("launches", "copy_")
    elif non_blocking:
        simulator.count("uploads", "copy_")
        simulator.count("unpinned_uploads", "copy_", not source.is_pinned())
    else:
        simulator.count("blocking_uploads", "copy_")


def _count_list_op(call):
    name = call.op.name
    lists = [
        value
        for parameter, value in call.named.items()
        if isinstance(value, list) and tensors_in(value) and parameter != "state_steps"
    ]
    if _runs_as_one_kernel(lists, converts=name == "_foreach_copy_"):
        simulator.count("launches", name)
    elif name.startswith("_fused"):
        raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
    elif name == "_foreach_copy_":
        simulator.count("slow_foreach", name)
        for target, source in zip(*lists, strict=True):
            _count_copy(target, source, *call.args[2:])
    else:
        simulator.count("slow_foreach", name)
        simulator.count("launches", name, len(lists[0]))


def _runs_as_one_kernel(lists, converts):
    """One device, one dtype (for a copy, one on each side), and dense tensors that are laid out alike."""
    dtype_groups = lists if converts else [tensors_in(lists)]
    return (
        len({tensor.device for tensor in tensors_in(lists)}) == 1
        and all(len({tensor.dtype for tensor in group}) == 1 for group in dtype_groups)
        and all(len(set(map(_layout, row))) == 1 and _is_dense(row[0]) for row in zip(*lists, strict=True))
    )


def _layout(tensor):
    return tuple((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1)


def _is_dense(tensor):
    expected = 1
    for stride, size in sorted(_layout(tensor)):
        if stride != expected:
            return tensor.numel() == 0
        expected *= size
    return True
