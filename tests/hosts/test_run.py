"""`python -m safetrain.run`, on scripts that have never heard of safetrain."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import read_lines
from tests.launching import free_port, launch

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        local = {"CUDA_VISIBLE_DEVICES": "", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        environment = os.environ | local | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)

    return run


@pytest.fixture
def run(python):
    return lambda *arguments: python("-m", "safetrain.run", *arguments)


def test_a_script_sees_what_python_would_show_it(python, run, tmp_path):
    (tmp_path / "folder").mkdir()
    text = "import sys\nprint(sys.argv, sys.path[0], __file__, __name__, __package__, 'torch' in sys.modules, 'é')"
    text += "\nexit(3)"
    (tmp_path / "folder/show.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    command = ["folder/show.py", "-h", "--policy", "x", "--", "-m", "a b"]
    stock, ours = python(*command), run(*command)
    assert (ours.stdout, ours.returncode) == (stock.stdout, 3)
    assert "saw no training step" in ours.stderr
    assert run("-m", "folder.show", "-m").stdout == python("-m", "folder.show", "-m").stdout


@pytest.mark.parametrize("text", ["def f():\n    1 / 0\nf()", "def f(:"])
def test_an_error_has_the_scripts_own_traceback(text, python, run, tmp_path):
    (script := tmp_path / "bug.py").write_text(text)
    stock, ours = python(script), run(script)
    assert ours.stderr.startswith(stock.stderr)
    assert ours.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name the script"), (["no.py"], "no file 'no.py'"), (["--max-skips", "0"], "above 0")],
)
def test_a_bad_command_is_refused(arguments, message, run):
    result = run(*arguments)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.slow
def test_a_healthy_script_gives_the_same_bits(python, run, tmp_path):
    stock, ours = (each(SCRIPTS / "ordinary.py", "--status", "5") for each in (python, run))
    assert (ours.stdout, ours.returncode) == (stock.stdout, 5)
    first_line = "safetrain: protecting Net with AdamW, in fp32.\n"
    assert ours.stderr == stock.stderr + first_line + "safetrain: 4 optimizer steps, 0 skipped, no incidents.\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "status", "action"), [("carry on", 0, "skipped"), ("exit", 7, "reported")])
def test_a_bad_batch_is_explained_whatever_the_script_does(policy, status, action, run, tmp_path):
    result = run(SCRIPTS / "ordinary.py", "--bad", "--policy", policy)
    assert (result.returncode, "True" in result.stdout) == (status, status == 0), result.stderr
    (incident,) = read_lines(*tmp_path.glob("safetrain-runs/ordinary-*/incidents.jsonl"))
    assert [incident[key] for key in ("step", "tensor", "action")] == [2, "features", action]
    assert incident["source"] == "return self.head(self.body(features))"


@pytest.mark.slow
def test_under_torchrun_the_ranks_skip_together(tmp_path):
    status, output = launch("-m", "safetrain.run", "--output-dir", tmp_path, SCRIPTS / "two_ranks.py")
    assert status == 0, output
    assert output.count("optimizer steps") == 1
    incidents = read_lines(tmp_path / "incidents.jsonl")
    assert {(each["kind"], each["rank"]) for each in incidents if each["phase"] == "input"} == {("bad_input", 1)}


@pytest.mark.slow
def test_trainers_are_found_and_a_guard_is_left_alone(run, tmp_path):
    result = run(SCRIPTS / "trainers.py")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("4 optimizer steps, 1 skipped, 1 incident.") == 2, result.stderr
    assert "left alone" in result.stderr
    assert len(read_lines(tmp_path / "out/incidents.jsonl")) == 1


@pytest.mark.long
def test_the_ranks_that_lightning_starts_are_protected_too(run):
    result = run(SCRIPTS / "trainers.py", "two ranks")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("2 optimizer steps, 0 skipped, 1 incident") == 1


@pytest.mark.slow
def test_a_script_goes_on_unprotected_and_is_told(run, tmp_path):
    (tmp_path / "unusual.py").write_text(
        "import sys, torch\n"
        "model = torch.nn.Linear(4, 1)\n"
        "for _ in range(3):\n"
        "    model(torch.ones(2, 4)).sum().backward()\n"
        "print('by hand', file=sys.stderr)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())\n"
        "model(torch.ones(2, 4)).sum().backward()\n"
        "print('in backward', file=sys.stderr)\n"
    )
    result = run("unusual.py")
    assert result.returncode == 0, result.stderr
    by_hand, in_backward, summary = re.split("^by hand$|^in backward$", result.stderr, flags=re.MULTILINE)
    assert "nothing is protected" in by_hand
    assert "NOT protected" in in_backward and "NOT protected" in summary


@pytest.mark.slow
def test_an_optimizer_that_is_loaded_whole_is_protected(run, tmp_path):
    model = torch.nn.Linear(4, 1)
    torch.save([model, torch.optim.Adam(model.parameters())], tmp_path / "all.pt")
    (tmp_path / "resuming.py").write_text(
        "import torch\n"
        "model, optimizer = torch.load('all.pt', weights_only=False)\n"
        "for value in [1.0, torch.nan, 1.0]:\n"
        "    optimizer.zero_grad()\n"
        "    model(torch.full((2, 4), value)).sum().backward()\n"
        "    optimizer.step()\n"
        "assert model.weight.isfinite().all()\n"
    )
    result = run("resuming.py")
    assert result.returncode == 0, result.stderr
    assert "3 optimizer steps, 1 skipped" in result.stderr
