"""State outside the model that the user's code names: variables, a helper's attributes, a hook's list, generators."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import random
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ... import torch_private

_ABSENT = object()
_CONTENTS = "cell_contents"
_LIBRARIES = frozenset({"torch", "safetrain", *sys.stdlib_module_names})
_NUMBERS = (int, float, bool)
_LOGS = (list, deque)
_MAPPINGS = (dict, OrderedDict, defaultdict)
_FEW = 16  # A longer container holds data, and no further state.
_LONGEST = 2**12
_DEEPEST = 8
_NESTING = 4
_Names = frozenset[str]


class OutsideState:
    """A shallow snapshot of what some modules, their hooks and other functions can reach by name.

    Going by the names in their code keeps it out of data loaders, and of what other threads are changing.
    """

    def __init__(self, restored_elsewhere: Iterable[nn.Module]) -> None:
        modules = list(restored_elsewhere)
        self._models = set(map(id, modules))
        self._seen: dict[tuple[int, object], Any] = {}
        self._tables: list[tuple[Any, dict[str, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[Callable[[], Any]] = []
        self.add(*modules)

    def add(self, *roots: Any) -> None:
        for root in roots:
            self._note_callable(root, _DEEPEST)

    def restore(self, *, with_logs: bool = False) -> None:
        """Put back the generators, and the rest if a tensor is among it. A list that has grown only `with_logs`."""
        for put_back in self._generators:
            put_back()
        rebound = [
            (table, name, old, new)
            for table, bound in self._tables
            for name, old in bound.items()
            if (new := _get(table, name)) is not old
        ]
        changed = [
            (container, original, items)
            for container, original in self._containers
            if (with_logs or type(container) in _MAPPINGS or len(container) <= len(original))
            and (items := _differing_items(container, original))
        ]
        if not any(_holds_a_tensor(each[2:], _NESTING) for each in (*rebound, *changed)):
            return
        for table, name, old, _ in rebound:
            _set(table, name, old)
        for container, original, _ in changed:
            container.clear()
            (container.update if type(container) in _MAPPINGS else container.extend)(original)

    def _is_new(self, value: Any, seen_as: object = None) -> bool:
        is_new = (id(value), seen_as) not in self._seen
        self._seen[id(value), seen_as] = value  # Or another object could get its id.
        return is_new

    def _note_callable(self, value: Any, depth: int) -> None:
        call = vars(type(value)).get("__call__")
        if type(call) is types.FunctionType and not issubclass(type(value), nn.Module):
            value = types.MethodType(call, value)
        self._note(value, frozenset(), depth)

    def _note(self, value: Any, names: _Names, depth: int) -> None:
        kind = type(value)
        if not depth or kind in (*_NUMBERS, str, torch.Tensor) or not self._is_new(value, names):
            return
        if kind in _GENERATORS:
            self._generators.append(_GENERATORS[kind](value))
        elif kind is types.FunctionType:
            self._note_function(value, (), depth)
        elif kind is types.MethodType:
            self._note_function(value.__func__, [value.__self__], depth)
        elif kind is functools.partial:
            self._note(value.func, names, depth - 1)
            self._note_function(value.func, [*value.args, *value.keywords.values()], depth)
        elif kind in (tuple, *_LOGS, *_MAPPINGS):
            if kind is not tuple and len(value) <= _LONGEST and self._is_new(value):
                self._containers.append((value, copy.copy(value)))
            for item in _items(value) if len(value) <= _FEW else ():
                self._note(item, names, depth - 1)
        elif issubclass(kind, nn.Module):
            self._note_module(value, names, depth)
        elif names and (kind is types.SimpleNamespace or _is_the_users(kind.__module__)):
            table = _attributes(value)
            self._note_table(table, names | _numbers_in(table), names, depth)

    def _note_module(self, module: nn.Module, names: _Names, depth: int) -> None:
        table = vars(module)
        if id(module) in self._models:
            for value in [table[name] for name in names & table.keys()]:
                if type(value) not in (*_LOGS, *_MAPPINGS):
                    self._note(value, names, depth - 1)
        elif names:
            for each in (table, torch_private.own_buffers(module)):
                if type(each) in _MAPPINGS:  # A scripted module's are views of its compiled self.
                    self._note_table(each, names, names, depth)
        if self._is_new(module):
            generators = {name for name, value in table.items() if type(value) in _GENERATORS}
            self._note_table(table, generators | _numbers_in(table), frozenset(), _DEEPEST)
            for forward in _methods(module, frozenset({"forward"})):
                self._note_function(forward, [module], _DEEPEST)
            for function in (table.get("forward"), *torch_private.own_hooks(module)):
                self._note_callable(function, _DEEPEST)
            for child in module.children():
                self._note(child, frozenset(), _DEEPEST)

    def _note_function(self, function: Any, arguments: Iterable[Any], depth: int) -> None:
        """The first of the `arguments` that it is bound to may have further methods."""
        if type(function) is not types.FunctionType or not depth:
            return
        arguments = list(arguments)
        self._note_function(vars(function).get("__wrapped__"), arguments, depth - 1)
        if not (_is_the_users(function.__globals__.get("__name__")) and self._is_new(function, (*map(id, arguments),))):
            return
        names = _names_in(function.__code__)
        for value in (*arguments, *(function.__defaults__ or ())):
            self._note(value, names, depth - 1)
        for method in _methods(arguments[0], names) if arguments else ():
            self._note_function(method, arguments[:1], depth - 1)
        for cell in function.__closure__ or ():
            self._note_table(cell, [_CONTENTS], names, depth)
        if self._is_new(function, "globals"):
            self._note_table(function.__globals__, names, names, depth)

    def _note_table(self, table: Any, keys: Iterable[str], names: _Names, depth: int) -> None:
        bound = {key: _get(table, key) for key in keys}
        self._tables.append((table, bound))
        for value in bound.values():
            if value is not _ABSENT:
                self._note(value, names, depth - 1)


_GENERATORS: dict[type, Callable[[Any], Callable[[], Any]]] = {
    torch.Generator: lambda each: functools.partial(each.set_state, each.get_state()),
    np.random.RandomState: lambda each: functools.partial(each.set_state, each.get_state(legacy=False)),
    np.random.Generator: lambda each: functools.partial(setattr, each.bit_generator, "state", each.bit_generator.state),
    random.Random: lambda each: functools.partial(each.setstate, each.getstate()),
}
"""For each kind, what makes the function that puts one back."""


@functools.lru_cache(maxsize=1024)
def _is_the_users(module_name: object) -> bool:
    """A library may set itself up in its first call, in places that no name leads to. Half of that must not go."""
    file = _attributes(sys.modules.get(str(module_name))).get("__file__")
    return str(module_name).partition(".")[0] not in _LIBRARIES and "-packages" not in str(file)


def _numbers_in(table: dict[str, Any]) -> _Names:
    """They may say whether a tensor is there, or how long it is."""
    return frozenset(name for name, value in list(table.items()) if type(value) in _NUMBERS)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _methods(owner: Any, names: _Names) -> Iterator[Any]:
    yield from map(_attributes(owner).get, names)
    for kind in type(owner).__mro__:
        if _is_the_users(kind.__module__):
            yield from (vars(kind)[name] for name in names & vars(kind).keys())


def _attributes(value: Any) -> dict[str, Any]:
    """Without asking a proxy or a lazy module, which would run its own code."""
    with contextlib.suppress(AttributeError, TypeError):
        if type(table := object.__getattribute__(value, "__dict__")) is dict:
            return table
    return {}


def _get(table: Any, name: str) -> Any:
    if type(table) is not types.CellType:
        return table.get(name, _ABSENT)
    with contextlib.suppress(ValueError):
        return table.cell_contents
    return _ABSENT


def _set(table: Any, name: str, value: Any) -> None:
    is_a_cell = type(table) is types.CellType
    if is_a_cell and value is _ABSENT:
        del table.cell_contents
    elif is_a_cell:
        table.cell_contents = value
    elif value is _ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


def _items(container: Any) -> list[Any]:
    return list(container.values() if type(container) in _MAPPINGS else container)


def _holds_a_tensor(value: Any, depth: int) -> bool:
    """It looks only so far, since the user's objects may be large, or refer to themselves."""
    if issubclass(type(value), torch.Tensor):
        return True
    if issubclass(type(value), dict):
        parts: Iterable[Any] = dict.values(value)
    elif issubclass(type(value), (tuple, *_LOGS)):
        parts = value
    else:
        parts = _attributes(value).values() if dataclasses.is_dataclass(type(value)) else ()
    return depth > 0 and any(_holds_a_tensor(part, depth - 1) for part in list(itertools.islice(parts, _FEW)))


def _differing_items(container: Any, original: Any) -> list[Any]:
    now = {id(item): item for item in _items(container)}
    before = {id(item): item for item in _items(original)}
    return [now.get(key, before.get(key)) for key in now.keys() ^ before.keys()]
