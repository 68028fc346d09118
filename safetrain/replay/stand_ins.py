"""Other arguments for a script's call that raised over its values, so that the script can reach its backward."""

from __future__ import annotations

import ast
import contextlib
import itertools
import linecache
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from ..state import nests
from ..state.tensors import is_finite


def stand_in_result(
    error: Exception, function: Any, arguments: Any, in_fp32: contextlib.AbstractContextManager[Any] | None
) -> Any:
    """What the call that raised `error` gives without its bad values, in fp32, or on noise. Or else that error."""
    attempts: list[tuple[Any, Any]] = []
    if not all(map(is_finite, nests.tensors_in(arguments))):
        attempts.append((contextlib.nullcontext(), nests.map_tensors(without_bad_values, arguments)))
    elif in_fp32 is not None:
        attempts.append((in_fp32, arguments))
    attempts.append((contextlib.nullcontext(), nests.map_tensors(with_other_values, arguments)))
    for context, (args, kwargs) in attempts:
        with contextlib.suppress(Exception), context:
            return function(*args, **kwargs)
    raise error


def without_bad_values(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.5, 0.5, 0.5) if tensor.is_floating_point() else tensor


def with_other_values(tensor: Tensor) -> Tensor:
    """Noise between 0 and 1, which keeps the tensor's place in the graph and draws on no generator of the script's."""
    if not tensor.is_floating_point():
        return tensor
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return without_bad_values(tensor) * 0 + noise.to(tensor)


def valid_values(constraint: constraints.Constraint, tensor: Tensor) -> Tensor | None:
    """Other values that a distribution accepts, if torch knows how to make them."""
    try:
        valid: Tensor = transform_to(constraint)(with_other_values(tensor))
    except NotImplementedError:
        return None
    return valid if valid.shape == tensor.shape else None


def require_valid(constraint: Any, message: str, tensor: Tensor) -> Tensor:
    """A distribution's validation of one argument."""
    if not constraint.check(tensor).all():
        raise ValueError(message)
    return tensor


def is_handled(lines: Iterable[tuple[str, int]]) -> bool:
    """Whether the running `lines`, innermost first, meet a `try` or `suppress` before a loop. Later it tidies up."""
    for file, line in lines:
        for node, inner in reversed(_enclosing(file, line)):
            if isinstance(node, ast.Try) and node.handlers and inner in node.body:
                return True
            if isinstance(node, ast.With) and any("suppress(" in ast.unparse(item) for item in node.items):
                return True
            if isinstance(node, (ast.For, ast.While)):
                return False
            if isinstance(node, ast.FunctionDef):
                break
    return False


def _enclosing(file: str, line: int) -> list[tuple[ast.AST, ast.AST]]:
    """The statements around a line, outermost first, each with the next."""
    try:
        nodes: list[ast.AST] = [ast.parse("".join(linecache.getlines(file)))]
    except SyntaxError:
        return []
    while inner := [each for each in ast.iter_child_nodes(nodes[-1]) if _spans(each, line)]:
        nodes.append(inner[0])
    return list(itertools.pairwise(nodes))


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, (ast.stmt, ast.ExceptHandler)) and node.lineno <= line <= (node.end_lineno or 0)
