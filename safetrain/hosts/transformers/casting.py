"""Autocast in the places where the Trainer has it: around the model's forward, and in `accelerator.autocast()`."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import convert_to_fp32, extract_model_from_parallel
from torch import nn

from ...precision.promotion import LOSS_FUNCTION, PrecisionPlan
from ...state.functions import replacing
from ...wrapping import wrap
from . import private_api

# A model may go from one protected Trainer to the next, and keeps the stand-ins of both. Only the last one's act.
_OWNERS: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()  # noqa: TID251 (never garbage)


class Casting:
    """Stands in for accelerate's autocast, which knows no promotions, and no fp16 on a CPU.

    As with accelerate's, the model's outputs are fp32, and so is the loss code after it. `outside_steps` gives the
    precision plan for evaluation and generation.
    """

    def __init__(self, outside_steps: Callable[[], PrecisionPlan]) -> None:
        self._outside_steps = outside_steps
        self._token = object()
        self._precision_plan: PrecisionPlan | None = None
        self._is_running = False
        self._widens = False
        self._defers = False
        self._device_type = "cpu"
        self._dtype: torch.dtype | None = None

    def adopt(self, model: nn.Module, *, mixed: bool) -> None:
        """`mixed` says whether the Trainer would have put an autocast on the model."""
        self._widens = mixed
        if _OWNERS.get(model) is self._token:
            return
        _OWNERS[model] = self._token
        if private_api.has_accelerates_autocast(model):
            extract_model_from_parallel(model, keep_fp32_wrapper=False)
        if mixed or any(weight.element_size() < 4 for weight in model.parameters()):
            _stand_in(model, "forward", functools.partial(self._forward, model))
            if hasattr(model, "generate"):
                _stand_in(model, "generate", functools.partial(self._generate, model))

    def _forward(self, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_running and _OWNERS.get(model) is self._token:
            with self.running(), self.promoted_loss():
                return model.forward(*args, **kwargs)  # Looked up again: a promotion of the model replaces it.
        if not self._is_running or self._dtype is None:
            return forward(*args, **kwargs)
        with contextlib.nullcontext() if self._defers else torch.autocast(self._device_type, dtype=self._dtype):
            output = forward(*args, **kwargs)
        return convert_to_fp32(output) if self._widens else output

    def _generate(self, model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _OWNERS.get(model) is not self._token:
            return generate(*args, **kwargs)
        with self.running(), self.promoted_loss():
            return generate(*args, **kwargs)

    @contextlib.contextmanager
    def running(self, precision_plan: PrecisionPlan | None = None) -> Iterator[None]:
        """Spans any use of the model, with its promotions. Inside another such span it changes nothing."""
        if self._is_running:
            yield
            return
        precision_plan = precision_plan or self._outside_steps()
        if precision_plan is not self._precision_plan:
            self._precision_plan = precision_plan
            self._device_type = precision_plan.device.type
            self._dtype = _dtype_of(precision_plan)
        self._is_running = True
        try:
            with precision_plan.installed():
                yield
        finally:
            self._is_running = False

    def deferring(self) -> contextlib.AbstractContextManager[None]:
        """Spans a call of the model whose precision the session sets, since it may run it again in another."""
        return replacing(self, "_defers", True)

    def promoted_loss(self) -> contextlib.AbstractContextManager[None]:
        """Spans the loss code, inside `running`. It is outside autocast anyway, but half weights need widening."""
        precision_plan = self._precision_plan
        if precision_plan is not None and any(
            promotion.path == LOSS_FUNCTION for promotion in precision_plan.promotions
        ):
            return precision_plan.forward()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def autocast(self, _: Any, autocast_handler: Any = None) -> Iterator[None]:
        """In place of `accelerator.autocast`."""
        with self.running(), contextlib.ExitStack() as stack:
            if self._dtype is not None:
                enabled = autocast_handler is None or autocast_handler.enabled
                stack.enter_context(torch.autocast(self._device_type, dtype=self._dtype, enabled=enabled))
            yield


def _stand_in(model: nn.Module, name: str, around: Callable[..., Any]) -> None:
    """Send the model's calls of a method to `around(method, ...)`, but not those of a copy, which has no promotions."""
    method = getattr(model, name)
    if getattr(method, "__self__", None) is not model:
        wrap(model, name, around)
        return
    function = method.__func__

    @functools.wraps(function)
    def stand_in(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs) if module is model else function(module, *args, **kwargs)

    setattr(model, name, types.MethodType(stand_in, model))


def _dtype_of(precision_plan: PrecisionPlan) -> torch.dtype | None:
    """What the model as a whole is cast to. If it is promoted, the promotion casts what it spares."""
    device_type = precision_plan.device.type
    if any(promotion.path in ("", LOSS_FUNCTION) for promotion in precision_plan.promotions):
        return None
    with precision_plan.forward():
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
