"""The part of an audit that finds trainable weights which the loss depends on and no optimizer holds."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import Note
from ..incidents.wording import listed
from ..replay.step import Step
from ..state.graph import graph_nodes
from ..state.modules import named_state, optimized_ids
from ..state.observer import Observer
from ..state.shards import local, mesh_of
from ..weak_table import WeakMarks
from .rounding.samples import read_together

_UNMOVED_FOR = 3  # Updates. Weights that are moved by hand, or by an optimizer with its own copies, have moved by then.


class ReachObserver(Observer):
    """Collects the parameters that the loss depends on."""

    def __init__(self) -> None:
        self.reached: dict[int, Tensor] = {}

    def before_backward(self, loss: Tensor) -> None:
        leaves = (getattr(node, "variable", None) for node in graph_nodes(loss))
        self.reached.update((id(leaf), leaf) for leaf in leaves if isinstance(leaf, nn.Parameter))


class UnoptimizedWeights:
    """Follows the weights that the loss depends on and the step's optimizers lack, until their case is clear.

    They may be another optimizer's, as a GAN's other network is, or be moved by hand.
    """

    def __init__(self) -> None:
        self.decided_at: int | None = None
        """The number of updates at which the open cases are to be judged. It is the same on all ranks."""
        self._open: list[tuple[Tensor, Tensor]] = []
        self._settled = WeakMarks()

    def examine(self, step: Step, observer: ReachObserver, updates: int) -> list[Note]:
        if self.decided_at is None:
            self._open = [(each, _norm(each)) for each in _strangers(step, observer) if each not in self._settled]
            self.decided_at = updates + _UNMOVED_FOR if step.ranks.any(bool(self._open)) else None
        if self.decided_at is None or updates < self.decided_at:
            return []
        cases = self._open
        self._open = []
        self.decided_at = None
        self._settled.update((weight, None) for weight, _ in cases)
        unmoved = read_together([_norm(weight) == before.to(local(weight).device) for weight, before in cases])
        weights = [weight for (weight, _), still in zip(cases, unmoved, strict=True) if still and local(weight).numel()]
        incident = step.ranks.first(_forgotten(step, weights) if weights else None)[1]
        return [] if incident is None else [Note(incident)]


def _strangers(step: Step, observer: ReachObserver) -> list[Tensor]:
    """The weights that were reached and are not trained here, apart from those of the models that it only restores."""
    model_index = step.model_index
    own: list[Tensor] = list(model_index.models[0].parameters())
    leaves = dict(zip(map(id, step.trained.strategy.leaves(own)), own, strict=True))
    found = [weight for leaf, weight in leaves.items() if leaf in observer.reached]
    if not any(map(mesh_of, own)):  # Beside a sharded model, other leaves are the passing copies of another.
        found += [weight for leaf, weight in observer.reached.items() if leaf not in leaves]
    known = {
        id(each)
        for each in (*model_index.weights, *(w for other in model_index.models[1:] for w in other.parameters()))
    }
    return [weight for weight in found if id(weight) not in known]


def _norm(weight: Tensor) -> Tensor:
    wide = torch.promote_types(weight.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(local(weight).detach(), dtype=wide)
    return norm


def _forgotten(step: Step, weights: Sequence[Tensor]) -> Incident | None:
    held = optimized_ids()
    weights = [weight for weight in weights if id(weight) not in held and weight.requires_grad]
    if not weights:
        return None
    known = {id(weight): (path or None, name) for path, name, weight in named_state(step.model_index.paths)}
    modules, names = zip(*(known.get(id(each), (None, None)) for each in weights), strict=True)
    subjects = [
        repr(name) if name else f"a parameter of shape {tuple(weight.shape)} from outside the model"
        for name, weight in zip(names, weights, strict=True)
    ]
    detail = f"The loss depends on weights that are trainable but in no optimizer: {listed(subjects)}."
    fix = advice.OPTIMIZE_OR_FREEZE
    if None in step.model_index.layers:
        detail += " The optimizer holds weights that are not in the model."
        fix = advice.CREATE_THE_OPTIMIZER_LAST
    return Incident(kind="no_gradient", phase="optimizer", module=modules[0], tensor=names[0], detail=detail, fix=fix)
