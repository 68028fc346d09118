"""Running chosen parts of a step in fp32, without changing the user's modules for longer than the step."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import torch_private
from ..errors import CheckpointError
from ..state import nests
from ..state.functions import replacing
from ..state.modules import weight_dtypes
from ..state.tensors import HALF
from . import half_only, tf32
from .autocasting import NAMES, NOTHING, casting, kernels
from .quantised import is_float8, packs_into_half, unpacking_into_fp32, without_float8
from .rewidening import widened_again_in_backward

LOSS_FUNCTION = "<loss function>"
_traced_models: set[str] = set()
"""The models of which torch.compile has traced a part in fp32, as it does inside a compiled loss function."""


@dataclass(frozen=True)
class Promotion:
    """The module at `path`, or the loss function, runs in fp32. The modules in `spared`, which it calls, do not."""

    path: str
    spared: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "<everything>" if self == EVERYTHING else self.path or "<model>"

    def covers(self, other: Promotion) -> bool:
        """Whether `other` adds nothing to this one."""
        if other.path == self.path:
            return set(self.spared) <= set(other.spared)
        if self.spared or other.path == LOSS_FUNCTION:
            return False
        in_first_model = self.path == "" and not other.path.startswith("<")
        return self.path == LOSS_FUNCTION or in_first_model or other.path.startswith(f"{self.path}.")


EVERYTHING = Promotion(LOSS_FUNCTION)


@dataclass(frozen=True)
class _PromotionSetup:
    """What all promoted parts of one plan share."""

    device: torch.device
    half: torch.dtype | None
    """For a kernel that refuses fp32."""
    spares: bool
    """Whether any module is spared. An autocast inside a promoted part may then be that module's, and is left on."""
    model_key: str


