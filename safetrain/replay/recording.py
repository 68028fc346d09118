"""What is kept of the calls that a script made from its batch to its loss, and how they are made again."""

from __future__ import annotations

import builtins
import contextlib
import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..precision.autocasting import NOTHING, casting
from ..precision.promotion import LOSS_FUNCTION, PrecisionPlan
from ..state import nests
from ..state.collectives import LoneCollective, before_collectives
from ..state.modules import unwrap
from ..state.snapshots.random_state import RandomState
from ..state.tensors import is_finite
from .calls import numbers_in
from .passes import Pass
from .step import Step, StepOptions
from .trained_models import TrainedModels

_CALL: Callable[..., Any] = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 (on one line)
_GLOBALS = {"__builtins__": builtins}
_NUMBER = operator.attrgetter("number")
MADE_EARLIER = torch.empty(0, device="cpu")
"""Stands among an entry's arguments for each tensor that another entry made."""


class Entry:
    """One call of a torch function or a module. It holds no graph, and keeps alive those that made its arguments."""

    arguments: Any = None
    """None once the entry is released."""
    random_state: RandomState | None = None
    training = False
    writes = False
    """Whether it changes an argument in place."""
    has_gap = False
    """Whether an argument has a history that was not recorded, as the output of a custom autograd function has."""
    has_raised = False
    carries_gradient = False
    is_from_model = False
    depth = 0
    """How much it keeps alive that no graph would."""
    is_spent = False
    """Whether a backward has freed its graph."""

    def __init__(self, number: int, function: Any, place: tuple[str, int], device_type: str) -> None:
        """Note the modes of a call that is about to be made."""
        self.number = number
        self.function = function
        """A weak reference, if it is a module."""
        self.place = place
        """The script's file and line."""
        is_cast = torch.is_autocast_enabled(device_type)
        self.autocast = torch.get_autocast_dtype(device_type) if is_cast else torch.float32
        """float32 stands for no autocast."""
        self.with_grad = torch.is_grad_enabled()
        self.has_cpu_kernels = device_type == "cpu" and torch_private.are_kernels_enabled()
        """Whether it ran inside `safetrain.autocast`."""
        self.sources: list[tuple[Entry, int]] = []
        """For each `MADE_EARLIER`: the entry that made its tensor, and the position among that one's outputs."""
        self.constants: list[tuple[Tensor, int]] = []
        """The other tensors, each with the version that the call read."""

    @property
    def module(self) -> nn.Module | None:
        return self.function() if isinstance(self.function, weakref.ref) else None

    @property
    def can_run(self) -> bool:
        return self.arguments is not None and not (isinstance(self.function, weakref.ref) and self.module is None)

    def outputs_of(self, args: Any, result: Any) -> list[Tensor]:
        if isinstance(result, Tensor):
            return [result]
        if self.function is Tensor.__setitem__:
            return [args[0]]
        return [each for each in numbers_in(result) if isinstance(each, Tensor)]

    def release(self) -> None:
        self.arguments = None
        self.sources = []
        self.constants = []


def leading_to(roots: Iterable[Entry]) -> list[Entry]:
    """`roots` and all that made their arguments, oldest first."""
    entries = list(dict.fromkeys(roots))
    seen = set(entries)
    for entry in entries:
        for source, _ in entry.sources:
            if source not in seen:
                seen.add(source)
                entries.append(source)
    return sorted(entries, key=_NUMBER)


