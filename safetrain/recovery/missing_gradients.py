"""The part of an audit that explains weights which learn nothing: they get no gradient, or no optimizer takes it."""

from __future__ import annotations

import gc
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..diagnosis.causes import listed
from ..diagnosis.dead_ends import DeadEnd, DeadEndWatch
from ..diagnosis.graph import graph_nodes
from ..diagnosis.incident import Incident
from ..diagnosis.log import NOTED, Note
from ..diagnosis.sites import Site
from ..diagnosis.watch import Watch
from ..health.reading import Reading, measure
from ..health.silence import Silence
from ..health.step import Step
from ..precision.promotion import Arithmetic
from ..state.inventory import Inventory
from ..state.modules import unwrap

logger = logging.getLogger("safetrain")

UNMOVED_FOR = 3  # Updates. Weights that are moved by hand, or by an optimizer with its own copies, have moved by then.


def explain_silence(
    step: Step, arithmetic: Arithmetic, reading: Reading, dead: Sequence[str], silence: Silence
) -> list[Note]:
    """Notes on the `dead` layers, which ran and whose gradients are absent or zero in fp32 too."""
    inventory = step.inventory
    layers = [name if layer is None else layer for layer, name in zip(inventory.layers, inventory.names, strict=True)]
    positions = [at for at, layer in enumerate(layers) if layer in dead]
    watch = DeadEndWatch(inventory.paths, [inventory.weights[at] for at in positions])
    if not step.trial(arithmetic, reading.scale, watch).healthy:
        watch.used.update(range(len(positions)))
    used, ends = set[int](), dict[int, DeadEnd]()
    for ranks_used, ranks_ends in step.ranks.gather((watch.used, watch.dead_ends())):
        used.update(positions[at] for at in ranks_used)
        ends = {positions[at]: end for at, end in ranks_ends.items()} | ends
    unused = [at for at in positions if at not in used and at not in reading.measured]
    zeros = [at for at in positions if at in reading.measured]
    cut_off = [at for at in positions if at not in unused and at not in zeros]
    # If nothing at all is learned, even a factor of 0 is a fault.
    idle = [at for at in zeros if reading.grad_norm != 0 and at in ends and ends[at].is_idle]
    zeros = [at for at in zeros if at not in idle]

    def subjects(chosen: list[int]) -> list[str]:
        # A module that holds others is not to be blamed, or frozen, for a parameter of its own.
        names = (inventory.names[at] if _holds_others(inventory, layers[at]) else layers[at] for at in chosen)
        return list(dict.fromkeys(names))

    if idle and not silence.told_of_idleness:
        silence.told_of_idleness = True
        if step.ranks.rank == 0:
            logger.info("%s is idle: its gradient is 0 for now. Nothing need be wrong.", _quoted(subjects(idle)))
    notes = [Note(_unused([inventory.names[at] for at in unused]), NOTED)] if unused else []
    if zeros:
        site = next((ends[at].site for at in zeros if at in ends), Site())
        notes.append(Note(_only_zeros(inventory, subjects(zeros), site, everywhere=reading.grad_norm == 0)))
    if cut_off:
        notes.append(Note(_cut_off(inventory, subjects(cut_off))))
    return notes


def _holds_others(inventory: Inventory, layer: str) -> bool:
    module = inventory.paths.get(layer)
    return module is not None and any(True for child in module.children() for _ in child.parameters())


def _quoted(names: Sequence[str]) -> str:
    return listed([repr(name or "<model>") for name in names])


def _incident(inventory: Inventory, subject: str, detail: str, fix: str, site: Site | None = None) -> Incident:
    module, tensor = (subject or None, None) if subject in inventory.paths else (None, subject)
    op, file, line = (site.op, site.file, site.line) if site else (None, None, None)
    return Incident(
        kind="no_gradient",
        phase="backward",
        module=module,
        tensor=tensor,
        op=op,
        file=file,
        line=line,
        detail=detail,
        fix=fix,
    )


def _unused(names: list[str]) -> Incident:
    detail = f"The step never uses {_quoted(names)}, although its module runs. That does no harm."
    fix = (
        f"if it is meant, call requires_grad_(False) on {'those parameters' if names[1:] else 'that parameter'} alone."
    )
    return Incident(kind="no_gradient", phase="backward", tensor=names[0], detail=detail, fix=fix)


