"""Small models, data and comparisons that many tests share."""

import copy
import inspect
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from safetrain import torch_private
from safetrain.state import nests


def classifier(seed=0, *, noisy=True):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)] if noisy else [nn.Tanh()]
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Linear(16, 3))


def labelled_batches(count, size=16, device=None):
    generator, device = torch.Generator().manual_seed(1), device or torch.get_default_device()
    inputs = [torch.randn(size, 8, generator=generator, device="cpu").to(device) for _ in range(count)]
    return [(x, x[:, :3].argmax(1)) for x in inputs]


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def mse(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1])


def without_a_derivative(x):
    """Zeros, whose gradient is NaN in an op that safetrain has no sound derivative for."""
    return torch.special.ndtri(0 * x).exp()


def poisoned(batch, row=0):
    x = batch[0].clone()
    x[row, 0] = torch.nan
    return x, batch[1]


def state_of(*owners):
    return copy.deepcopy([owner.state_dict() for owner in owners])


def assert_identical(left, right):
    if isinstance(left, torch.Tensor):
        assert left.dtype == right.dtype
        torch.testing.assert_close(left.to_dense(), right.to_dense(), rtol=0, atol=0, equal_nan=True)
    elif children := nests.children(left):
        others = dict(nests.children(right))
        assert set(dict(children)) == set(others)
        for key, child in children:
            assert_identical(child, others[key])
    else:
        assert left == right


def is_finite(model):
    return all(value.isfinite().all() for value in model.state_dict().values())


def plain_step(model, optimizer, loss_fn, batch):
    optimizer.zero_grad()
    loss = loss_fn(model, batch)
    loss.backward()
    optimizer.step()
    return loss.item()


def scaled_step(model, optimizer, scaler, loss_fn, batch):
    """Stock autocast with a GradScaler."""
    optimizer.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, dtype=torch.float16):
        loss = loss_fn(model, batch)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss.item()


def marked_line(code, mark="# here"):
    lines, first = inspect.getsourcelines(code)
    return first + next(at for at, line in enumerate(lines) if mark in line)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Counted:
    """A loss function that counts its calls."""

    def __init__(self, loss_fn):
        self.loss_fn, self.calls = loss_fn, 0

    def __call__(self, model, batch):
        self.calls += 1
        return self.loss_fn(model, batch)


class Ops(torch_private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def on_op(self, op, args, kwargs):
        self.names.append(torch_private.op_name(op))
        return op(*args, **kwargs)

    @property
    def reads(self):
        return sum(name in ("_local_scalar_dense", "nonzero", "equal") for name in self.names)


class Copies(TorchFunctionMode):
    """Counts the reads from a device that a dispatch mode does not see."""

    reads = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.reads += getattr(func, "__name__", "") in ("tolist", "cpu", "numpy")
        return func(*args, **(kwargs or {}))
