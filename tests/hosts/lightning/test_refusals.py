"""What cannot be protected is refused by name, before training."""

import functools
import re

import lightning.pytorch as pl
import pytest
import torch

import safetrain
from safetrain import ConfigurationError
from safetrain.hosts.lightning.private_api import SEAMS

from .models import Classifier, batches, fit, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.parametrize(("kind", "name"), [("DeepSpeedStrategy", "DeepSpeed"), ("FSDPStrategy", "FSDP1")])
def test_strategies(tmp_path, kind, name):
    trainer = trainer_for(tmp_path, strategy="ddp")
    trainer.strategy.__class__ = getattr(pl.strategies, kind)  # Neither can be set up without a GPU.
    with pytest.raises(ConfigurationError, match=name):
        safetrain.protect(trainer)


def test_a_plugin_that_steps_by_itself_a_second_call_and_an_optimizer(tmp_path):
    class Stepping(pl.plugins.Precision):
        def optimizer_step(self, optimizer, model, closure):
            optimizer.step(closure)

    with pytest.raises(ConfigurationError, match="Stepping has an optimizer_step"):
        safetrain.protect(trainer_for(tmp_path, plugins=[Stepping()]))
    safetrain.protect(trainer := trainer_for(tmp_path))
    with pytest.raises(ConfigurationError, match="protected already"):
        safetrain.protect(trainer)
    with pytest.raises(ConfigurationError, match="configure_optimizers"):
        safetrain.protect(trainer_for(tmp_path), torch.optim.SGD(Classifier().parameters()))


class Lomo(torch.optim.SGD):
    def fused_backward(self, loss, lr):
        pass


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"training_step": lambda self, dataloader_iter: None}, "dataloader_iter"),
        ({"configure_optimizers": lambda self: None}, "returned None"),
        ({"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters())}, "LBFGS needs a closure"),
        ({"configure_optimizers": lambda self: Lomo(self.parameters())}, "Lomo updates the weights inside backward"),
    ],
)
def test_modules(tmp_path, methods, message):
    started = pl.callbacks.LambdaCallback(on_fit_start=lambda *_: pytest.fail("It was refused too late."))
    with pytest.raises(ConfigurationError, match=message):
        fit(tmp_path, type("Refused", (Classifier,), methods)(), batches(1), callbacks=[started])


def test_each_seam_is_there_and_one_that_has_changed_is_named(tmp_path, monkeypatch):
    for path, members in SEAMS.items():
        for name in re.findall(r"(\w+)\(", members):
            trainer = trainer_for(tmp_path)
            owner = functools.reduce(getattr, path.split("."), trainer)
            with monkeypatch.context() as patch:
                patch.setattr(type(owner), name, lambda self, other: None)
                with pytest.raises(ConfigurationError, match=rf"lightning {pl.__version__}: \w+\.{name}, .*\(other\)"):
                    safetrain.protect(trainer)
            safetrain.protect(trainer)
    del (trainer := trainer_for(tmp_path)).fit_loop.epoch_loop._results
    with pytest.raises(ConfigurationError, match=r"_results, which it relies on, is gone"):
        safetrain.protect(trainer)
