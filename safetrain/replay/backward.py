"""Backward that leaves gradients in the step's own weights and nowhere else."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import filterfalse
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy

from ..parallel.strategies import Strategy
from ..state.graph import graph_nodes

# These functions run no backward pass of their own.
_TRANSPARENT = ("CompiledFunction", "_Tie", "_DDPSink", "RegisterPostBackwardFunction")


class StartOver(Exception):
    """Backward failed for a reason that is now known, and the pass will work if it is run again."""


class Backward:
    """Differentiates a loss in the way that its graph allows.

    Usually that is `backward(inputs=weights)`, which also spares the work for other networks' gradients. It fails where
    a function runs a backward pass of its own, as reentrant checkpointing does, and on sharded weights. There the whole
    graph is differentiated, and the gradients of the `others` are put back.
    """

    def __init__(self, weights: Sequence[Tensor], others: Sequence[nn.Module], strategy: Strategy) -> None:
        self.weights = weights
        self._had_lazy = any(map(is_lazy, weights))
        self._others = others
        self._strategy = strategy
        self._can_start_over = strategy.ranks.size == 1 and strategy.differentiates_in_part
        self.reaches_other_weights = False
        """Whether the loss depends on trainable weights that are not ours, as a GAN's does."""
        self._reentrant = False
        self._reaches_other_leaves = False
        self._surveyed: set[Any] = set()

    def survey_again(self) -> None:
        self._surveyed.clear()

    def run(self, source: Any, loss: Tensor) -> None:
        """`source` identifies the loss function, whose graph is surveyed once."""
        if source not in self._surveyed or (self._reaches_other_leaves and not self._can_start_over):
            self._surveyed.add(source)
            self._survey(loss)
        if self._reentrant or (self._reaches_other_leaves and not self._strategy.differentiates_in_part):
            self._whole_graph(loss)
        elif not (self._can_start_over or self._reaches_other_leaves):
            loss.backward()  # Other ranks cannot be called back, so this must work whatever the graph has become.
        else:
            try:
                loss.backward(inputs=list(filterfalse(is_lazy, self.weights)) if self._had_lazy else self.weights)
            except RuntimeError as error:
                self._survey(loss)
                if self._reentrant and self._can_start_over:
                    raise StartOver from error
                raise

    def _whole_graph(self, loss: Tensor) -> None:
        ours = set(map(id, (*self.weights, *self._strategy.leaves(self.weights))))
        leaves = [*_leaves(graph_nodes(loss)), *self._strategy.other_weights()]
        kept = {leaf: leaf.grad for leaf in leaves if id(leaf) not in ours}
        for leaf in kept:
            leaf.grad = None
        try:
            loss.backward()
        finally:
            for leaf, gradient in kept.items():
                leaf.grad = gradient

    def _survey(self, loss: Tensor) -> None:
        nodes = graph_nodes(loss)
        leaves = _leaves(nodes)
        ours = set(map(id, self._strategy.leaves(self.weights)))
        custom = [type(node).__name__ for node in nodes if isinstance(node, BackwardCFunction)]
        custom = [name for name in custom if not name.startswith(_TRANSPARENT)]
        hides_weights = bool(custom) and not ours <= set(map(id, leaves))
        foreign = [leaf for leaf in leaves if id(leaf) not in ours]
        self._reentrant |= hides_weights or any("Checkpoint" in name for name in custom)
        self._reaches_other_leaves |= bool(foreign or self._others)
        self.reaches_other_weights |= any(isinstance(leaf, nn.Parameter) for leaf in foreign)


def _leaves(nodes: list[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]
