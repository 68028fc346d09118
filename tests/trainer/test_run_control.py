"""Where a run starts, what a resume may change, the best weights, and what users add to the log."""

import functools
import itertools
import json
import shutil

import pytest
import safetensors.torch
import torch
from accelerate.tracking import GeneralTracker
from torch import nn, optim
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, IterableDataset

import safetrain
from safetrain import CheckpointError, ConfigurationError, EarlyStopping
from tests.helpers import assert_identical, classifier, cross_entropy, labelled_batches, read_lines
from tests.trainer.test_resume import FORMAT_1, full_featured, saved_steps, timeless
from tests.trainer.test_trainer import Classifier, trainer_for


def run(folder, steps, *, options=None, **request):
    trainer = trainer_for(output_dir=folder, max_steps=steps, checkpoint_every=folder and 2, seed=0, **options or {})
    return trainer, trainer.fit(labelled_batches(9), labelled_batches(1), **request)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_path_is_resumed_into_another_folder_and_the_user_is_told(tmp_path, capsys):
    unbroken, _ = run(tmp_path / "a", 6)
    before, checkpoint = contents(tmp_path / "a"), tmp_path / "a/checkpoints/step-00000004"
    trainer, summary = run(tmp_path / "b", 6, resume=str(checkpoint))
    assert_identical(trainer.model.state_dict(), unbroken.model.state_dict())
    assert timeless(tmp_path / "b") == timeless(tmp_path / "a")
    assert (summary["start_step"], summary["started_from"]) == (4, str(checkpoint))
    assert f"Resumed at step 4 from {checkpoint}" in capsys.readouterr().err
    assert contents(tmp_path / "a") == before
    assert run(None, 7, resume=tmp_path / "a")[1]["start_step"] == 6
    run(tmp_path / "c", 1, resume=True)
    assert "holds no checkpoint, so the run starts at step 0" in capsys.readouterr().err


def test_a_path_that_cannot_be_resumed_is_refused(tmp_path):
    run(tmp_path / "a", 4), run(tmp_path / "b", 2)
    (tmp_path / "a/checkpoints/step-00000002/model.safetensors").write_bytes(b"")
    (tmp_path / "empty").mkdir()
    for folder, path, words in [
        ("c", "a/checkpoints/step-00000040", "Did you mean"),
        ("c", "a/checkpoints/step-00000002", "is damaged"),
        ("c", "a/model.safetensors", "use init_from"),
        ("c", "empty", "holds no checkpoint"),
        ("b", "a", "holds an earlier run"),
    ]:
        with pytest.raises(ConfigurationError, match=words):
            run(tmp_path / folder, 6, resume=tmp_path / path)


def test_going_back_in_the_runs_own_folder_keeps_what_came_later(tmp_path, caplog):
    run(tmp_path, 6)
    run(tmp_path, 3, resume=tmp_path / "checkpoints/step-00000002")
    assert saved_steps(tmp_path) == [2, 3] and "superseded-0-" in caplog.text
    assert len(read_lines(tmp_path / "checkpoints/superseded-0-metrics.jsonl")) == 6
    assert run(tmp_path, 4, resume=tmp_path)[1]["start_step"] == 3
    assert run(tmp_path, 7, resume=tmp_path / "checkpoints/superseded-0-step-00000006-1")[1]["start_step"] == 6


class Start(safetrain.Callback):
    def on_fit_start(self, trainer):
        self.weights = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}


def test_init_from_loads_weights_alone_from_wherever_they_are(tmp_path, caplog):
    source = run(tmp_path / "a", 4)[0].model.state_dict()
    torch.save(source, tmp_path / "weights.pt")
    for path in ("a", "a/model.safetensors", "a/checkpoints", "a/checkpoints/step-00000004-1", "weights.pt"):
        summary = run(None, 1, options={"callbacks": [start := Start()]}, init_from=tmp_path / path)[1]
        assert_identical(start.weights, dict(source))
        assert (summary["start_step"], summary["steps"]) == (0, 1)
    assert not caplog.records
    run(tmp_path / "b", 2, resume=True, init_from=tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    assert run(tmp_path / "b", 3, resume=True, init_from=tmp_path / "a")[1]["start_step"] == 2


def test_init_from_reports_the_keys_that_do_not_fit(tmp_path, caplog):
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 3))
    theirs = {"0.weight": torch.ones(4, 8), "0.bias": torch.ones(4), "1.weight": torch.ones(9, 4), "old": torch.ones(1)}
    safetensors.torch.save_file(theirs, tmp_path / "model.safetensors")
    run(None, 1, options={"model": model, "callbacks": [start := Start()]}, init_from=tmp_path)
    assert start.weights["0.weight"].eq(1).all()
    assert all(words in caplog.text for words in ("were: '1.weight'", "were: '1.bias'", "this model: 'old'"))
    (tmp_path / "notes.txt").write_text("no weights")
    for path, words in [(tmp_path, "no weight of"), (tmp_path / "notes.txt", "init_from"), (tmp_path / "x", "exist")]:
        with pytest.raises(ConfigurationError, match=words):
            run(None, 1, options={"model": nn.Linear(8, 3)}, init_from=path)


