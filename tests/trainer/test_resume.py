import errno
import json
import logging
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import safetrain
from safetrain import CheckpointError, ConfigurationError
from safetrain.optim import GuardedAdamW
from safetrain.report import write_report
from tests.guard.test_kept_state import Quantiser
from tests.guard.test_mending import tower
from tests.helpers import assert_identical, classifier, cross_entropy, labelled_batches, poisoned, read_lines, state_of
from tests.trainer.test_trainer import Classifier, gan, trainer_for

FORMAT_1 = Path(__file__).parent / "format_1"


class Augmented(Dataset):
    def __init__(self):
        self.x, self.y = labelled_batches(1, size=40)[0]
        self.loaded = 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.loaded += 1
        return self.x[index] + 0.1 * (torch.randn(8) + random.random() + np.random.rand()), self.y[index]


class Crash(safetrain.Callback):
    def __init__(self, at):
        self.at = at

    def on_fit_start(self, trainer):
        torch.randn(3)

    def on_step_end(self, trainer, row):
        if trainer.step == self.at:
            raise InterruptedError


class CrashAfterEpoch(safetrain.Callback):
    def on_epoch_end(self, trainer):
        raise InterruptedError


def full_featured(total_steps=30, **options):
    model = nn.Sequential(nn.Dropout(0.1), tower())
    optimizer = GuardedAdamW(model.parameters(), lr=1e-3)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=total_steps)
    guard_options = {"loss_scale": safetrain.LossScale(growth_interval=3)}
    settings = {"precision": "fp16", "accumulate": 2, "ema_decay": 0.9, "guard_options": guard_options}
    return Classifier(model, optimizer, scheduler=scheduler, device="cpu", progress=False, **settings, **options)


