"""Notes about objects, such as storages, that go when their object does.

`weakref`'s own tables can crash Python 3.11 and older once they are in a dead cycle, as a finished observer is. When
one of their keys dies, Python allocates while it walks that key's references, and the collector may free them under it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any, Generic, TypeVar, overload

_Value = TypeVar("_Value")
_References = dict[int, "weakref.ref[Any]"]

_OUT_OF_THE_COLLECTORS_REACH: dict[int, tuple[weakref.ref[Any], _References]] = {}
"""Each table and its references. Those of dead tables are dropped when the next one is made."""


class WeakTable(Generic[_Value]):
    """Like `WeakKeyDictionary`, with keys that are told apart by identity."""

    def __init__(self, items: Iterable[tuple[object, _Value]] = ()) -> None:
        for key, (table, _) in _OUT_OF_THE_COLLECTORS_REACH.copy().items():
            if table() is None:
                _OUT_OF_THE_COLLECTORS_REACH.pop(key, None)
        self._values: dict[int, _Value] = {}
        self._references: _References = {}
        _OUT_OF_THE_COLLECTORS_REACH[id(self._references)] = weakref.ref(self), self._references
        self.update(items)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._values

    def __getitem__(self, key: object) -> _Value:
        return self._values[id(key)]

    def __setitem__(self, key: object, value: _Value) -> None:
        if id(key) not in self._references:
            self._references[id(key)] = weakref.ref(key, functools.partial(_forget, weakref.ref(self), id(key)))
        self._values[id(key)] = value

    @overload
    def get(self, key: object) -> _Value | None: ...

    @overload
    def get(self, key: object, default: _Value) -> _Value: ...

    def get(self, key: object, default: _Value | None = None) -> _Value | None:
        return self._values.get(id(key), default)

    def pop(self, key: object) -> _Value | None:
        return self._values.pop(id(key), None)

    def setdefault(self, key: object, value: _Value) -> _Value:
        if key not in self:
            self[key] = value
        return self[key]

    def update(self, items: Iterable[tuple[object, _Value]]) -> None:
        for key, value in items:
            self[key] = value


class WeakMarks(WeakTable[None]):
    """Like `WeakSet`."""

    def __init__(self, members: Iterable[object] = ()) -> None:
        super().__init__((member, None) for member in members)

    def add(self, member: object) -> None:
        self[member] = None


def _forget(owner: weakref.ref[WeakTable[Any]], key: int, _: object) -> None:
    table = owner()
    if table is not None:
        table._references.pop(key, None)
        table._values.pop(key, None)
