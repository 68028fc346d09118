import pytest
import torch

from tests.cuda.two_ranks import fit
from tests.helpers import assert_identical
from tests.launching import launch

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder = tmp_path_factory.mktemp("two_ranks")
    status, output = launch("-m", "tests.cuda.two_ranks", folder, cuda=True)
    assert status == 0, output
    return lambda name: [torch.load(folder / f"{name}-{rank}.pt", map_location="cpu") for rank in (0, 1)]


def test_faults_on_one_rank_are_shared_without_set_device(job):
    first, second = job("own_loop_without_set_device")
    assert_identical(first, second)
    assert first["applied"] == [True] * 4
    assert first["incidents"] == [("bad_input", "dropped", 1), ("forward_overflow", "promoted", 1)]


def test_each_rank_trains_on_its_own_device_and_matches_one_process(job):
    alone = fit(16, noisy=False, precision="fp32", device="cuda")
    for rank, result in enumerate(job("joined_batch")):
        assert result["device"] == f"cuda:{rank}"
        torch.testing.assert_close(result["weights"], alone, check_device=False, atol=1e-4, rtol=1e-3)


def test_a_resumed_run_matches_an_unbroken_one_on_both_ranks(job):
    first, second = job("resumed")
    assert_identical(first, second)
    assert_identical(*first)
