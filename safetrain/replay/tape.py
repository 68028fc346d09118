"""Records a script's own ops and its calls of modules, from its first call of a model to its backward."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import operator
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributions.constraints import Constraint
from torch.overrides import TorchFunctionMode

from .. import torch_private
from ..state import nests
from ..state.devices import is_lost
from ..state.snapshots.random_state import RandomState
from ..state.tensors import is_dense, is_finite
from .errors import may_be_numerical
from .op_kinds import WeightWrites, kind_of
from .recording import MADE_EARLIER, Entry, Recording, leading_to
from .script_lines import RELAYS, errors_are_handled, script_line
from .stand_ins import require_valid, stand_in_result, valid_values

logger = logging.getLogger("safetrain")

MOST_RECORDINGS = 64
"""The backward passes of one step that are kept. Each holds its batch."""
_MOST_OPS = 20_000  # With no backward after so many, the script is not computing a loss.
_MOST_EARLY_OPS = 2_000  # Or it is loading data.
_CALL_DEPTH = 16
_MOST_DEPTH = 256  # What no graph holds is kept only so far back: 16 calls of a model, or as many ops as this.
_RECENT_CALLS = 4
_SMALL = 2**16  # Elements that are copied rather than lost to a write in place.

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_HAS_GAP = operator.attrgetter("has_gap")
_PLAIN_VALUES = (int, float, str, type(None))


class CuredModels(Protocol):
    """What the tape asks of the run whose script it records."""

    device: torch.device

    def around_op(self, autocast: torch.dtype) -> contextlib.AbstractContextManager[Any] | None:
        """What has been mended in the script's own lines, if anything."""

    def in_fp32(self, autocast: torch.dtype) -> contextlib.AbstractContextManager[Any] | None:
        """For a second try of a call that raised. None if that would change nothing, or is not allowed."""


class _Producer(weakref.ref[Tensor]):
    """A reference to a tensor, with the call that made it and what it was like then."""

    __slots__ = ("entry", "key", "position", "requires_grad", "version")
    key: int
    entry: Entry
    position: int
    version: int
    requires_grad: bool


