"""A run that diverged or left out much of its data says so, and a healthy one does not."""

import math

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import safetrain
from safetrain import ConfigurationError, TrainingHalted
from safetrain.monitors.divergence import DivergenceMonitor
from tests.helpers import labelled_batches, poisoned, read_lines
from tests.trainer.test_resume import saved_steps
from tests.trainer.test_trainer import trainer_for

BATCHES = list(torch.randn(20, 16, 4, generator=torch.Generator().manual_seed(0)))


class Regressor(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return (model(batch) - batch[:, :1]).square().mean()


def regressor(folder, steps, *, lr=0.05, too_high_from=math.inf, kind=optim.SGD, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    optimizer = kind(model.parameters(), lr)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 100 if step >= too_high_from else 1)
    options |= {"output_dir": folder, "max_steps": steps, "device": "cpu", "progress": False}
    return Regressor(model, optimizer, scheduler=scheduler, **options)


def exported_loss(folder):
    trainer = regressor(None, 1)
    trainer.model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    return trainer.compute_loss(trainer.model, BATCHES[0]).item()


@pytest.mark.parametrize(("kind", "lr"), [(optim.SGD, 3.0), (optim.Adam, 100.0)])
def test_a_rate_that_is_too_high_from_the_start_exports_nothing(kind, lr, tmp_path, caplog):
    trainer = regressor(tmp_path, 20, lr=lr, kind=kind)
    summary = trainer.fit(BATCHES)
    assert not trainer.compute_loss(trainer.model, BATCHES[0]) < 100
    assert summary["status"] == "diverged" and "'diverged'" in caplog.messages[-1]
    assert not (tmp_path / "model.safetensors").exists() and "No model was exported" in summary["reason"]
    assert 'data-verdict="diverged"' in (tmp_path / "report.html").read_text()
    assert regressor(tmp_path, 20, lr=lr, kind=kind).fit(BATCHES, resume=True)["status"] == "diverged"
    with pytest.raises(ConfigurationError, match="which diverged"):
        regressor(tmp_path, 20).fit(BATCHES)
    assert "resume=True" not in caplog.text


def test_a_divergence_leaves_a_good_export_and_a_lower_rate_starts_from_before_it(tmp_path):
    regressor(tmp_path, 30).fit(BATCHES)
    good = (tmp_path / "model.safetensors").read_bytes()
    options = {"checkpoint_every": 10, "keep_checkpoints": 1}
    summary = regressor(tmp_path, 65, too_high_from=45, **options).fit(BATCHES, resume=True)
    assert (summary["status"], summary["exported_step"]) == ("diverged", 30) and "step-00000040" in summary["reason"]
    assert (tmp_path / "model.safetensors").read_bytes() == good
    summary = regressor(tmp_path, 65, **options).fit(BATCHES, resume=True)
    assert (summary["status"], summary["start_step"], summary["exported_step"]) == ("finished", 40, 65)


@pytest.mark.parametrize("options", [{"checkpoint_every": 10}, {"best": "min:loss", "validate_every": 10}])
def test_a_run_that_diverges_late_exports_what_it_had_learnt(options, tmp_path):
    summary = regressor(tmp_path, 55, too_high_from=35, **options).fit(BATCHES, BATCHES[:1])
    assert (summary["status"], summary["exported_step"]) == ("diverged", 30) and exported_loss(tmp_path) < 0.01


@pytest.mark.parametrize("checkpoint_every", [None, 10])
@pytest.mark.parametrize("error", [KeyError, TrainingHalted])
def test_a_wreck_that_ends_early_is_never_advised_for_a_resume(error, checkpoint_every, tmp_path, caplog):
    class Fails(safetrain.Callback):
        def on_step_end(self, trainer, row):
            if trainer.step == 55 and error is KeyError:
                raise KeyError("label")

    trainer = regressor(tmp_path, 300, too_high_from=35, checkpoint_every=checkpoint_every, callbacks=[Fails()])
    with pytest.raises(error):
        trainer.fit(BATCHES)
    assert "resume=True" not in caplog.text
    assert ("step-00000030'" if checkpoint_every else "start a new run") in caplog.text
    assert (30 in saved_steps(tmp_path)) == bool(checkpoint_every)


@pytest.mark.parametrize(("every", "status"), [(4, "data_left_out"), (20, "finished")])
def test_a_large_share_of_skipped_batches_is_in_the_status(every, status, tmp_path, caplog):
    batches = [poisoned(batch) if at % every == 1 else batch for at, batch in enumerate(labelled_batches(60))]
    trainer_for(output_dir=tmp_path, max_steps=40).fit(batches)
    summary = trainer_for(output_dir=tmp_path).fit(batches, resume=True)
    assert (summary["status"], summary["share_left_out"]) == (status, 1 / every)
    assert summary["exported_step"] == len(read_lines(tmp_path / "metrics.jsonl")) == 60
    for text in (caplog.messages[-1], (tmp_path / "report.html").read_text()):
        assert ("25% of the" in text) == (status != "finished")


FALLING = [1 / (1 + step / 10) for step in range(50)]
CURVES = {
    "a blow-up": ([*FALLING, 5, 1e2, 1e4, 1e6, 1e8], 50),
    "one that overflows": ([*FALLING, 1e5, math.inf, math.inf, math.nan], 50),
    "one that settles at guessing": ([*FALLING, 5, 1e2, 1e4, 1e6, 1e8, *[1.0] * 50], 50),
    "one that recovers": ([*FALLING, 5, 1e2, 1e4, 1e6, 1e8, *[0.2] * 10], None),
    "a slow runaway": ([1.05**step for step in range(600)], 27),
    "one spike": ([*FALLING, 1e12], None),
    "bad batches": ([*FALLING, *[math.nan] * 20], None),
    "bad batches soon after a spike": ([*FALLING, 1e6, 0.2, *[math.nan] * 20], None),
    "a new objective": ([*FALLING, *[1e5] * 50], None),
    "a curriculum": ([(1 + step) ** 2 for step in range(400)], None),
    "a loss that starts at 0": ([0, 1e-8, 1e-4, 1e-2, 0.3, 2, 5, 5, 5, 5], None),
    "a generator's loss": ([0.01, -0.02, 0.4, 2, 10, 50, 220, 250, 240, 260], None),
    "a quick start and a slow rise": ([0.1] * 5 + [0.4, 2, 9, 40, *range(41, 150)], None),
    "a loss that falls without bound": ([-(10.0**step) for step in range(20)], None),
}


@pytest.mark.parametrize("name", CURVES)
def test_only_a_loss_that_blew_up_and_stayed_away_has_diverged(name):
    losses, expected = CURVES[name]
    monitor = DivergenceMonitor()
    for step, loss in enumerate(losses):
        monitor.observe(step, loss)
    assert monitor.diverged_at == expected


@pytest.mark.parametrize("name", CURVES)
def test_the_monitor_goes_on_exactly_from_its_state_dict(name):
    whole = DivergenceMonitor()
    resumed = DivergenceMonitor()
    for step, loss in enumerate(CURVES[name][0]):
        resumed = DivergenceMonitor.from_state_dict(resumed.state_dict())
        assert resumed.observe(step, loss) == whole.observe(step, loss)
    assert resumed == whole


def test_another_versions_episode_is_dropped_and_its_measurements_are_kept():
    monitor = DivergenceMonitor()
    for step, loss in enumerate(CURVES["a blow-up"][0]):
        monitor.observe(step, loss)
    loaded = DivergenceMonitor.from_state_dict(monitor.state_dict() | {"version": 0, "episode": {"unknown": 1}})
    assert monitor.episode is not None and loaded.episode is None
    assert (loaded.history, loaded.spikes) == (monitor.history, monitor.spikes)


def test_one_wild_batch_among_the_first_is_no_divergence(tmp_path):
    trainer = regressor(tmp_path, 10, lr=0.01)
    summary = trainer.fit([*BATCHES[:2], BATCHES[2] * 300, *BATCHES[3:]])
    assert [each.action for each in trainer.incidents] == ["capped"]
    assert summary["status"] == "finished" and exported_loss(tmp_path) < 2
