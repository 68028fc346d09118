"""Nested state in one safetensors file: tensors as tensors, the rest as JSON. Loading runs no stored code."""

from __future__ import annotations

import dataclasses
import enum
import json
import sys
import types
from collections import Counter, OrderedDict, UserDict, deque, namedtuple
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..errors import CheckpointError
from . import nests
from .shards import mesh_of

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


def save_tree(tree: Any, path: Path) -> None:
    encoder = _Encoder()
    structure = json.dumps(encoder.encode(tree, "state"))
    as_tensor = torch.frombuffer(bytearray(structure.encode()), dtype=torch.uint8)
    safetensors.torch.save_file(encoder.copies() | {"structure": as_tensor}, path)


def load_tree(path: Path) -> Any:
    # Cloned, since the loaded tensors may map a file that is later deleted.
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    return _decode(json.loads(tensors["structure"].numpy().tobytes()), tensors)


def require_storable(tree: Any) -> None:
    """Raise now what `save_tree` would raise later, without copying any tensor."""
    _Encoder().encode(tree, "state")


def is_composite(tensor: Tensor) -> bool:
    """Whether it is made of other tensors, as torchao's quantised weights and low-bit optimizer state are."""
    return hasattr(tensor, "__tensor_flatten__")


def copy_of(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy that shares no memory. A composite's own `clone` or `to` may be missing, or leave its parts shared."""
    if not is_composite(tensor) or mesh_of(tensor) is not None:
        return tensor.detach().to(device, copy=True)
    parts, *rest = _unflatten_arguments(tensor)
    kind: Any = type(tensor)
    return cast(Tensor, kind.__tensor_unflatten__({name: copy_of(part, device) for name, part in parts.items()}, *rest))


def _unflatten_arguments(composite: Any) -> list[Any]:
    """The arguments with which its class's `__tensor_unflatten__` makes it again."""
    names, attributes = composite.__tensor_flatten__()
    return [{name: getattr(composite, name) for name in names}, attributes, composite.shape, composite.stride()]


def flatten_composites(composites: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, Tensor], str]:
    """The plain tensors inside `composites`, under names that start with `prefix`, and their structure as JSON."""
    encoder = _Encoder(prefix)
    structure = json.dumps({name: encoder.encode(each, name) for name, each in composites.items()})
    return encoder.copies(), structure


def unflatten_composites(parts: dict[str, Tensor], structure: str) -> dict[str, Tensor]:
    """Undo `flatten_composites`."""
    return {name: _decode(each, parts) for name, each in json.loads(structure).items()}


