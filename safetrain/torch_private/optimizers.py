"""An optimizer's step hooks, and what its schedulers know of it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch

from .probes import Feature


def _read_hook_tables() -> None:
    optimizer = torch.optim.Optimizer([torch.zeros(0, device="cpu")], {})
    attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks.move_to_end")(optimizer)


STEP_HOOKS = Feature(
    "Finding an optimizer's step hooks",
    "torch.optim.optimizer:_global_optimizer_pre_hooks torch.optim.optimizer:_global_optimizer_post_hooks",
    loss="Master weights take more memory, and your own post-step hooks run before the weights are updated from them.",
    trial=_read_hook_tables,
)


SCALE_ON_DEVICE = Feature(
    "Reading a GradScaler's scale with the gradients",
    "torch.amp:GradScaler._get_scale_async",
    loss="Each backward of a script waits for the device once more.",
)


def scale_on_device(scaler: Any) -> torch.Tensor:
    """The scale of a GradScaler that has scaled a loss, without a read from the device."""
    scale: torch.Tensor = scaler._get_scale_async() if SCALE_ON_DEVICE.works else torch.tensor(scaler.get_scale())
    return scale


def mark_as_stepped(optimizer: Any) -> None:
    """Tell its schedulers that it has made a step, which its state dict does not record."""
    optimizer._opt_called = True


def has_step_hooks(optimizer: Any) -> bool:
    """Whether other code runs with its step: a hook, or a replacement of `step` that is no scheduler's."""
    if not STEP_HOOKS.works:
        return True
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
        if STEP_HOOKS.works:
            optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
        yield
