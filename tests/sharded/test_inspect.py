"""`safetrain inspect`, on what the ranks of other programs write with torch.distributed.checkpoint."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from safetrain.inspection import checks, layouts
from tests.launching import needs_sharding
from tests.sharded.models import rank
from tests.sharded.ranks import on_ranks

pytestmark = [pytest.mark.slow, needs_sharding]


@on_ranks(2)
def test_the_pieces_of_all_ranks_are_put_together(tmp_path):
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1)).bfloat16()  # Uneven parts, and some empty ones.
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    model(torch.randn(2, 4).bfloat16()).sum().backward()
    optimizer.step()
    if rank() == 1:
        optimizer.state[model[0].bias]["exp_avg"].to_local()[0] = math.nan
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"state_dict": weights, "optimizer_0": state}, checkpoint_id=tmp_path)

    (saved,) = layouts.find(tmp_path)
    assert list(saved.weights) == list(weights)
    for name, weight in weights.items():
        torch.testing.assert_close(saved.weights[name].read(), weight.full_tensor(), rtol=0, atol=0)
    assert checks.examine(saved).problems == {checks.MOMENTS: ["'0.bias' has 1 non-finite first moments"]}
