"""A CUDA kernel for every aten op that the CPU has one for."""

import contextlib
import functools
import threading
import warnings

import torch

from . import costs, native, rules
from .calls import Call, Op, tensors_in
from .machine import simulator

_HALF = (torch.float16, torch.bfloat16)
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "convolution_backward"}
# Generic code would take these apart, or send them to cuDNN.
_TAKEN_WHOLE = ("copy_", "convolution", "convolution_backward")
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
# While one thread's kernel runs, its operands look like CPU tensors to every thread.
_one_at_a_time = threading.RLock()
_library = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))
_stand_ins = {}


def install():
    """Register the kernels, for the life of the process."""
    # torch.compile would trace the kernels as it does any Python frame. `torch.compiler.disable` is slow to import.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(_uncompiled.__code__, frames._FrameExecStrategy(skip, skip))
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified, "CPU") or name in _TAKEN_WHOLE or name.startswith("_foreach"):
            op = Op(getattr(getattr(torch.ops.aten, name), overload or "default"))
            register(qualified, functools.partial(_run, op))
    for product in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
        for overload in (product.dtype, product.dtype_out):
            register(overload.name(), functools.partial(_product_in_another_dtype, product))
    register("aten::record_stream", lambda tensor, stream: None)


def _product_in_another_dtype(product, *args, out=None, **factors):
    """Only CUDA has `out_dtype`, which gives half operands an fp32 result."""
    *operands, dtype = args
    with torch._C._DisableAutocast():
        result = product(*_converted(operands, torch.float32), **factors).to(dtype)
    return result if out is None else out.copy_(result)


def register(qualified_name, kernel, key="CUDA", **options):
    """Give an op a kernel, for the life of the process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of the first kernel that replaces another.
        _library(qualified_name.partition("::")[0]).impl(
            qualified_name, functools.partial(_uncompiled, kernel), key, **options
        )


def _uncompiled(kernel, *args, **kwargs):
    return kernel(*args, **kwargs)


def register_stand_in(overload, compute):
    """For an op that the CPU lacks: `compute` gets and returns host tensors, and counts as one launch."""
    op = Op(overload)
    _stand_ins[op.name] = compute
    register(overload.name(), functools.partial(_run, op))


@contextlib.contextmanager
def on_host(tensors):
    """Label `tensors` as the CPU's for a while, and call kernels below everything that has already seen the op."""
    homes, label = {tensor._cdata: tensor.get_device() for tensor in tensors}, native.library().label_tensor
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        try:
            for handle in homes:
                label(handle, native.HOST)
            yield
        finally:
            for handle, home in homes.items():
                label(handle, home)


def _run(op, *args, **kwargs):
    if not op.overload.is_view:
        simulator.raise_if_asserted()
    with _one_at_a_time, torch._C.DisableTorchFunction():
        call = Call(op, args, kwargs)
        index = rules.device_index(call)
        costs.count(call)
        with on_host(call.tensors), _random_numbers(call, index):
            result = _checked(op, *call.converted(functools.partial(_for_the_cpu, op)))
        given = {tensor._cdata for tensor in call.tensors}
        for tensor in tensors_in(result):
            if tensor._cdata not in given:
                native.library().label_tensor(tensor._cdata, index)
            if tensor.is_cuda and not op.overload.is_view:
                simulator.memory[tensor.get_device()].hold(tensor.untyped_storage())
        return result


def _for_the_cpu(op, name, value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None  # `_random_numbers` has lent its state to the CPU's.
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        native.library().label_storage(value._cdata, native.HOST)  # It goes back with the tensor that is set to it.
    if name in op.takes_tensor and type(value) in _NUMBER_DTYPES:
        # The dispatcher unwrapped the 2 of `x * 2` on its way to Python, and few ops take it back like that.
        value = torch.tensor(value, dtype=_NUMBER_DTYPES[type(value)], device="cpu")
        native.library().mark_as_number(value._cdata)
    return value


@contextlib.contextmanager
def _random_numbers(call, index):
    """Each device draws from its own generator, and leaves the host's alone."""
    if torch.Tag.nondeterministic_seeded not in call.op.tags:
        yield
        return
    generator, host_state = call.named.get("generator") or simulator.generators[index], torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _checked(op, args, kwargs):
    try:
        return _computed(op, args, kwargs)
    except (RuntimeError, IndexError):
        simulator.asserted = rules.would_assert(op, args, kwargs)
        simulator.raise_if_asserted()
        raise


def _computed(op, args, kwargs):
    """The CPU's result, but for the few things that CUDA's kernels do differently."""
    kernel = functools.partial(_stand_ins.get(op.name, op.overload), **kwargs)
    if op.name in _PRODUCTS and not op.written:
        dtype, *others = {tensor.dtype for tensor in tensors_in(args)}
        if dtype in _HALF and not others:  # Tensor cores accumulate in fp32.
            return _converted(kernel(*_converted(args, torch.float32)), dtype)
    if op.name in ("_softmax", "_log_softmax") and args[2]:  # half_to_float
        return kernel(args[0].float(), args[1], False)
    if op.name in ("_softmax_backward_data", "_log_softmax_backward_data") and args[3] != args[0].dtype:
        return kernel(*args[:3], args[0].dtype).to(args[3])
    result = kernel(*args)
    if op.name in ("empty", "empty_strided"):
        result.untyped_storage().fill_(0xFF)  # NaN in every float dtype: a caching allocator hands out old bytes.
    return result


def _converted(value, dtype):
    if isinstance(value, list | tuple):
        return type(value)(_converted(item, dtype) for item in value)
    return value.to(dtype) if isinstance(value, torch.Tensor) else value
