"""What CUDA refuses: operands on different devices, and values that trip an assert inside a kernel."""

import torch
from torch.utils._pytree import tree_map_only

from .calls import tensors_in
from .native import index_of

# Besides the pointwise ops, these take a 0-dim CPU tensor as they would a number.
_TAKE_HOST_SCALARS = {"where", "masked_fill_", "fill_", "index_fill_", "_index_put_impl_", "div"}
_MAY_STAY_ON_HOST = {"indices", "lr"}
_CHECK_VALUES_ON_DEVICE = {
    *("binary_cross_entropy", "multinomial", "bernoulli_", "poisson", "_assert_async"),
    *("index", "index_select", "gather", "scatter", "scatter_", "scatter_add", "scatter_add_", "_index_put_impl_"),
    *("nll_loss_forward", "nll_loss2d_forward"),
}


def device_index(call):
    """The device on which `call` runs. Raises CUDA's error if its operands disagree."""
    op, devices = call.op, []
    takes_scalars = torch.Tag.pointwise in op.tags or op.name in _TAKE_HOST_SCALARS
    for name, value in call.named.items():
        if isinstance(value, torch.Generator) and value.device.type != "cuda":
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{value.device.type}'")
        if isinstance(value, torch.device):
            devices.append(index_of(value))
        for tensor in tensors_in(value):
            is_number = takes_scalars and tensor.dim() == 0 and name not in op.written
            if tensor.is_cuda or not (is_number or name in _MAY_STAY_ON_HOST):
                devices.append(tensor.get_device())
    if len(set(devices)) > 1 and op.name != "copy_" and not op.name.startswith("_foreach"):
        names = sorted({f"cuda:{index}" if index >= 0 else "cpu" for index in devices})
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op.name} got {' and '.join(names)}")
    return next(index for index in devices if index >= 0)


def would_assert(op, args, kwargs):
    """Whether a call that the CPU refused gets as far as the kernel on CUDA, whose host code sees only shapes."""
    if op.name not in _CHECK_VALUES_ON_DEVICE:
        return False
    if len({each.dtype for each in tensors_in((args, kwargs)) if each.is_floating_point()}) > 1:
        return False  # The host checks dtypes too, which not every meta kernel does.
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    try:
        op.overload(*args, **kwargs)
    except (RuntimeError, IndexError):
        return False
    return True
