"""Scenarios for two ranks, in one launch. Each prints its name when it has passed."""

import logging
import os
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import safetrain
from safetrain import ConfigurationError
from safetrain.state import nests
from tests.helpers import assert_identical, cross_entropy, is_finite

from .models import Classifier, Gan, Overflowing, batches, fit, loader, trainer_for

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
RANK = int(os.environ["RANK"])
UNUSED = "ddp_find_unused_parameters_true"


def own(count, bad_on_rank_1=()):
    return batches(2 * count, bad=[2 * at + 1 for at in bad_on_rank_1])[RANK::2]


def run(module, data, strategy="ddp", **settings):
    strategy = strategy() if callable(strategy) else strategy
    return fit(FOLDER, module, data, strategy=strategy, devices=2, accelerator=DEVICE, **settings)


def assert_ranks_agree(module):
    dist.all_gather_object(both := [None, None], [weight.detach().cpu() for weight in module.parameters()])
    assert_identical(*both)


def local(state):
    return nests.map_tensors(lambda each: each.to_local() if isinstance(each, DTensor) else each, state)


def ddp_is_stock_bit_for_bit():
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "val": own(1)}
    stock, ours = (run(Classifier(), own(5), stock=each, **settings) for each in (True, False))
    assert_identical(stock.state, ours.state)
    assert (stock.rows, ours.protection.incidents) == (ours.rows, [])


def ddp_skips_on_both_ranks():
    for strategy in ("ddp", UNUSED):
        settings = {"accumulate_grad_batches": 2, "strategy": strategy}
        ours = run(Classifier(noisy=False), own(6, [2]), protect={"policy": "skip"}, **settings)
        without = run(Classifier(noisy=False), own(6)[:2] + own(6)[4:], stock=True, **settings)
        assert_identical(ours.state, without.state)
        assert [(each.kind, each.rank) for each in ours.protection.incidents] == [("bad_input", 1)]
        for name in ("rows", "loss_epoch", "accuracy_epoch"):
            assert ours.trainer.callback_metrics[name] == without.trainer.callback_metrics[name]


def ddp_mends_a_layer_and_a_loss_and_resumes():
    class LoudLoss(Overflowing):
        def loss(self, logits, y):
            return super().loss(logits, y) + (logits.abs() * 1000 * 3000).float().mean() / 1e7

    settings = {"accumulate_grad_batches": 2, "protect": {"precision": "fp16"}}
    whole = run(LoudLoss(), own(4), max_epochs=2, **settings)
    assert (sorted(whole.protection.promoted), whole.protection.skipped) == (["<loss function>", "net.2"], 0)
    assert_ranks_agree(whole.module)
    run(LoudLoss(), own(4), **settings).trainer.save_checkpoint(FOLDER / "ddp.ckpt")
    assert_identical(run(LoudLoss(), own(4), max_epochs=2, resume=FOLDER / "ddp.ckpt", **settings).state, whole.state)


def ddp_mends_an_error_that_both_ranks_meet():
    class Sampling(Overflowing):
        def loss(self, logits, y):
            return -torch.distributions.Categorical(logits=logits).log_prob(y).mean()

    ours = run(Sampling(), own(4), accumulate_grad_batches=2, protect={"precision": "fp16"})
    assert (ours.protection.promoted, ours.protection.skipped) == (["net.2"], 0)
    assert_ranks_agree(ours.module)


def a_gan_is_stock_and_skips_on_both_ranks():
    stock, ours = (run(Gan(), own(4), UNUSED, stock=each) for each in (True, False))
    assert_identical(stock.state, ours.state)
    for options in ({}, {"precision": "fp16"}):
        ours = run(Gan(), own(4, [1]), UNUSED, protect=options)
        assert [(each.kind, each.rank) for each in ours.protection.incidents] == [("bad_input", 1)]
        assert is_finite(ours.module)
        assert_ranks_agree(ours.module)


