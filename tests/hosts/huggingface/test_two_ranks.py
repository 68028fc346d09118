"""A protected Trainer in two processes, with DDP and with FSDP2. One launch for each device runs all scenarios."""

import math

import pytest
import torch

from tests.launching import CAN_SHARD, WHY_NOT_SHARDED, launch

pytestmark = pytest.mark.slow

SCENARIOS = (
    "healthy",
    "bad_batch",
    "mended",
    "unlabelled",
    "trl_skip",
    "sharded_healthy",
    "sharded_skip",
    "sharded_mended",
)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def job(request, tmp_path_factory):
    pytest.importorskip("trl")
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder, program = tmp_path_factory.mktemp("two_ranks"), "tests.hosts.huggingface.two_ranks"
    scenarios = [name for name in SCENARIOS if CAN_SHARD or not name.startswith("sharded")]
    _, output = launch("-m", program, folder, request.param, *scenarios, cuda=request.param == "cuda", seconds=480)

    def result(name):
        if name not in scenarios and name in SCENARIOS:
            pytest.skip(WHY_NOT_SHARDED)
        files = [folder / f"{name}-{rank}.pt" for rank in (0, 1)]
        assert all(file.exists() for file in files), output[-9000:]
        first, second = map(torch.load, files)
        assert repr(without_weights(first)) == repr(without_weights(second))
        for one, other in zip(runs(first), runs(second), strict=True):
            assert same(one, other) and all(weight.isfinite().all() for weight in one["weights"].values())
        return first

    return result


def runs(result):
    return [result] if "weights" in result else list(result.values())


def without_weights(result):
    return [(run["incidents"], run["promoted"], [row.get("loss") for row in run["logs"]]) for run in runs(result)]


def same(one, other):
    return all(torch.equal(weight, other["weights"][name]) for name, weight in one["weights"].items())


@pytest.mark.parametrize(("name", "wrapper"), [("healthy", "DistributedDataParallel"), ("sharded_healthy", "FSDP")])
def test_a_healthy_run_is_the_stock_one(job, name, wrapper):
    stock, ours = runs(job(name))
    assert same(ours, stock) and ours["logs"] == stock["logs"] and ours["incidents"] == []
    assert ours["wrapper"].startswith(wrapper)


def test_one_ranks_bad_batch_is_dropped_and_both_apply_the_rest(job):
    result = job("bad_batch")
    assert result["incidents"] == [("bad_input", "dropped", 1, 1)] and math.isfinite(result["logs"][1]["loss"])


@pytest.mark.parametrize("name", ["mended", "sharded_mended"])
def test_an_overflow_is_mended_and_resume_is_exact(job, name):
    whole, *resumed = runs(job(name))
    assert whole["promoted"] and "<everything>" not in whole["promoted"]
    assert all(math.isfinite(value) for row in whole["logs"] for value in row.values())
    assert all(same(whole, again) and again["promoted"] == whole["promoted"] for again in resumed)


def test_a_step_is_skipped_only_if_no_rank_has_labels(job):
    assert job("unlabelled")["incidents"] == [("no_labels", "skipped", 1, None), ("no_labels", "reported", 2, None)]


def test_trl_gathers_its_metrics_in_replays_too(job):
    stock, ours = runs(job("trl_skip"))
    assert ours["incidents"] == [("invalid_operation", "dropped", 1, 1)]
    assert ours["logs"][3]["num_tokens"] == stock["logs"][3]["num_tokens"]


def test_a_sharded_models_fault_is_placed_and_left_out(job):
    result = job("sharded_skip")
    assert result["incidents"] == [("invalid_operation", "dropped", 1, 1), ("no_labels", "skipped", 3, None)]
    assert math.isfinite(result["logs"][2]["grad_norm"])
