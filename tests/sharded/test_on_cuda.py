"""Some of the sharded tests again, on two devices under NCCL."""

import pytest
import torch

from tests.launching import needs_sharding
from tests.sharded import test_checkpoints, test_guard, test_trainer
from tests.sharded.ranks import Job

pytestmark = [pytest.mark.gpu, pytest.mark.slow, needs_sharding]


@pytest.fixture(scope="module")
def job():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    yield (job := Job(2, "cuda"))
    job.close()


def test_a_healthy_run_has_the_bits_of_a_plain_loop(job):
    job.run(test_guard.test_a_healthy_run_has_the_bits_of_a_plain_loop, size=2, replicas=None, reentrant=None)


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_one_ranks_fault_is_named_and_skipped(job, fault):
    test = test_guard.test_one_ranks_fault_is_named_and_skipped_on_all_without_a_trace
    job.run(test, size=2, replicas=None, fault=fault)


@pytest.mark.parametrize("by_policy", [False, True])
def test_an_overflow_is_promoted(job, by_policy):
    job.run(test_guard.test_an_overflow_on_one_rank_is_promoted_on_all, by_policy=by_policy, reentrant=None)


def test_a_trainer_resumes_exactly(job, tmp_path):
    job.run(test_checkpoints.test_a_resume_is_exact, size=2, replicas=None, tmp_path=tmp_path)


def test_a_trainer_shards_the_model_itself(job):
    job.run(test_trainer.test_the_key_shards_rank_0s_weights_as_the_user_would)