def decay(step, *, length):
    return 1 - step / length


SCHEDULES = {
    "cosine": lambda o, n: schedules.CosineAnnealingLR(o, n),
    "one cycle": lambda o, n: schedules.OneCycleLR(o, 0.1, n),
    "partial": lambda o, n: schedules.LambdaLR(o, functools.partial(decay, length=n)),
    "closure": lambda o, n: schedules.LambdaLR(o, lambda step: 1 - step / n),
    "milestones": lambda o, n: schedules.MultiStepLR(o, [n - 2]),
    "sequential": lambda o, n: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=2), schedules.CosineAnnealingLR(o, n - 2)], [2]
    ),
    "chained": lambda o, n: schedules.ChainedScheduler([schedules.StepLR(o, 3), schedules.PolynomialLR(o, n)]),
}


def rates(folder, steps, schedule=None, length=None, *, callbacks=(), kind=optim.SGD, **settings):
    model = classifier()
    optimizer = kind([{"params": model.parameters(), "lr": 0.1, **settings}])
    options = {"output_dir": folder, "max_steps": steps, "callbacks": callbacks, "device": "cpu", "progress": False}
    scheduler = schedule and SCHEDULES[schedule](optimizer, length or steps)
    Classifier(model, optimizer, scheduler=scheduler, **options).fit(labelled_batches(9), resume=True)
    return [row["lr"] for row in read_lines(folder / "metrics.jsonl")], optimizer.param_groups[0]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_longer_schedule_goes_on_as_if_it_had_always_been_so(schedule, tmp_path, caplog):
    expected, group = rates(tmp_path / "long", 8, schedule, lr=0.2)
    rates(tmp_path / "resumed", 4, schedule)
    rates(tmp_path / "resumed", 6, schedule, 8, lr=0.2)
    assert "the scheduler's" in caplog.text and "goes on at" in caplog.text
    caplog.clear()
    found, resumed_group = rates(tmp_path / "resumed", 8, schedule, lr=0.2)
    assert (found[4:], resumed_group["momentum"]) == (expected[4:], group["momentum"])
    assert not caplog.records


def test_changed_settings_take_effect_and_what_the_run_itself_changed_stays(tmp_path, caplog):
    class Halve(safetrain.Callback):
        def on_step_end(self, trainer, row):
            trainer._guarded.all_optimizers()[0].param_groups[0]["lr"] /= 2

    rates(tmp_path, 1, callbacks=[Halve()])
    found, group = rates(tmp_path, 2, weight_decay=0.1)
    assert (found, group["weight_decay"]) == ([0.1, 0.05], 0.1) and "weight_decay from 0 to 0.1" in caplog.text
    assert rates(tmp_path, 3, weight_decay=0.1, lr=0.001)[0][2] == 0.001 and "lr from 0.1 to 0.001" in caplog.text


def test_what_cannot_take_effect_is_refused_or_warned_of(tmp_path, caplog):
    rates(tmp_path / "a", 6, "one cycle")
    with pytest.raises(CheckpointError, match="Make it longer"):
        rates(tmp_path / "a", 8, "one cycle", 4)
    rates(tmp_path / "b", 2, "cosine", kind=optim.Adam)
    assert not rates(tmp_path / "b", 4, "cosine", 2, kind=optim.Adam, amsgrad=True)[1]["amsgrad"]
    assert "amsgrad stays False" in caplog.text and "CosineAnnealingLR ends after 2 updates" in caplog.text


def test_a_rate_set_by_hand_between_two_fits_takes_effect(tmp_path):
    class StopAt2(safetrain.Callback):
        def on_step_end(self, trainer, row):
            if trainer.step == 2:
                trainer.stop()

    model = classifier()
    optimizer = optim.SGD(model.parameters(), 0.1)
    trainer = Classifier(model, optimizer, output_dir=tmp_path, max_steps=3, callbacks=[StopAt2()], device="cpu")
    trainer.fit(labelled_batches(3))
    optimizer.param_groups[0]["lr"] = 0.01
    trainer.fit(labelled_batches(3), resume=True)
    assert [row["lr"] for row in read_lines(tmp_path / "metrics.jsonl")] == [0.1, 0.1, 0.01]


