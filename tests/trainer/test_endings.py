"""However a run ends, its last healthy weights are on disk, and the log tells the truth."""

import errno
import io
import math
import sys
import warnings

import pytest
import safetensors.torch
import torch
import torch.ao.quantization as quantization
import torch.nn.functional as F
from torch import nn, optim

import safetrain
from safetrain import ConfigurationError, TrainingHalted
from tests.helpers import assert_identical, classifier, cross_entropy, labelled_batches, poisoned
from tests.trainer.test_trainer import Classifier, trainer_for


def checkpoints(folder):
    return sorted((folder / "checkpoints").glob("step-*"))


class Loader:
    def __init__(self, fail):
        self.fail = fail

    def __iter__(self):
        for at, batch in enumerate(labelled_batches(12)):
            self.fail("loader", at)
            yield batch


def failing_run(folder, place, error):
    def fail(here, step):
        if here == place and step == 6:
            raise error

    class Failing(Classifier):
        def compute_loss(self, model, batch):
            loss = super().compute_loss(model, batch)
            fail("training" if model.training else "validation", self.step)
            return loss

    class Watcher(safetrain.Callback):
        def on_step_end(self, trainer, row):
            fail("callback", trainer.step)

    trainer = trainer_for(kind=Failing, output_dir=folder, max_steps=12, validate_every=3, callbacks=[Watcher()])
    trainer.fit(Loader(fail), labelled_batches(2), resume=True)
    return trainer


@pytest.mark.parametrize("error", [KeyError("label"), torch.OutOfMemoryError("out of memory")], ids=["bug", "memory"])
@pytest.mark.parametrize("place", ["training", "validation", "callback", "loader"])
def test_an_exception_leaves_the_last_whole_step_and_the_run_goes_on_exactly(place, error, tmp_path, caplog):
    unbroken = failing_run(tmp_path / "unbroken", None, None)
    with pytest.raises(type(error)) as raised:
        failing_run(tmp_path, place, error)
    assert raised.value is error
    assert checkpoints(tmp_path)[-1].name == "step-00000006" and "resume=True" in caplog.text
    assert_identical(failing_run(tmp_path, None, None).model.state_dict(), unbroken.model.state_dict())


def test_a_halt_leaves_the_trained_weights(tmp_path):
    batches = labelled_batches(80)
    trainer = trainer_for(output_dir=tmp_path, guard_options={"max_skips": 5})
    with pytest.raises(TrainingHalted):
        trainer.fit([*batches[:10], *map(poisoned, batches[10:])])
    saved = safetensors.torch.load_file(checkpoints(tmp_path)[-1] / "model.safetensors")
    reference = trainer_for()
    reference.fit(batches[:10])
    assert_identical(saved, dict(reference.model.state_dict()))


def test_a_lasting_fault_that_the_weights_did_not_cause_halts_with_its_own_kind(tmp_path):
    class Overflowing(Classifier):
        def compute_loss(self, model, batch):
            return super().compute_loss(model, batch) * (1e39 if self.step >= 60 else 1)

    trainer = trainer_for(kind=Overflowing, rollback=True, output_dir=tmp_path)
    with pytest.raises(TrainingHalted) as halt:
        trainer.fit(labelled_batches(200))
    assert halt.value.incident.kind == "forward_overflow" and checkpoints(tmp_path)
    assert cross_entropy(trainer.model.eval(), labelled_batches(1, size=500)[0]) < 0.5


def test_progress_that_cannot_be_written_is_a_warning(monkeypatch, caplog):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stderr", Full())
    assert trainer_for(progress=True).fit(labelled_batches(3), labelled_batches(1))["status"] == "finished"
    assert caplog.text.count("Progress could not be written") == 1


def test_a_typo_in_best_is_found_before_the_first_step():
    trainer = trainer_for(max_steps=20, best="max:acc")
    with pytest.raises(ConfigurationError, match="acc"):
        trainer.fit(labelled_batches(20), labelled_batches(2))
    assert trainer.step == 0


def test_the_last_checkpoint_from_before_a_divergence_outlasts_the_pruning(tmp_path):
    model = classifier(noisy=False)
    optimizer = optim.SGD(model.parameters(), lr=1e-2)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1e5 if step >= 30 else 1)
    options = {"output_dir": tmp_path, "max_steps": 200, "checkpoint_every": 20, "device": "cpu", "progress": False}
    summary = Classifier(model, optimizer, scheduler=scheduler, **options).fit(labelled_batches(20))
    assert model[0].weight.abs().max() > 100
    kept = checkpoints(tmp_path)[0]
    assert kept.name == "step-00000020" and kept.name in summary["reason"]
    assert safetensors.torch.load_file(kept / "model.safetensors")["0.weight"].abs().max() < 1


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))


def quantisation_aware():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return quantization.prepare_qat(model)


@pytest.mark.parametrize("make", [lazy, quantisation_aware])
def test_a_model_whose_shapes_come_with_its_state_resumes_exactly(make, tmp_path):
    def fit(folder, steps):
        torch.manual_seed(0)
        trainer = trainer_for(make(), output_dir=tmp_path / folder, max_steps=steps, rollback=True)
        trainer.fit(labelled_batches(6), resume=True)
        return dict(trainer.model.state_dict())

    fit("broken", 3)
    assert_identical(fit("broken", 6), fit("unbroken", 6))


def test_a_validation_batch_without_targets_does_not_spoil_the_metric():
    class Weighted(Classifier):
        def batch_weight(self, batch):
            return (batch[1] != -100).sum()

    [(x, y)], trainer = labelled_batches(1), trainer_for(kind=Weighted)
    empty = x, torch.full_like(y, -100)
    assert cross_entropy(trainer.model, empty).isnan()
    summary = trainer.fit(labelled_batches(5), [(x, y), empty])
    assert summary["metrics"]["loss"] == pytest.approx(cross_entropy(trainer.model.eval(), (x, y)).item())


def test_a_result_that_is_not_finite_is_put_in_doubt(caplog):
    summary = trainer_for().fit(labelled_batches(5), [poisoned(labelled_batches(1)[0])])
    assert "not finite" in summary["reason"] and "in doubt" in caplog.text


class LargeInValidation(Classifier):
    def compute_loss(self, model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits if model.training else (logits * 1e6).float() / 1e6, batch[1])


class WithItsOwnEvaluate(LargeInValidation):
    def evaluate(self, loader):
        return {"loss": sum(self.compute_loss(self.model, batch).item() for batch in loader)}


@pytest.mark.parametrize("kind", [LargeInValidation, WithItsOwnEvaluate])
@pytest.mark.parametrize(("policy", "is_finite"), [("skip", False), ("mend", True)])
def test_an_overflow_in_the_loss_code_of_validation_is_mended_there(kind, policy, is_finite, device):
    trainer = trainer_for(kind=kind, precision="fp16", guard_options={"policy": policy}, device=device)
    loss = trainer.fit(labelled_batches(5), labelled_batches(2))["metrics"]["loss"]
    assert (loss is not None and math.isfinite(loss)) == is_finite
    assert ("promoted" in [incident.action for incident in trainer.incidents]) == is_finite
    assert trainer.guards["model"].promoted == []  # Training never overflowed.