def _only_zeros(inventory: Inventory, subjects: list[str], site: Site, *, everywhere: bool) -> Incident:
    cause = f" The derivative of {site.op} is 0 for every element." if site.op else ""
    who = "Every layer" if everywhere else _quoted(subjects)
    detail = f"{who} ran and got only zeros as its gradient, for several steps and in fp32 too.{cause}"
    fix = "look for a clamp, a dead ReLU, a saturated or rounding op, or a factor of 0 on the way to the loss."
    return _incident(inventory, subjects[0], detail, fix, site)


def _cut_off(inventory: Inventory, subjects: list[str]) -> Incident:
    detail = f"{_quoted(subjects)} ran and got no gradient, for several steps: the loss is not connected to it."
    fix = "look for detach(), no_grad() or an unused output. If it is meant, call requires_grad_(False) on it."
    return _incident(inventory, subjects[0], detail, fix)


def left_out(inventory: Inventory) -> dict[str, nn.Parameter]:
    """The trainable parameters of the model that the step's optimizers do not hold."""
    ours = set(map(id, inventory.weights))
    named = unwrap(inventory.models[0]).named_parameters()
    return {name.replace("._orig_mod", ""): each for name, each in named if each.requires_grad and id(each) not in ours}


class ReachWatch(Watch):
    """Which of `weights` the loss depends on."""

    def __init__(self, weights: dict[str, nn.Parameter]) -> None:
        self._names = {id(weight): name for name, weight in weights.items()}
        self.reached: set[str] = set()

    def before_backward(self, loss: Tensor) -> None:
        leaves = (id(node.variable) for node in graph_nodes(loss) if hasattr(node, "variable"))
        self.reached.update(self._names[leaf] for leaf in leaves if leaf in self._names)


@dataclass
class LeftOut:
    """Owns the record of weights that the loss depends on and the step's optimizers lack, until their case is clear.

    They may be another optimizer's, as a GAN's other network is, or be moved by hand.
    """

    norms: dict[str, float] = field(default_factory=dict)
    since: int = 0
    settled: set[str] = field(default_factory=set)

    def examine(self, step: Step, reached: Collection[str], updates: int) -> list[Note]:
        """`reached` is the same on all ranks."""
        weights = left_out(step.inventory)
        if not self.norms:
            names = [name for name in weights if name in reached and name not in self.settled]
            self.norms, self.since = _norms({name: weights[name] for name in names}), updates
        if not self.norms or updates < self.since + UNMOVED_FOR:
            return []
        before, self.norms = self.norms, {}
        self.settled.update(before)
        now = _norms({name: weights[name] for name in before if name in weights})
        unmoved = [name for name, norm in now.items() if norm == before[name]]
        held = _held_by_any_optimizer() if unmoved else set()
        by_rank = step.ranks.gather({name for name in unmoved if id(weights[name]) not in held})
        forgotten = [name for name in weights if all(name in names for names in by_rank)]
        return [Note(_forgotten(step.inventory, forgotten))] if forgotten else []


def _norms(weights: dict[str, nn.Parameter]) -> dict[str, float]:
    if not weights:
        return {}
    names, tensors = list(weights), [weight.detach() for weight in weights.values()]
    order, norms = measure(tensors, 2.0, tensors[0].device)
    return dict(zip((names[at] for at in order), torch.stack(norms).tolist(), strict=True))


def _held_by_any_optimizer() -> set[int]:
    # An optimizer that has not stepped yet leaves no other trace. This runs once, and only for unmoved weights.
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
    groups = [group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())]
    return {id(weight) for group in groups for weight in group["params"]}


def _forgotten(inventory: Inventory, names: list[str]) -> Incident:
    detail = f"The loss depends on {_quoted(names)}, which is trainable but in no optimizer, and so never changes."
    fix = "give it to the optimizer, or call requires_grad_(False) on it if it is meant to stay as it is."
    if None in inventory.layers:
        detail += " The optimizer holds weights that are not in the model."
        fix = f"create the optimizer after replacing layers. Otherwise, {fix}"
    module = names[0].rpartition(".")[0] or None
    return Incident(kind="no_gradient", phase="optimizer", module=module, tensor=names[0], detail=detail, fix=fix)
