"""A bad micro-batch in a protected Trainer that counts its labels."""

import pytest
import torch
import transformers

import safetrain
from tests.hosts.huggingface.programs import Regressor, llama, points, steps, texts, trainer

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


def test_callbacks_that_read_the_gradients_are_not_called_for_a_skipped_step(tmp_path):
    norms = []

    class Norms(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            norms.append((state.global_step, bool(model.body[0].weight.grad.norm() > 0)))

        on_optimizer_step = on_pre_optimizer_step

    ours = trainer(tmp_path, Regressor(), points(bad=[4, 6]), callbacks=[Norms()], max_steps=3)
    protection = safetrain.protect(ours)
    ours.train()
    assert protection.skipped == 1
    assert norms == [(0, True), (0, True), (2, True), (2, True)]