def a_bare_guard_is_refused():
    class Bare(Classifier):
        def training_step(self, batch, batch_idx):
            guard = safetrain.Guard(choose(self), self.optimizers(), precision="fp32")
            guard.step(lambda _, batch: cross_entropy(self.net, batch), batch)

    for choose in (lambda self: self.net, lambda self: self, lambda self: self.trainer.strategy.model):  # noqa: B007
        module = Bare(noisy=False)
        module.automatic_optimization = False
        with pytest.raises(ConfigurationError, match="drift apart"):
            run(module, own(2), stock=True)
        assert_ranks_agree(module)


def fsdp(tensor_parallel_size=1, **options):
    sizes = {"data_parallel_size": 2 // tensor_parallel_size, "tensor_parallel_size": tensor_parallel_size}
    return lambda: ModelParallelStrategy(**sizes, **options)


def sharded(kind, *arguments, root=False, dtype=None):
    class Sharded(kind):
        def configure_model(self):
            options = {"mesh": self.device_mesh["data_parallel"], "mp_policy": MixedPrecisionPolicy(dtype)}
            if not isinstance(self.net[0].weight, DTensor):
                for part in (self.net[0], self if root else self.net):
                    fully_shard(part, **options)

    return Sharded(*arguments)


def fsdp_is_stock_bit_for_bit_and_skips():
    for root in (False, True):
        settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "strategy": fsdp(), "val": own(1)}
        without = run(sharded(Classifier, False, root=root), own(6)[:2] + own(6)[4:], stock=True, **settings)
        ours = run(sharded(Classifier, False, root=root), own(6, [2]), protect={"policy": "skip"}, **settings)
        assert_identical(local(ours.state), local(without.state))
        assert [(each.kind, each.rank) for each in ours.protection.incidents] == [("bad_input", 1)]


def fsdp_mends_and_resumes():
    for name, dtype, options, distributed in (("a", None, {"precision": "fp16"}, True), ("b", torch.half, {}, False)):
        settings = {"strategy": fsdp(save_distributed_checkpoint=distributed), "protect": options, "val": own(1)}
        keeper = pl.callbacks.ModelCheckpoint(FOLDER / name, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
        whole = run(sharded(Overflowing, dtype=dtype), own(3), max_epochs=2, callbacks=[keeper], **settings)
        assert (whole.protection.promoted, whole.protection.skipped) == (["net.2"], 0)
        assert whole.trainer.callback_metrics["val_loss"].isfinite()
        path = FOLDER / name / "0.ckpt"
        resumed = run(sharded(Overflowing, dtype=dtype), own(3), max_epochs=2, resume=path, **settings)
        assert_identical(local(resumed.state), local(whole.state))
        assert resumed.protection.incidents == whole.protection.incidents
        trainer = trainer_for(FOLDER, strategy=settings["strategy"](), devices=2)
        safetrain.protect(trainer, **options)
        assert trainer.validate(sharded(Overflowing, dtype=dtype), loader(own(1)), path, False)[0]["val_loss"] < 2


def divided_masters_resume():
    class Zero(Classifier):
        def configure_optimizers(self):
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=1e-5)

    class Slow(Classifier):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-5)

    for name, make, strategy in (("c", lambda: Zero(False), "ddp"), ("d", lambda: sharded(Slow, False), fsdp())):
        settings = {"strategy": strategy, "precision": "bf16-true", "max_epochs": 2}
        keeper = pl.callbacks.ModelCheckpoint(FOLDER / name, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
        whole = run(make(), own(12), callbacks=[keeper], **settings)
        assert "master" in str(whole.protection.incidents[0])
        resumed = run(make(), own(12), resume=FOLDER / name / "0.ckpt", **settings)
        assert_identical(*(local(done.module.state_dict()) for done in (whole, resumed)))


def tensor_parallelism_is_refused():
    with pytest.raises(ConfigurationError, match="tensor parallelism"):
        run(sharded(Classifier), own(1), fsdp(tensor_parallel_size=2))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for scenario in sys.argv[3:]:
        globals()[scenario]()
        dist.barrier()
        print(f"passed {scenario}", flush=True)
