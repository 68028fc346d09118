"""Keeps a layer's buffers in fp32, for running statistics that outgrow fp16 in a `model.half()`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..state import nests


def overflowed_layers(paths: Mapping[str, nn.Module]) -> set[str]:
    """The layers that hold +Inf in an fp16 buffer. It reads from the device."""
    return {path for path, layer in paths.items() if any(each.isposinf().any() for each in _fp16_buffers(layer))}


def widen(layer: nn.Module) -> None:
    """The layer keeps its weights, inputs and outputs in fp16, and so goes on working outside a step too."""
    if _is_widened(layer):
        return
    buffers = _fp16_buffers(layer)
    names = [name for name, buffer in layer.named_buffers(recurse=False) if any(buffer is each for each in buffers)]
    for buffer in buffers:
        buffer.data = buffer.data.float()
    vars(layer)["forward"] = functools.partial(_forward_in_fp32, layer, names)


def narrow(layer: nn.Module) -> None:
    """Undo `widen`."""
    for buffer in _wide_buffers(layer).values():
        buffer.data = buffer.data.half()
    del vars(layer)["forward"]


def state_dict(paths: Mapping[str, nn.Module]) -> dict[str, dict[str, Tensor]]:
    """The model's own state dict holds these too, but loading that into fp16 buffers makes Inf of them."""
    widened = {path: _wide_buffers(layer) for path, layer in paths.items() if _is_widened(layer)}
    return nests.map_tensors(Tensor.clone, widened)  # type: ignore[no-any-return]


def load_state_dict(paths: Mapping[str, nn.Module], state: Mapping[str, Mapping[str, Tensor]]) -> None:
    for path in state.keys() & paths.keys():
        widen(paths[path])
        for name, values in state[path].items():
            paths[path].get_buffer(name).copy_(values)


def _fp16_buffers(layer: nn.Module) -> list[Tensor]:
    return [buffer for buffer in layer.buffers(recurse=False) if buffer.dtype == torch.float16]


def _is_widened(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("forward"), "func", None) is _forward_in_fp32


def _wide_buffers(layer: nn.Module) -> dict[str, Tensor]:
    _, names = vars(layer)["forward"].args
    return {name: layer.get_buffer(name) for name in names}


def _forward_in_fp32(layer: nn.Module, names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward
    given_fp16 = any(tensor.dtype == torch.float16 for tensor in nests.tensors_in((args, kwargs)))
    if getattr(layer, names[0]).dtype != torch.float32:  # The user has cast the model since.
        return forward(layer, *args, **kwargs)
    parameters = torch_private.own_parameters(layer)
    originals = dict(parameters)
    args, kwargs = nests.map_tensors(_to_fp32, (args, kwargs))
    parameters.update(nests.map_tensors(_to_fp32, originals))
    try:
        output = forward(layer, *args, **kwargs)
    finally:
        parameters.update(originals)
    return nests.map_tensors(_to_fp16, output) if given_fp16 else output


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _to_fp16(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.dtype == torch.float32 else tensor
