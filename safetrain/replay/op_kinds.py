"""What a torch function that a script calls means for its recording, judged by its name."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_RANDOM = re.compile(
    "rand|dropout|normal_?$|bernoulli|multinomial|gumbel|uniform|poisson$|rrelu|attention|sample_|_gamma|exponential|"
    "binomial|cauchy|geometric"
)
_IN_PLACE = re.compile(r"__i(add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor|matmul)__|__setitem__|.*[^_]_")
_VIEWS_BY_ATTRIBUTE = ("T", "mT", "H", "mH", "data", "real", "imag")
_PLAIN_TENSORS = (Tensor, nn.Parameter)
_NO_RESULT = ("backward", "__set__", "item", "size", "dim", "__format__", "__repr__")


@dataclass(frozen=True, slots=True)
class OpKind:
    is_recorded: bool
    """False if it makes no tensor that a loss could use."""
    writes: bool
    """Whether it changes its first argument."""
    is_alias: bool
    """Whether it gives a tensor through which that argument can be written unseen."""
    is_random: bool
    is_opaque: bool
    """Whether it does something to its arguments that a replay would not do."""


@functools.lru_cache(maxsize=4096)
def kind_of(function: Any) -> OpKind:
    name = getattr(function, "__name__", "")
    module = getattr(function, "__module__", None) or ""
    read = function.__self__.__name__ if name == "__get__" else None
    has_no_result = name in _NO_RESULT or name.startswith("_foreach")
    return OpKind(
        is_recorded=read in _VIEWS_BY_ATTRIBUTE if read else not has_no_result,
        writes=function.__self__.__name__ == "data" if name == "__set__" else bool(_IN_PLACE.fullmatch(name)),
        is_alias=name == "detach" or read == "data",
        is_random=bool(_RANDOM.search(name)),
        is_opaque=name == "register_hook" or module.startswith("torch.distributed."),
    )


class WeightWrites:
    """Clears autocast's cache when a script writes to a weight, since it would go on serving the old values.

    It clears no sooner: a weight that is cast twice has its gradients summed in another order.
    """

    def __init__(self) -> None:
        self._aliased: set[int | None] = set()

    def before_op(self, kind: OpKind, target: Any) -> None:
        """For an op that writes to `target`, or gives an alias of it."""
        tensors = [each for each in (target if type(target) is list else [target]) if type(each) in _PLAIN_TENSORS]
        if kind.is_alias:
            self._aliased.update(_storage(each) for each in tensors if type(each) is nn.Parameter)
        elif any(map(self._is_a_weight, tensors)):
            torch.clear_autocast_cache()

    def forget(self) -> None:
        self._aliased.clear()

    def _is_a_weight(self, tensor: Tensor) -> bool:
        return type(tensor) is nn.Parameter or (bool(self._aliased) and _storage(tensor) in self._aliased)


def _storage(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else None
