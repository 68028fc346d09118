"""The switches that keep CI from passing without the device, and the run on a GPU machine."""

import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def run_pytest(folder, files, *options, **environment):
    shutil.copy(ROOT / "tests/conftest.py", folder)
    for name, text in files.items():
        (folder / name).write_text(f"import pytest\n{text}")
    command = [sys.executable, "-m", "pytest", folder, "-rs", "-o", "markers=gpu", "-p", "no:cacheprovider", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **environment)


def test_nothing_may_skip_on_the_simulated_device(simulator, tmp_path):
    files = {
        "test_one.py": "@pytest.mark.gpu\ndef test_it(): pytest.skip('lazy')",
        "test_all.py": "pytest.importorskip('no_such_package')",
    }
    result = run_pytest(tmp_path, files, "--cuda=simulated", "--continue-on-collection-errors")
    assert result.returncode == 1 and "1 failed" in result.stdout and "1 error" in result.stdout


def test_without_a_compiler_tests_skip_with_the_reason_or_refuse_to_start(simulator, tmp_path):
    files, bare = {"test_one.py": "def test_it(simulator): pass"}, {"PATH": "", "XDG_CACHE_HOME": str(tmp_path)}
    allowed, required = (run_pytest(tmp_path, files, f"--cuda={mode}", env=bare) for mode in ("any", "simulated"))
    assert allowed.returncode == 0 and "needs g++" in allowed.stdout
    assert required.returncode != 0 and "needs g++" in required.stderr


def test_a_missing_package_is_a_skip_but_a_missing_module_of_ours_is_not(tmp_path):
    files = {
        "test_theirs.py": "import no_such_package",
        "test_late.py": "def test_it(): import nor_this_one",
        "test_ours.py": "import safetrain.no_such_module",
    }
    output = run_pytest(tmp_path, files, "-p", "tests.missing_packages", "--continue-on-collection-errors").stdout
    assert "needs no_such_package" in output and "needs nor_this_one" in output
    assert "2 skipped, 1 error" in output


@pytest.mark.skipif(sys.platform == "win32", reason="it uses process groups")
def test_the_gpu_run_goes_on_after_a_failure_and_keeps_what_a_stopped_stage_wrote(tmp_path):
    gpu = runpy.run_path(str(ROOT / ".ci/gpu.py"))
    hanging = "import time; print('so far', flush=True); time.sleep(600)"
    programs = {"fails": "exit(1)", "passes": "print('a row')", "hangs": hanging}
    plan = [gpu["Stage"](title, 1, "log", ["-c", code]) for title, code in programs.items()]
    assert not gpu["run"](plan, time.monotonic() + gpu["SECONDS_TO_WIND_UP"] * 2, None, tmp_path, "A GPU\n")
    rows = [line.split(" | ")[1] for line in (tmp_path / "summary.md").read_text().splitlines()[-3:]]
    assert rows == ["failed", "passed", "ran out of time"]
    assert "a row" in (tmp_path / "log").read_text() and "so far" in (tmp_path / "log").read_text()
