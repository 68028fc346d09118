"""Spikes, bad micro-batches and singular gradients in a protected Trainer."""

import pytest
import torch
import transformers

import safetrain
from tests.hosts.huggingface.programs import Regressor, is_finite, llama, points, steps, texts, trainer

SGD = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}


class FailsOnOneText(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        is_bad = (inputs["input_ids"] == texts()[self.bad]["input_ids"]).all(1).any()
        return super().compute_loss(model, inputs, *args, **kwargs) * (torch.nan if is_bad else 1)


@pytest.mark.parametrize("bad", [0, 2, 4])
def test_the_rest_of_a_step_is_weighted_by_its_own_labels(bad, tmp_path):
    data = texts()
    stock = trainer(tmp_path, llama(attention_dropout=0.0), data[:bad] + data[bad + 2 :], max_steps=1, **SGD)
    stock.train()
    ours = trainer(
        tmp_path, llama(attention_dropout=0.0), data, FailsOnOneText, max_steps=1, gradient_accumulation_steps=3, **SGD
    )
    ours.bad = bad
    protection = safetrain.protect(ours)
    ours.train()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-7, rtol=1e-5)
    assert [(each.action, each.micro_batch) for each in protection.incidents] == [("dropped", bad // 2)]
    assert steps(ours)[0]["loss"] == pytest.approx(steps(stock)[0]["loss"], rel=1e-4)


def test_the_rest_of_a_step_is_weighted_by_batches_where_no_labels_are_counted(tmp_path):
    def network():
        model = Regressor()
        model.body[2].p = 0.0
        return model

    stock = trainer(tmp_path, network(), points()[:2] + points()[4:], max_steps=1, **SGD)
    stock.train()
    ours = trainer(tmp_path, network(), points(bad=[2]), max_steps=1, gradient_accumulation_steps=3, **SGD)
    safetrain.protect(ours)
    ours.train()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize("fp16", [False, True])
def test_a_spike_is_capped(fp16, tmp_path):
    data = points(640)
    data[400]["labels"] = torch.tensor(-99999.0)
    settings = SGD | {"per_device_train_batch_size": 8, "max_steps": 40, "fp16": fp16}
    stock = trainer(tmp_path, Regressor(), data, **settings)
    stock.train()
    assert not is_finite(stock.model) or steps(stock)[-1]["loss"] > 100
    ours = trainer(tmp_path, Regressor(), data, **settings)
    protection = safetrain.protect(ours)
    ours.train()
    assert steps(ours)[-1]["loss"] < 3
    assert [(each.action, each.step) for each in protection.incidents] == [("capped", 25)]


def test_a_singular_gradient_in_the_loss_is_replaced(tmp_path):
    class Distance(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            return loss + (0 * loss).sqrt()

    ours = trainer(tmp_path, Regressor(), points(), Distance)
    protection = safetrain.protect(ours)
    ours.train()
    assert [each.action for each in protection.incidents] == ["replaced"]
    assert protection.skipped == 0 and is_finite(ours.model)
