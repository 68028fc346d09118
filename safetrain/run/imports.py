"""Runs a function as soon as the script has imported a module."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport(importlib.abc.MetaPathFinder):
    """Calls each of the `waiting` functions with its module, once that has been imported."""

    def __init__(self, waiting: Mapping[str, Callable[[Any], object]]) -> None:
        self._waiting = dict(waiting)
        self._looking = False

    def install(self) -> None:
        for name in [name for name in self._waiting if name in sys.modules]:
            self._waiting.pop(name)(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting or self._looking:
            return None
        self._looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ in self._waiting:
                    self._waiting.pop(module.__name__)(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
