"""Walks the autograd graph."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

# The second derivatives of piecewise linear ops. They hand the op's input, their second, a tensor of zeros.
_FLAT = re.compile(
    r"(Threshold|LeakyRelu|Hardtanh|(Adaptive)?(Avg|Max)Pool\dD(WithIndices)?|(Reflection|Replication)Pad\dD)"
    r"BackwardBackward0"
)


def graph_nodes(loss: Tensor | Any) -> list[Any]:
    """Every autograd node behind a tensor, or behind another node."""
    start = loss.grad_fn if isinstance(loss, Tensor) else loss
    nodes = [] if start is None else [start]
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def track_real_gradients(nodes: list[Any]) -> list[bool]:
    """For each of `graph_nodes`, whether it is sent more than zeros that are zeros in any precision.

    An entry is settled by the time backward reaches its node.
    """
    is_flat = [_FLAT.fullmatch(node.name()) is not None for node in nodes]
    if not any(is_flat):
        return [True] * len(nodes)
    is_real = [at == 0 for at in range(len(nodes))]
    position = {node: at for at, node in enumerate(nodes)}
    for at, node in enumerate(nodes):
        # Positions, since a hook that held nodes would keep the graph alive.
        if targets := [position.get(following) for following, _ in node.next_functions]:
            node.register_hook(functools.partial(_pass_on, is_real, at, targets[:1] if is_flat[at] else targets))
    return is_real


def _pass_on(is_real: list[bool], at: int, targets: list[int | None], sent: Sequence[Tensor | None], _: Any) -> None:
    for target, gradient in zip(targets, sent, strict=False):
        if is_real[at] and target is not None and gradient is not None:
            is_real[target] = True
