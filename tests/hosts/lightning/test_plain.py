"""Manual optimization without closures."""

import lightning as pl
import pytest
import torch
from torch.utils.data import DataLoader

import safetrain
from safetrain.hosts.script import PATCHES
from tests.helpers import assert_identical, classifier, cross_entropy, is_finite, labelled_batches, poisoned


class ByHand(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net = classifier()

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(cross_entropy(self.net, batch))
        optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Mixed(ByHand):
    def training_step(self, batch, index):
        if index >= 2:
            return super().training_step(batch)
        self.optimizers().zero_grad()
        return self.optimizers().step(lambda: self.manual_backward(cross_entropy(self.net, batch)))


def fit(folder, batches, *, protected=True, kind=ByHand, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **quiet, **options)
    protection = safetrain.protect(trainer) if protected else None
    module = kind()
    trainer.fit(module, DataLoader(batches, batch_size=None))
    return module, protection


def with_a_bad_batch(at):
    batches = labelled_batches(6)
    batches[at] = poisoned(batches[at])
    return batches


def test_a_healthy_run_is_the_stock_one(tmp_path):
    stock, _ = fit(tmp_path, labelled_batches(6), protected=False)
    ours, protection = fit(tmp_path, labelled_batches(6))
    assert_identical(ours.state_dict(), stock.state_dict())
    assert protection.incidents == [] and not PATCHES.loops and "training_step" not in vars(ours)


@pytest.mark.parametrize("at", [0, 3])
def test_a_bad_batch_is_explained_and_skipped(tmp_path, at):
    assert not is_finite(fit(tmp_path, with_a_bad_batch(at), protected=False)[0])
    module, protection = fit(tmp_path, with_a_bad_batch(at))
    assert [(each.kind, each.action, each.step) for each in protection.incidents] == [("bad_input", "skipped", at)]
    assert is_finite(module) and module.net[1].num_batches_tracked == 5
    assert "bad_input" in (tmp_path / "incidents.jsonl").read_text()


def test_closures_may_give_way_to_plain_steps(tmp_path):
    batches = with_a_bad_batch(4)
    batches[1] = poisoned(batches[1])
    module, protection = fit(tmp_path, batches, kind=Mixed)
    stock, _ = fit(tmp_path, [batches[at] for at in (0, 2, 3, 5)], protected=False, kind=Mixed)
    assert (sum(each.count for each in protection.incidents), protection.skipped) == (2, 2)
    assert is_finite(module) and module.net[1].num_batches_tracked == stock.net[1].num_batches_tracked


@pytest.mark.slow
def test_two_ranks_skip_together(tmp_path):
    module, _ = fit(tmp_path, with_a_bad_batch(3), devices=2, strategy="ddp_spawn")
    assert is_finite(module) and module.net[1].num_batches_tracked == 2
    assert "bad_input" in (tmp_path / "incidents.jsonl").read_text()


def test_a_closure_that_only_runs_backward_is_not_run_again(tmp_path):
    class LossOutside(ByHand):
        def training_step(self, batch):
            loss = cross_entropy(self.net, batch)
            self.optimizers().zero_grad()
            self.optimizers().step(lambda: self.manual_backward(loss))

    module, protection = fit(tmp_path, with_a_bad_batch(3), kind=LossOutside, precision="bf16-mixed")
    assert [(each.kind, each.action) for each in protection.incidents] == [("bad_input", "skipped")]
    assert is_finite(module)