class PrecisionPlan:
    """The dtype of each part of a step: a precision, and the parts promoted out of it."""

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        paths: dict[str, nn.Module],
        promotions: Sequence[Promotion] = (),
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.paths = paths
        self.promotions = tuple(promotions)
        self._weight_dtypes = weight_dtypes(paths)
        used = {dtype}.union(*self._weight_dtypes.values())
        self.half_dtypes = [half for half in HALF if half in used]
        self.uses_fp16 = torch.float16 in self.half_dtypes
        self.device_type = device.type
        # Half weights cannot take a promoted part's fp32 output without autocast.
        needs_casts = promotions and dtype == torch.float32 and self.half_dtypes
        self._cast_dtype = self.half_dtypes[0] if needs_casts else dtype
        self._setup = _PromotionSetup(
            device,
            half=dtype if dtype in HALF else next(iter(self.half_dtypes), None),
            spares=any(promotion.spared for promotion in promotions),
            model_key=str(id(paths.get(""))),
        )
        self._is_compiled = bool(promotions) and any(map(torch_private.is_compiled, paths.values()))
        # Built once, so that a compiled model sees the same functions on every step.
        self._forwards = self._replacement_forwards()
        promoted = [paths[path] for path in paths if promotions and self.is_promoted(path)]
        self._promoted_units = list(filter(torch_private.is_sharded_unit, promoted))
        self._loss_in_fp32 = any(promotion.path == LOSS_FUNCTION for promotion in promotions)

    @property
    def name(self) -> str:
        return NAMES[self.dtype]

    @property
    def can_promote(self) -> bool:
        return bool(self.half_dtypes) and EVERYTHING not in self.promotions

    @property
    def has_cures(self) -> bool:
        return bool(self.promotions)

    def promoting(self, *added: Promotion) -> PrecisionPlan:
        promotions = list(self.promotions)
        for new in added:
            if not any(old.covers(new) for old in promotions):
                promotions = [old for old in promotions if not new.covers(old)] + [new]
        return PrecisionPlan(self.dtype, self.device, self.paths, promotions)

    def installed(self) -> contextlib.AbstractContextManager[None]:
        """Spans forward and backward, since activation checkpointing runs forward again."""
        return self._with_promotions() if self.promotions else kernels(self.device, half=bool(self.half_dtypes))

    @contextlib.contextmanager
    def _with_promotions(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, forward in self._forwards.items():
                stack.enter_context(replacing(module, "forward", forward))
            stack.enter_context(kernels(self.device, half=bool(self.half_dtypes)))
            stack.enter_context(torch_private.compiling_backward_without_autocast())
            # A compiled graph cannot switch TF32 off for some of its ops.
            is_compiled = self._is_compiled or self._setup.model_key in _traced_models
            stack.enter_context(tf32.around_pass(off_throughout=is_compiled or EVERYTHING in self.promotions))
            if self._setup.half is not None:
                stack.enter_context(half_only.installed(self._setup.half, self.device))
            for unit in self._promoted_units:
                stack.enter_context(torch_private.without_boundary_casts(unit))
            yield

    def forward(self) -> contextlib.AbstractContextManager[Any]:
        """Spans one call of the loss function, inside `installed`."""
        if self._loss_in_fp32:
            return self._in_fp32()
        if self._cast_dtype != torch.float32 or torch.is_autocast_enabled(self.device_type):
            return casting(self._cast_dtype, self.device)
        return NOTHING

    @contextlib.contextmanager
    def _in_fp32(self) -> Iterator[None]:
        with tf32.turned_off(), casting(torch.float32, self.device), _Widen(self._setup, tf32.NewNodes()):
            yield

    def learns_from(self, error: BaseException | None) -> bool:
        """Whether a pass that raised is worth running again, since a kernel may have refused fp32."""
        return bool(self.promotions and self._setup.half) and half_only.learn_from(error, self.paths.values())

    def is_promoted(self, path: str) -> bool:
        """Whether the code of the module at `path` runs in fp32."""
        return any(each.path == path or each.covers(Promotion(path)) for each in self.promotions)

    def _has_narrow_weights(self, path: str) -> bool:
        """Whether the module's forward may get weights that are not in fp32."""
        module = self.paths[path]
        has_half = not self._weight_dtypes[path].isdisjoint(HALF)
        return has_half or torch_private.is_sharded_unit(module) or is_float8(module) or packs_into_half(module)

    def _replacement_forwards(self) -> dict[nn.Module, _Forward]:
        promoted = [promotion.path for promotion in self.promotions if promotion.path != LOSS_FUNCTION]
        spared = [path for promotion in self.promotions for path in promotion.spared]
        if missing := [path for path in promoted + spared if path not in self.paths]:
            raise CheckpointError(f"The saved state names the module {missing[0]!r}. Load it into the same model.")
        # Activation checkpointing may run a layer again outside the part that was promoted, so half weights are
        # widened by their own layer.
        promoted += [path for path in self.paths if self.is_promoted(path) and self._has_narrow_weights(path)]
        dtypes = dict.fromkeys(spared, self._cast_dtype) | dict.fromkeys(promoted, torch.float32)
        return {self.paths[path]: _Forward(self.paths[path], dtype, self._setup) for path, dtype in dtypes.items()}


class _Forward:
    """Stands in for the `forward` of a promoted module, or of one that a promoted module spares."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, setup: _PromotionSetup) -> None:
        self._module = module
        self._dtype = dtype
        self._setup = setup
        self._own: Any = vars(module).get("forward")
        self._own = self._own._own if isinstance(self._own, _Forward) else self._own
        self._forward = self._own or types.MethodType(type(module).forward, module)
        if dtype == torch.float32 and self._own is None and is_float8(module):
            self._forward = without_float8(module)
        if dtype == torch.float32 and packs_into_half(module):
            self._forward = torch.compiler.disable(functools.partial(unpacking_into_fp32, module, self._forward))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _note_traced(self._setup.model_key)
            return self._call(args, kwargs, None)
        nodes = tf32.NewNodes()
        setting = tf32.turned_off() if self._dtype == torch.float32 else tf32.users_setting()
        with setting, half_only.widening_suspended(False):
            output = self._call(args, kwargs, nodes)
            nodes.follow_forward(output)
        return output

    def _call(self, args: Any, kwargs: Any, nodes: tf32.NewNodes | None) -> Any:
        if self._dtype != torch.float32:
            with casting(self._dtype, self._setup.device):
                output = self._forward(*args, **kwargs)
            return nests.map_tensors(_widened, output)
        args, kwargs = nests.map_tensors(_widened, (args, kwargs))
        with casting(torch.float32, self._setup.device), _Widen(self._setup, nodes):
            return self._forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that is copied or pickled in mid-step gets its own plain forward.
        return functools.partial, (self._own,) if self._own else (type(self._module).forward, self._module)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_traced(model_key: str) -> None:
    _traced_models.add(model_key)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def _widened_argument(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF else value
    return nests.map_tensors(_widened, value)


_BY_IDENTITY = frozenset(
    {"__get__", "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__hash__"}
    | {"grad", "backward", "register_hook", "retain_grad", "view", "size", "dim", "data_ptr", "untyped_storage"}
    | {"register_post_accumulate_grad_hook"}
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _treatment(func: Any) -> str:
    """A widened copy will not do for a function that writes in place, or is about one very tensor."""
    name = getattr(func, "__name__", "")
    if name in _BY_IDENTITY or (name.endswith("_") and not name.endswith("__")):
        return "leave"
    return name if name in ("half", "bfloat16", "batch_norm") else "widen"


class _Widen(TorchFunctionMode):
    """Keeps half weights, explicit casts and the user's own autocast from dragging a promoted part back to 16 bits."""

    def __init__(self, setup: _PromotionSetup, nodes: tf32.NewNodes | None) -> None:
        super().__init__()
        self._setup = setup
        self._nodes = nodes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        treatment = _treatment(func)
        if treatment == "leave" or "out" in kwargs or kwargs.get("inplace") or half_only.is_widening_suspended():
            return func(*args, **kwargs)
        if not torch.compiler.is_compiling() and torch_private.inside_sharding():
            return func(*args, **kwargs)
        setup = self._setup
        if torch.is_autocast_enabled(setup.device.type):
            if setup.spares:
                return func(*args, **kwargs)
            with casting(torch.float32, setup.device):
                return self.__torch_function__(func, types, args, kwargs)
        if treatment in ("half", "bfloat16"):
            return args[0].float()
        wide = [_widened_argument(value) for value in args]
        with widened_again_in_backward(args, wide):
            options = {key: _widened_argument(value) for key, value in kwargs.items()}
            result = half_only.call_op(func, wide, options, setup.half, setup.device)
        if treatment == "batch_norm":  # It updates its statistics, and was given copies.
            for statistic, updated in zip(args[1:], wide[1:], strict=True):
                if isinstance(statistic, Tensor) and statistic is not updated:
                    statistic.data.copy_(updated)
        if not torch.compiler.is_compiling() and self._nodes is not None:
            self._nodes.follow_forward(result)  # Op by op, since not every result is among the part's outputs.
        return result
