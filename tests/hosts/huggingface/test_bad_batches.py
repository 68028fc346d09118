"""A bad micro-batch in a protected Trainer that counts its labels."""

import pytest
import torch
import transformers

import safetrain
from tests.hosts.huggingface.programs import llama, steps, texts, trainer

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
