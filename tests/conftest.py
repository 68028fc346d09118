"""How the tests get a `cuda` device, and which tests run when.

    pytest --cuda=simulated ...    on two simulated devices, and so is every Python process that a test starts.
                                   A `gpu` test that skips then fails. It needs Linux, g++ and our pinned torch.
    pytest --cuda=any ...          on a real GPU, else on the simulated ones, else `gpu` tests skip with the reason
    pytest ...                     on whatever torch sees
    python -m tests.simulated_cuda script.py      any program on the simulated devices; also `-m module`

A Trainer takes a device if there is one, so `-m "gpu and not long"` picks the tests that are written for that.
`CUDA_VISIBLE_DEVICES=""` hides the simulated devices from a subprocess, as it does real ones.

A test that takes `device` runs on the CPU and on `cuda`. One that is marked `gpu` runs on `cuda`, real or simulated.
One that takes `simulator` runs only on the simulated devices, `cuda:0` and `cuda:1`, and can use:

    with simulator.counting() as cost: ...     cost.reads, .blocking_uploads, .uploads, .launches: lists of op names
    simulator.limit_memory(free_bytes)         then torch.OutOfMemoryError; simulator.memory[0].live, .peak, .limit
    simulator.asserted                         True after a device-side assert, when every kernel raises; can be set
    simulator.register_kernel(op_name, fn)     a stand-in for a kernel that only CUDA has
    simulator.capability = (7, 5)              an older GPU

All of it is undone after the test. `DataParallel`, cuDNN's RNNs and the "nccl" backend have stand-ins; under "nccl"
rank N must use `cuda:N`.

Markers: `slow` tests run in CI and with `-m slow`, but not in `make test`. So does the `cuda` case of a
`slow_on_cuda` test, since the simulator runs Python for every op.
`long` tests run only with `-m long`.
"""

import gc
import os
import sys

import pytest
import torch

from tests import simulated_cuda

# Tests run in parallel, and so do the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))

WHY_NO_CUDA = pytest.StashKey[str]()
# The simulator keeps bitsandbytes out, whose CUDA kernels it cannot run. These hold no `gpu` test.
NEED_BITSANDBYTES = {"test_bitsandbytes.py", "test_qlora.py"}


def pytest_addoption(parser):
    parser.addoption("--cuda", choices=["real", "simulated", "any"], default="real", help="see tests/conftest.py")


def pytest_configure(config):
    wanted = config.getoption("cuda")
    config.stash[WHY_NO_CUDA] = "--cuda=simulated was not given"
    if wanted == "simulated" or (wanted == "any" and not torch.cuda.is_available()):
        try:
            simulated_cuda.install()
        except simulated_cuda.Unavailable as reason:
            if wanted == "simulated":
                raise pytest.UsageError(f"--cuda=simulated: {reason}") from None
            config.stash[WHY_NO_CUDA] = str(reason)
        else:
            os.environ.update(simulated_cuda.environment())


def pytest_report_header():
    return f"torch {torch.__version__}, cuda: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}"


def pytest_ignore_collect(collection_path):
    if simulated_cuda.is_installed() and collection_path.name in NEED_BITSANDBYTES:
        return True
    return None


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        if "simulator" in getattr(item, "fixturenames", ()):
            item.add_marker("gpu")
        if item.get_closest_marker("gpu") and item.get_closest_marker("slow_on_cuda"):
            item.add_marker("slow")


def pytest_collection_finish():
    # accelerate collects garbage in each `train`, and would walk through all that the tests have imported.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(f"torch sees no GPU, and {item.config.stash[WHY_NO_CUDA]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    must_run = item.config.getoption("cuda") == "simulated" and item.get_closest_marker("gpu")
    if must_run and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Skipped under --cuda=simulated: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped and collector.config.getoption("cuda") == "simulated":  # It may hold `gpu` tests.
        report.outcome, report.longrepr = "failed", f"Skipped under --cuda=simulated: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns that off for good.


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(request, monkeypatch):
    """Only a loss of power would show the difference. Slow tests, and the processes that tests start, do wait."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(autouse=True)
def no_loop_stays_protected():
    """Otherwise it would end only when its model is collected, in some later test."""
    yield
    script = sys.modules.get("safetrain.hosts.script")
    for loop in script.PATCHES.loops if script else ():
        script.PATCHES.remove(loop, quietly=True)


@pytest.fixture(autouse=True)
def simulator_left_as_new():
    yield
    if simulated_cuda.is_installed():
        simulated_cuda.simulator.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def simulator():
    if not simulated_cuda.is_installed():
        pytest.skip("needs the simulated device, and this is a real one")
    return simulated_cuda.simulator
