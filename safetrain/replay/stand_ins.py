"""Other arguments for a script's call that raised over its values, so that the script can reach its backward."""

from __future__ import annotations

import ast
import linecache

import torch
from torch import Tensor


def without_bad_values(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.5, 0.5, 0.5) if tensor.is_floating_point() else tensor


def with_other_values(tensor: Tensor) -> Tensor:
    """Noise between 0 and 1, which keeps the tensor's place in the graph and draws on no generator of the script's."""
    if not tensor.is_floating_point():
        return tensor
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return without_bad_values(tensor) * 0 + noise.to(tensor)


def is_handled_at(file: str, line: int) -> bool:
    """Whether the line is in a `try` of its own step. One around a whole loop only tidies up at the end."""
    try:
        node: ast.AST = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return False
    is_handled = False
    while inner := [each for each in ast.iter_child_nodes(node) if _spans(each, line)]:
        if isinstance(node, ast.Try) and node.handlers and inner[0] in node.body:
            is_handled = True
        elif isinstance(node, (ast.For, ast.While, ast.FunctionDef)):
            is_handled = False
        node = inner[0]
    return is_handled


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, (ast.stmt, ast.ExceptHandler)) and node.lineno <= line <= (node.end_lineno or 0)