class Tape(TorchFunctionMode):
    """Knows the call that made each tensor, in one thread. It changes no result of a healthy script."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, _Producer] = {}
        self._forget = functools.partial(_forget, self._made)
        self._numbers = itertools.count()
        self._device = torch.device("cpu")
        self._device_type = "cpu"
        self._cures: Callable[[], CuredModels | None] = lambda: None
        self._times_entered = 0
        self._ops_left = 0
        self._ops_left_at_stop = 0
        self._only_known = False
        """After a backward, only what follows from recorded tensors can be a part of a further loss."""
        self._loose_calls: deque[list[int]] = deque()
        """The outputs of the last calls that no graph holds, by `id`."""
        self._spent: deque[list[Entry]] = deque()
        self._spent_before: list[Entry] = []
        self._from_model: deque[weakref.ref[Tensor]] = deque(maxlen=_MOST_EARLY_OPS)
        self._received: dict[tuple[Entry, int], Tensor | None] | None = None
        self._raised: list[Entry] = []
        self._weight_writes = WeightWrites()
        self.unused_calls: deque[Entry] = deque(maxlen=_RECENT_CALLS)
        """The last calls in training mode that no backward has reached."""
        torch_private.never_compile(Tape.__torch_function__, nor_its_callees=True)

    # When it records

    def use(self, cures: CuredModels) -> None:
        self._cures = weakref.ref(cures)
        self._device = cures.device
        self._device_type = cures.device.type

    def start(self, *, early: bool = False, again: bool = False) -> None:
        """Record ops from here on: `early`, before a step's first call of a model, or `again` after a pause."""
        self._ops_left = _MOST_EARLY_OPS if early else _MOST_OPS
        if again:
            self._ops_left = self._ops_left_at_stop
        self._only_known = False
        # Above a mode of the script's own, that one's exit would take the tape off in its place.
        if not torch_private.function_modes():
            self.__enter__()  # type: ignore[no-untyped-call]
            self._times_entered += 1

    def stop(self) -> bool:
        """Return whether it was recording. Beneath a mode of the script's own it stays, and only passes calls on."""
        was_recording = self._ops_left > 0 and not self._only_known
        if not was_recording and torch.is_grad_enabled():
            torch.clear_autocast_cache()  # The script may have changed its weights unseen.
        self._ops_left_at_stop = self._ops_left if was_recording else _MOST_OPS
        self._ops_left = 0
        if self._times_entered and torch_private.function_modes()[-1:] == [self]:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self._times_entered -= 1
        return was_recording

    def pause(self) -> int:
        """Pass calls on, until `resume` is given what this returns."""
        ops_left = self._ops_left
        self._ops_left = 0
        return ops_left

    def resume(self, ops_left: int) -> None:
        self._ops_left = ops_left

    # Ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        entry = None
        if not torch.compiler.is_dynamo_compiling() and self._ops_left > 0:
            try:
                entry = self._begin_op(func, args, kwargs)
            except Exception:  # An op that cannot be recorded only leaves a gap.
                logger.debug("Recording an op failed.", exc_info=True)
        return func(*args, **kwargs) if entry is None else self._run_op(entry, args, kwargs)

    def _run_op(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
        func = entry.function
        cures = self._cures()
        # Other ops may be the script's data loading or export, whose dtypes must stay.
        is_in_the_step = entry.is_from_model or entry.autocast != torch.float32
        cured = cures.around_op(entry.autocast) if cures is not None and is_in_the_step else None
        try:
            if cured is None:
                result = func(*args, **kwargs)
            else:
                with cured:
                    result = func(*args, **kwargs)
        except Exception as error:
            result = self.despite(error, entry, func, args, kwargs)
        try:
            self._finish(entry, entry.outputs_of(args, result))
        except Exception:
            logger.debug("Recording an op failed.", exc_info=True)
        return result

    def _begin_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Entry | None:
        kind = kind_of(func)
        if args and (kind.is_alias or kind.writes):
            self._weight_writes.before_op(kind, args[0])
        if not kind.is_recorded:
            return None
        self._ops_left -= 1
        if torch.is_inference_mode_enabled() or torch_private.is_transforming():
            return None
        if kind.is_opaque and _is_a_relays_hook(func, args):
            return None
        if kind.is_opaque or (kwargs and (kwargs.get("out") is not None or kwargs.get("generator") is not None)):
            for tensor in nests.tensors_in((args, kwargs)):
                self._made.pop(id(tensor), None)
            return None
        if self._only_known and self._made.keys().isdisjoint(map(id, args)):
            return None
        writes = kind.writes or bool(kwargs.get("inplace"))
        target = args[0] if writes and args else None
        if isinstance(target, Tensor) and self._source_of(target) is None:
            others = nests.tensors_in((args[1:], kwargs))
            if target.requires_grad or target.numel() > _SMALL or not any(each.requires_grad for each in others):
                return None  # From now on it is a constant with its new value, or else a gap.
            args = (target.clone(), *args[1:])
        entry = self._begin(func, args, kwargs)
        entry.writes = writes
        if kind.is_random:
            entry.random_state = RandomState.capture(self._device)
        return entry

    # Calls of modules

    def begin_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry | None:
        """None for a call that is not worth keeping, or that a replay could harm."""
        # An object that a call without gradients is given may be the cache of a text that is being generated.
        if not torch.is_grad_enabled() and not nests.is_plain_data((args, kwargs)):
            return None
        entry = self._begin(weakref.ref(module), args, kwargs)
        entry.random_state = RandomState.capture(self._device)
        entry.training = module.training
        entry.is_from_model = True
        entry.depth += _CALL_DEPTH
        if entry.with_grad and module.training:
            self.unused_calls.append(entry)
        return entry

    def finish_call(self, entry: Entry, args: tuple[Any, ...], result: Any) -> None:
        entry.writes = any(torch_private.version(tensor) != version for tensor, version in entry.constants)
        outputs = entry.outputs_of(args, result)
        self._finish(entry, outputs)
        if not entry.carries_gradient:
            self._loose_calls.append(list(map(id, outputs)))
            for key in self._loose_calls.popleft() if len(self._loose_calls) > _RECENT_CALLS else ():
                self._made.pop(key, None)
        for position, tensor in enumerate(outputs):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._receive, entry, position, tensor.output_nr))

    def _receive(self, entry: Entry, position: int, slot: int, gradients: Sequence[Tensor | None]) -> None:
        gradient = gradients[slot]
        if self._received is not None and gradient is not None:
            self._received[entry, position] = gradient.detach()

    # Both

    def _source_of(self, tensor: Tensor) -> _Producer | None:
        made = self._made.get(id(tensor))
        if made is None or made.entry.is_spent or made() is not tensor:
            return None
        # A custom autograd function gives its output a history after the op that made it has returned.
        is_unchanged = made.requires_grad == tensor.requires_grad and made.version == torch_private.version(tensor)
        return made if is_unchanged else None

    def _begin(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Entry:
        entry = Entry(next(self._numbers), function, script_line(own_frames=4), self._device_type)
        kept = functools.partial(self._kept, entry)
        entry.arguments = tuple(map(kept, args)), {name: kept(each) for name, each in kwargs.items()} if kwargs else {}
        return entry

    def _kept(self, entry: Entry, value: Any) -> Any:
        """What `entry` keeps in place of an argument."""
        if not isinstance(value, Tensor):
            if isinstance(value, _PLAIN_VALUES):
                return value
            own = type(value)(value) if type(value) in (dict, list) else value
            return nests.map_tensors(functools.partial(self._kept, entry), own)
        made = self._source_of(value)
        if made is not None:
            source = made.entry
            entry.sources.append((source, made.position))
            entry.is_from_model |= source.is_from_model
            entry.depth = max(entry.depth, source.depth + 1)
            return MADE_EARLIER
        if value.grad_fn is not None:
            entry.has_gap = True
            entry.is_from_model = True
            value = value.detach()
        entry.constants.append((value, torch_private.version(value)))
        return value

    def _finish(self, entry: Entry, outputs: list[Tensor]) -> None:
        """Note the tensors that the call made."""
        if any(map(_REQUIRES_GRAD, outputs)):
            entry.carries_gradient = True
            entry.depth = 0
        else:
            entry.has_gap = False
        for position, tensor in enumerate(outputs):
            if entry.constants and not entry.writes and any(tensor is constant for constant, _ in entry.constants):
                continue
            if entry.is_from_model and tensor.dim():
                self._from_model.append(weakref.ref(tensor))
            # Sampled tokens and actions are frozen, so that a replay does not go back through all that came before.
            if entry.depth <= _MOST_DEPTH and (entry.with_grad or tensor.is_floating_point()):
                made = _Producer(tensor, self._forget)
                made.key = id(tensor)
                made.entry = entry
                made.position = position
                made.version = torch_private.version(tensor)
                made.requires_grad = tensor.requires_grad
                self._made[made.key] = made

    # Errors

    def despite_validation(self, error: ValueError, value: Tensor, constraint: Constraint) -> Tensor | None:
        """Valid values in place of those that a distribution refused, or None if no backward could undo that.

        The validation becomes an op of the step, which fails again when the step is run again.
        """
        if not torch.is_grad_enabled() or torch_private.is_transforming() or errors_are_handled():
            return None
        entry = self._begin(functools.partial(require_valid, constraint, str(error)), (value,), {})
        cures = self._cures()
        may_be_rounding = entry.is_from_model and cures is not None and cures.in_fp32(entry.autocast) is not None
        stand_in = valid_values(constraint, value) if may_be_rounding or not is_finite(value) else None
        if stand_in is not None:
            self._finish(entry, [stand_in])
            entry.has_raised = True
            self._raised.append(entry)
        return stand_in

    def despite(self, error: Exception, entry: Entry, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A result for a call that raised over a bad value or half precision, or else that error.

        The script gets as far as its backward with it. There the step is run again, and mended or skipped.
        """
        cures = self._cures()
        is_training = entry.with_grad and entry.is_from_model and not entry.writes
        if cures is None or not (is_training and may_be_numerical(error)) or is_lost(self._device):
            raise error
        if errors_are_handled():
            raise error
        result = stand_in_result(error, function, (args, kwargs), cures.in_fp32(entry.autocast))
        self._raised.append(entry)
        return result

    # Backward and the step

    def before_backward(self, loss: Tensor, *, is_plain: bool) -> Recording:
        """Begin the recording of a backward. It `is_plain` if it is `loss.backward()`."""
        made = self._source_of(loss) if is_plain else None
        value = loss.detach()
        recording = Recording(value.real.sum() if value.dim() or value.is_complex() else value)
        recording.raised = bool(self._raised)
        recording.entries = leading_to([*self._raised, *([] if made is None else [made.entry])])
        recording.root = None if made is None else (made.entry, made.position)
        recording.is_complete = made is not None and not any(map(_HAS_GAP, recording.entries))
        self._raised = []
        self._received = None if recording.is_complete else {}
        return recording

    def after_backward(self, recording: Recording, *, keeps_graph: bool) -> None:
        """Add the calls that backward reached across a gap, with the gradients that their outputs got."""
        received = self._received or {}
        self._received = None
        self._only_known = True
        reached = [] if recording.root is None else [recording.root[0]]
        if received:
            on_the_tape = set(recording.entries)
            recording.loose_ends = {key: each for key, each in received.items() if key[0] not in on_the_tape}
            reached += [entry for entry, _ in recording.loose_ends]
            recording.entries = leading_to([*recording.entries, *reached])
        calls = [entry for entry in recording.entries if isinstance(entry.function, weakref.ref)]
        batches = (tensor for call in calls for tensor, _ in call.constants if tensor.dim())
        recording.samples = next((tensor.shape[0] for tensor in batches), 1)
        for call in calls:
            if call in self.unused_calls:
                self.unused_calls.remove(call)
        if not keeps_graph:
            self._spend(reached)

    def _spend(self, reached: list[Entry]) -> None:
        for entry in reached:
            entry.is_spent = True
        for entry in reached:
            for source, _ in entry.sources:
                if source.carries_gradient and not source.is_spent:
                    source.is_spent = True
                    reached.append(source)
        self._spent.append(reached)
        for entry in self._spent.popleft() if len(self._spent) > MOST_RECORDINGS else ():
            entry.release()
        self._forget_results_without_gradient()

    def _forget_results_without_gradient(self) -> None:
        for key, made in list(self._made.items()):
            if not made.requires_grad or made.entry.is_spent:
                self._made.pop(key, None)

    def calls_without_gradient(self) -> list[Entry]:
        """The last ones whose results the script still holds. Each is given once."""
        results = [self._made.pop(key, None) for keys in self._loose_calls for key in keys]
        return [made.entry for made in results if made is not None and made.entry.module is not None]

    def of_unused_calls(self, *raised: Entry) -> Recording:
        """The forward of the calls that no backward reached, and of those that raised."""
        calls = [*self.unused_calls, *self._raised, *raised]
        self.unused_calls.clear()
        self._raised = []
        ends = {(call, 0): None for call in calls}
        return Recording(torch.zeros(()), leading_to(calls), loose_ends=dict(ends))

    @torch.no_grad()
    def clear_spoiled_results(self) -> None:
        """Zero what is not finite in the models' results, one of which the script may carry into its next step."""
        for reference in self._from_model:
            tensor = reference()
            if tensor is not None and is_dense(tensor) and tensor.is_floating_point() and 0 not in tensor.stride():
                tensor.data.nan_to_num_(0.0, 0.0, float("-inf"))

    def end_step(self, *, others_may_follow: bool) -> None:
        """Let go of the step's batches. Where `others_may_follow`, another optimizer's loss may still lead to them."""
        self.stop()
        spent = [entry for entries in self._spent for entry in entries]
        self._spent.clear()
        for entry in self._spent_before if others_may_follow else [*self._spent_before, *spent]:
            entry.release()
        self._spent_before = spent if others_may_follow else []
        self._forget_results_without_gradient()
        self._from_model.clear()
        self._weight_writes.forget()
        self.unused_calls.clear()


def _forget(made: dict[int, _Producer], dead: _Producer) -> None:
    if made.get(dead.key) is dead:
        del made[dead.key]


def _is_a_relays_hook(func: Any, args: Any) -> bool:
    """Fabric hooks a model's results only to see that backward goes through it."""
    hook = args[-1] if func is Tensor.register_hook else None
    return str(getattr(getattr(hook, "func", hook), "__module__", None)).startswith(RELAYS)