def test_a_checkpoint_of_format_1_resumes_as_it_was_stored_and_says_so(caplog):
    trainer = full_featured(max_steps=7, total_steps=60)
    trainer.fit(labelled_batches(12), resume=FORMAT_1)
    assert "settings stored in it" in caplog.text and trainer._guarded.all_schedulers()[0].total_steps == 30


@pytest.mark.parametrize("schedule", ["partial", "closure"])
def test_a_changed_function_is_followed_from_the_first_step(schedule, tmp_path, caplog):
    expected, _ = rates(tmp_path / "long", 8, schedule)
    rates(tmp_path / "resumed", 4, schedule)
    found, _ = rates(tmp_path / "resumed", 8, schedule)
    assert found[4:] == expected[4:] and "rate at this step from 0 to 0.05" in caplog.text


def test_a_function_that_follows_the_trainer_is_not_taken_for_a_changed_one(tmp_path, caplog):
    for steps in (3, 5):
        model = classifier()
        optimizer = optim.SGD(model.parameters(), 0.1)
        known = []
        scheduler = schedules.LambdaLR(optimizer, lambda _, known=known: 1 / (1 + sum(each.step for each in known)))
        known.append(Classifier(model, optimizer, scheduler=scheduler, output_dir=tmp_path, max_steps=steps))
        known[0].fit(labelled_batches(9), resume=True)
    assert not caplog.records


class Scripted(Classifier):
    """Its accuracy is highest after step 3, and its loss falls for ever."""

    def evaluate(self, loader):
        self.validated = getattr(self, "validated", {}) | {self.step: self.model[0].weight.clone()}
        return {"accuracy": 1 - abs(self.step - 3) / 10, "loss": 1 / self.step}


def scripted(folder, steps, **options):
    options = {"best": "max:accuracy", "validate_every": 1, "keep_checkpoints": 1, **options}
    return trainer_for(kind=Scripted, output_dir=folder, max_steps=steps, **options)


@pytest.mark.parametrize("ema_decay", [None, 0.9])
@pytest.mark.parametrize("has_folder", [True, False])
def test_load_best_gives_the_weights_that_were_scored(ema_decay, has_folder, tmp_path):
    trainer = scripted(tmp_path / "a" if has_folder else None, 6, ema_decay=ema_decay)
    with pytest.raises(CheckpointError, match="best="):
        trainer.load_best()
    summary = trainer.fit(labelled_batches(9))
    assert (summary["best_step"], summary["best_score"]) == (3, 1.0)
    assert summary["best_checkpoint"] == ("checkpoints/step-00000003" if has_folder else None)
    others = []
    if has_folder:
        others = [scripted(tmp_path / name, 7, ema_decay=ema_decay) for name in "ab"]
        others[1].fit(labelled_batches(9), resume=tmp_path / "a")
    for each in (trainer, *others):
        each.load_best()
        assert torch.equal(each.model[0].weight, trainer.validated[3])
        with each.inference():
            assert torch.equal(each.model[0].weight, trainer.validated[3])


def test_load_best_gives_the_averaged_statistics_of_norm_layers_as_the_export_does(tmp_path):
    trainer = scripted(tmp_path, 6, ema_decay=0.9)
    trainer.fit(labelled_batches(9))
    trainer.load_best()
    assert_identical(dict(trainer.model.state_dict()), safetensors.torch.load_file(tmp_path / "model.safetensors"))


def test_another_best_takes_effect(tmp_path, caplog):
    scripted(tmp_path, 4).fit(labelled_batches(9))
    summary = scripted(tmp_path, 5, best="min:loss").fit(labelled_batches(9), resume=True)
    assert (summary["best_step"], summary["best_score"]) == (5, 0.2)
    assert "best from max:accuracy to min:loss" in caplog.text


def test_early_stopping_survives_a_resume(tmp_path, capsys):
    def steps(limit, patience=3):
        trainer = scripted(tmp_path, limit, callbacks=[EarlyStopping(patience=patience)])
        return trainer.fit(labelled_batches(20), resume=True)["steps"]

    assert [steps(5), steps(20), steps(20), steps(20, patience=4)] == [5, 6, 6, 7]
    assert "Stopping early after step 6: max:accuracy has not improved" in capsys.readouterr().err
    by_loss = scripted(None, 20, callbacks=[EarlyStopping(1, metric="min:loss", min_delta=0.1)])
    assert by_loss.fit(labelled_batches(20))["steps"] == 4
    with pytest.raises(ConfigurationError, match="val_loader"):
        trainer_for(callbacks=[EarlyStopping()]).fit(labelled_batches(1))


