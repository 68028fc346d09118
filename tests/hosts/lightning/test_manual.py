"""Manual optimization, where each closure is a guarded step."""

import pytest
import torch

from safetrain import ConfigurationError
from tests.helpers import assert_identical, is_finite

from .models import Classifier, Gan, Loud, batches, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def test_a_healthy_gan_is_stock_bit_for_bit(tmp_path, device):
    stock, ours = (fit(tmp_path, Gan(), batches(5), stock=each, accelerator=device.type) for each in (True, False))
    assert_identical(stock.state, ours.state)
    assert (ours.rows, ours.protection.incidents, ours.trainer.global_step) == (stock.rows, [], 10)


def test_a_bad_batch_skips_only_the_update_that_it_reaches(tmp_path, device):
    assert not is_finite(fit(tmp_path, Gan(), batches(4, bad=[2]), stock=True).module)
    ours = fit(tmp_path, Gan(), batches(4, bad=[2]), accelerator=device.type)
    (incident,) = ours.protection.incidents
    assert (incident.kind, incident.update, ours.protection.skipped) == ("bad_input", "optimizer 0", 1)
    assert is_finite(ours.module)
    assert [config.scheduler.last_epoch for config in ours.trainer.lr_scheduler_configs] == [3, 4]
    assert (ours.rows[-1]["critic_batches"], ours.rows[-1]["generator_batches"]) == (3, 4)
    assert {key for row in ours.rows[:-1] if row["step"] == 2 for key in row} == {
        *("step", "epoch", "generator_step", "skipped_total")
    }


def loud_gan():
    gan = Gan()
    gan.generator.insert(3, Loud())
    return gan


def test_fp16_mends_clips_true_gradients_and_resumes(tmp_path):
    exact = fit(tmp_path, loud_gan(), batches(2), stock=True)
    ours = fit(tmp_path, loud_gan(), batches(2), protect={"precision": "fp16"})
    assert (ours.protection.promoted, ours.protection.skipped) == (["generator.3"], 0)
    torch.testing.assert_close(ours.module.state_dict(), exact.module.state_dict(), atol=2e-3, rtol=0)
    assert ours.rows[-1] == pytest.approx(exact.rows[-1], rel=0.01)
    ours.trainer.save_checkpoint(tmp_path / "a.ckpt")
    again = fit(
        tmp_path, loud_gan(), batches(2), protect={"precision": "fp16"}, resume=tmp_path / "a.ckpt", max_epochs=2
    )
    assert again.protection.incidents == ours.protection.incidents


@pytest.mark.parametrize("mistake", ["backward outside", "no closure", "raw optimizer"])
def test_a_step_that_cannot_be_guarded_is_refused_before_it_moves_a_weight(tmp_path, mistake):
    class Manual(Classifier):
        def training_step(self, batch, batch_idx):
            loss = self.loss(self(batch[0]), batch[1])
            self.manual_backward(loss) if mistake == "backward outside" else loss.backward()
            self.optimizers(use_pl_optimizer=mistake != "raw optimizer").step()

    module = Manual(noisy=False)
    module.automatic_optimization = False
    with pytest.raises(ConfigurationError, match=r"step\(closure="):
        fit(tmp_path, module, batches(1), protect={"precision": "fp16"})
    assert_identical(module.state_dict(), Classifier(noisy=False).state_dict())
