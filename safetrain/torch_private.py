"""The private APIs of torch that safetrain calls, so that a new torch breaks one file.

`optim` works without the rest of safetrain, and so calls the foreach and fused kernels itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# An autocast key that CPU and CUDA tensors never carry, and that ranks above the CPU's. Kernels registered for it
# do nothing until a thread switches it on, and ops without such a kernel pass it by at C++ speed.
_SPARE_KEY_NAME = "AutocastIPU"
_SPARE_KEY: Any = torch._C._parse_dispatch_key(_SPARE_KEY_NAME)
_CPU_AUTOCAST_KEY: Any = torch._C._parse_dispatch_key("AutocastCPU")
_BOTH_KEYS: Any = torch._C.DispatchKeySet(_SPARE_KEY).add(_CPU_AUTOCAST_KEY)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FSDP = os.path.join(os.path.dirname(torch.__file__), "distributed", "fsdp", "_fully_shard", "_fsdp_")
_FSDP_TRANSPORT = (f"{_FSDP}param", f"{_FSDP}collectives")
_VERSION = attrgetter("_version")
_DTYPE = attrgetter("dtype")
_COMPILED: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_LIBRARIES: list[torch.library.Library] = []  # A registration lasts as long as its library.

MODULE_CALL_CODE = nn.Module._call_impl.__code__
"""The code of the stack frame whose `self` is the module being called."""
_BACKWARD_CALL_CODE = torch.autograd.function.BackwardCFunction.apply.__code__
# From torch 2.14 on, `apply` is C++ and leaves no frame, so the function's own `forward` stands in for it.
_FORWARD_CALL_CODE = getattr(torch.autograd.Function.apply, "__code__", None)


def is_function_call(code: types.CodeType) -> bool:
    """Whether a stack frame with this code marks a custom autograd function's forward or backward."""
    if code is _BACKWARD_CALL_CODE or code is _FORWARD_CALL_CODE:
        return True
    return _FORWARD_CALL_CODE is None and code.co_name == "forward" and _function_with_forward(code) is not None


def function_call_in(frame: types.FrameType) -> tuple[type, tuple[Any, ...]]:
    """The autograd function that such a frame calls, and its inputs or the gradients of its outputs."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [*(values.get(name) for name in names), *values.get(rest or "", ())]
    if given and isinstance(given[0], torch.autograd.function.BackwardCFunction):
        return given[0]._forward_cls, tuple(given[1:])  # type: ignore[attr-defined]
    if frame.f_code is _FORWARD_CALL_CODE:
        return values["cls"], tuple(given[1:])
    return _function_with_forward(frame.f_code) or torch.autograd.Function, tuple(given)


@functools.lru_cache(maxsize=1024)
def _function_with_forward(code: types.CodeType) -> type | None:
    kinds = torch.autograd.Function.__subclasses__()
    for kind in kinds:
        if getattr(inspect.unwrap(kind.forward), "__code__", None) == code:
            return kind
        kinds.extend(kind.__subclasses__())
    return None


class DispatchMode(TorchDispatchMode):
    """Sees every op below autograd, in forward and backward."""

    supports_higher_order_operators = True
    sees_sharding = False
    """Whether it also sees FSDP gather weights and reduce gradients, in buffers that hold leftovers."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):  # Such as cond and flex_attention, which hold whole graphs.
            return func(*args, **kwargs)
        if not self.sees_sharding and _called_from(_FSDP_TRANSPORT):
            return func(*args, **kwargs)
        # Inference mode skips autograd, where composite ops are usually taken apart.
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return self.on_op(func, args, kwargs)


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Hides the ops inside from every dispatch mode."""
    hidden: contextlib.AbstractContextManager[Any] = _disable_current_modes()
    return hidden


def register_kernels(kernels: dict[str, Callable[..., Any]]) -> None:
    """Register `kernel(op, *args, **kwargs)` by aten name, for use inside `kernels_enabled`."""
    fallback = torch.library.Library("_", "IMPL")
    aten = torch.library.Library("aten", "IMPL")
    never_compile(_uncompiled_call, nor_its_callees=True)
    fallback.fallback(torch.library.fallthrough_kernel, _SPARE_KEY_NAME)
    for name, kernel in kernels.items():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if op is not None:
            aten.impl(name, functools.partial(_uncompiled_call, kernel, op), _SPARE_KEY_NAME)
    _LIBRARIES.extend((fallback, aten))
    # Higher-order ops dispatch in Python, where the fallback does not reach.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_SPARE_KEY)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(_SPARE_KEY)


def register_cuda_autocast_kernels(kernels: dict[str, Callable[..., Any]]) -> None:
    """Register `kernel(op, *args)` for ops that CUDA's autocast has no rule for. Its `op` goes on as torch would."""
    aten = torch.library.Library("aten", "IMPL")
    key = torch._C._parse_dispatch_key("AutocastCUDA")
    never_compile(_uncompiled_call, nor_its_callees=True)

    def call(kernel: Callable[..., Any], op: Any, keys: Any, *args: Any) -> Any:
        return kernel(functools.partial(op.redispatch, keys.remove(key)), *args)

    for name, kernel in kernels.items():
        if not has_cuda_autocast_policy(name):
            op = attrgetter(name)(torch.ops.aten)
            aten.impl(name, functools.partial(_uncompiled_call, call, kernel, op), "AutocastCUDA", with_keyset=True)
    _LIBRARIES.append(aten)


