import copy

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

SHAPES = [(4, 5), (7,), (), (2, 3, 2, 2)]


def make_params(dtype=torch.float32, device="cpu", shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator, dtype=dtype).to(device)) for shape in shapes]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer, seed, scale=1.0):
    """The same gradients for the same seed, in every real dtype."""
    generator = torch.Generator().manual_seed(seed)
    for p in params_of(optimizer):
        values = torch.randint(-64, 65, p.shape, generator=generator) / 32
        p.grad = (values * (1 + 2j) if p.is_complex() else values * scale).to(p)


def train(optimizer, steps, start=0, scale=1.0):
    for seed in range(start, start + steps):
        give_gradients(optimizer, seed, scale)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    return copy.deepcopy(([p.detach() for p in params_of(optimizer)], optimizer.state_dict()["state"]))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def moves(optimizer, steps):
    """How far each element of the first parameter goes in each step of a steady gradient, in learning rates."""
    weight, rows = params_of(optimizer)[0], []
    for _ in range(steps):
        before = weight.detach().clone()
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        rows.append((weight.detach() - before).abs().flatten() / optimizer.param_groups[0]["lr"])
    return torch.stack(rows)


class Calls(TorchFunctionMode):
    """Records the torch functions that compute or read, but not those that look at metadata."""

    READS = frozenset({"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__"})
    METADATA = frozenset({"__get__", "__hash__", "stride"})

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ not in self.METADATA:
            self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))

    @property
    def reads(self):
        return sum(name in self.READS for name in self.names)
