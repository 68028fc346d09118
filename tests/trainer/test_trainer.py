import json
import logging

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn, optim

import safetrain
from safetrain import ConfigurationError, TrainingHalted
from tests.helpers import (
    Copies,
    Ops,
    assert_identical,
    classifier,
    cross_entropy,
    labelled_batches,
    plain_step,
    poisoned,
    read_lines,
)


class Classifier(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return cross_entropy(model, batch)


def trainer_for(model=None, kind=Classifier, **options):
    model = model or classifier()
    return kind(model, optim.Adam(model.parameters(), lr=1e-2), **{"device": "cpu", "progress": False, **options})


def test_fp32_training_with_validation_is_bit_identical_to_the_plain_loop():
    model, batches = classifier(), labelled_batches(5)
    optimizer = optim.Adam(model.parameters(), lr=1e-2)
    for batch in batches * 3:
        plain_step(model, optimizer, cross_entropy, batch)
    trainer = trainer_for(max_epochs=3, ema_decay=0.9)
    trainer.fit(batches, torch.utils.data.DataLoader(batches, batch_size=None))
    assert_identical(trainer.model.state_dict(), model.state_dict())
    assert (trainer.step, trainer.epoch) == (15, 3)


def test_a_run_folder_logs_every_step_once_and_a_skip_as_a_skip(tmp_path, device):
    batches = labelled_batches(6)
    batches[3] = poisoned(batches[3])
    trainer = trainer_for(precision="fp16", output_dir=tmp_path, max_steps=8, validate_every=4, device=device)
    summary = trainer.fit(batches, labelled_batches(2))
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert [(row["step"], row["skipped"]) for row in rows] == [(step, step == 3) for step in range(8)]
    assert rows[3]["loss"] is None and rows[4]["loss"] > 0 and rows[4]["scale"] > 1
    assert [row["step"] for row in rows if "val/loss" in row] == [3, 7]
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert (summary["precision"], summary["steps"], summary["skipped"]) == ("fp16", 8, 1)
    assert [(r["step"], r["kind"]) for r in read_lines(tmp_path / "incidents.jsonl")] == [(3, "bad_input")]
    assert "batch[0]" in (tmp_path / "report.html").read_text()


def test_validation_weighs_batches_by_size_and_uses_the_ema_that_is_exported(tmp_path):
    (x, y), model = labelled_batches(1, size=21)[0], classifier()
    trainer = trainer_for(output_dir=tmp_path, max_steps=20, ema_decay=0.9)
    summary = trainer.fit(labelled_batches(20), [(x[:20], y[:20]), (x[20:], y[20:])])
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert summary["metrics"]["loss"] == pytest.approx(cross_entropy(model.eval(), (x, y)).item())
    assert not torch.equal(model[0].weight, trainer.model[0].weight)
    assert trainer.model.training


def test_a_validation_that_is_not_finite_is_explained():
    trainer = trainer_for(max_steps=1)
    trainer.fit(labelled_batches(1), [poisoned(labelled_batches(1)[0])])
    assert [(incident.kind, incident.action) for incident in trainer.incidents] == [("bad_input", "reported")]


def test_accumulation_equals_the_joined_batch_with_a_short_last_one():
    x, y = labelled_batches(1, size=20)[0]
    split, joined = (trainer_for(classifier(noisy=False), accumulate=count) for count in (3, 1))
    split.fit(list(zip(x.split(8), y.split(8), strict=True)))
    joined.fit([(x, y)])
    torch.testing.assert_close(split.model.state_dict(), joined.model.state_dict())


class Gan(safetrain.Trainer):
    def training_step(self, batch):
        self.update("critic", self.critic_loss, batch)
        if self.step % 3 == 0:
            self.update("generator", self.generator_loss, batch)

    def critic_loss(self, critic, batch):
        real, fake = batch[0], self.models["generator"](torch.randn_like(batch[0])).detach()
        penalty = safetrain.ops.gradient_penalty(critic, real, fake.to(real.dtype))
        return {"loss": critic(fake).mean() - critic(real).mean() + 10 * penalty, "penalty": penalty}

    def generator_loss(self, generator, batch):
        return -self.models["critic"](generator(torch.randn_like(batch[0]))).mean()


def gan(**options):
    torch.manual_seed(0)
    models = {
        "generator": nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8)),
        "critic": nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1)),
    }
    optimizers = {name: optim.Adam(model.parameters(), 3e-3, betas=(0.0, 0.9)) for name, model in models.items()}
    schedulers = [optim.lr_scheduler.ExponentialLR(optimizer, 0.999) for optimizer in optimizers.values()]
    return Gan(models, optimizers, scheduler=schedulers, device="cpu", progress=False, **options), schedulers


