import collections
import dataclasses
import enum
import math

import numpy as np
import pytest
import torch

from safetrain import CheckpointError
from safetrain.state import nests
from safetrain.state.storage import load_tree, save_tree
from tests.helpers import assert_identical

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


class Encoding(collections.UserDict):
    pass


VALUES = [
    {1: "a", (2, 3): [None, True, 0.1, 2**80, math.inf], "tensor": "not one"},
    collections.Counter({30: 1}),
    Pair(torch.ones(2, dtype=torch.bfloat16), {1, 2}),
    Box(Encoding(ids=torch.arange(3))),
    (Colour.RED, b"\x00", torch.float16, np.float32(0.1), torch.Size([2])),
    torch.eye(3).to_sparse(),
    torch.ones(2, dtype=torch.complex64),
    torch.zeros(0, 3),
]


@pytest.mark.parametrize("value", VALUES)
def test_state_comes_back_with_its_types(value, tmp_path):
    save_tree(value, tmp_path / "state")
    loaded = load_tree(tmp_path / "state")
    assert type(loaded) is type(value)
    assert_identical(loaded, value)


def test_channels_last_tensors_keep_their_layout(tmp_path):
    tensor = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    save_tree([tensor], tmp_path / "state")
    (loaded,) = load_tree(tmp_path / "state")
    assert loaded.stride() == tensor.stride() and torch.equal(loaded, tensor)


def test_what_needs_pickle_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"state\['hooks'\]\[0\] is a function"):
        save_tree({"hooks": [lambda: 1]}, tmp_path / "state")


def test_mapping_over_a_nest_keeps_its_types_and_leaves_it_alone():
    nest = Pair(Box(Encoding(ids=torch.zeros(1))), ["text", torch.zeros(1)])
    mapped = nests.map_tensors(lambda tensor: tensor + 1, nest)
    assert (mapped.left.content["ids"], mapped.right) == (1, ["text", 1])
    assert (nest.left.content["ids"], type(mapped.left.content)) == (0, Encoding)
    assert [name for name, _ in nests.named_tensors(nest)] == ["batch[0].content['ids']", "batch[1][1]"]
