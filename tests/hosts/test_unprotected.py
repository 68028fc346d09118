"""`safetrain.run` lets a Trainer that it cannot protect train as it is, and says so."""

import types

import pytest

from safetrain import ConfigurationError
from safetrain.run.finding import ScriptProtection
from safetrain.settings import Settings
from tests.hosts.test_run import SCRIPTS, python, run  # noqa: F401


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
