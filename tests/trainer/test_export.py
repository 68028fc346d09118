"""A run exports its best weights, and a resume of no steps leaves the export alone."""

import pytest
import safetensors.torch
import torch

from safetrain import EarlyStopping
from tests.helpers import assert_identical, classifier, labelled_batches
from tests.trainer.test_pretrained import adapted
from tests.trainer.test_resume import flip_a_byte
from tests.trainer.test_trainer import Classifier, trainer_for


class BestAtStep3(Classifier):
    def evaluate(self, loader):
        if self.step == 3:
            self.validated = {name: each.to("cpu", copy=True) for name, each in self.model.state_dict().items()}
        return {"loss": abs(self.step - 3)}


def fit(folder, steps=6, model=None, *, kind=BestAtStep3, **options):
    options = {"best": "min:loss", "validate_every": 1, "seed": 0, **options}
    trainer = trainer_for(model, kind=kind, output_dir=folder, max_steps=steps, **options)
    dtype = next(trainer.model.parameters()).dtype
    return trainer, trainer.fit([(x.to(dtype), y) for x, y in labelled_batches(9)], resume=True)


def exported(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("ema_decay", [None, 0.9])
@pytest.mark.parametrize(
    "make", [classifier, adapted, lambda: classifier().bfloat16()], ids=["plain", "frozen", "bf16"]
)
@pytest.mark.slow_on_cuda
def test_the_best_weights_are_exported_and_the_model_keeps_the_last(make, ema_decay, device, tmp_path, capsys):
    trainer, summary = fit(tmp_path / "best", model=make(), ema_decay=ema_decay, device=device)
    assert_identical(exported(tmp_path / "best"), trainer.validated)
    assert summary["exported_step"] == 3 and "best weights, of step 3" in capsys.readouterr().err
    assert "holds the weights of step 3" in (tmp_path / "best/report.html").read_text()
    last, summary = fit(tmp_path / "last", model=make(), ema_decay=ema_decay, device=device, best=None)
    assert summary["exported_step"] == 6
    with trainer.inference(), last.inference():
        assert_identical(trainer.model.state_dict(), last.model.state_dict())
    assert_identical(trainer.model.state_dict(), last.model.state_dict())


def test_early_stopping_alone_exports_the_best(tmp_path):
    trainer, summary = fit(tmp_path, 9, best=None, callbacks=[EarlyStopping(2)])
    assert (summary["steps"], summary["exported_step"]) == (5, 3)
    assert_identical(exported(tmp_path), trainer.validated)


def test_an_export_of_the_users_own_sees_the_best_and_may_rebuild_the_model(tmp_path):
    class Merging(BestAtStep3):
        def export_model(self, folder):
            with self.inference():
                torch.save(self.model[1].state_dict(), folder / "head.pt")
            del self.model[0]

    trainer, summary = fit(tmp_path, model=adapted(), kind=Merging, ema_decay=0.9, save_frozen=False)
    assert torch.equal(torch.load(tmp_path / "head.pt")["weight"], trainer.validated["1.weight"])
    assert summary["exported_files"] == ["head.pt", "promotions.json"]


@pytest.mark.parametrize("best", ["min:loss", "max:loss", None])
def test_a_resume_of_no_steps_leaves_the_export_unless_it_is_missing(best, tmp_path):
    trainer, _ = fit(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"a better one")
    assert fit(tmp_path, best=best)[1]["exported_step"] == 3
    assert (tmp_path / "model.safetensors").read_bytes() == b"a better one"
    (tmp_path / "model.safetensors").unlink()
    fit(tmp_path, best=best)
    assert torch.equal(exported(tmp_path)["0.weight"], trainer.validated["0.weight"]) == (best != "max:loss")


def test_further_steps_that_do_no_better_export_the_same(tmp_path):
    trainer, _ = fit(tmp_path)
    fit(tmp_path, 8)
    assert_identical(exported(tmp_path), trainer.validated)


def test_a_damaged_best_is_named_and_the_last_is_exported(tmp_path, caplog):
    fit(tmp_path, 4)
    flip_a_byte(tmp_path / "checkpoints/step-00000003/model.safetensors")
    assert fit(tmp_path)[1]["exported_step"] == 6 and "cannot be exported" in caplog.text