def storable(tensor: Tensor) -> Tensor:
    """A contiguous CPU copy that shares memory with nothing, as safetensors wants it."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


class _Encoder:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._names: dict[Tensor, str] = {}

    def copies(self) -> dict[str, Tensor]:
        """The tensors that were met, by the names that stand for them."""
        return {name: storable(tensor) for tensor, name in self._names.items()}

    def encode(self, value: Any, where: str) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return [self.encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if isinstance(value, Tensor):
            return self._tensor(value, where)
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufU":
            return {"numpy": value.tolist(), "dtype": value.dtype.str, "scalar": isinstance(value, np.generic)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, torch.dtype):
            return {"torch_dtype": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"torch_device": str(value)}
        if type(value) in _SEQUENCES.values():
            return {"sequence": type(value).__name__, "items": self.encode(list(value), where)}
        named = _class_name(value)
        if isinstance(value, enum.Enum):
            return named | {"member": value.name}
        if isinstance(value, (Mapping, tuple, list)) or dataclasses.is_dataclass(value):
            items = [[self.encode(k, where), self.encode(v, f"{where}[{k!r}]")] for k, v in nests.children(value)]
            form = _form_of(value)
            return named | {form: items} | ({"names": value._fields} if hasattr(value, "_fields") else {})
        raise CheckpointError(
            f"{where} is a {type(value).__qualname__}, which cannot be stored without pickle. "
            "Use tensors, arrays, numbers, strings and containers of them."
        )

    def _tensor(self, tensor: Tensor, where: str) -> Any:
        if is_composite(tensor):
            return _class_name(tensor) | {"composite": self.encode(_unflatten_arguments(tensor), where)}
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            return {"sparse": self.encode([tensor.indices(), tensor.values(), list(tensor.shape)], where)}
        if tensor.is_complex():
            return {"complex": self.encode(torch.view_as_real(tensor.resolve_conj()), where)}
        stored: dict[str, Any] = {"tensor": self._names.setdefault(tensor, f"{self._prefix}{len(self._names)}")}
        # A fused optimizer needs its state laid out like its weights, which may be channels-last.
        if not tensor.is_contiguous():
            stored["stride"] = torch.empty_like(tensor, device="meta").stride()
        return stored


def _decode(stored: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(stored, list):
        return [_decode(item, tensors) for item in stored]
    if not isinstance(stored, dict):
        return stored
    match stored:
        case {"tensor": name, "stride": stride}:
            return tensors[name].new_empty_strided(tensors[name].shape, stride).copy_(tensors[name])
        case {"tensor": name}:
            return tensors[name]
        case {"sparse": parts}:
            return torch.sparse_coo_tensor(*_decode(parts, tensors), check_invariants=True)
        case {"complex": pairs}:
            return torch.view_as_complex(_decode(pairs, tensors))
        case {"numpy": values, "dtype": dtype, "scalar": scalar}:
            return np.array(values, dtype=dtype)[()] if scalar else np.array(values, dtype=dtype)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"torch_dtype": name}:
            return getattr(torch, name)
        case {"torch_device": name}:
            return torch.device(name)
        case {"composite": arguments}:
            kind: Any = _imported_class(stored)
            if not issubclass(kind, Tensor) or not hasattr(kind, "__tensor_unflatten__"):
                raise CheckpointError(
                    f"The file holds a {stored['class']} of {stored['module']}, which this program has not imported. "
                    "Quantise the model, and choose the optimizer, as in the run that wrote it."
                )
            return cast(Any, kind).__tensor_unflatten__(*_decode(arguments, tensors))
        case {"sequence": name, "items": items}:
            return _SEQUENCES[name](_decode(items, tensors))
    return _decode_object(stored, tensors)


def _form_of(container: Any) -> str:
    if isinstance(container, Mapping):
        return "mapping"
    return "list" if isinstance(container, (tuple, list)) else "fields"


def _class_name(value: Any) -> dict[str, Any]:
    return {"module": type(value).__module__, "class": type(value).__qualname__}


def _imported_class(stored: dict[str, Any]) -> Any:
    """The class that `_class_name` named, or `object`. Nothing is imported on a file's say-so."""
    kind: Any = sys.modules.get(stored["module"])
    for name in stored["class"].split("."):
        kind = getattr(kind, "__dict__", {}).get(name)
    return kind if isinstance(kind, type) else object


def _decode_object(stored: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    kind = _imported_class(stored)  # Only plain containers are rebuilt.
    if "member" in stored:
        return kind[stored["member"]] if issubclass(kind, enum.Enum) else stored["member"]
    if "list" in stored:
        values = [value for _, value in _decode(stored["list"], tensors)]
        if "names" in stored and not issubclass(kind, tuple):
            return namedtuple("Stored", stored["names"], rename=True)(*values)
        return tuple.__new__(kind, values) if issubclass(kind, tuple) else values
    if "mapping" in stored:
        items = dict(_decode(stored["mapping"], tensors))
        if not issubclass(kind, UserDict):
            return _MAPPINGS.get(stored["class"], dict)(items)
        wrapper = object.__new__(kind)
        wrapper.data = items
        return wrapper
    fields = _decode(stored["fields"], tensors)
    if not dataclasses.is_dataclass(kind):
        return types.SimpleNamespace(**dict(fields))
    instance: Any = object.__new__(cast(type, kind))
    nests.assign(instance, fields)
    return instance
