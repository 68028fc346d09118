"""A small model with uneven and empty shards, and faults that can be switched on."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from safetrain import torch_private
from safetrain.state import nests


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 15), nn.Linear(15, 8)
        self.gain, self.fault = 1.0, None

    def forward(self, x):
        hidden = self.up(x * self.gain)
        if self.fault == "forward":
            hidden = (-hidden.abs() - 1).log()  # forward
        if self.fault == "backward":
            hidden = hidden + (hidden * 0).sqrt()  # backward
        if self.fault == "huge":
            hidden = hidden + (hidden - hidden.detach()) * 1e30  # huge
        if self.fault == "dead":
            hidden = hidden.clamp(min=100.0) / 100  # dead
        if self.fault == "raise":
            raise KeyError("a bug")
        return x + self.down(hidden * hidden / self.gain**2)  # overflow


class Net(nn.Module):
    """Its head has one row, so all ranks but the first hold an empty shard."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(8, 8), nn.ModuleList([Block(), Block()]), nn.Linear(8, 1)
        self.noise, self.reentrant = nn.Dropout(0.1), reentrant

    def forward(self, x):
        x = self.noise(self.stem(x))
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def device():
    return (
        torch.device("cuda", rank()) if dist.is_initialized() and dist.get_backend() == "nccl" else torch.device("cpu")
    )


@functools.cache
def mesh(replicas=None):
    if replicas is None:
        return init_device_mesh(device().type, (dist.get_world_size(),))
    shape = (replicas, dist.get_world_size() // replicas)
    return init_device_mesh(device().type, shape, mesh_dim_names=("replicate", "shard"))


def plain(dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options).to(device(), dtype)


def sharded(policy=None, replicas=None, **options):
    model = plain(**options)
    policy = MixedPrecisionPolicy(param_dtype=policy, reduce_dtype=policy and torch.float32)
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh(replicas), mp_policy=policy)
    return model


def batch(number):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * number + rank())).to(device())


def loss_fn(model, x):
    return (model(x.to(model.stem.weight.dtype)).float() - 1).square().mean()


def whole(nest):
    """A copy, in which sharded tensors are gathered."""
    return nests.map_tensors(lambda t: (t.full_tensor() if isinstance(t, DTensor) else t).detach().cpu().clone(), nest)


def is_at_rest(model):
    """Whether it holds nothing but its shards."""
    units = [unit for unit in model.modules() if torch_private.is_sharded_unit(unit)]
    gathered = [weight for unit in units for weight in torch_private.gathered_weights(unit).values()]
    return all(isinstance(w, DTensor) and w.grad is None for w in model.parameters()) and all(
        weight.grad is None and not weight.untyped_storage().nbytes() for weight in gathered
    )


def same_everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return all(each == values[0] for each in values)
