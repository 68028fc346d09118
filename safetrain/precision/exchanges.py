"""The same math by another kernel: what a run has exchanged, and how a pass is run with that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..state.functions import autograd_functions, full_name, replacing
from ..state.observer import uncompiled
from .parts import PartContexts
from .promotion import LOSS_FUNCTION, PrecisionPlan, Promotion
from .quantised import float8_layers, is_float8, without_float8

FUSED_ATTENTION: dict[str, Callable[[], bool]] = {
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
}
"""Each fused backend of `scaled_dot_product_attention`, with whether it is enabled."""
COMPILER = "compiler"
CAST_CACHE = "autocast's cache"
FLOAT8 = "float8"
BACKWARD = "backward"


@dataclass(frozen=True, order=True)
class Exchange:
    """One kernel that one part does without."""

    kernel: str
    """One of `FUSED_ATTENTION`, or `COMPILER`, `CAST_CACHE`, `FLOAT8` or `BACKWARD`."""
    part: str = LOSS_FUNCTION
    """A module's path. For `BACKWARD`, the full name of a custom autograd function."""


def attention_backends(without: Iterable[str]) -> list[str]:
    """Those that are enabled now, less `without`. The math backend takes whatever the others cannot."""
    return [*(name for name, is_enabled in FUSED_ATTENTION.items() if name not in without and is_enabled()), "MATH"]


def stored(exchanges: Iterable[Exchange]) -> list[dict[str, str]]:
    return [{"kernel": each.kernel, "part": each.part} for each in sorted(exchanges)]


def from_stored(records: Iterable[Mapping[str, str]]) -> frozenset[Exchange]:
    return frozenset(Exchange(each["kernel"], each["part"]) for each in records)


class KernelExchanges:
    """The kernels that a run does without. The user's modules and torch's settings change only during a pass."""

    def __init__(self, made: Iterable[Exchange] = ()) -> None:
        self.made = frozenset(made)
        self.functions: dict[str, Any] = {}
        """Custom autograd functions by their full names."""
        self._attention = PartContexts(sdpa_kernel)

    @contextlib.contextmanager
    def trying(self, added: Iterable[Exchange]) -> Iterator[None]:
        before = self.made
        self.made = before.union(added)
        try:
            yield
        finally:
            self.made = before

    @contextlib.contextmanager
    def installed(self, paths: dict[str, nn.Module]) -> Iterator[None]:
        """Spans forward and backward, since activation checkpointing runs forward again."""
        faulty_backends: dict[str, list[str]] = {}
        with contextlib.ExitStack() as stack:
            for each in sorted(self.made):
                if each.kernel in FUSED_ATTENTION:
                    faulty_backends.setdefault(each.part, []).append(each.kernel)
                elif each.kernel == COMPILER:
                    stack.enter_context(uncompiled())
                elif each.kernel == CAST_CACHE:  # An autocast block takes this setting over.
                    stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                    torch.set_autocast_cache_enabled(False)
                elif each.kernel == FLOAT8:
                    stack.enter_context(_in_its_own_dtype(paths.get(each.part)))
                elif (kind := self._function(each.part)) is not None:
                    stack.enter_context(replacing(kind, "backward", _times_its_gradient(kind.backward)))
            everywhere = faulty_backends.get(LOSS_FUNCTION, [])
            backends = {
                path: [getattr(SDPBackend, name) for name in attention_backends(without=[*faulty, *everywhere])]
                for path, faulty in faulty_backends.items()
            }
            stack.enter_context(self._attention.installed(paths, backends))
            yield

    def _function(self, name: str) -> Any:
        if name not in self.functions:
            self.functions = {full_name(kind): kind for kind in autograd_functions()} | self.functions
        return self.functions.get(name)


class ExchangedPlan(PrecisionPlan):
    """A precision plan that brings its exchanges along, for code that runs outside any step."""

    def __init__(self, plan: PrecisionPlan, exchanges: KernelExchanges) -> None:
        super().__init__(plan.dtype, plan.device, plan.paths, plan.promotions)
        self.exchanges = exchanges

    @property
    def has_cures(self) -> bool:
        return super().has_cures or bool(self.exchanges.made)

    def promoting(self, *added: Promotion) -> PrecisionPlan:
        return ExchangedPlan(super().promoting(*added), KernelExchanges(self.exchanges.made))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with super().installed(), self.exchanges.installed(self.paths):
            yield


def with_exchanges(plan: PrecisionPlan, exchanges: frozenset[Exchange]) -> PrecisionPlan:
    return ExchangedPlan(plan, KernelExchanges(exchanges)) if exchanges else plan


def runs_float8(plan: PrecisionPlan, exchanges: frozenset[Exchange]) -> bool:
    """Whether some layer still computes in float8."""
    return any(
        not plan.is_promoted(path) and Exchange(FLOAT8, path) not in exchanges for path in float8_layers(plan.paths)
    )


def _in_its_own_dtype(layer: nn.Module | None) -> contextlib.AbstractContextManager[None]:
    # A layer with a forward of its own is promoted, and so out of float8 already.
    if layer is None or not is_float8(layer) or "forward" in vars(layer):
        return contextlib.nullcontext()
    return replacing(layer, "forward", without_float8(layer))


@functools.cache
def _times_its_gradient(backward: Callable[..., Any]) -> Callable[..., Any]:
    """The chain rule, for the backward of a function whose first output is one number."""

    def mended(ctx: Any, gradient: Tensor, *others: Any) -> Any:
        results = backward(ctx, torch.ones_like(gradient), *others)
        factor = gradient.reshape(())
        if isinstance(results, Tensor):
            return results * factor
        return tuple(each * factor if isinstance(each, Tensor) else each for each in results)

    return mended
