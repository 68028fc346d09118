"""Healthy and failed steps under transformers' Trainer."""

import json
import math

import pytest
import torch
import transformers

import safetrain
from safetrain.report import write_report

from .programs import Regressor, history, is_finite, llama, points, same_weights, steps, t5, texts, trainer

ROUNDING = 1e-4  # transformers 4 logs a loss to four places.


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []
        for name in dir(transformers.TrainerCallback):
            if name.startswith("on_"):
                setattr(self, name, lambda *_, name=name, **__: self.seen.append(name))


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (llama, {"max_grad_norm": 0.1, "eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True}),
        (llama, {"gradient_accumulation_steps": 3, "label_smoothing_factor": 0.1, "neftune_noise_alpha": 5.0}),
        (llama, {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}),
        (lora, {"activation_checkpointing": True, "logging_steps": 3}),
        (t5, {"optim": "adafactor", "max_grad_norm": 0.0}),
    ],
)
@pytest.mark.slow_on_cuda
def test_a_healthy_run_is_the_stock_one(tmp_path, device, model, settings):
    data = texts(8)  # Four batches, so that a window of three is followed by a short one and by another epoch.
    settings = settings | {"device": device, "max_steps": 4}
    stock = trainer(tmp_path / "a", model(), data, callbacks=[expected := Events()], **settings)
    output = stock.train()
    ours = trainer(tmp_path / "b", model(), data, callbacks=[events := Events()], **settings)
    protection = safetrain.protect(ours)
    assert ours.train().training_loss == output.training_loss
    assert same_weights(ours, stock) and history(ours) == history(stock) and events.seen == expected.seen
    assert protection.incidents == []


def test_the_stock_trainer_goes_on_with_nan_weights(tmp_path):
    stock = trainer(tmp_path, Regressor(), points(bad=[8]))
    stock.train()
    assert not is_finite(stock.model) and steps(stock)[-1]["loss"] == 0


@pytest.mark.parametrize("filters", [True, False])
def test_a_bad_batch_is_skipped_and_the_logs_say_so(tmp_path, device, filters):
    ours = trainer(tmp_path, Regressor(), points(bad=[8, 11]), device=device, logging_nan_inf_filter=filters)
    protection = safetrain.protect(ours)
    output = ours.train()
    (incident,), rows = protection.incidents, steps(ours)
    assert (incident.kind, incident.step, protection.skipped) == ("bad_input", 2, 1) and "['x']" in incident.tensor
    assert is_finite(ours.model) and ours.model.body[1].num_batches_tracked == 10
    assert ours.lr_scheduler.last_epoch == 5 and len({row["learning_rate"] for row in rows}) == 5
    assert math.isnan(rows[2]["loss"]) and math.isnan(rows[2]["grad_norm"])
    assert [row.get("skipped") for row in rows] == [None, None, 1, 0, 0, 0] and rows[-1]["skipped_total"] == 1
    mean = sum(row["loss"] for row in rows if not row.get("skipped")) / 5
    assert output.training_loss == output.metrics["train_loss"] == pytest.approx(mean, abs=ROUNDING)
    assert json.loads((tmp_path / "incidents.jsonl").read_text())["kind"] == "bad_input"
    assert "1 of 6 steps was skipped" in write_report(tmp_path).read_text()


def test_a_logged_loss_is_the_mean_of_the_applied_steps(tmp_path):
    runs = [trainer(tmp_path, Regressor(), points(bad=[4, 6]), logging_steps=every) for every in (1, 3)]
    for run in runs:
        torch.manual_seed(0)
        safetrain.protect(run)
        run.train()
    each, third = map(steps, runs)
    assert third[0]["loss"] == pytest.approx((each[0]["loss"] + each[2]["loss"]) / 2, abs=ROUNDING)
    assert third[0]["skipped"] == 1


class Subclass(transformers.Trainer):
    """Its own loss, tallies and logs."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches, self.losses = 0, []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        self.log({"size": len(labels)})
        mean = model.body(inputs["x"]).squeeze(1)
        loss = -torch.distributions.Normal(mean, labels.abs().sqrt()).log_prob(labels).mean()
        self.losses.append(loss.item())
        return loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.batches += 1
        return loss


def test_a_bad_value_that_raises_is_dropped_and_a_subclass_counts_once(tmp_path, device):
    with pytest.raises(ValueError, match="loc"):
        trainer(tmp_path, Regressor(), points(bad=[8]), Subclass, device=device).train()
    ours = trainer(tmp_path, Regressor(), points(bad=[8]), Subclass, device=device)
    protection = safetrain.protect(ours)
    ours.train()
    assert [incident.kind for incident in protection.incidents if incident.action == "dropped"] == ["bad_input"]
    assert (ours.batches, len(ours.losses), sum("size" in row for row in history(ours))) == (12, 11, 12)


def test_a_bug_is_raised_as_it_is_and_the_step_is_put_back(tmp_path):
    class Buggy(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            loss = model(**inputs)["loss"]
            return loss if self.state.global_step < 2 else loss.expand(2) @ torch.ones(3)

    ours = trainer(tmp_path, Regressor(), points(), Buggy)
    safetrain.protect(ours)
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        ours.train()
    assert ours.model.body[1].num_batches_tracked == 4
    assert "failed on an exception" in write_report(tmp_path).read_text()


@pytest.mark.parametrize("model", [llama, t5])
def test_a_step_with_no_labels_has_its_own_message(tmp_path, device, model):
    ours = trainer(tmp_path, model(), texts(unlabelled=range(4, 8)), device=device, max_steps=3)
    protection = safetrain.protect(ours)
    ours.train()
    (incident,) = protection.incidents
    assert (incident.kind, incident.action, incident.step, incident.file) == ("no_labels", "skipped", 1, None)
    assert "all are -100" in str(incident) and "max_length" in str(incident)


def test_one_batch_with_no_labels_does_not_cost_the_others(tmp_path):
    stock, ours = (trainer(tmp_path, t5(), texts(unlabelled=[4, 5]), max_steps=3) for _ in range(2))
    protection = safetrain.protect(ours)
    stock.train(), ours.train()
    assert [(each.kind, each.action) for each in protection.incidents] == [("no_labels", "reported")]
    assert same_weights(ours, stock) and math.isfinite(steps(ours)[1]["loss"])


def test_a_training_step_with_its_own_backward_works_unless_it_needs_a_scale(tmp_path):
    class Direct(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs)["loss"]).backward()
            return loss.detach()

    ours = trainer(tmp_path, Regressor(), points(bad=[8]), Direct)
    protection = safetrain.protect(ours)
    ours.train()
    assert [each.action for each in protection.incidents] == ["skipped"] and is_finite(ours.model)
    safetrain.protect(ours := trainer(tmp_path, Regressor(), points(), Direct, fp16=True))
    with pytest.raises(safetrain.ConfigurationError, match=r"accelerator\.backward"):
        ours.train()
