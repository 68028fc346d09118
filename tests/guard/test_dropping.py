"""A bad micro-batch is left out, and the rest of its step is applied."""

import pytest
import torch
from torch import nn, optim

import safetrain
from safetrain import Guard
from tests.helpers import classifier, cross_entropy, is_finite, labelled_batches, poisoned


def plain_update(batches, weights, device="cpu", loss_fn=cross_entropy):
    model = classifier().to(device)
    for batch, weight in zip(batches, weights, strict=True):
        (loss_fn(model, batch) * weight / sum(weights)).backward()
    optim.SGD(model.parameters(), 0.1).step()
    return model


def guarded(device="cpu", **options):
    model = classifier().to(device)
    return model, Guard(model, optim.SGD(model.parameters(), 0.1), **{"precision": "fp32"} | options)


def distribution(model, batch):
    return -torch.distributions.Categorical(logits=model(batch[0])).log_prob(batch[1]).mean()


@pytest.mark.parametrize("loss_fn", [cross_entropy, distribution])
@pytest.mark.parametrize("weights", [None, [1, 2, 3, 4]])
@pytest.mark.parametrize("bad", [[0], [3], [1, 2]])
def test_the_update_is_that_of_the_other_micro_batches(bad, weights, loss_fn, device):
    batches = [poisoned(b) if at in bad else b for at, b in enumerate(labelled_batches(4, device=device))]
    assert not is_finite(plain_update(batches, [1] * 4, device))
    kept = [at for at in range(4) if at not in bad]
    expected = plain_update([batches[at] for at in kept], [(weights or [1] * 4)[at] for at in kept], device)

    model, guard = guarded(device)
    assert guard.step(loss_fn, *batches, weights=weights).applied
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    (incident,) = guard.incidents
    assert (incident.kind, incident.action, incident.tensor) == ("bad_input", "dropped", "batch[0]")
    assert incident.micro_batch in bad


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_fault_is_one_incident_wherever_it_falls(precision):
    model, guard = guarded(precision=precision)
    for bad in range(8):
        guard.step(cross_entropy, *(poisoned(b) if at == bad else b for at, b in enumerate(labelled_batches(8))))
    assert [(each.action, each.count) for each in guard.incidents] == [("dropped", 8)]
    assert (guard.skipped, guard.promoted, guard.state_dict()["dropped"]) == (0, [], 1.0)
    assert is_finite(model)


def test_metrics_leave_it_out_and_no_outputs_are_misaligned():
    def loss_fn(model, batch):
        return {"loss": cross_entropy(model, batch), "first": batch[0][0, 0], "outputs": batch[1]}

    first, second, third = labelled_batches(3)
    result = guarded()[1].step(loss_fn, first, poisoned(second), third)
    assert result.metrics["first"] == pytest.approx((first[0][0, 0] + third[0][0, 0]).item() / 2)
    assert result.outputs == ()


def test_a_fault_in_an_op_names_its_micro_batch():
    def loss_fn(model, batch):
        return cross_entropy(model, batch) + batch[0][:, 0].abs().log().mean()

    batches = labelled_batches(4)
    batches[2][0][0, 0] = 0
    _, guard = guarded()
    guard.step(loss_fn, *batches)
    assert [(each.op, each.action, each.micro_batch) for each in guard.incidents] == [("log", "dropped", 2)]


def test_a_micro_batch_that_fp32_cures_is_mended_and_not_dropped():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    guard = Guard(model, optim.SGD(model.parameters(), 0.1), precision="fp16")
    first, second, third = labelled_batches(3)
    assert guard.step(cross_entropy, poisoned(first), (1e6 * second[0], second[1]), third).applied
    assert {(each.kind, each.action) for each in guard.incidents} == {
        ("bad_input", "dropped"),
        ("forward_overflow", "promoted"),
    }
    assert guard.state_dict()["dropped"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("bad", "weights", "policy"), [([0, 1], None, "mend"), ([0], [5, 0], "mend"), ([0], None, "skip")]
)
def test_the_step_is_skipped_if_nothing_is_left_or_the_policy_says_so(bad, weights, policy):
    batches = [poisoned(b) if at in bad else b for at, b in enumerate(labelled_batches(2))]
    model, guard = guarded(policy=policy)
    assert not guard.step(cross_entropy, *batches, weights=weights).applied
    assert [each.action for each in guard.incidents] == ["skipped"]
    torch.testing.assert_close(model.state_dict(), classifier().state_dict())


def test_a_dropped_micro_batch_can_be_reproduced(tmp_path):
    first, second = labelled_batches(2)
    model, guard = guarded(output_dir=tmp_path, save_incidents=1)
    assert guard.step(cross_entropy, first, poisoned(second)).applied
    torch.testing.assert_close(model.state_dict(), plain_update([first], [1]).state_dict())
    assert safetrain.reproduce(guard.incidents[0].saved_to, classifier(), cross_entropy).kind == "bad_input"
