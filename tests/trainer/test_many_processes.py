import math

import pytest
import torch
from torch.utils.data import DataLoader

from safetrain.state.storage import load_tree
from tests.helpers import assert_identical, classifier
from tests.launching import launch
from tests.trainer.test_trainer import trainer_for
from tests.trainer.two_ranks import samples

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    status, output = launch("-m", "tests.trainer.two_ranks", folder)

    def results(name):
        assert (folder / f"{name}-1.pt").exists(), output
        return [torch.load(folder / f"{name}-{rank}.pt") for rank in (0, 1)]

    results.status, results.output, results.folder = status, output, folder
    return results


def test_two_ranks_match_one_process_on_the_joined_batch(job):
    trainer = trainer_for(classifier(noisy=False), max_epochs=2, max_grad_norm=0.5)
    summary = trainer.fit(DataLoader(samples(64), 32), DataLoader(samples(21), 21))
    for weights, metrics in job("joined_batch"):
        torch.testing.assert_close(weights, trainer.model.state_dict())
        assert metrics == pytest.approx(summary["metrics"])


def test_each_sample_is_seen_once_per_epoch_in_a_new_order(job):
    first, second = job("coverage")
    for epoch in (slice(0, 8), slice(8, 16)):
        assert sorted(first["train"][epoch] + second["train"][epoch]) == list(range(16))
    assert first["train"][:8] != first["train"][8:]
    assert sorted(first["val"] + second["val"]) == list(range(7))


def test_ranks_augment_differently_and_deal_a_shuffled_stream_without_loss(job):
    (*noises, stream), (*other_noises, other_stream) = job("randomness")
    assert all(not set(ours) & set(theirs) for ours, theirs in zip(noises, other_noises, strict=True))
    assert sorted(stream + other_stream) == list(range(16))


def test_layers_can_be_unfrozen_and_a_validation_fault_names_its_rank(job):
    first, second = job("unfreezing")
    assert_identical(first, second)
    assert not torch.equal(first["state"]["model"]["0.weight"], classifier(noisy=False)[0].weight)
    assert [incident[:3] for incident in first["incidents"]] == [("bad_input", "reported", 1)]


def test_a_fault_in_one_micro_batch_of_one_rank_leads_both_to_the_same_decision(job):
    first, second = job("faults_on_one_rank")
    assert_identical(first, second)
    assert first["applied"] == [True] * 10
    assert (first["redone"], first["promoted"]) == (1, ["0"])
    assert [incident[:3] for incident in first["incidents"]] == [
        ("bad_input", "dropped", 1),
        ("singular_gradient", "replaced", 1),
        ("forward_overflow", "promoted", 1),
        ("optimizer_state", "repaired", 1),
        ("invalid_operation", "skipped", 0),
        ("invalid_operation", "halted", 0),
    ]


def test_audits_and_promotions_run_in_lockstep(job):
    first, second = job("audits_in_lockstep")
    assert_identical(first, second)
    assert first["promoted"] == ["2.down", "4.down"]
    assert [incident[0] for incident in first["incidents"]] == ["forward_overflow", "no_gradient"]


def test_a_gan_resumes_exactly_and_its_ranks_stay_identical(job):
    first, second = job("resumed_gan")
    assert_identical(first, second)
    assert_identical(*first)


def test_a_broken_weight_on_one_rank_rolls_both_back(job):
    first, second = job("rollback_from_one_rank")
    assert_identical(first, second)
    assert [incident[:3] for incident in first["incidents"]] == [("bad_parameter", "rolled_back", 1)]


def test_a_spike_on_one_rank_is_skipped_by_both_and_names_that_rank(job):
    first, second = job("spike_on_one_rank")
    assert_identical(first, second)
    assert [incident[:3] for incident in first["incidents"]] == [("divergence", "skipped", 1)]


def test_what_is_known_to_go_wrong_is_refused(job):
    first, second = job("refusals")
    assert_identical(first, second)
    assert "static_graph=False" in first["static"]
    assert "find_unused_parameters=True" in first["penalty"]


def test_an_epoch_ends_with_the_shortest_ranks_loader(job):
    first, second = job("uneven_loaders")
    assert_identical(first, second)
    assert first[:2] == (4, 1)
    assert "rank 1 leaves the rest of its own unused" in job.output


def test_a_collective_in_validation_is_joined_by_a_rank_that_has_no_batch(job):
    (means, not_finite, complaint), (other_means, *_) = job("collective_in_validation")
    assert means == other_means == [1.0, 5.0, 0.5, 0.5]
    assert "left out 3 samples" in job.output and "left out 7 samples" in job.output
    assert math.isnan(not_finite)
    assert "not every rank has" in complaint


def test_an_exception_on_one_rank_ends_the_job(job):
    assert job.status != 0
    assert "IndexError" in job.output


def test_a_checkpoint_has_every_ranks_share_of_zero_and_of_the_master_weights(job):
    for resumed, unbroken, without_zero in job("zero_resumed"):
        assert_identical(resumed, unbroken)
        assert_identical(resumed, without_zero)
    paths = (job.folder / name / "checkpoints/step-00000008/state.safetensors" for name in ("zero", "no_zero"))
    divided, whole = (load_tree(path)["ensemble"] for path in paths)
    assert whole["guards"]["model"]["masters"]
    torch.testing.assert_close(divided["optimizers"][0]["state"], whole["optimizers"][0]["state"], rtol=0, atol=0)
    torch.testing.assert_close(
        divided["guards"]["model"]["masters"], whole["guards"]["model"]["masters"], rtol=0, atol=0
    )