def test_several_optimizers_each_get_a_guard_a_schedule_and_a_log(tmp_path):
    trainer, schedulers = gan(precision="fp16", output_dir=tmp_path, max_steps=7, accumulate=2)
    trainer.fit(labelled_batches(20))
    assert [scheduler.last_epoch for scheduler in schedulers] == [3, 7]
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in rows if "generator/loss" in row] == [0, 3, 6]
    assert all(row["critic/penalty"] >= 0 for row in rows)
    assert all(weight.grad is None for weight in trainer.model.parameters())


def test_a_logged_step_reads_from_the_device_once(tmp_path):
    counts = {}

    class Count(safetrain.Callback):
        def on_step_end(self, trainer, row):
            counts[trainer.step] = ops.reads + copies.reads

    model = classifier()
    optimizer = optim.AdamW(model.parameters(), fused=True)
    options = {"precision": "fp16", "output_dir": tmp_path, "callbacks": [Count()], "device": "cpu"}
    with Copies() as copies, Ops() as ops:
        Classifier(model, optimizer, **options).fit(labelled_batches(20))
    assert counts[18] - counts[8] == 10  # Between the audits of updates 3 and 20.


def test_callbacks_come_in_order_and_can_stop_the_run():
    events = []

    class Recorder(safetrain.Callback):
        def __getattribute__(self, name):
            if name.startswith("on_"):
                events.append(name[3:])
            return super().__getattribute__(name)

        def on_epoch_end(self, trainer):
            trainer.stop()

    batch = labelled_batches(1)[0]
    summary = trainer_for(max_steps=99, callbacks=[Recorder()]).fit([batch, poisoned(batch)], [batch])
    assert events == ["fit_start", "step_end", "incident", "step_end", "validation_end", "epoch_end", "fit_end"]
    assert (summary["status"], summary["steps"]) == ("finished", 2)


def test_epoch_and_plateau_schedulers_advance_once_per_epoch():
    model = classifier()
    optimizer = optim.SGD(model.parameters(), 0.1)
    schedulers = [optim.lr_scheduler.StepLR(optimizer, 1), optim.lr_scheduler.ReduceLROnPlateau(optimizer)]
    trainer = Classifier(model, optimizer, max_steps=12, epoch_scheduler=schedulers, device="cpu")
    trainer.fit(labelled_batches(4), labelled_batches(1))
    assert [scheduler.last_epoch for scheduler in schedulers] == [3, 3]


def test_a_halt_keeps_the_healthy_weights_and_writes_the_report(tmp_path):
    batches = labelled_batches(3)
    with pytest.raises(TrainingHalted):
        trainer_for(output_dir=tmp_path, guard_options={"max_skips": 4}).fit(batches + [poisoned(batches[0])] * 9)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "halted"
    assert "Halted" in (tmp_path / "report.html").read_text()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000007"]


