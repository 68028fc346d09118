"""`safetrain.autocast` with the promotions of a run."""

import pytest
import torch
from torch import nn

import safetrain


def test_a_checkpoint_in_place_of_the_promotions_gets_a_short_error(tmp_path):
    model = nn.Linear(64, 64)
    torch.save(model.state_dict(), tmp_path / "last.ckpt")
    wrong = safetrain.autocast(model=model, promotions=tmp_path / "last.ckpt")
    with pytest.raises(safetrain.CheckpointError, match=r"Pass the promotions\.json") as raised, wrong:
        pass
    assert len(str(raised.value)) < 500
