"""An incident's `rows` are the batch's own samples, or None. Every dimension is as long as the batch, to mislead."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safetrain

SIZE, BAD = 4, 1


def rows_for(function, device, bad_value=-1.0):
    """`function` gets a batch of ones, but for one number of sample `BAD`."""
    batch = torch.ones(SIZE, SIZE, SIZE, SIZE, device=device)
    batch[BAD, 2, 2, 2] = bad_value
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = safetrain.Guard(model, optimizer, precision="fp32", policy="raise")
    with pytest.raises(safetrain.TrainingHalted) as halt:
        guard.step(lambda model, x: function(x * model.weight).mean(), batch)
    return halt.value.incident.rows


def eye(x):
    return torch.eye(SIZE, device=x.device)


KEPT = {
    "pointwise": lambda x: (x + x).log(),
    "linear": lambda x: F.linear(x, eye(x), eye(x)[0] * 0).log(),
    "convolution": lambda x: F.conv2d(x, eye(x)[:, :, None, None]).contiguous(memory_format=torch.channels_last).log(),
    "batch norm": lambda x: (F.batch_norm(x, None, None, training=True) + 1).log(),
    "pooling": lambda x: (-F.max_pool2d(-x, 2)).log(),
    "folded into rows": lambda x: x.reshape(-1, SIZE).log(),
    "reduced": lambda x: x.flatten(1).amin(-1).log(),
    "joined": lambda x: torch.cat([x, x[:, 1:]], 1).transpose(1, 2).log(),
    "transposed and back": lambda x: x.transpose(0, 1).transpose(0, 1).log(),
}
MOVED = {
    "flipped": lambda x: x.flip(0).log(),
    "rolled": lambda x: x.roll(1, 0).log(),
    "sorted": lambda x: x[x.flatten(1).sum(1).argsort()].log(),
    "mixed up": lambda x: (0.1 * x + x.flip(0)).log(),
    "time first": lambda x: x.transpose(0, 1).contiguous().log(),
    "over the batch": lambda x: x.amin(0).log(),
    "over the batch from behind": lambda x: x.amin(-4).log(),
    "stacked": lambda x: torch.stack([x.abs(), x.abs(), x, x.abs()]).log(),
    "halves exchanged": lambda x: torch.cat([x[2:], x[:2]]).log(),
    "by a matrix": lambda x: (eye(x).flip(0) @ x.flatten(1)).log(),
    "broadcast": lambda x: (x.flatten(1).amin(1) + eye(x) * 1.5).log(),
    "written by row": lambda x: torch.ones_like(x).index_copy(0, eye(x).flip(0).argmax(1), x).log(),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_sample_is_followed_to_the_op(name, device):
    assert rows_for(KEPT[name], device) == [BAD]


@pytest.mark.parametrize("name", MOVED)
def test_rows_that_are_not_the_samples_are_not_given(name, device):
    assert rows_for(MOVED[name], device) is None


def test_a_singular_gradient_has_the_rows_of_its_forward_op(device):
    assert rows_for(lambda x: x.sqrt().flip(0).cumsum(0), device, 0.0) == [BAD]
    assert rows_for(lambda x: x.flip(0).sqrt() * x.abs(), device, 0.0) is None
    assert rows_for(lambda x: x.flatten(1).amin(1).pow(0.3), device, 0.0) == [BAD]
