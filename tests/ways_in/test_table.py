"""Faults against ways in: each way must come to the same outcome."""

import dataclasses
import pickle

import pytest
import torch

import safetrain
from tests.helpers import assert_identical, is_finite, marked_line, state_of
from tests.sharded.ranks import on_ranks
from tests.ways_in import faults, ways
from tests.ways_in.faults import FAULTS

DEAREST = "an overflow in each of 64 blocks"
WAYS = ["guard", "trainer", "transformers", "lightning", "script"]


def plainly_trained(fault, *, without=(), steps=None, reweighs=True):
    """The model after a plain loop in fp32, `without` the batches of those numbers."""
    model, optimizer = fault.build()
    for step, window in enumerate(fault.windows()[:steps]):
        kept = [batch for at, batch in enumerate(window, step * len(window)) if at not in without]
        optimizer.zero_grad()
        for batch in kept:
            (fault.outputs(model, batch)["loss"] / len(kept if reweighs else window)).backward()
        optimizer.step()
    return model


def assert_blames(fault, incident):
    if fault.blamed is not None:
        assert (incident.file, incident.line) == (faults.__file__, marked_line(fault.blamed))


def assert_survived_the_spike(fault, model):
    assert max(weight.abs().max() for weight in model.parameters()) < 2
    assert model(**fault.batches()[-1])["loss"] < 3


def assert_outcome(fault, model, told, *, reweighs=True):
    assert [(each.kind, each.action) for each in told.incidents] == list(filter(None, [fault.incident]))
    for incident in told.incidents:
        assert_blames(fault, incident)
        assert fault.module in (None, incident.module)
        assert fault.spoil is None or incident.step == fault.at // fault.accumulate
    assert (tuple(told.promoted), told.skipped) == (fault.promoted, fault.skipped)
    assert is_finite(model)
    action = fault.incident and fault.incident[1]
    applied = (fault.steps - fault.skipped) * fault.accumulate - (action == "dropped")
    assert model.norm.num_batches_tracked == applied, "Each applied batch counts once."

    if action is None and fault.precision == "fp32":
        assert_identical(state_of(model), state_of(plainly_trained(fault)))
    elif action == "skipped":
        bad = [fault.at] if fault.spoil else range(fault.steps)
        assert_identical(state_of(model), state_of(plainly_trained(fault, without=bad)))
    elif action == "dropped":
        expected = plainly_trained(fault, without=[fault.at], reweighs=reweighs)
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
    elif action == "capped":
        assert_survived_the_spike(fault, model)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == DEAREST)) for name in FAULTS])
def test_the_outcome(name, way, tmp_path, caplog):
    model, told = getattr(ways, way)(FAULTS[name], tmp_path)
    # A script keeps its own GradScaler and divides its losses itself, as docs/unchanged-script.md says.
    if (name, way) == ("a label of -99999 under SGD in fp16", "script"):
        assert told.incidents == []
        assert_survived_the_spike(FAULTS[name], model)
        return
    assert_outcome(FAULTS[name], model, told, reweighs=way != "script")
    assert [record.incident for record in caplog.records if hasattr(record, "incident")] == told.incidents


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
@on_ranks(2)
def test_the_outcome_on_two_ranks(name):
    assert_outcome(FAULTS[name], *ways.guard_in_ddp(FAULTS[name], None))


@pytest.mark.parametrize("way", WAYS)
def test_a_dropped_micro_batch_is_named(way, tmp_path):
    _, told = getattr(ways, way)(FAULTS["a NaN in one of three micro-batches"], tmp_path)
    assert [each.micro_batch for each in told.incidents] == [1]


def stopped(fault, way, folder, monkeypatch, error, match=None):
    """The model of a run that must raise, and the error."""
    built = fault.build()
    with monkeypatch.context() as patch, pytest.raises(error, match=match) as raised:
        patch.setattr(faults.Fault, "build", lambda _: built)
        getattr(ways, way)(fault, folder)
    return built[0], raised.value


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("name", "good_steps"), [("a NaN in the batch", faults.ODD), ("an overflow", 0)])
def test_the_policy_raise_halts_with_the_last_good_state(name, good_steps, way, tmp_path, monkeypatch):
    fault = dataclasses.replace(FAULTS[name], policy="raise")
    model, halt = stopped(fault, way, tmp_path, monkeypatch, safetrain.TrainingHalted)
    assert halt.incident.kind == fault.incident[0]
    assert pickle.loads(pickle.dumps(halt)).incident == halt.incident
    assert_identical(state_of(model), state_of(plainly_trained(fault, steps=good_steps)))


# An error in a script's own lines is the script's to handle, so its buffers stay as they would without safetrain.
@pytest.mark.parametrize("way", [way for way in WAYS if way != "script"])
def test_a_bug_is_raised_as_it_is_and_its_step_is_put_back(way, tmp_path, monkeypatch):
    fault = faults.Fault(spoil=lambda batch: batch.update(labels=batch["labels"][:3]))
    model, _ = stopped(fault, way, tmp_path, monkeypatch, RuntimeError, "must match the size")
    assert_identical(state_of(model), state_of(plainly_trained(fault, steps=fault.at)))


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.shows_in_one_call])
def test_explain_names_the_same_fault_and_changes_nothing(name):
    fault = FAULTS[name]
    model, _ = fault.build()
    batch = fault.batches()[fault.at if fault.spoil else 0]
    before = state_of(model)

    def step(model):
        fault.outputs(model, batch)["loss"].backward()

    incident = safetrain.explain(step, model, precision=fault.precision)
    assert (incident and incident.kind) == (fault.incident and fault.incident[0])
    if incident is not None:
        assert_blames(fault, incident)
        assert_identical(state_of(model), before)


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.incident])
def test_the_fault_is_real_in_plain_pytorch(name):
    """The run raises, ends with values that are not finite, or has a gradient far from that of a sound fp32 step."""
    fault = FAULTS[name]

    def gradient(batch, precision):
        model = faults.Program(fault.part)
        with torch.autocast("cpu", ways.HALF.get(precision), enabled=precision in ways.HALF):
            loss = fault.outputs(model, batch)["loss"]
        loss.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    batches = fault.batches()
    if fault.weights == torch.float16:
        model, optimizer = fault.build()
        model(**batches[0])["loss"].backward()
        optimizer.step()
        assert not is_finite(model)
    elif fault.part is faults.Whitening:
        with pytest.raises(torch.linalg.LinAlgError):
            gradient(batches[fault.at], "fp32")
    elif fault.part is faults.Penalised:
        x = torch.ones(4, requires_grad=True)
        once, twice = (torch.autograd.grad(faults.FusedLoss.apply(x) * factor, x)[0] for factor in (1, 2))
        assert torch.equal(once, twice)
    elif fault.optimizer is faults.SGD:
        assert not plainly_trained(fault)(**batches[-1])["loss"] < 100
    elif fault.spoil is not None:
        assert not gradient(batches[fault.at], "fp32").norm() < 100 * gradient(batches[0], "fp32").norm()
    else:
        reference = gradient(batches[0], "fp32")
        assert not (gradient(batches[0], fault.precision) - reference).norm() < 0.2 * reference.norm()
