"""Keeps a layer's buffers in fp32, for running statistics that outgrow fp16, or whose updates round away."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..state import nests
from ..state.tensors import HALF


def overflowed_layers(paths: Mapping[str, nn.Module]) -> set[str]:
    """The layers that hold +Inf in an fp16 buffer. It reads from the device."""
    return {
        path
        for path, layer in paths.items()
        if any(each.isposinf().any() for each in _buffers_in(torch.float16, layer))
    }


def widen(layer: nn.Module, half: torch.dtype = torch.float16) -> None:
    """The layer keeps its weights, inputs and outputs in `half`, and so goes on working outside a step too."""
    if _is_widened(layer):
        return
    buffers = _buffers_in(half, layer)
    names = [name for name, buffer in layer.named_buffers(recurse=False) if any(buffer is each for each in buffers)]
    for buffer in buffers:
        buffer.data = buffer.data.float()
    vars(layer)["forward"] = functools.partial(_forward_in_fp32, layer, names, half)


def narrow(layer: nn.Module, half: torch.dtype = torch.float16) -> None:
    """Undo `widen`."""
    for buffer in _wide_buffers(layer).values():
        buffer.data = buffer.data.to(half)
    del vars(layer)["forward"]


def state_dict(paths: Mapping[str, nn.Module]) -> dict[str, dict[str, Tensor]]:
    """The model's own state dict holds these too, but loading that into fp16 buffers makes Inf of them."""
    widened = {path: _wide_buffers(layer) for path, layer in paths.items() if _is_widened(layer)}
    return nests.map_tensors(Tensor.clone, widened)  # type: ignore[no-any-return]


def load_state_dict(paths: Mapping[str, nn.Module], state: Mapping[str, Mapping[str, Tensor]]) -> None:
    for path in state.keys() & paths.keys():
        stored_in = {paths[path].get_buffer(name).dtype for name in state[path]}
        for half in stored_in.intersection(HALF):
            widen(paths[path], half)
        for name, values in state[path].items():
            paths[path].get_buffer(name).copy_(values)


def _buffers_in(half: torch.dtype, layer: nn.Module) -> list[Tensor]:
    return [buffer for buffer in layer.buffers(recurse=False) if buffer.dtype == half]


def _is_widened(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("forward"), "func", None) is _forward_in_fp32


def _wide_buffers(layer: nn.Module) -> dict[str, Tensor]:
    _, names, _ = vars(layer)["forward"].args
    return {name: layer.get_buffer(name) for name in names}


def _forward_in_fp32(layer: nn.Module, names: list[str], half: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward
    given_half = any(tensor.dtype == half for tensor in nests.tensors_in((args, kwargs)))
    if getattr(layer, names[0]).dtype != torch.float32:  # The user has cast the model since.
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


def _cast(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return nests.map_tensors(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, values)
