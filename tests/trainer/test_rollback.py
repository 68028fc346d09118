import functools
import signal

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import safetrain
from safetrain import Rollback, TrainingHalted
from tests.helpers import classifier, cross_entropy, is_finite, labelled_batches, mse, read_lines
from tests.trainer.test_trainer import gan, trainer_for


def regression_batches(count, noise=0.1):
    return [(x, x[:, :3].sin() + noise * x[:, 3:6].flip(0)) for x, _ in labelled_batches(count, size=32)]


def run(loss_fn, batches, make=optim.Adam, lr=1e-2, schedule=lambda update: 1.0, **options):
    class Custom(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return loss_fn(model, batch)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
    optimizer = make(model.parameters(), lr=lr)
    scheduler = schedule and optim.lr_scheduler.LambdaLR(optimizer, schedule)
    trainer = Custom(model, optimizer, scheduler=scheduler, device="cpu", progress=False, **options)
    try:
        trainer.fit(batches, resume="output_dir" in options)
    except TrainingHalted:
        return trainer, float("inf")
    return trainer, sum(loss_fn(model, batch).item() for batch in batches[-20:]) / 20


TASKS = {
    "mse": lambda count: (mse, regression_batches(count)),
    "ce": lambda count: (cross_entropy, labelled_batches(count, size=32)),
}


@functools.cache
def clean_loss(task, count, make, lr, precision):
    return run(*TASKS[task](count), make, lr, precision=precision)[1]


def test_huge_labels_in_the_very_first_batch_leave_no_damage():
    batches = regression_batches(200)
    clean = run(mse, batches)[1]
    batches[0] = batches[0][0], batches[0][1] * 1e4
    unprotected, damaged = run(mse, batches)
    assert damaged > 2 * clean
    assert "The first batch had a loss of" in str(unprotected.incidents[0])
    for rollback in (True, Rollback(every=1)):
        protected, loss = run(mse, batches, rollback=rollback)
        assert loss == pytest.approx(clean, rel=0.15)
        assert "before step 0" in str(protected.incidents[-1])


@pytest.mark.parametrize(("make", "lr"), [(optim.Adam, 1e-2), (optim.SGD, 0.1)])
def test_a_spike_in_the_first_batch_does_not_hide_later_ones(make, lr):
    batches = regression_batches(100)
    for at in (0, 60):
        batches[at] = batches[at][0], batches[at][1] * 1e4
    trainer, _ = run(mse, batches, make, lr, rollback=True)
    assert [incident.action for incident in trainer.incidents].count("rolled_back") == 1
    assert [i.last_step for i in trainer.incidents if (i.kind, i.action) == ("divergence", "capped")][-1] == 60


def test_a_problem_that_one_update_solves_is_no_spike():
    model = nn.Linear(1, 1)
    guard = safetrain.Guard(model, optim.SGD(model.parameters(), lr=0.5), precision="fp32")
    losses = [guard.step(mse, (torch.zeros(32, 1), 1e4 + torch.randn(32, 1))).loss for _ in range(5)]
    assert losses[0] > 1e6 * losses[1]
    assert guard.incidents == []


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("length", [1, 5, 20])
@pytest.mark.parametrize(
    ("task", "make", "lr"), [("mse", optim.Adam, 1e-2), ("mse", optim.SGD, 0.1), ("ce", optim.Adam, 1e-2)]
)
def test_a_burst_of_the_learning_rate_is_rolled_back(task, make, lr, length, precision):
    def burst(update):
        return 1000.0 if 120 <= update < 120 + length else 1.0

    clean = clean_loss(task, 260, make, lr, precision)
    task = TASKS[task](260)
    assert run(*task, make, lr, burst, precision=precision)[1] > 3 * clean
    trainer, loss = run(*task, make, lr, burst, precision=precision, rollback=True)
    assert loss < 2 * clean  # Up to 50 of the 260 batches are passed over.
    assert "rolled_back" in [incident.action for incident in trainer.incidents]
    assert trainer._guarded.all_optimizers()[0].param_groups[0]["lr"] == lr
    assert (trainer.step, trainer.guards["model"].promoted) == (260, [])


def test_a_lasting_cause_is_tried_a_bounded_number_of_times_or_cured_by_a_lower_rate():
    task = mse, regression_batches(400), optim.SGD, 0.1, lambda update: 100.0 if update > 60 else 1.0
    trainer, loss = run(*task, rollback=Rollback(tries=2))
    assert [i.action for i in trainer.incidents if i.action in ("rolled_back", "halted")] == ["rolled_back"] * 2 + [
        "halted"
    ]
    trainer, loss = run(*task, rollback=Rollback(lr_factor=0.1))
    assert loss < 1.6 * run(*task[:4])[1]
    assert "multiplied by 0.1" in str(trainer.incidents[-1])


@pytest.mark.parametrize("span", [range(3, 7), range(30, 70)])
def test_an_early_or_long_burst_is_rolled_back_to_the_start(span):
    task = cross_entropy, labelled_batches(300, size=32), optim.Adam, 1e-2
    loss = run(*task, lambda update: 1000.0 if update in span else 1.0, rollback=True)[1]
    assert loss < 1.6 * clean_loss("ce", 300, optim.Adam, 1e-2, "fp32")


def test_a_run_that_was_stopped_in_the_trouble_goes_back_to_a_checkpoint_from_before_it(tmp_path):
    class Preempt(safetrain.Callback):
        def on_step_end(self, trainer, row):
            if trainer.step == 123:
                signal.raise_signal(signal.SIGTERM)

    task = mse, regression_batches(260), optim.Adam, 1e-2, lambda update: 1000.0 if update == 120 else 1.0
    options = {"rollback": True, "output_dir": tmp_path, "checkpoint_every": 50}
    with pytest.raises(SystemExit):
        run(*task, callbacks=[Preempt()], **options)
    assert run(*task, **options)[1] < 1.6 * clean_loss("mse", 260, optim.Adam, 1e-2, "fp32")


def test_healthy_runs_stay_quiet():
    trainer, _ = gan(rollback=True, max_steps=400)
    trainer.fit([(3 + x * 2, y) for x, y in labelled_batches(100)])
    restarts, _ = run(mse, regression_batches(400), lr=3e-2, schedule=lambda t: 1 - t % 100 / 100, rollback=True)
    memorised, loss = run(cross_entropy, labelled_batches(2) * 200, rollback=True, precision="fp16")
    assert loss < 1e-4
    assert trainer.incidents == restarts.incidents == memorised.incidents == []


class Spoil(safetrain.Callback):
    def __init__(self, at):
        self.at = at

    def on_step_end(self, trainer, row):
        if trainer.step == self.at:
            trainer.model[0].weight.data[0, 0] = torch.nan


@pytest.mark.parametrize("at", [7, 10, 12])
def test_weights_that_turn_non_finite_lead_back_to_the_last_checkpoint(at, tmp_path):
    trainer = trainer_for(output_dir=tmp_path, checkpoint_every=5, keep_checkpoints=9, callbacks=[Spoil(at)])
    summary = trainer.fit(labelled_batches(12))
    assert is_finite(trainer.model) and summary["rollbacks"] == 1
    assert [(incident.kind, incident.action) for incident in trainer.incidents] == [("bad_parameter", "rolled_back")]
    assert [row["step"] for row in read_lines(tmp_path / "metrics.jsonl")] == list(range(12))
    for file in tmp_path.rglob("model.safetensors"):
        assert all(weight.isfinite().all() for weight in safetensors.torch.load_file(file).values())


def test_going_back_keeps_the_promotions(tmp_path):
    class Large(nn.Module):
        def forward(self, x):
            factor = 1e6 if trainer.step == 6 else 1.0
            return (x * factor).float() / factor

    model = nn.Sequential(nn.Linear(8, 3), Large())
    trainer = trainer_for(model, precision="fp16", output_dir=tmp_path, checkpoint_every=5, callbacks=[Spoil(8)])
    summary = trainer.fit(labelled_batches(10))
    assert (summary["rollbacks"], summary["promoted"]) == (1, ["1"])


@pytest.mark.parametrize("at", [2, 4])
def test_without_a_checkpoint_they_lead_to_a_halt_and_nothing_is_saved(at, tmp_path):
    with pytest.raises(TrainingHalted):
        trainer_for(classifier(), output_dir=tmp_path, callbacks=[Spoil(at)]).fit(labelled_batches(4))
    assert list(tmp_path.rglob("*.safetensors")) == []
