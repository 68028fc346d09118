"""Every test in this folder runs twice: as it is written, and with its models and batches made on `cuda`.

A test that takes `device` or `simulator`, or is marked `gpu`, `cpu_only` or `long`, runs only as it is written.
"""

import sys

import pytest
import torch
from torch.utils import _device

CONSTRUCTORS = _device._device_constructors()


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if not marks & {"gpu", "cpu_only", "long"} and not {"device", "simulator"} & set(metafunc.fixturenames):
        devices = [
            pytest.param(None, id=pytest.HIDDEN_PARAM),
            pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow]),
        ]
        metafunc.parametrize("default_device", devices, indirect=True)


def constructors_outside_safetrain():
    """safetrain's own tensors get no default device, which would hide one that it makes in the wrong place."""
    if torch.compiler.is_compiling():
        return CONSTRUCTORS
    caller = sys._getframe(1)
    while caller.f_code.co_name in ("__torch_function__", "call_op", "compute", "_on_call"):  # They pass a call on.
        caller = caller.f_back
    return () if caller.f_globals.get("__name__", "").startswith("safetrain.") else CONSTRUCTORS


@pytest.fixture(autouse=True)
def default_device(request, monkeypatch):
    if getattr(request, "param", None) is None:
        yield
        return
    monkeypatch.setattr(_device, "_device_constructors", constructors_outside_safetrain)
    with torch.device(request.param):
        yield
