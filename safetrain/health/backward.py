"""Backward that leaves gradients in the Guard's own weights and nowhere else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ..diagnosis.graph import graph_nodes


class Backward:
    """Usually `backward(inputs=weights)`, which also spares the work for other networks' gradients.

    That does not work where a function runs a backward pass of its own, as reentrant checkpointing does. There the
    whole graph is differentiated, and the others' gradients are put back.
    """

    def __init__(self) -> None:
        self.reentrant = False
        self.reaches_other_weights = False
        """Whether the loss depends on trainable weights that are not ours, as a GAN's does."""
        self._surveyed: set[Any] = set()

    def survey_again(self) -> None:
        self._surveyed.clear()

    def __call__(self, loss: Tensor, weights: Sequence[Tensor], others: Sequence[nn.Module], source: Any) -> None:
        """`others` are the modules to protect. `source` identifies the loss function, which is surveyed once."""
        if source not in self._surveyed:
            self._surveyed.add(source)
            self._survey(loss, weights)
        if not self.reentrant:
            loss.backward(inputs=weights)
            return
        ours = set(map(id, weights))
        leaves = [*_leaves(graph_nodes(loss)), *(weight for module in others for weight in module.parameters())]
        kept = {leaf: leaf.grad for leaf in leaves if id(leaf) not in ours}
        for leaf in kept:
            leaf.grad = None
        try:
            loss.backward()
        finally:
            for leaf, gradient in kept.items():
                leaf.grad = gradient

    def _survey(self, loss: Tensor, weights: Sequence[Tensor]) -> None:
        nodes = graph_nodes(loss)
        leaves, ours = _leaves(nodes), set(map(id, weights))
        custom = [type(node).__name__ for node in nodes if isinstance(node, BackwardCFunction)]
        custom = [name for name in custom if not name.startswith("CompiledFunction")]
        hides_weights = bool(custom) and not ours <= set(map(id, leaves))
        self.reentrant |= hides_weights or any("Checkpoint" in name for name in custom)
        self.reaches_other_weights |= any(id(leaf) not in ours and isinstance(leaf, nn.Parameter) for leaf in leaves)


def _leaves(nodes: list[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]
