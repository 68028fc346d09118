"""The contents of a `torch.save` file, with each tensor left on the disk until it is asked for.

`torch.load` either refuses a file that holds an object of the user's, or runs whatever the file names. Here no name is
imported: each stands for a function of this module, or for an empty placeholder.
"""

from __future__ import annotations

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from .safetensors_files import StoredTensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "QInt32Storage": torch.int32,
    "ShortStorage": torch.int16,
}


def is_torch_file(head: bytes) -> bool:
    return head.startswith(b"PK\x03\x04") or _LEGACY_MAGIC in head


def load(path: Path) -> Any:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        return _load_zip(file, path, 0) if is_zip else _load_legacy(file, path)


def load_piece(path: Path, start: int, length: int) -> Any:
    """What `torch.save` wrote into that part of a file."""
    with path.open("rb") as file:
        file.seek(start)
        return _load_zip(io.BytesIO(file.read(length)), path, start)


def load_pickle(path: Path) -> Any:
    """A plain pickle. Each of its objects becomes a dict of its attributes, with the `arguments` of its call."""
    with path.open("rb") as file:
        return _InertUnpickler(file, path, {}).load()


def _load_zip(file: IO[bytes], path: Path, start: int) -> Any:
    """`file` holds the bytes of `path` from `start` on."""
    archive = zipfile.ZipFile(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries or entries["data.pkl"].compress_type != zipfile.ZIP_STORED:
        raise ValueError("this zip archive is not as torch.save writes it; if it holds a checkpoint, unpack it")
    if entries["data.pkl"].CRC:
        archive.read(entries["data.pkl"])  # It raises if the checksum does not match.
    starts = {}
    for name, entry in entries.items():
        file.seek(entry.header_offset + 26)  # The lengths of the name and the padding, which the values follow.
        starts[name.removeprefix("data/")] = sum(struct.unpack("<HH", file.read(4))) + file.tell() + start
    file.seek(starts["data.pkl"] - start)
    return _InertUnpickler(file, path, starts).load()


def _load_legacy(file: IO[bytes], path: Path) -> Any:
    """Five pickles, then each storage's length and values."""
    starts: dict[str, int] = {}
    readers = [_InertUnpickler(file, path, starts) for _ in range(5)]
    *_, contents, keys = [reader.load() for reader in readers]
    end = file.tell()
    for key in keys:
        starts[key] = end + 8
        end = starts[key] + readers[3].sizes[key]
    if end > path.stat().st_size:
        raise EOFError(f"it has {path.stat().st_size} of {end} bytes")
    return contents


class _Placeholder(dict[Any, Any]):
    """Stands for any class, function or object that a file names. It only keeps the attributes and items."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __call__(self, *_: Any) -> _Placeholder:
        return _Placeholder()

    def __setstate__(self, state: Any) -> None:
        for part in state if isinstance(state, tuple) else [state]:
            self.update(part if isinstance(part, dict) else {})

    def append(self, item: Any) -> None:
        self[len(self)] = item


class _InertUnpickler(pickle._Unpickler):
    """The one written in Python. With a single damaged index, the one in C fills many gigabytes."""

    def __init__(self, file: IO[bytes], path: Path, starts: dict[str, int]) -> None:
        super().__init__(file, encoding="latin1")
        self._path = path
        self._starts = starts
        self.sizes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
                return self._tensor
            case "torch", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch", "_rebuild_from_type_v2":
                return _subclass
            case "torch", _ if name.endswith("Storage"):
                return _STORAGES.get(name, torch.uint8)
            case "torch", _ if isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            case "numpy", "scalar":
                return _numpy_number
            case "_codecs", "encode":
                return lambda text, _: text.encode("latin1")
        return _Placeholder

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":
            return _Placeholder
        _, dtype, key, _, length, *_ = saved
        self.sizes[key] = length * dtype.itemsize
        return key, dtype

    def _tensor(self, storage: Any, offset: int, shape: Any, stride: Any, *rest: Any) -> StoredTensor:
        key, dtype = storage
        dtype = next((each for each in rest if isinstance(each, torch.dtype)), dtype)

        def read() -> Tensor:
            if 0 in shape:
                return torch.empty(0)
            span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
            start = self._starts[key] + offset * dtype.itemsize
            stored = np.memmap(self._path, np.uint8, "c", start, span * dtype.itemsize)
            aligned = stored.copy() if start % dtype.itemsize else stored
            return torch.from_numpy(aligned).view(dtype).as_strided(shape, stride)

        return StoredTensor(tuple(shape), read, place=(self._path, key, offset))


def _subclass(rebuild: Any, _: Any, arguments: Any, attributes: Any) -> Any:
    """A tensor of a class of its own, or with attributes. One that is made of other tensors has them there."""
    tensor = rebuild(*arguments)
    return tensor if isinstance(tensor, StoredTensor) else attributes


def _numpy_number(dtype: Any, data: Any) -> Any:
    """A step or a learning rate may be one."""
    code = dtype.arguments[0]
    is_number = code in ("f4", "f8", "i4", "i8") and isinstance(data, bytes)
    return np.frombuffer(data, code).item() if is_number else None
