import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from safetrain import ConfigurationError
from tests.trainer.long_run import train
from tests.trainer.test_resume import saved_steps, timeless

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def start(folder, *fault):
    command = [sys.executable, "-m", "tests.trainer.long_run", folder, *fault]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True)


@pytest.fixture(scope="module")
def assert_resumes_exactly(tmp_path_factory):
    unbroken = tmp_path_factory.mktemp("unbroken")
    train(unbroken)

    def check(folder):
        train(folder)
        assert (folder / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()
        assert timeless(folder) == timeless(unbroken)

    return check


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline


@pytest.mark.parametrize("kills", [2, pytest.param(12, marks=pytest.mark.long)])
def test_kill_9_while_checkpoints_are_written_loses_nothing(kills, tmp_path, assert_resumes_exactly):
    for kill in range(kills):
        reached = max(saved_steps(tmp_path), default=0)
        with start(tmp_path) as process:
            wait_for(lambda reached=reached: max(saved_steps(tmp_path), default=0) > reached, process)
            wait_for(lambda: any((tmp_path / "checkpoints").glob(".partial-*")), process)
            time.sleep(kill * 0.001)
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(ConfigurationError, match="Another run is live"):
                train(tmp_path)
            process.kill()
        assert saved_steps(tmp_path)
    assert_resumes_exactly(tmp_path)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_stop_signal_saves_and_says_how_to_resume(name, tmp_path, assert_resumes_exactly):
    process = start(tmp_path, name, "13")
    message = process.communicate(timeout=120)[1]
    assert process.returncode == 128 + signal.Signals[name]
    assert "resume=True" in message and "Traceback" not in message
    assert saved_steps(tmp_path) == [13]
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"
    assert (tmp_path / "report.html").exists()
    assert_resumes_exactly(tmp_path)


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(tmp_path, assert_resumes_exactly):
    process = start(tmp_path, "full", "13")
    message = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert "could not be written" in message and "Earlier ones are intact" in message
    assert saved_steps(tmp_path) == [12]
    assert_resumes_exactly(tmp_path)
