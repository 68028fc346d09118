"""Why a weight gets no gradient: whether the pass uses it at all, and which op turns its gradient into zeros."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..diagnosis import op_table
from ..diagnosis.op_observer import OpObserver
from ..diagnosis.sites import Site
from ..state import nests
from ..state.graph import graph_nodes
from ..weak_table import WeakTable
from .rounding.samples import has_own_memory, read_together


@dataclass(frozen=True)
class DeadEnd:
    """An op that receives a gradient and passes on only zeros."""

    site: Site
    is_idle: bool
    """Whether it is a factor of 0, a selection of nothing, or a term of the loss that is 0: a hinge at rest."""


class DeadEndObserver(OpObserver):
    """Follows one replay for the sake of `weights`, which go by position. It reads the device once, when asked."""

    follows_backward = True

    def __init__(self, paths: dict[str, nn.Module], weights: dict[int, Tensor]) -> None:
        super().__init__(paths)
        self._weights = {id(weight): at for at, weight in weights.items()}
        self._storages = {w.untyped_storage(): at for at, w in weights.items() if has_own_memory(w)}
        self.used = {at for at, weight in weights.items() if not has_own_memory(weight)}
        """The positions of the weights that some op was given."""
        self.felt = set(self.used)
        """The positions of those on which the loss's value depends, with or without a gradient."""
        self._sources: WeakTable[set[int]] = WeakTable((storage, {at}) for storage, at in self._storages.items())
        self._flags: list[Tensor] = []
        self._outputs: dict[Site, int | None] = {}
        self._edges: list[_Edge] = []

    def on_gathered(self, path: str, name: str, shard: Tensor, whole: Tensor) -> None:
        if id(shard) in self._weights:
            self._weights[id(whole)] = self._weights[id(shard)]

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site = self.sites.locate(op_table.name_of(op))
        result = op(*args, **kwargs)
        if not site.backward:
            storages = _storages_of(nests.tensors_in(args))
            self.used.update(self._storages[storage] for storage in storages if storage in self._storages)
            if not op.is_view:
                self._follow(nests.tensors_in((args, kwargs)), result)
                self._outputs[site] = self._flag(nests.tensors_in(result)[:1])
        return result

    def _sources_of(self, tensors: Sequence[Tensor]) -> set[int]:
        return set().union(*(self._sources.get(each) or () for each in _storages_of(tensors)))

    def _follow(self, inputs: Sequence[Tensor], result: Any) -> None:
        sources = self._sources_of(inputs)
        outputs = nests.tensors_in(result)
        if not outputs or not all(map(has_own_memory, outputs)):  # It goes on out of sight, as a Python number does.
            self.felt |= sources
        for storage in _storages_of(outputs) if sources else ():
            self._sources.setdefault(storage, set()).update(sources)

    def before_backward(self, loss: Tensor) -> None:
        self.felt |= self._sources_of([loss])
        nodes = graph_nodes(loss)
        reached = _weights_behind(nodes, self._weights)
        terms = set(nodes[:1])
        for node in nodes:
            following = [each for each, _ in node.next_functions]
            is_term = node in terms
            behind = [reached.get(each, frozenset()) for each in following]
            if is_term and op_table.SUMMING_NODES.match(node.name()):
                terms.update(following)
            if any(behind):  # The hook must not hold a node, or the graph would never be freed.
                node.register_hook(functools.partial(self._note, behind, is_term))

    def _note(
        self, behind: list[frozenset[int]], is_term: bool, passed: Sequence[Any], received: Sequence[Any]
    ) -> None:
        node = torch_private.running_node()
        alive = self._flag(received)
        if node is None or alive is None:
            return
        for weights, gradient in zip(behind, passed, strict=False):
            if weights and (passed_on := self._flag([gradient])) is not None:
                is_empty = not gradient.numel()
                site = self.sites.of_node(node[0])
                selects = is_empty or op_table.SELECTING_NODES.match(node[1]) is not None
                self._edges.append(_Edge(site, weights, alive, passed_on, selects, is_term))

    def _flag(self, tensors: Sequence[Any]) -> int | None:
        """The position of a flag that says whether the tensors hold anything but zeros."""
        found = [tensor.detach().any() for tensor in tensors if has_own_memory(tensor)]
        if not found:
            return None
        self._flags.append(functools.reduce(torch.logical_or, found))
        return len(self._flags) - 1

    def dead_ends(self) -> dict[int, DeadEnd]:
        """For each weight's position, the op nearest to the loss that stops its gradient, if one was seen."""
        flags = read_together(self._flags)
        found: dict[int, DeadEnd] = {}
        for edge in self._edges:
            if flags[edge.received] and not flags[edge.passed_on]:
                output = self._outputs.get(edge.site)
                rests = edge.is_term and output is not None and not flags[output]
                found = dict.fromkeys(edge.weights, DeadEnd(edge.site, edge.selects or rests)) | found
        return found


@dataclass(frozen=True)
class _Edge:
    """One gradient that a node passed on towards `weights`. `received` and `passed_on` are positions of flags."""

    site: Site
    weights: frozenset[int]
    received: int
    passed_on: int
    selects: bool
    is_term: bool


def _storages_of(tensors: Sequence[Tensor]) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tensors if has_own_memory(each)]


def _weights_behind(nodes: list[Any], weights: dict[int, int]) -> dict[Any, frozenset[int]]:
    """For each node, the positions of the weights that backward reaches from it."""
    callers: dict[Any, list[Any]] = {}
    for node in nodes:
        for following, _ in node.next_functions:
            callers.setdefault(following, []).append(node)
    reached: dict[Any, set[int]] = {}
    for leaf in nodes:
        at = weights.get(id(getattr(leaf, "variable", None)))
        if at is not None:
            queue = [leaf]
            for node in queue:
                if at not in reached.setdefault(node, set()):
                    reached[node].add(at)
                    queue += callers.get(node, [])
    return {node: frozenset(found) for node, found in reached.items()}