def half_weights(**options):
    model = classifier(noisy=False).half()
    optimizer = optim.Adam(model.parameters(), lr=1e-4)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return Classifier(model, optimizer, precision="fp16", epoch_scheduler=scheduler, device="cpu", **options)


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 8, shuffle=True),
    "workers": lambda: DataLoader(Augmented(), 8, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(
        list(zip(*labelled_batches(1, size=40)[0], strict=True)),
        8,
        shuffle=True,
        num_workers=1,
        persistent_workers=True,
    ),
    "generator": lambda: DataLoader(Augmented(), 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "stateful": lambda: StatefulDataLoader(Augmented(), 8, shuffle=True),
}


def timeless(folder):
    rows = read_lines(folder / "metrics.jsonl")
    return [{key: value for key, value in row.items() if "second" not in key} for row in rows]


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize(
    ("build", "loader", "every"),
    [
        *[(full_featured, loader, 4) for loader in ("shuffled", "stateful")],
        *[
            pytest.param(full_featured, loader, 4, marks=pytest.mark.slow)
            for loader in ("workers", "persistent", "generator")
        ],
        *[pytest.param(full_featured, loader, 6, marks=pytest.mark.slow) for loader in LOADERS],
        (lambda **options: gan(precision="fp16", **options)[0], "shuffled", 4),
        (half_weights, "shuffled", 5),
        (lambda **options: trainer_for(best="min:loss", **options), "stateful", 99),
    ],
)
def test_a_resumed_run_is_bit_identical_to_an_unbroken_one(build, loader, every, tmp_path):
    def run(folder, *callbacks):
        trainer = build(output_dir=folder, max_steps=13, checkpoint_every=every, seed=5, callbacks=callbacks)
        validation = labelled_batches(1) if len(trainer.guards) == 1 else None
        trainer.fit(LOADERS[loader](), validation, resume=True)
        return state_of(trainer.model, *trainer.guards.values()), torch.get_rng_state()

    unbroken = run(tmp_path / "a")
    for step in (7, 11):
        with pytest.raises(InterruptedError):
            run(tmp_path / "b", Crash(step))
    assert_identical(run(tmp_path / "b"), unbroken)
    assert timeless(tmp_path / "b") == timeless(tmp_path / "a")
    for name in ("model.safetensors", "incidents.jsonl"):
        assert (tmp_path / "b" / name).read_bytes() == (tmp_path / "a" / name).read_bytes()


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_a_stateful_loader_does_not_load_the_skipped_samples(tmp_path):
    trainer_for(output_dir=tmp_path, max_steps=3).fit(LOADERS["stateful"]())
    loader = LOADERS["stateful"]()
    trainer_for(output_dir=tmp_path, max_steps=4).fit(loader, resume=True)
    assert loader.dataset.loaded == 8


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_resume_at_the_end_of_the_first_epoch_draws_no_warning_from_the_scheduler(tmp_path):
    with pytest.raises(InterruptedError):
        half_weights(output_dir=tmp_path, max_steps=6, checkpoint_every=3, callbacks=[CrashAfterEpoch()]).fit(
            labelled_batches(3)
        )
    assert half_weights(output_dir=tmp_path, max_steps=6).fit(labelled_batches(3), resume=True)["steps"] == 6


def test_where_a_resume_cannot_be_exact_it_says_so(tmp_path, caplog):
    trainer_for(output_dir=tmp_path, max_steps=3).fit(labelled_batches(5))
    with caplog.at_level(logging.WARNING):
        assert trainer_for(output_dir=tmp_path, max_steps=5).fit(labelled_batches(9), resume=True)["steps"] == 5
    assert "not exact" in caplog.text


def test_a_stream_that_draws_global_random_numbers_and_a_new_learning_rate_are_told_of(tmp_path, caplog):
    def stream():
        return (random.choice(labelled_batches(4)) for _ in range(9))

    trainer_for(output_dir=tmp_path, max_steps=3).fit(stream())
    model = classifier()
    with caplog.at_level(logging.WARNING):
        Classifier(model, optim.Adam(model.parameters(), 0.5), output_dir=tmp_path).fit(stream(), resume=True)
    assert "generator of its own" in caplog.text and "lr from 0.01 to 0.5" in caplog.text


def finished(folder, steps=9, **options):
    trainer = trainer_for(output_dir=folder, max_steps=steps, checkpoint_every=3, seed=0, **options)
    trainer.fit(labelled_batches(20), resume=True)
    return trainer


def saved_steps(folder):
    return sorted(int(path.name[5:13]) for path in (folder / "checkpoints").glob("step-*"))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def undamaged(tmp_path_factory):
    """The folders of a run of 9 steps and one of 12, and the weights of that one."""
    folder = tmp_path_factory.mktemp("undamaged")
    finished(folder / "9")
    return folder / "9", folder / "12", finished(folder / "12", 12).model.state_dict()


@pytest.mark.parametrize("file", ["model.safetensors", "state.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:50])])
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(file, damage, undamaged, tmp_path, caplog):
    shorter, unbroken, expected = undamaged
    shutil.copytree(shorter, tmp_path / "b")
    damage(tmp_path / "b/checkpoints/step-00000009" / file)
    with caplog.at_level(logging.WARNING):
        assert_identical(finished(tmp_path / "b", 12).model.state_dict(), expected)
    assert "step-00000009 is damaged" in caplog.text and file in caplog.text
    assert (tmp_path / "b/checkpoints/damaged-0-step-00000009").is_dir()
    assert timeless(tmp_path / "b") == timeless(unbroken)


def test_unusable_checkpoints_are_refused_and_nothing_is_lost(tmp_path):
    finished(tmp_path, 3)
    log, manifest = (tmp_path / "metrics.jsonl").read_bytes(), tmp_path / "checkpoints/step-00000003/manifest.json"
    with pytest.raises(ConfigurationError, match="holds an earlier run"):
        trainer_for(output_dir=tmp_path).fit(labelled_batches(1))
    with pytest.raises(CheckpointError, match="another model"):
        finished(tmp_path, model=classifier(noisy=False))
    manifest.write_text(json.dumps({"format": 3}))
    with pytest.raises(CheckpointError, match="Upgrade safetrain"):
        finished(tmp_path)
    manifest.write_text("")
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        finished(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_bytes() == log
    assert saved_steps(tmp_path) == [3]
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(CheckpointError, match="finished model"):
        finished(tmp_path)


def test_the_last_few_and_the_best_are_kept(tmp_path):
    class Scripted(Classifier):
        def evaluate(self, loader):
            return {"accuracy": -abs(self.step - 4)}

    finished(tmp_path, 15, kind=Scripted, validate_every=2, best="max:accuracy", keep_checkpoints=2)
    assert saved_steps(tmp_path) == [4, 12, 15]


def test_a_failed_write_keeps_the_old_checkpoints_and_training_goes_on(tmp_path, monkeypatch, caplog):
    save_file = safetensors.torch.save_file

    def full_at_step_6(tensors, path, **options):
        save_file(tensors, path, **options)
        if "step-00000006" in str(path):
            assert saved_steps(tmp_path) == [3]
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", full_at_step_6)
    with caplog.at_level(logging.WARNING):
        finished(tmp_path, keep_checkpoints=1)
    assert "No space left" in caplog.text
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000009"]


def test_a_best_that_could_not_be_written_does_not_cost_the_previous_best(tmp_path, monkeypatch):
    class Scripted(Classifier):
        def evaluate(self, loader):
            return {"accuracy": {2: 0.5, 4: 0.9}.get(self.step, 0)}

    save_file = safetensors.torch.save_file
    monkeypatch.setattr(
        safetensors.torch,
        "save_file",
        lambda t, path, **k: save_file(t, tmp_path if "0004" in str(path) else path, **k),
    )
    finished(tmp_path, kind=Scripted, validate_every=2, best="max:accuracy", keep_checkpoints=1)
    assert saved_steps(tmp_path) == [2, 9]


def test_state_that_needs_pickle_is_refused_before_the_first_step(tmp_path):
    class Odd(safetrain.Callback):
        def state_dict(self):
            return {"thing": object()}

    trainer = trainer_for(output_dir=tmp_path, callbacks=[Odd()])
    with pytest.raises(CheckpointError, match="without pickle"):
        trainer.fit(labelled_batches(1))
    assert trainer.step == 0


def test_tied_weights_load_into_the_plain_model(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model[1].weight = model[0].weight
        return model

    trained, plain = finished(tmp_path, model=tied()).model, tied()
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_identical(plain.state_dict(), trained.state_dict())


def format_1_run(folder, steps):
    """The program that wrote the fixture, with steps=6. The fixture must never be written again."""
    batches = labelled_batches(12)
    batches[2] = poisoned(batches[2])
    batches[3] = poisoned(batches[3])  # That release skipped the whole step for the batch before it.
    trainer = full_featured(output_dir=folder, max_steps=steps, seed=0)
    trainer.fit(batches, labelled_batches(1), resume=True)
    return trainer


def test_the_saved_incident_of_format_1_is_reproduced():
    (path,) = (FORMAT_1 / "incidents").iterdir()
    assert safetrain.reproduce(path, classifier(), cross_entropy).tensor == "batch[0]"


def test_the_run_folder_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    assert "1.2.down" in write_report(folder).read_text()
    trainer = format_1_run(folder, 6)
    assert (trainer.step, trainer.guards["model"].promoted) == (6, ["1.2.down", "1.4.down"])
    assert [incident.kind for incident in trainer.incidents] == ["forward_overflow", "bad_input"]
    exported = [safetensors.torch.load_file(each / "model.safetensors") for each in (folder, FORMAT_1)]
    assert_identical(*exported)
    resumed, fresh = format_1_run(folder, 9), format_1_run(tmp_path / "fresh", 9)
    torch.testing.assert_close(resumed.model.state_dict(), fresh.model.state_dict(), rtol=1e-3, atol=1e-3)
    assert [row["step"] for row in read_lines(folder / "metrics.jsonl")] == list(range(9))


@pytest.mark.parametrize("rebinds", [False, True])
def test_a_codebook_that_forward_moves_resumes_exactly(rebinds, tmp_path):
    class Quantising(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return model(batch).square().mean()

    def fitted(steps, folder):
        trainer = trainer_for(Quantiser(rebinds), Quantising, max_steps=steps, output_dir=tmp_path / folder)
        trainer.fit(batches, resume=True)
        return trainer

    batches = list(torch.randn(8, 8, 4))
    batches[5][0, 0] = torch.nan
    fitted(5, "stopped")
    resumed = fitted(8, "stopped")
    assert_identical(resumed.model.state_dict(), fitted(8, "whole").model.state_dict())
    assert [each.kind for each in resumed.incidents if each.action != "noted"] == ["bad_input"]


def test_a_validation_that_raised_is_made_up_for_by_the_resume(tmp_path):
    class Failing(Classifier):
        def validation_step(self, model, batch):
            if self.step == 4:
                raise MemoryError
            return super().validation_step(model, batch)

    def fit(folder, kind):
        trainer = trainer_for(kind=kind, output_dir=folder, max_steps=6, validate_every=2, best="min:loss", seed=0)
        trainer.fit(labelled_batches(6), labelled_batches(1), resume=True)
        return [row.get("val/loss") for row in read_lines(folder / "metrics.jsonl")]

    with pytest.raises(MemoryError):
        fit(tmp_path / "stopped", Failing)
    assert fit(tmp_path / "stopped", Classifier) == fit(tmp_path / "whole", Classifier)


def test_weights_get_their_masters_at_the_same_steps_after_a_resume(tmp_path):
    class Summing(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return sum(weight.float().mean() for weight in model)

    def steps_of_cures(folder, steps):
        model = nn.ParameterList(torch.ones(4, dtype=torch.bfloat16) for _ in range(4))
        optimizer = optim.SGD([{"params": [weight]} for weight in model], 0.1)
        falling = [lambda step, start=start: 1 if step < start else 1e-3 for start in (2, 3, 4, 5)]
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, falling)
        trainer = Summing(model, optimizer, scheduler=scheduler, output_dir=folder, max_steps=steps, device="cpu")
        trainer.fit(labelled_batches(5), resume=True)
        return [each.step for each in trainer.incidents if each.action == "master_weights"]

    steps_of_cures(tmp_path / "stopped", 5)
    assert steps_of_cures(tmp_path / "stopped", 7) == steps_of_cures(tmp_path / "whole", 7) == [2, 3, 4, 5]
