"""Ranks stay together, whatever one of them meets alone."""

import pytest
import torch

from tests.helpers import assert_identical, classifier
from tests.launching import launch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_guards")
    _, output = launch("-m", "tests.guard.two_ranks", folder)

    def results(name):
        assert (folder / f"{name}-1.pt").exists(), output[-6000:]
        return [torch.load(folder / f"{name}-{rank}.pt") for rank in (0, 1)]

    return results


def test_a_loss_that_is_a_constant_on_one_rank_counts_as_no_gradient(job):
    first, second = job("constant_loss")
    assert_identical(first, second)
    assert len(first) == 6
    for result in first.values():
        assert result["incidents"] == [] and min(result["norms"]) > 0
        assert result["norms"][:6] == pytest.approx(first["ddp", False]["norms"][:6])


def test_a_rank_whose_batch_has_weight_zero_adds_nothing(job):
    for result in job("empty_micro_batch"):
        assert result["incidents"] == []
        torch.testing.assert_close(result["weights"], result["expected"])


def test_reentrant_checkpointing_may_start_late_on_one_rank(job):
    first, second = job("late_checkpointing")
    assert_identical(first, second)
    assert first["incidents"] == []


def test_the_ranks_decide_alike_about_a_spike(job):
    first, second = job("spike_that_one_rank_would_excuse")
    assert_identical(first, second)
    assert all(action != "repaired" for result in first.values() for _, action, _ in result["incidents"])


def test_an_audit_finds_ranks_that_have_drifted_apart(job):
    first, second = job("drift")
    assert_identical(first["mend"], second["mend"])
    assert first["mend"]["incidents"] == [("bad_parameter", "repaired", 1)]
    assert first["skip"]["incidents"] == [("bad_parameter", "reported", 1)]
    assert not torch.equal(first["skip"]["weights"][0], second["skip"]["weights"][0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_zero_with_half_weights_trains_as_a_plain_optimizer_does(job, dtype):
    ranks = job("zero")
    plain = ranks[0][str(dtype), False]
    assert not torch.equal(plain["weights"][0], classifier(noisy=False)[0].weight.to(dtype))
    for result in ranks:
        assert_identical(result[str(dtype), True]["weights"], plain["weights"])
        assert result[str(dtype), True]["incidents"] == plain["incidents"]
    assert sum(result[str(dtype), True]["masters"] for result in ranks) == plain["masters"] > 0


def test_a_fault_that_crosses_ranks_in_forward_is_blamed_and_mended_where_it_was_born(job):
    first, second = job("fault_through_a_collective")
    assert_identical(first, second)
    assert [(result["told"], result["promoted"]) for result in first] == [
        ([("forward_overflow", "promoted", 0, "0")], ["0"]),
        ([("forward_overflow", "promoted", 1, "0")], ["0"]),
        ([("bad_input", "skipped", 1, None)], []),
    ]


def test_an_error_that_every_rank_meets_is_mended_or_raised_as_in_one_process(job):
    first, second = job("errors_on_every_rank")
    assert_identical(first, second)
    assert len(first) == 6
    for result in first:
        assert all(result["applied"])
        assert [incident[:2] for incident in result["told"]] == [("invalid_operation", "promoted")]


def test_only_the_bad_micro_batch_of_one_rank_is_dropped_even_if_it_raises(job):
    first, second = job("one_bad_micro_batch")
    assert_identical(first, second)
    assert len(first) == 108
    for result in first:
        assert result["incidents"] == [("bad_input", "dropped", 1)]
        torch.testing.assert_close(result["weights"], result["expected"])


@pytest.mark.parametrize("name", ["bad_micro_batch_with_a_head_of_its_own", "bad_micro_batch_beside_a_collective"])
def test_ranks_stay_in_step_when_a_micro_batch_is_dropped(job, name):
    for result in job(name):
        assert result["incidents"] == [("bad_input", "dropped", 1)]
        torch.testing.assert_close(result["weights"], result["expected"])


def test_a_bug_on_one_rank_is_raised_on_all(job):
    first, second = job("bug_on_one_rank")
    assert "on rank 1" in first.pop("error") and "on rank" not in second.pop("error")
    assert_identical(first, second)
    assert first["incidents"] == []


def test_a_skip_puts_back_the_state_of_a_communication_hook(job):
    for result in job("power_sgd"):
        assert not result["plain"]["weights"][0].isfinite().any()
        assert result["guarded"]["skipped"] == 1
        assert_identical(result["guarded"]["weights"], result["clean"]["weights"])


def test_master_weights_give_way_on_all_ranks_when_one_runs_out_of_memory(job):
    first, second = job("out_of_memory_on_one_rank")
    assert_identical(first, second)
    assert first["skipped"] == 0 and first["incidents"][-1][:2] == ("update_underflow", "reported")