def never_compile(function: Callable[..., Any], *, nor_its_callees: bool) -> None:
    """As torch.compiler.disable would, but at no cost per call."""
    from torch._dynamo.eval_frame import set_code_exec_strategy  # type: ignore[attr-defined]
    from torch._dynamo.types import FrameAction, FrameExecStrategy  # type: ignore[attr-defined]

    callees = FrameAction.SKIP if nor_its_callees else FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callees))


def _uncompiled_call(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs)


def has_cuda_autocast_policy(name: str) -> bool:
    return f"aten::{name}" in _cuda_autocast_ops()


@functools.cache
def _cuda_autocast_ops() -> frozenset[str]:
    return frozenset(torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))


@contextlib.contextmanager
def kernels_enabled() -> Iterator[None]:
    with torch._C._IncludeDispatchKeyGuard(_SPARE_KEY), torch._C._SetExcludeDispatchKeyGuard(_SPARE_KEY, False):
        yield


def call_uncast(op: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    """Run `op`, and whatever it is made of, with neither our kernels nor the CPU's autocast."""
    with torch._C._ExcludeDispatchKeyGuard(_BOTH_KEYS):
        return op._op(*args, **kwargs)


def call_by_its_parts(op: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    """Run a composite `op` itself without autocast, while the ops it is made of still get it."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


@functools.cache
def cpu_has_hardware_for(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    mkldnn = torch.ops.mkldnn
    return bool(mkldnn._is_mkldnn_fp16_supported() if dtype == torch.float16 else mkldnn._is_mkldnn_bf16_supported())


def compiling_backward_without_autocast() -> contextlib.AbstractContextManager[None]:
    """By default torch.compile traces backward under forward's autocast, which would undo a part kept in fp32."""
    from torch._functorch import config

    patch: contextlib.AbstractContextManager[None] = config.patch(backward_pass_autocast="off")
    return patch


def op_name(op: Any) -> str:
    return str(op._schema.name).partition("::")[2]


def argument(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The value of the argument that has one of these names, or None if `op` has none."""
    for index, each in enumerate(op._schema.arguments):
        if each.name in names:
            return args[index] if index < len(args) else kwargs.get(each.name, each.default_value)
    return None


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that `op` changes in place."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def newest_node_number() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node() -> tuple[int, str] | None:
    """The number and name of the autograd node whose backward is running."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def node_facts(node: Any) -> tuple[int, list[torch.dtype]]:
    """An autograd node's number, and the dtypes of the gradients that it is given."""
    return node._sequence_nr(), [each.dtype for each in node._input_metadata]


def function_modes() -> list[Any]:
    """The `TorchFunctionMode`s that are entered, the innermost last."""
    return list(torch.overrides._get_current_function_mode_stack())


@contextlib.contextmanager
def backward_seen_by_function_modes() -> Iterator[None]:
    """In older torch, such as 2.9, function modes see `Tensor.backward` but not `torch.autograd.backward`."""
    stock = torch.autograd.backward
    if "has_torch_function" in inspect.unwrap(stock).__code__.co_names:
        yield
        return

    @functools.wraps(stock)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_torch_function_mode_enabled():
            return torch.overrides.handle_torch_function(backward, (), tensors, *args, **kwargs)
        return stock(tensors, *args, **kwargs)

    torch.autograd.backward = backward
    try:
        yield
    finally:
        torch.autograd.backward = stock


def is_transforming() -> bool:
    """Whether a tracer or a `torch.func` transform is running, whose tensors must not be kept."""
    by_fx = torch.fx._symbolic_trace.is_fx_symbolic_tracing() or torch.compiler.is_compiling()
    return bool(by_fx or torch._C._is_tracing() or torch._C._are_functorch_transforms_active())


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Counters that grow with each in-place write. Writes through `.data` and by BatchNorm are not counted."""
    return list(map(_VERSION, tensors))


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Double backward uses zero tensors that have no memory."""
    return tensor._is_zerotensor()


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table of a module's buffers: reading it is far cheaper than `named_buffers`."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's parameters."""
    return module._parameters


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if `module` is such a wrapper."""
    original = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401 (TorchScript)
    if original is not None:
        _COMPILED.add(original)
    return original


def is_compiled(module: nn.Module) -> bool:
    """Whether it was compiled in place, or was found in a wrapper, to which nothing leads back from it."""
    in_place = hasattr(vars(module).get("_compiled_call_impl"), "_torchdynamo_orig_callable")
    return in_place or module in _COMPILED or compiled_original(module) is not None


def mark_as_stepped(optimizer: Any) -> None:
    """Tell its schedulers that it has made a step, which its state dict does not record."""
    optimizer._opt_called = True


def has_step_hooks(optimizer: Any) -> bool:
    """Whether other code runs with its step: a hook, or a replacement of `step` that is no scheduler's."""
    module: Any = sys.modules["torch.optim.optimizer"]
    step = vars(optimizer).get("step")
    is_schedulers = hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step
    if step is not None and not is_schedulers:
        return True
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


@contextlib.contextmanager
def inside_step_hooks(optimizer: Any, before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Step hooks that run closer to the step than any others."""
    with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after) as handle:
        optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
        yield


def expect_backward_from(ddp: Any, loss: Tensor, *, forward_ran: bool) -> None:
    """Make DDP take `loss` for its output, and make the collectives of its forward if that was left out."""
    if not forward_ran:
        ddp._pre_forward(None)
    ddp._post_forward(loss)


def forget_unfinished_pass(ddp: Any) -> None:
    """Stop DDP from awaiting the gradients of a pass that raised. It rebuilds its buckets, so all ranks must."""
    ddp.reducer._reset_state()


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, in the same memory and without `to_local`'s autograd node. Else the tensor."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)


def is_sharded_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it. Asked so, since importing FSDP takes a second."""
    return hasattr(type(module), "_get_fsdp_state")


def may_gather_weights() -> bool:
    """Whether FSDP can be at work in this process."""
    return "torch.distributed.fsdp" in sys.modules and torch.distributed.is_initialized()


def has_saved_tensor_hooks() -> bool:
    """Whether someone else decides what autograd keeps, or has forbidden that."""
    autograd: Any = torch._C._autograd
    return not autograd._saved_tensors_hooks_is_enabled() or bool(autograd._top_saved_tensors_default_hooks(False))


def can_discard_sharded_pass(unit: nn.Module) -> bool:
    return hasattr(unit, "reset_iter_state")


def _fsdp_params(unit: Any) -> list[Any]:
    return [each for group in unit._get_fsdp_state()._fsdp_param_groups for each in group.fsdp_params]


def sharded_weights(unit: nn.Module) -> list[Tensor]:
    """The weights that this unit gathers, as the optimizer knows them."""
    return [each.sharded_param for each in _fsdp_params(unit)]


def gathered_weights(unit: nn.Module) -> dict[Tensor, Tensor]:
    """The whole tensor that forward gets for each of them, once it has run. It has memory only while its unit runs."""
    return {p.sharded_param: p._unsharded_param for p in _fsdp_params(unit) if hasattr(p, "_unsharded_param")}


def gathers_distributed_weights(unit: nn.Module) -> bool:
    """Whether some were DTensors before `fully_shard`, as under tensor parallelism."""
    return any(each.is_dtensor for each in _fsdp_params(unit))


def gathering_casts(unit: nn.Module) -> dict[Tensor, torch.dtype]:
    """The dtype to which the unit's MixedPrecisionPolicy casts each of its weights, if it has one."""
    floats = (each for each in _fsdp_params(unit) if each.sharded_param.is_floating_point())
    return {each.sharded_param: dtype for each in floats if (dtype := each.mp_policy.param_dtype) is not None}


@contextlib.contextmanager
def without_boundary_casts(unit: Any) -> Iterator[None]:
    """Keeps the unit's MixedPrecisionPolicy from casting its inputs and outputs."""
    state = unit._get_fsdp_state()
    policy = state._mp_policy
    state._mp_policy = dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None)
    try:
        yield
    finally:
        state._mp_policy = policy


def discard_sharded_pass(unit: Any) -> None:
    """Drop the gathered weights and their gradients, which outlive both `zero_grad` and `reset_iter_state`."""
    if unit._get_fsdp_state()._is_root:
        unit.reset_iter_state()
    for each in _fsdp_params(unit):
        each.unsharded_accumulated_grad = None
    for whole in gathered_weights(unit).values():
        whole.grad = None


def place_in_pass(unit: Any) -> list[Any]:
    """How far the unit has come in the present pass. Ranks that agree on all units have begun the same collectives."""
    groups = unit._get_fsdp_state()._fsdp_param_groups
    return [(group._training_state.name, _is_gathered(group), len(group._post_forward_indices)) for group in groups]


def gathering_groups(units: Iterable[Any]) -> list[Any]:
    """The groups of weights that the units gather with one collective each. The outermost units must come first."""
    states = list({unit._get_fsdp_state(): None for unit in units})
    for state in states:
        state._lazy_init()  # A rank may have to join a gather before its own first forward.
    return [group for state in states for group in state._fsdp_param_groups]


@contextlib.contextmanager
def announcing_gathers(groups: list[Any], announce: Callable[[int], None]) -> Iterator[None]:
    """Calls `announce` with a group's position just before its collective, which then spans all its shards."""

    def unshard(at: int, group: Any, async_op: bool = False) -> None:
        if not _is_gathered(group):
            announce(at)
            group._to_sharded()
            type(group).unshard(group, async_op)

    for at, group in enumerate(groups):
        group.unshard = functools.partial(unshard, at, group)
    try:
        yield
    finally:
        for group in groups:
            del group.unshard


def join_gather(group: Any) -> None:
    """Make the group's collective for the sake of other ranks, and leave it gathered only if it was."""
    was_gathered = _is_gathered(group)
    group.wait_for_unshard()
    group._to_sharded()
    type(group).unshard(group)
    group.wait_for_unshard()
    if not was_gathered:
        group._to_sharded()


def _is_gathered(group: Any) -> bool:
    return bool(group.is_unsharded) or group._all_gather_result is not None


def inside_sharding() -> bool:
    """Whether the running op is one of FSDP's own, its casts of a unit's inputs and outputs included."""
    return _called_from(_FSDP)


def _called_from(files: str | tuple[str, ...]) -> bool:
    frame = sys._getframe().f_back if "torch.distributed.fsdp" in sys.modules else None
    while frame is not None and frame.f_code is not MODULE_CALL_CODE:
        if frame.f_code.co_filename.startswith(files):
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def calls_through(module: nn.Module, function: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """Calling `module` runs `function(call, args, kwargs)`, where `call` is the whole call with its hooks.

    It takes the place that `Module.compile` uses, which copies and pickles leave out.
    """
    compiled = vars(module).get("_compiled_call_impl")
    call = module_call(module)
    vars(module)["_compiled_call_impl"] = lambda *args, **kwargs: function(call, args, kwargs)
    try:
        yield
    finally:
        del vars(module)["_compiled_call_impl"]
        if compiled is not None:
            vars(module)["_compiled_call_impl"] = compiled


def route_module_calls(route: Callable[[nn.Module], Callable[..., Any] | None] | None) -> None:
    """Calling any module runs `route(module)` in its place, unless that is None. No module is changed. None ends it."""
    never_compile(_Routed.__get__, nor_its_callees=True)
    nn.Module._compiled_call_impl = route and _Routed(route)  # type: ignore[assignment]


class _Routed:
    """It is no property, since TorchScript compiles those."""

    def __init__(self, route: Callable[[nn.Module], Any]) -> None:
        self._route = route

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return None
        own = vars(module).get("_compiled_call_impl")
        return own if torch.compiler.is_dynamo_compiling() else self._route(module) or own

    def __set__(self, module: nn.Module, compiled: Any) -> None:
        vars(module)["_compiled_call_impl"] = compiled


def module_call(module: nn.Module) -> Callable[..., Any]:
    """What calling `module` runs if it is not routed."""
    return vars(module).get("_compiled_call_impl") or module._call_impl


def is_joining(ddp: Any) -> bool:
    """Whether DDP runs under `Join`, where a rank that is out of data only mimics DDP's own collectives."""
    return bool(ddp._join_config.enable)


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return DistributedDataParallel._active_ddp_module


def sparse_values(tensor: Tensor) -> Tensor:
    """A sparse tensor's stored values, coalesced or not, as a view."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def foreach_norm(tensors: list[Tensor], order: float = 2.0, dtype: torch.dtype | None = None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One call for each pair of dtypes: older CUDA kernels take every tensor of a list for the dtype of its first."""
    if len(set(map(_DTYPE, targets))) == 1 == len(set(map(_DTYPE, sources))):
        torch._foreach_copy_(targets, sources)
        return
    groups: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        group = groups.setdefault((target.dtype, source.dtype), ([], []))
        group[0].append(target)
        group[1].append(source)
    for group in groups.values():
        torch._foreach_copy_(*group)


foreach_mul_ = torch._foreach_mul_
foreach_lerp_ = torch._foreach_lerp_
