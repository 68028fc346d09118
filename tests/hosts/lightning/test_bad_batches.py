"""Bad micro-batches, and gradients that a hook spoils, in a protected Lightning Trainer."""

import math

import pytest
import torch

from tests.helpers import is_finite
from tests.hosts.lightning.models import Classifier, batches, fit


class WithSgd(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_the_rest_of_a_window_is_applied_and_logged(bad, tmp_path):
    rest = [batch for at, batch in enumerate(batches(3)) if at != bad]
    stock = fit(tmp_path, WithSgd(noisy=False), rest, stock=True, accumulate_grad_batches=2)
    ours = fit(tmp_path, WithSgd(noisy=False), batches(3, bad=[bad]), accumulate_grad_batches=3)
    torch.testing.assert_close(ours.module.state_dict(), stock.module.state_dict())
    assert ours.rows[-1] == pytest.approx(stock.rows[-1])
    assert all(math.isfinite(value) for row in ours.rows for value in row.values())
    assert [(each.action, each.micro_batch) for each in ours.protection.incidents] == [("dropped", bad)]


def test_gradients_that_a_hook_spoils_are_not_applied(tmp_path):
    class Centring(WithSgd):
        def on_before_optimizer_step(self, optimizer):
            self.net[0].weight.grad /= self.global_step != 3

    assert not is_finite(fit(tmp_path, Centring(), batches(), stock=True).module.net)
    ours = fit(tmp_path, Centring(), batches())
    assert [(each.op, each.action) for each in ours.protection.incidents] == [("on_before_optimizer_step", "skipped")]
    assert ours.protection.skipped == 1 and is_finite(ours.module.net)
