"""How safetrain hooks into code that is not its own: by wrapping one method, in a way that can be undone."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Send calls of `owner.name` to `around(stock, ...)`, and return what undoes that.

    `owner` is one object, or a class or module, which changes it for the whole process.
    """
    stock = getattr(owner, name)
    if isinstance(owner, (type, types.ModuleType)):
        return _wrap_for_all(owner, name, stock, around)
    table = vars(owner)
    own = table.get(name)
    # A bound method is pickled by its name, and would come out as its own wrapper.
    is_bound = isinstance(stock, types.MethodType) and stock.__self__ is owner and own is None
    inner = functools.partial(stock.__func__, owner) if is_bound else stock
    # With the method's signature, which transformers reads, and its attributes, which torch's schedulers do.
    table[name] = functools.update_wrapper(functools.partial(around, inner), stock)
    return functools.partial(_put_back, table, name, own)


def _put_back(table: dict[str, Any], name: str, own: Any) -> None:
    del table[name]
    if own is not None:
        table[name] = own


def _wrap_for_all(owner: Any, name: str, stock: Any, around: Callable[..., Any]) -> Callable[[], None]:
    @functools.wraps(stock)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    def put_back() -> None:
        if getattr(owner, name) is replacement:  # Otherwise another library has wrapped it since.
            setattr(owner, name, stock)

    setattr(owner, name, replacement)
    return put_back
