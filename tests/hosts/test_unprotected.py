"""`safetrain.run` lets a Trainer that it cannot protect train as it is, and says so."""

import types

import pytest
import torch

from safetrain import ConfigurationError
from safetrain.hosts.fallback import Fallback
from safetrain.hosts.protecting import attach
from safetrain.run.finding import ScriptProtection
from safetrain.session import HostedStep, Session
from safetrain.settings import Settings
from tests.helpers import is_finite
from tests.hosts.test_run import SCRIPTS, python, run  # noqa: F401
from tests.launching import launch


def weights_in(output):
    return [line for line in output.splitlines() if line.startswith("weights")]


@pytest.mark.slow
def test_it_ends_with_the_same_weights_and_is_told_at_the_start_and_at_the_end(python, run):  # noqa: F811
    stock, ours = python(SCRIPTS / "unprotectable.py"), run(SCRIPTS / "unprotectable.py")
    assert ours.returncode == 0, ours.stderr
    assert len(weights_in(stock.stdout)) == 2 and weights_in(ours.stdout) == weights_in(stock.stdout)
    told = [line for line in ours.stderr.splitlines() if "NOT protected" in line]
    assert ["LBFGS" in line for line in told] == [True, False, True, False]
    assert all("StepsInBackward" in line for line in told[1::2])


@pytest.fixture(params=["transformers", "automatic", "manual"])
def host(request, tmp_path):
    """A Trainer, its model, and what trains it for 6 steps. Its bf16 weights come to have fp32 masters."""
    if request.param == "transformers":
        from tests.hosts.huggingface import programs

        made = programs.trainer(tmp_path, programs.llama().bfloat16(), programs.texts(), learning_rate=1e-5)
        made.args.eval_strategy, made.args.eval_steps = "steps", 5
        yield made, made.model, made.train
        programs.forget_accelerates_state()
    else:
        from tests.hosts.lightning import models

        made = models.trainer_for(tmp_path, max_steps=6, num_sanity_val_steps=0, val_check_interval=2)
        module = models.Classifier() if request.param == "automatic" else models.Gan()
        module.validation_step = lambda *_: None
        data = models.loader(models.batches())
        yield made, module, lambda: made.fit(module, data, data)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(Session, "begin_step", 5), (HostedStep, "decide", 5), (HostedStep, "update", 5), (Session, "end_evaluation", 1)],
)
def test_a_failure_of_our_own_lets_the_trainer_go_on(host, owner, name, call, monkeypatch, caplog):
    trainer, model, train = host
    stock, calls = getattr(owner, name), []

    def failing(*args, **kwargs):
        calls.append([weight.detach().clone() for weight in model.parameters()])
        return 1 / 0 if len(calls) == call else stock(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    attach(trainer, None, Settings(), Fallback(raises=False))
    train()
    assert getattr(trainer, "global_step", None) == 6 or trainer.state.global_step == 6
    assert is_finite(model) and not all(map(torch.equal, calls[-1], model.parameters()))
    assert all(weight.requires_grad for weight in model.parameters())
    assert ["ZeroDivisionError" in message for message in caplog.messages if "NOT protected" in message] == [True]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_scripts_own_error_reaches_it(host, caplog):
    def stop(*_):
        raise OSError("the script's own")

    trainer, model, train = host
    next(each for each in model.modules() if isinstance(each, torch.nn.Linear)).register_forward_hook(stop)
    attach(trainer, None, Settings(), Fallback(raises=False))
    with pytest.raises(OSError, match="the script's own"):
        train()
    assert "NOT protected" not in caplog.text


def test_a_launcher_that_has_changed_is_left_alone_and_named(tmp_path):
    launcher = types.ModuleType("launcher")
    launcher._basic_subprocess_cmd = stock = lambda: ["python", "train.py"]
    protection = ScriptProtection(Settings(), own_folder=tmp_path, relaunch=[])
    protection._wrap_launcher({"_basic_subprocess_cmd": print, "_hydra_subprocess_cmd": print}, launcher)
    assert launcher._basic_subprocess_cmd is stock

    environment = types.SimpleNamespace(creates_processes_externally=False)
    starts_ranks = type("_SubprocessScriptLauncher", (), {})()
    trainer = types.SimpleNamespace(
        strategy=types.SimpleNamespace(launcher=starts_ranks, cluster_environment=environment)
    )
    with pytest.raises(ConfigurationError, match="_hydra_subprocess_cmd is gone"):
        protection._require_all_ranks_protected(trainer)


@pytest.mark.slow
def test_a_failure_of_our_own_on_all_ranks_lets_them_go_on_together(tmp_path):
    status, output = launch("-m", "safetrain", "run", SCRIPTS / "failing_on_all_ranks.py", tmp_path)
    assert status == 0, output
    assert output.count("from here on this training is NOT protected") == 6 * 3  # On each rank, and in the summary.