def in_precision(plan: PrecisionPlan, autocast: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    """Spans a call that the script makes under `autocast`. It differs from that only by what `plan` has promoted."""
    if autocast == plan.dtype or any(promotion.path == LOSS_FUNCTION for promotion in plan.promotions):
        return plan.forward()
    return casting(autocast, plan.device)


@dataclass(eq=False)
class Recording:
    """One backward of a script, with the entries behind it."""

    loss: Tensor
    """As the script computed it, without its loss scale. It is detached."""
    entries: list[Entry] = field(default_factory=list)
    root: tuple[Entry, int] | None = None
    """The entry that made the loss, and its position among the outputs."""
    loose_ends: dict[tuple[Entry, int], Tensor | None] = field(default_factory=dict)
    """Outputs that do not lead to the root on the tape, each with the gradient that it got, if any."""
    is_complete: bool = False
    """Whether running the entries again gives all the gradients that the script's backward gave."""
    raised: bool = False
    """Whether a call raised, and the script was handed a stand-in for its result."""
    samples: int = 1
    is_dropped: bool = False
    """Whether it is a micro-batch that failed, and that the gradients are now without."""

    @property
    def lines(self) -> frozenset[tuple[str, int]]:
        """Those of the script that called a model with gradients, and that of the loss."""
        calls = [each for each in self.entries if each.carries_gradient and each.module is not None]
        return frozenset(each.place for each in (calls if self.root is None else [*calls, self.root[0]]))

    @property
    def can_run(self) -> bool:
        return bool(self.entries) and all(entry.can_run for entry in self.entries)

    @property
    def is_exact(self) -> bool:
        """Whether it is complete, and nothing that it read has been written to since."""
        constants = (pair for entry in self.entries for pair in entry.constants)
        is_current = all(torch_private.version(tensor) == version for tensor, version in constants)
        return self.is_complete and self.can_run and is_current

    def cut_at_a_spoiled_gap(self) -> None:
        """What crossed a gap is kept as the script computed it. If it is not finite, the fault is before the gap."""
        crossed = (tensor for entry in self.entries if entry.has_gap for tensor, _ in entry.constants)
        if self.loose_ends and not all(map(is_finite, crossed)):
            self.root = None
            self.entries = leading_to(entry for entry, _ in self.loose_ends)

    def constants(self) -> list[Tensor]:
        return [tensor for entry in self.entries for tensor, _ in entry.constants]

    def run(self, pass_: Pass, script_scale: float, *, alone: bool) -> None:
        """Make the calls again, and their backward. With `alone`, a model is called without its DDP."""
        made: dict[Entry, list[Tensor]] = {}
        torch.clear_autocast_cache()
        for entry in self.entries:
            made[entry] = _made_again(entry, made, pass_.precision_plan, alone)
        parts = [] if self.root is None else [made[self.root[0]][self.root[1]].sum()]
        for (entry, position), gradient in self.loose_ends.items():
            parts += [_stand_in_loss(output, gradient, script_scale) for output in made[entry][position : position + 1]]
        made.clear()
        first, *others = parts or [torch.zeros((), device=pass_.precision_plan.device)]
        # Activation checkpointing runs a call again in backward, and must find the same kernels.
        with _kernels_for([each for each in self.entries if each.module is not None], pass_.precision_plan):
            pass_.backward(sum(others, first))


def _kernels_for(entries: Sequence[Entry], plan: PrecisionPlan) -> contextlib.AbstractContextManager[Any]:
    """torch's own on a CPU, unless the script has had ours in these calls."""
    has_ours = any(each.has_cpu_kernels or (each.module is not None and plan.promotions) for each in entries)
    return NOTHING if has_ours or plan.device_type != "cpu" else torch_private.kernels_disabled()


def _stand_in_loss(output: Tensor, gradient: Tensor | None, script_scale: float) -> Tensor:
    """A loss that fails if `output` is NaN or +Inf, and whose backward gives it the gradient that it had."""
    if not output.is_floating_point():
        return output.new_zeros((), dtype=torch.float32)
    unmasked = output.float().masked_fill(output.isneginf(), 0)
    if gradient is None or not is_finite(gradient):
        return unmasked.detach().mean() + (unmasked * 0).sum()
    return (unmasked * (gradient.float() / script_scale)).sum()


def _made_again(entry: Entry, made: dict[Entry, list[Tensor]], plan: PrecisionPlan, alone: bool) -> list[Tensor]:
    sources = iter(entry.sources)

    def argument(tensor: Tensor) -> Tensor:
        if tensor is MADE_EARLIER:
            source, position = next(sources)
            tensor = made[source][position]
        # Without a gradient it may be the script's own tensor, or a view of one.
        return tensor.clone() if entry.writes and not tensor.requires_grad else tensor

    module = entry.module
    function = entry.function
    if module is not None:
        function = unwrap(module) if alone else module
    args, kwargs = nests.map_tensors(argument, entry.arguments)
    if module is not None:  # It may pop from the dict that it is given.
        args = tuple(dict(each) if type(each) is dict else each for each in args)
    if entry.random_state is not None:
        entry.random_state.restore(plan.device)
    # The tracer takes this frame for the script's line.
    file, line = entry.place
    call = types.FunctionType(_CALL.__code__.replace(co_filename=file, co_firstlineno=line), _GLOBALS)
    with (
        torch.set_grad_enabled(entry.with_grad),
        _kernels_for([entry], plan),
        NOTHING if module is None else _in_mode(module, entry.training),
        in_precision(plan, entry.autocast),
    ):
        return entry.outputs_of(args, call(function, args, kwargs))


@contextlib.contextmanager
def _in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    """The script may have called `train` or `eval` since."""
    modes = {} if module.training == training else {each: each.training for each in module.modules()}
    for each in modes:
        each.training = training
    try:
        yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def _refuse_collective(*_: Any) -> None:
    raise LoneCollective("The model talks to other ranks, which are not running it again.")


class RecordedStep(Step):
    """The replay of a script's backward passes, as the micro-batches of one step.

    Args:
        inputs: The script's own tensors, by its names for them.
        alone: Whether there are other ranks that do not take part.
    """

    expects_own_autocast = True

    def __init__(
        self,
        trained: TrainedModels,
        options: StepOptions,
        recordings: Sequence[Recording],
        inputs: dict[str, Tensor],
        *,
        script_scale: float,
        alone: bool,
    ) -> None:
        self.recordings = recordings
        self._named = inputs
        self._script_scale = script_scale
        self._alone = alone
        self.losses: dict[Recording, Tensor] = {}
        """Those of the last pass."""
        self.obstacle: str | None = None
        """What the first pass raised, where the script's own did not."""
        self.leaves = leaves_of(trained, recordings)
        """All that a pass may give a gradient."""
        super().__init__(trained, options)
        for recording in recordings:
            self.add(None, functools.partial(self._run_one, recording))
        self.kept = [position for position, recording in enumerate(recordings) if not recording.is_dropped]

    @property
    def inputs(self) -> dict[str, Any]:
        read = {id(tensor) for position in self.kept for tensor in self.recordings[position].constants()}
        return {name: tensor for name, tensor in self._named.items() if id(tensor) in read}

    @property
    def micro_batch_positions(self) -> Sequence[int]:
        return ()

    def close(self) -> None:
        """It refers to itself, and would keep the batches until the next garbage collection."""
        self._micro_batches = []
        self.recordings = ()
        self._named = {}
        self.outside_state = None
        self.losses = {}

    def _run_one(self, recording: Recording, pass_: Pass, _: None) -> None:
        if not pass_.losses:
            for leaf in self.leaves:
                leaf.grad = None
        try:
            with before_collectives(_refuse_collective) if self._alone else NOTHING:
                recording.run(pass_, self._script_scale, alone=self._alone)
        except Exception as error:
            if pass_ is self.first_pass and not recording.raised:
                self.obstacle = repr(error)
            raise
        self.losses[recording] = pass_.losses[-1]


def leaves_of(trained: TrainedModels, recordings: Sequence[Recording]) -> list[Tensor]:
    """The tensors in which a replay of `recordings` may leave a gradient."""
    called = {entry.module for recording in recordings for entry in recording.entries}
    modules = [*trained.model_index.models, *(module for module in called if module is not None)]
    tensors = [*trained.model_index.weights, *(weight for module in modules for weight in module.parameters())]
    tensors += [tensor for recording in recordings for tensor in recording.constants()]
    return list({id(tensor): tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf}.values())
