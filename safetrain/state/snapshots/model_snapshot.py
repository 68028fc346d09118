"""All that forward may change in a model, and putting it back."""

from __future__ import annotations

import copy
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from ... import torch_private
from .. import nests
from ..model_index import ModelIndex
from ..modules import named_state
from ..shards import local, mesh_of
from ..tensors import is_dense, is_finite_or_masked
from .copies import BufferSnapshot, TensorCopies

_OF_LIGHTNING = ("_current_fx_name", "_metric_attributes")  # Its notes change in a step, and are not the module's own.
_OF_EVERY_MODULE = frozenset({*vars(nn.Module()), "forward", *_OF_LIGHTNING})
_SMALL = 2**16  # Up to this many elements, a copy on every step costs less than finding out whether it is needed.
_SHORT = 16  # A longer list of tensors is a log that grows, not state that is written in place.
_WORTH_A_GUESS = 2**24  # Frozen weights of up to this many elements in all are copied until they are known to rest.
_SAMPLED = 64  # Elements of each tensor. What moves a weight in forward moves all of it, or counts as a write.

_Marks = tuple[dict[str, Any], dict[tuple[Any, ...], Tensor]]
"""Each tensor's shape and version by its name, and the samples of each group by its device, dtype and names."""


@runtime_checkable
class Stateful(Protocol):
    """Anything that torch would checkpoint."""

    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class ModelSnapshot:
    """Saves and restores a model's buffers, its attributes that hold tensors, and the state of other `objects`.

    Weights and large attributes are copied only once forward is known to change them, as a momentum encoder's are.
    `probe` and `unrestorable` find that out.
    """

    def __init__(
        self, model_index: ModelIndex, objects: Sequence[Stateful] = (), written: set[str] | None = None
    ) -> None:
        self._model_index = model_index
        self._objects = objects
        self.written = set() if written is None else written
        """The weights and large attributes that forward is known to change. Snapshots of one model may share it."""
        self.excused: set[tuple[int, str]] = set()
        """Buffers that hold infinities on purpose, such as masks, by module `id` and name."""
        self._copies = TensorCopies()
        self._marks: _Marks | None = None
        self.refresh()

    def refresh(self) -> None:
        """Follow the model index."""
        self.buffers = BufferSnapshot(self._model_index.modules)
        self._tables = [vars(module) for module in self._model_index.modules]
        self._paths = list(self._model_index.paths)
        weight_tables = zip(self._paths, map(torch_private.own_parameters, self._model_index.modules), strict=True)
        self._weight_tables = {path: table for path, table in weight_tables if isinstance(table, dict) and table}
        self._survey(guess=False)

    def _survey(self, *, guess: bool) -> None:
        paths = self._model_index.paths
        self._attributes = [
            (f"{path}.{key}".lstrip("."), vars(module), key)
            for path, module in paths.items()
            for key, value in vars(module).items()
            if key not in _OF_EVERY_MODULE and (value is None or _tensors_of(value) or _is_empty_container(value))
        ]
        self._lazy_weights = list(filter(nn.parameter.is_lazy, self._model_index.weights))
        self.find_weights(guess=guess)

    @property
    def has_drawn_lazy_weights(self) -> bool:
        """Whether a pass has drawn their first values, which a second pass would not draw again."""
        return not all(map(nn.parameter.is_lazy, self._lazy_weights))

    def find_weights(self, *, guess: bool = False) -> None:
        """Take the weights as they are bound now. With `guess`, the frozen ones are copied too."""
        paths = self._model_index.paths
        named = ((name, w) for _, name, w in named_state(paths) if isinstance(w, nn.Parameter))
        weights = {name: w for name, w in named if (type(w) is nn.Parameter or mesh_of(w)) and is_dense(local(w))}
        self._weights = {name: local(weight) for name, weight in weights.items()}
        self.written |= {f"{path}.weight".lstrip(".") for path, module in paths.items() if _renormalises(module)}
        frozen = [name for name, weight in weights.items() if guess and not weight.requires_grad]
        affordable = sum(self._weights[name].numel() for name in frozen) <= _WORTH_A_GUESS
        moving = self.written.union(frozen if affordable else ())
        self._moving = {name: weight for name, weight in self._weights.items() if name in moving}

    def capture(self, *, thorough: bool = False) -> None:
        """With `thorough`, look for new attributes, and prepare `unrestorable`."""
        if thorough:
            self._survey(guess=True)
        self.buffers.capture()
        self._bound = list(map(dict.copy, self._tables))
        self._bound_weights = list(map(dict.copy, self._weight_tables.values()))
        self._containers: list[tuple[Any, Any]] = []
        self._uncopied: dict[str, Tensor] = {}
        self._copied_weights = self._moving.keys()
        copied: list[Tensor] = list(self._moving.values())
        for name, table, key in self._attributes:
            value = table.get(key)
            if isinstance(value, (list, dict, deque)):
                self._containers.append((value, copy.copy(value)))
            for tensor in _tensors_of(value) if value is not None else ():
                if tensor.numel() <= _SMALL or name in self.written:
                    copied.append(tensor)
                else:
                    self._uncopied[name] = tensor
        self._copies.capture(copied)
        self._versions = torch_private.versions(copied), copied
        self._states = [copy.deepcopy(each.state_dict()) for each in self._objects] if self._objects else []
        self._marks = None
        if thorough:
            self.probe()

    def restore(self) -> None:
        flags = list(map(_changed_flags, self._tables, self._bound))
        buffers = [f"{self._paths[at]}.{name}".lstrip(".") for at, name in self.buffers.changed()] if any(flags) else []
        self.buffers.restore()
        versions, copied = self._versions
        now = torch_private.versions(copied)
        changed = {id(tensor) for tensor, old, new in zip(copied, versions, now, strict=True) if old != new}
        self._copies.restore()
        for container, original in self._containers:
            items = _items(container)
            old_items = _items(original)
            is_same = len(items) == len(old_items) and all(map(operator.is_, items, old_items))
            if not is_same and (_tensors_of(items) or _tensors_of(old_items)):
                changed.add(id(container))
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(original)
        rebound = self._rebind_weights()
        owners = {name.rpartition(".")[0] for name in rebound}
        enclosing = _modules_around([*buffers, *rebound, *self.written.intersection(self._copied_weights)])
        for path, table, bound, own_flags in zip(self._paths, self._tables, self._bound, flags, strict=True):
            own = (table.keys() | bound.keys()) - _OF_EVERY_MODULE
            # The module's numbers go back with its tensors, or a cache would no longer have the length noted for it.
            if path in owners or any(_was_changed(bound.get(key), table.get(key), changed) for key in own):
                _put_back(own, table, bound)
            elif path in enclosing:  # Or a flag would go on saying that the tensor has been set from the data.
                _put_back(own_flags, table, bound)
        for each, state in zip(self._objects, self._states, strict=True):
            each.load_state_dict(copy.deepcopy(state))

    def _rebind_weights(self) -> list[str]:
        """Undo `self.codebook = nn.Parameter(...)` in forward. Return the names of such weights.

        A module that has tied a weight or resized it has set itself up, and FSDP swaps in other classes of tensor.
        """
        known = {id(weight) for bound in self._bound_weights for weight in bound.values()}
        rebound = []
        for (path, table), bound in zip(self._weight_tables.items(), self._bound_weights, strict=True):
            for name, old in bound.items():
                new = table.get(name, old)
                if type(old) is nn.Parameter is type(new) and id(new) not in known and new.shape == old.shape:
                    table[name] = old
                    rebound.append(f"{path}.{name}".lstrip("."))
        return rebound

    def restore_counters(self) -> None:
        """After `restore`, put back each module in which only numbers changed. Another may have set itself up."""
        for module, bound in zip(self._model_index.modules, self._bound, strict=True):
            table = vars(module)
            changed = [name for name in table.keys() - _OF_EVERY_MODULE if table[name] is not bound.get(name)]
            before = {name: bound.get(name, getattr(type(module), name, None)) for name in changed}
            if all(type(value) in (int, float) for value in before.values()):
                table.update(before)

    def probe(self) -> None:
        """Note enough of the tensors that are not copied to tell whether the next pass writes to them."""
        if self._marks is None:
            self._marks = self._current_marks()

    def unrestorable(self) -> list[str]:
        """The tensors that were changed since `probe` and cannot be put back. From the next step on they can."""
        if self._marks is None:
            return []
        (marks, samples) = self._marks
        (new_marks, new_samples) = self._current_marks()
        written = [name for name, mark in marks.items() if new_marks.get(name) != mark]
        # A cast is no write, and leaves the group's samples beyond comparing. A 4-bit layer casts its bias, for one.
        for group in samples.keys() & new_samples.keys() if not written else ():
            moved = (samples[group] != new_samples[group]).any(1).tolist()
            written += itertools.compress(group[-1], moved)
        guessed = self._moving.keys()
        self._marks = None
        self.written.update(written)
        unrestorable = [name for name in written if name not in guessed]
        self._moving = {name: weight for name, weight in self._weights.items() if name in self.written}
        return unrestorable

    @torch.no_grad()
    def _current_marks(self) -> _Marks:
        # A write through .data leaves no trace but the values.
        groups: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in (self._weights | self._uncopied).items():
            if tensor.numel() and name not in self.written:
                groups[tensor.device, tensor.dtype][name] = tensor
        marks = {
            name: (tensor.shape, *torch_private.versions([tensor]))
            for group in groups.values()
            for name, tensor in group.items()
        }
        samples = {(*kind, tuple(group)): list(map(_sample, group.values())) for kind, group in groups.items()}
        # As bits, since NaN differs from itself.
        return marks, {group: torch.stack(rows).view(torch.uint8) for group, rows in samples.items()}

    def checked_buffers(self) -> list[Tensor]:
        """The buffers that a healthy pass leaves finite."""
        checked = [buffer for buffer in self.buffers.dense() if buffer.is_floating_point() and buffer.numel()]
        if not self.excused:
            return checked
        live = self.buffers.live()
        modules = self._model_index.modules
        wanted = {id(buffer) for at, name, buffer in live if (id(modules[at]), name) not in self.excused}
        return [buffer for buffer in checked if id(buffer) in wanted]

    def excuse_masks(self) -> bool:
        """Stop checking buffers that forward filled with -Inf and nothing worse. Return whether there were any."""
        before = len(self.excused)
        captured = self.buffers.copies.by_id()
        modules = self._model_index.modules
        checked = set(map(id, self.checked_buffers()))
        for at, name, buffer in self.buffers.live():
            if buffer is None or id(buffer) not in checked or not is_finite_or_masked(buffer):
                continue
            was_there = id(buffer) in captured and torch.equal(captured[id(buffer)], buffer)
            if bool(buffer.isneginf().any()) and (was_there or not torch_private.is_persistent(modules[at], name)):
                self.excused.add((id(modules[at]), name))
        return len(self.excused) > before


