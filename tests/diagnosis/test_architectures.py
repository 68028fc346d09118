"""Real architectures are healthy in half precision, and so must be left alone."""

import pytest
import torch

from safetrain import Guard
from tests.diagnosis.architectures import BUILDERS

pytestmark = pytest.mark.long

STEPS = 12  # Past the first audits, and the wait for layers without a gradient.


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_tiny_build_raises_no_alarm(name, precision):
    model, loss_fn, make_batch = BUILDERS[name](name)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    guard = Guard(model.train(), optimizer, precision=precision)
    assert all(guard.step(loss_fn, make_batch()).applied for _ in range(STEPS))
    assert [str(incident) for incident in guard.incidents if incident.action != "noted"] == []
    assert len(guard.incidents) <= 1
