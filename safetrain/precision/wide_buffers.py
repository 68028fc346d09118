"""Keeps some of a layer's state in fp32: running statistics that outgrow fp16, or anything whose updates round away."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..state import nests
from ..state.tensors import HALF

SavedLayers = Mapping[str, Mapping[str, Tensor]]


def overflowed_layers(paths: Mapping[str, nn.Module]) -> set[str]:
    """The layers that hold +Inf in an fp16 buffer. It reads from the device."""
    return {
        path
        for path, layer in paths.items()
        if any(each.dtype == torch.float16 and each.isposinf().any() for each in layer.buffers(recurse=False))
    }


def widen(
    layer: nn.Module, half: torch.dtype = torch.float16, names: Iterable[str] = (), *, computes_in_fp32: bool = True
) -> None:
    """Store `names` in fp32. The layer's inputs and outputs stay in `half`, so it goes on working outside a step too.

    A layer that `computes_in_fp32` may write to its state, and all its buffers are widened. Any other is given its
    weights rounded, as they were.
    """
    if _is_widened(layer):
        return
    buffers = [name for name, each in layer.named_buffers(recurse=False) if each.dtype == half and computes_in_fp32]
    names = list(dict.fromkeys([*buffers, *names]))
    forward = _forward_in_fp32 if computes_in_fp32 else _forward_with_rounded_weights
    vars(layer)["forward"] = functools.partial(forward, layer, names, half)
    _store(layer, torch.float32)


def cover_parents(paths: Mapping[str, nn.Module]) -> list[nn.Module]:
    """Round weights for their layers' parents too, which may use them without a call, as torch's encoder layers do."""
    covered = []
    for path in [path for path, layer in paths.items() if path and _rounds_weights(layer) and _wide_state(layer)]:
        parent = paths.get(path.rpartition(".")[0])
        if parent is None or "forward" in vars(parent):
            continue
        if all(_rounds_weights(each) for each in parent.modules() if torch_private.own_parameters(each)):
            widen(parent, vars(paths[path])["forward"].args[2], computes_in_fp32=False)
            covered.append(parent)
    return covered


def widen_again(layers: Iterable[nn.Module]) -> None:
    """After a snapshot from before `widen` was restored."""
    for layer in filter(_is_widened, layers):
        if any(tensor.dtype in HALF for tensor in _wide_state(layer).values()):
            _store(layer, torch.float32)


def narrow(layer: nn.Module) -> None:
    """Undo `widen`."""
    if _is_widened(layer):
        _store(layer, vars(layer)["forward"].args[2])
        del vars(layer)["forward"]


def state_dict(paths: Mapping[str, nn.Module], *, computes_in_fp32: bool) -> dict[str, dict[str, Tensor]]:
    """The model's own state dict holds these too, but loading that into half-precision tensors rounds them."""
    forward = _forward_in_fp32 if computes_in_fp32 else _forward_with_rounded_weights
    layers = {path: layer for path, layer in paths.items() if _forward_of(layer) is forward}
    widened = {path: state for path, layer in layers.items() if (state := _wide_state(layer))}
    return nests.map_tensors(lambda tensor: tensor.detach().clone(), widened)  # type: ignore[no-any-return]


def load_state_dict(paths: Mapping[str, nn.Module], state: SavedLayers, *, computes_in_fp32: bool) -> None:
    held = {path: _tensors(paths[path], state[path]) for path in state.keys() & paths.keys()}
    # Layers may share a tensor, so all dtypes are read before any changes.
    halves = [(path, each.dtype) for path, tensors in held.items() for each in tensors.values() if each.dtype in HALF]
    for path, half in halves:
        widen(paths[path], half, state[path], computes_in_fp32=computes_in_fp32)
    for path, tensors in held.items():
        for name, tensor in tensors.items():
            if tensor.shape == state[path][name].shape:  # A cache may have grown.
                tensor.data.copy_(state[path][name])
    cover_parents(paths)


def _store(layer: nn.Module, dtype: torch.dtype) -> None:
    for tensor in _wide_state(layer).values():
        tensor.data = tensor.data.to(dtype)


def _forward_of(layer: nn.Module) -> Any:
    return getattr(vars(layer).get("forward"), "func", None)


def _rounds_weights(layer: nn.Module) -> bool:
    return _forward_of(layer) is _forward_with_rounded_weights


def _is_widened(layer: nn.Module) -> bool:
    return _forward_of(layer) in (_forward_in_fp32, _forward_with_rounded_weights)


def _wide_state(layer: nn.Module) -> dict[str, Tensor]:
    _, names, _ = vars(layer)["forward"].args
    return _tensors(layer, names)


def _tensors(layer: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    """State that forward makes is None or missing until then."""
    return {name: each for name in names if isinstance(each := getattr(layer, name, None), Tensor)}


def _forward_with_rounded_weights(
    layer: nn.Module, names: list[str], half: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    floats = {tensor.dtype for tensor in nests.tensors_in((args, kwargs)) if tensor.is_floating_point()}
    # Given only fp32, it is under autocast, or the user has cast the model since.
    is_wanted = floats != {torch.float32}
    # Attention uses the weights of its projection without calling it.
    inner = [each for each in layer.modules() if is_wanted and _rounds_weights(each)]
    originals = [(torch_private.own_parameters(each), _wide_state(each)) for each in inner]
    for parameters, wide in originals:
        parameters.update(_cast(wide, torch.float32, half))
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        for parameters, wide in originals:
            parameters.update(wide)


def _forward_in_fp32(layer: nn.Module, names: list[str], half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward
    given_half = any(tensor.dtype == half for tensor in nests.tensors_in((args, kwargs)))
    if _dtype_of(layer, names[0]) == half and layer.training and torch.is_grad_enabled():
        _store(layer, torch.float32)  # A script's own forward had bound a new tensor before the replay widened the old.
    if _dtype_of(layer, names[0]) != torch.float32:  # The user has cast the model or reset its state since.
        return forward(layer, *args, **kwargs)
    parameters = torch_private.own_parameters(layer)
    originals = dict(parameters)
    args, kwargs = _cast((args, kwargs), half, torch.float32)
    parameters.update(_cast(originals, half, torch.float32))
    try:
        output = forward(layer, *args, **kwargs)
    finally:
        parameters.update(originals)
    return _cast(output, torch.float32, half) if given_half else output


def _dtype_of(layer: nn.Module, name: str) -> torch.dtype | None:
    return getattr(getattr(layer, name, None), "dtype", None)


def _cast(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return nests.map_tensors(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, values)