class Endless(IterableDataset):
    def __init__(self):
        self.next, self.made = 0, 0

    def __iter__(self):
        while True:
            self.next, self.made = self.next + 1, self.made + 1
            yield self.next - 1


class EndlessWithState(Endless):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def seen_in(folder, steps, loader, **request):
    trainer, seen = trainer_for(output_dir=folder, max_steps=steps, seed=0), []
    trainer.training_step = lambda batch: seen.extend(batch.tolist())
    trainer.fit(loader, resume=True, **request)
    return seen


def test_a_stream_with_another_batch_size_goes_on_from_the_same_sample(tmp_path, caplog):
    seen_in(tmp_path, 5, DataLoader(Endless(), 4))
    assert seen_in(tmp_path, 6, DataLoader(Endless(), 10))[0] == 20
    assert "batch size was 4 and is 10" in caplog.text
    assert seen_in(tmp_path, 7, DataLoader(Endless(), 10))[0] == 30


def test_an_endless_stream_resumes_without_being_replayed(tmp_path):
    seen_in(tmp_path / "a", 5, DataLoader(EndlessWithState(), 4))
    assert seen_in(tmp_path / "a", 6, DataLoader(stream := EndlessWithState(), 4)) == [20, 21, 22, 23]
    assert stream.made == 4

    def noise(made):
        return (torch.rand(2) for _ in made)

    first = seen_in(tmp_path / "b", 5, noise(itertools.count()))
    second = seen_in(tmp_path / "b", 7, noise(made := itertools.count()), fast_forward=False)
    assert next(made) == 2 and not set(first) & set(second)


def test_a_users_names_are_kept_beside_the_logs_own(tmp_path, caplog, capsys):
    class Named(Classifier):
        def compute_loss(self, model, batch):
            values = {"scale": 14.0, "step": 0.5, "skipped": 2.0, "\x1b[2J": 1.0}
            return {"loss": cross_entropy(model, batch), **{name: torch.tensor(v) for name, v in values.items()}}

        def training_step(self, batch):
            super().training_step(batch)
            self.log("tokens", torch.tensor(7))
            self.log({"lr": 5, "reward": torch.tensor(0.25)})

    class Adds(safetrain.Callback):
        def on_step_end(self, trainer, row):
            row["epoch"], row["twice"] = "mine", 2 * row["reward"]

        def on_validation_end(self, trainer, metrics):
            trainer.log({"bleu": 0.5, "val/loss": -1})

    summary = trainer_for(kind=Named, output_dir=tmp_path, callbacks=[Adds()], progress=True).fit(
        labelled_batches(2), labelled_batches(1)
    )
    row = read_lines(tmp_path / "metrics.jsonl")[-1]
    own = {"step": 1, "epoch": 0, "skipped": False, "scale": 1, "lr": 0.01, "val/loss": summary["metrics"]["loss"]}
    users = {"user_scale": 14, "user_step": 0.5, "user_skipped": 2, "user_lr": 5, "user_epoch": "mine"}
    users |= {"tokens": 7, "reward": 0.25, "twice": 0.5, "bleu": 0.5, "val/user_loss": -1, "val/scale": 14}
    assert {name: row[name] for name in own | users} == own | users and summary["skipped"] == 0
    assert caplog.text.count("yours is logged as 'user_scale'") == 1
    shown = capsys.readouterr().err
    assert "\x1b[2J" not in shown and "\\x1b[2J 1" in shown


def test_trackers_get_the_config(tmp_path):
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "mine", False, None

        def store_init_configuration(self, values):
            self.config = values

    (tmp_path / "config.yaml").write_text("recipe:\n  width: 3\n")
    trainer_for(output_dir=tmp_path, max_steps=1, trackers=[tracker := Tracker(), "tensorboard"]).fit(
        labelled_batches(1)
    )
    expected = {"recipe.width": 3, "max_steps": 1, "precision": "fp32", "optimizer.kind": "Adam", "optimizer.lr": 0.01}
    assert {key: tracker.config[key] for key in expected} == expected
    assert json.dumps(tracker.config) and list((tmp_path / "tensorboard").rglob("hparams.yml"))
