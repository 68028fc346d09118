"""One adapter for each family of optimizers: all that safetrain knows about what is inside them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import torch_private
from .errors import ConfigurationError
from .optim import GuardedAdam
from .optim.adam import probe_state, step_checked

Context = Callable[[], contextlib.AbstractContextManager[None]]

# What torchao, optimi, torchdistx and others call the options that keep small updates from rounding away.
_KEEPS_SMALL_UPDATES = re.compile("stochastic_round|kahan|compensated")

# Exact classes, since a subclass may add a global norm or a counter. No element's update depends on another's.
_ELEMENTWISE = {
    torch.optim.Adadelta,
    torch.optim.Adagrad,
    torch.optim.Adam,
    torch.optim.Adamax,
    torch.optim.AdamW,
    torch.optim.ASGD,
    torch.optim.NAdam,
    torch.optim.RAdam,
    torch.optim.RMSprop,
    torch.optim.Rprop,
    torch.optim.SGD,
}
# By package and class name. No tensor's update depends on another's.
_TENSORWISE = {
    ("torch", "Adafactor"),
    ("torch", "Muon"),
    ("transformers", "Adafactor"),
    *(("torchao", f"{name}{bits}") for name in ("Adam", "AdamW") for bits in ("8bit", "4bit", "Fp8")),
}
# Wrappers that leave the arithmetic to the optimizer inside.
_PASSING_THROUGH = {"AcceleratedOptimizer", "LightningOptimizer"}


class Adapter:
    """Any optimizer that follows `torch.optim`'s interface. Subclasses know more about theirs.

    `optimizer` is the user's own. `core` is the one inside any wrappers, which holds the state.
    """

    is_partitioned = False
    """Whether each rank holds the state of different weights."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.holders = _nested(optimizer)
        """Each optimizer that refers to the weights, outermost first."""
        self.core = self.holders[-1]

    @functools.cached_property
    def is_separable(self) -> bool:
        """Whether its step is known to give the same result if it is made for a few tensors at a time."""
        kind = type(self.core)
        known = kind in _ELEMENTWISE or (kind.__module__.partition(".")[0], kind.__name__) in _TENSORWISE
        return known and len(self.computing) == 1

    @functools.cached_property
    def compiles(self) -> bool:
        """Whether its step may run compiled code, whose bits would change if it were watched."""
        classes = [
            kind for each in self.holders for kind in type(each).__mro__ if not kind.__module__.startswith("torch.")
        ]
        tables = [*map(vars, self.holders), *map(vars, classes)]
        return any(torch_private.uses_the_compiler(value) for table in tables for value in table.values())

    @property
    def computing(self) -> list[Any]:
        """The `holders`, less the wrappers that only pass calls on."""
        return [holder for holder in self.holders if holder is self.core or not _is_a(holder, _PASSING_THROUGH)]

    @property
    def is_elementwise(self) -> bool:
        """Whether that holds for parts of a tensor too."""
        return self.is_separable and type(self.core) in _ELEMENTWISE

    @property
    def weights(self) -> list[Tensor]:
        return weights_of([self.optimizer])

    @property
    def own_weights(self) -> list[Tensor]:
        """Those that this rank updates."""
        return self.weights

    @property
    def compensated_weights(self) -> set[Tensor]:
        """Those for which updates too small for bf16 add up without our help."""
        groups = filter(self._keeps_small_updates, self.optimizer.param_groups)
        return {weight for group in groups for weight in group["params"]}

    def _keeps_small_updates(self, group: Mapping[str, Any]) -> bool:
        options = (pair for each in (group, *map(vars, self.holders)) for pair in each.items())
        is_asked = any(value is True and _KEEPS_SMALL_UPDATES.search(name) for name, value in options)
        return is_asked or isinstance(self.core, GuardedAdam)

    @property
    def divides_by_eps(self) -> bool:
        """Whether it would make NaN of fp16 weights."""
        return "eps" in self.core.defaults

    @property
    def unscales_in_kernel(self) -> bool:
        """Whether `step` takes a divisor, which saves a pass over the gradients."""
        return False

    def require_ready(self) -> None:
        """Refuse a step that the optimizer would drop or reject, while nothing has changed yet."""
        if self.optimizer.param_groups[0].get("train_mode") is False:
            raise ConfigurationError("This schedule-free optimizer is in eval mode. Call optimizer.train() first.")
        gate = vars(self.optimizer).get("gradient_state")
        if gate is not None and not gate.sync_gradients:
            raise ConfigurationError(
                "The Accelerator is accumulating gradients, so its optimizer would drop this step. Leave out "
                "accelerator.accumulate, and give all micro-batches to one call: guard.step(loss_fn, *micro_batches)."
            )

    def step(self, divisor: Tensor | None = None) -> None:
        self.optimizer.step()

    def around_the_update(self, context: Context) -> contextlib.AbstractContextManager[None]:
        """Spans `step`, and enters `context` for the part of it that computes the new weights."""
        return context()

    def state_flag(self) -> Tensor | None:
        """A scalar on the device that is not 0 if the state is damaged, if that is cheap to know."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """As the optimizer's own, with the state of `own_weights`."""
        return dict(self.optimizer.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


class TorchAdam(Adapter):
    """torch's own Adam and AdamW, in no wrapper."""

    @property
    def unscales_in_kernel(self) -> bool:
        return all(group["fused"] for group in self.optimizer.param_groups)

    def step(self, divisor: Tensor | None = None) -> None:
        if divisor is None:
            self.optimizer.step()
            return
        self.optimizer.grad_scale = divisor  # As a GradScaler hands it over.
        try:
            self.optimizer.step()
        finally:
            del self.optimizer.grad_scale


class Guarded(Adapter):
    """GuardedAdam, which keeps masters of its own and can leave out the checks that the step has made already."""

    @property
    def divides_by_eps(self) -> bool:
        return False

    def step(self, divisor: Tensor | None = None) -> None:
        return step_checked(self.core) if self.core is self.optimizer else super().step()

    def state_flag(self) -> Tensor | None:
        return probe_state(self.core)


class Zero(Adapter):
    """ZeroRedundancyOptimizer: each rank updates some weights with an optimizer of its own, and sends them round."""

    is_partitioned = True

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.holders = self.holders[next(at for at, each in enumerate(self.holders) if _is_zero(each)) + 1 :]

    @property
    def own_weights(self) -> list[Tensor]:
        return weights_of([self.core])

    @contextlib.contextmanager
    def around_the_update(self, context: Context) -> Iterator[None]:
        with (
            contextlib.ExitStack() as entered,
            self.core.register_step_pre_hook(lambda *_: entered.enter_context(context())),
            self.core.register_step_post_hook(lambda *_: entered.close()),
        ):
            yield

    def state_dict(self) -> dict[str, Any]:
        # Numbered as in a plain optimizer, so that the ranks' parts merge, and load on any number of ranks.
        number = {weight: at for at, weight in enumerate(self.weights)}
        groups = [group | {"params": [number[w] for w in group["params"]]} for group in self.optimizer.param_groups]
        return {"state": {number[weight]: state for weight, state in self.core.state.items()}, "param_groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = {weight: state["state"].get(at) for at, weight in enumerate(self.weights)}
        own = {at: saved[weight] for at, weight in enumerate(self.own_weights) if saved[weight]}
        settings = [{key: value for key, value in group.items() if key != "params"} for group in state["param_groups"]]
        groups = zip(self.core.state_dict()["param_groups"], settings, strict=True)
        self.core.load_state_dict({"state": own, "param_groups": [group | new for group, new in groups]})
        for group, new in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(new)


def adapt(optimizers: Sequence[Any]) -> list[Adapter]:
    """The adapter of each optimizer. Those whose step cannot be guarded are refused."""
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise ConfigurationError("Pass a torch.optim optimizer, or a list of them, after the model.")
    adapters = [_adapter_of(optimizer) for optimizer in optimizers]
    weights = weights_of(optimizers)
    if len(set(map(id, weights))) < len(weights):
        raise ConfigurationError("A parameter is listed twice, and would be updated twice. Give each one optimizer.")
    if not any(weight.requires_grad for weight in weights):
        raise ConfigurationError("No parameter of the optimizer requires a gradient. Unfreeze some of them.")
    return adapters


def weights_of(optimizers: Iterable[Any]) -> list[Tensor]:
    """Every step asks for them, so this runs no Python for each weight."""
    weights: list[Tensor] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            weights += group["params"]
    return weights


def groups_by_weight(optimizers: Iterable[Any]) -> dict[Tensor, dict[str, Any]]:
    return {weight: group for each in optimizers for group in each.param_groups for weight in group["params"]}


def _adapter_of(optimizer: Optimizer) -> Adapter:
    nested = _nested(optimizer)
    for each in nested:
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise ConfigurationError(
                f"{type(each).__name__} needs a closure and changes the weights between its calls, so its step "
                "cannot be checked beforehand. Use an optimizer such as AdamW or SGD."
            )
    if getattr(optimizer, "scaler", None) is not None:
        raise ConfigurationError(
            "This optimizer was prepared by accelerate with its own loss scaler. Use mixed_precision='no' there."
        )
    if _is_zero(nested[-1]):
        raise ConfigurationError(
            "ZeroRedundancyOptimizer with overlap_with_ddp=True steps inside backward, before the gradients can be "
            "checked. Use overlap_with_ddp=False."
        )
    if any(map(_is_zero, nested)):
        return Zero(optimizer)
    if isinstance(nested[-1], GuardedAdam):
        return Guarded(optimizer)
    return (TorchAdam if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) else Adapter)(optimizer)


def _nested(optimizer: Any) -> list[Any]:
    """An optimizer, the one that it wraps, and so on: accelerate's, Lightning's, ZeRO, Lookahead and their like."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer) and value is not optimizer]
    return [optimizer, *_nested(inner[0])] if len(set(map(id, inner))) == 1 else [optimizer]


def _is_zero(optimizer: Any) -> bool:
    return _is_a(optimizer, {"ZeroRedundancyOptimizer"})


def _is_a(optimizer: Any, class_names: set[str]) -> bool:
    # By name, since importing them is slow and needs packages that may be missing.
    return any(base.__name__ in class_names for base in type(optimizer).__mro__)
