"""Meetings of the ranks that are no collectives."""

import pytest
import torch

from safetrain.parallel.ranks import all_ranks
from tests.sharded.ranks import on_ranks


@pytest.mark.slow
@on_ranks(2)
def test_ranks_that_wait_for_different_reasons_do_not_meet():
    ranks = all_ranks(torch.device("cpu"))
    ranks.gather(None)
    assert not ranks.all_arrive_within(0.5, f"the reason of rank {ranks.rank}")
    assert ranks.all_arrive_within(60, "a shared reason")