def test_an_exception_is_recorded_and_frees_the_folder(tmp_path):
    with pytest.raises(IndexError):
        trainer_for(output_dir=tmp_path).fit([*labelled_batches(2), ()])
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    assert trainer_for(output_dir=tmp_path).fit(labelled_batches(3), resume=True)["steps"] == 3
    assert [row["step"] for row in read_lines(tmp_path / "metrics.jsonl")] == [0, 1, 2]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_the_numbers_and_treats_names_as_text(terminal, capsys, monkeypatch):
    class Named(Classifier):
        def validation_step(self, model, batch):
            return {"[/bold]": 1.0}

    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.setenv("TERM", "xterm")
    trainer_for(kind=Named, progress=True, precision="fp16").fit(labelled_batches(3), labelled_batches(1))
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("3/3", "loss", "scale", "skips 0", "samples/s", "left", "[/bold] 1"))
    assert ("\x1b[" in shown) == terminal


def test_progress_counts_the_steps_that_earlier_epochs_really_took(tmp_path, capsys):
    trainer_for(output_dir=tmp_path).fit(labelled_batches(6))
    trainer_for(output_dir=tmp_path, max_epochs=2, accumulate=3, progress=True).fit(labelled_batches(6), resume=True)
    assert "8/8" in capsys.readouterr().err


def test_tensorboard_gets_every_step(tmp_path):
    trainer_for(output_dir=tmp_path, trackers="tensorboard").fit(labelled_batches(4), labelled_batches(1))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [(r["step"], pytest.approx(r["loss"])) for r in rows]
    assert [event.step for event in events.Scalars("val/loss")] == [3]


def test_compile_and_channels_last_are_options(monkeypatch):
    torch.compiler.reset()
    graphs, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda m: compile(m, backend=lambda graph, _: graphs.append(graph) or graph))
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(16, 3))
    trainer = trainer_for(model, precision="fp16", compile=True, channels_last=True)
    assert trainer.fit([(torch.randn(4, 2, 4, 4), torch.arange(4) % 3)] * 6)["skipped"] == 0
    assert len(graphs) == 1
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_a_loader_that_runs_dry_ends_the_run_with_a_warning(caplog):
    with caplog.at_level(logging.WARNING):
        assert trainer_for(max_steps=9).fit(iter(labelled_batches(3)))["steps"] == 3
    assert "ends early" in caplog.text


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        ({"precision": "fp16"}, {"ACCELERATE_MIXED_PRECISION": "bf16"}, "Make them agree"),
        ({"accumulate": 2}, {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "Make them agree"),
        ({}, {"ACCELERATE_USE_FSDP": "true"}, "fsdp_version to 2"),
        ({"max_steps": 0}, {}, "above 0"),
        ({"best": "accuracy"}, {}, "which way is better"),
        ({"best": "min:loss"}, {}, "val_loader"),
        ({"checkpoint_every": 5}, {}, "output_dir"),
        ({"trackers": "tensorbord"}, {}, "Did you mean 'tensorboard'"),
        ({"guard_options": {"polcy": "skip"}}, {}, "Did you mean 'policy'"),
        ({"ema_decay": {"modle": 0.9}}, {}, "Did you mean 'model'"),
    ],
)
def test_bad_settings_name_the_fix(options, variables, words, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=words):
        trainer_for(**options).fit(labelled_batches(1))


def test_the_launchers_settings_are_adopted_where_ours_are_open(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "2")
    summary = trainer_for().fit(labelled_batches(6))
    assert (summary["precision"], summary["steps"]) == ("bf16", 3)


def test_token_counts_weigh_micro_batches():
    class Tokens(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return F.cross_entropy(model(batch[0]), batch[1])

        def batch_weight(self, batch):
            return (batch[1] >= 0).sum()

    x, y = labelled_batches(1)[0]
    y[:6] = -100
    split, joined = (trainer_for(classifier(noisy=False), Tokens, accumulate=count) for count in (2, 1))
    split.fit([(x[:8], y[:8]), (x[8:], y[8:])])
    joined.fit([(x, y)])
    torch.testing.assert_close(split.model.state_dict(), joined.model.state_dict())