class ModuleCounters:
    """The plain numbers and flags that some modules keep as attributes, as they are now."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        attributes = ((vars(module), name, value) for module in modules for name, value in vars(module).items())
        self._numbers = [each for each in attributes if type(each[2]) in (int, float, bool)]

    def restore(self) -> None:
        for table, name, number in self._numbers:
            table[name] = number


def _changed_flags(table: dict[str, Any], bound: dict[str, Any]) -> set[str]:
    own = (table.keys() | bound.keys()) - _OF_EVERY_MODULE
    return {key for key in own if type(table.get(key, bound.get(key))) is bool and table.get(key) is not bound.get(key)}


def _modules_around(names: Iterable[str]) -> set[str]:
    """The paths of the modules that hold the named tensors, at any depth."""
    return {".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)}


def _put_back(keys: set[str], table: dict[str, Any], bound: dict[str, Any]) -> None:
    for key in keys - bound.keys():
        del table[key]
    table.update({key: bound[key] for key in keys & bound.keys()})


def _renormalises(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None


def _sample(tensor: Tensor) -> Tensor:
    """A view of its first elements in memory, or of the very first again and again."""
    has_enough = tensor.numel() >= _SAMPLED and 0 not in tensor.stride()
    return tensor.as_strided((_SAMPLED,), (int(has_enough),))


def _tensors_of(value: Any) -> list[Tensor]:
    """The tensors of an attribute, other than parameters."""
    if isinstance(value, (list, tuple, dict, deque)):
        return [tensor for part in _items(value)[-_SHORT:] for tensor in _tensors_of(part)]
    return [value] if type(value) is Tensor and is_dense(value) and not value.is_inference() else []


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _is_empty_container(value: Any) -> bool:
    return isinstance(value, (list, dict, deque)) and not value


def _was_changed(old: Any, new: Any, changed: set[int]) -> bool:
    if old is new:
        return id(old) in changed or any(id(tensor) in changed for tensor in _tensors_of(old))
    return any(not isinstance(tensor, nn.Parameter) for tensor in nests.tensors_in([old, new]))
