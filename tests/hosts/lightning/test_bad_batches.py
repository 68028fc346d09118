"""Bad micro-batches, and gradients that a hook spoils, in a protected Lightning Trainer."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging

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


def test_a_module_that_returns_none_at_a_nan_loss_keeps_its_statistics(tmp_path):
    class Wary(Classifier):
        def training_step(self, batch, batch_idx):
            loss = self.loss(self(batch[0]), batch[1])
            return loss if loss.isfinite() else None

    assert not is_finite(fit(tmp_path, Wary(), batches(bad=[2]), stock=True).module.net)
    ours = fit(tmp_path, Wary(), batches(bad=[2]))
    assert [(each.kind, each.action) for each in ours.protection.incidents] == [("bad_input", "skipped")]
    assert is_finite(ours.module.net)


def test_swa_refreshes_its_statistics_without_the_bad_batch(tmp_path, caplog):
    def averaged(data, **options):
        swa = StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)
        return fit(tmp_path, WithSgd(), data, callbacks=[swa], max_epochs=2, **options).module.net

    assert not is_finite(averaged(batches(4, bad=[3]), stock=True))
    assert is_finite(averaged(batches(4, bad=[3])))
    assert "while SWA refreshed them" in caplog.text
