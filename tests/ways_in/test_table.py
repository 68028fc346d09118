"""Faults against ways in: each way must come to the same outcome."""

import pytest
import torch

import safetrain
from tests.helpers import assert_identical, is_finite, marked_line, state_of
from tests.sharded.ranks import on_ranks
from tests.ways_in import faults, ways
from tests.ways_in.faults import FAULTS


def assert_blames(fault, incident):
    if fault.blamed is not None:
        assert (incident.file, incident.line) == (faults.__file__, marked_line(fault.blamed))


def assert_outcome(fault, model, told):
    assert [(each.kind, each.action) for each in told.incidents] == list(filter(None, [fault.incident]))
    for incident in told.incidents:
        assert_blames(fault, incident)
    assert (tuple(told.promoted), told.skipped) == (fault.promoted, fault.skipped)
    assert is_finite(model)
    assert model.norm.num_batches_tracked == fault.steps - fault.skipped, "Each applied batch counts once."


@pytest.mark.parametrize("way", ["guard", "trainer", "transformers", "lightning", "script"])
@pytest.mark.parametrize("name", FAULTS)
def test_the_outcome(name, way, tmp_path, caplog):
    model, told = getattr(ways, way)(FAULTS[name], tmp_path)
    assert_outcome(FAULTS[name], model, told)
    assert [record.incident for record in caplog.records if hasattr(record, "incident")] == told.incidents


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
@on_ranks(2)
def test_the_outcome_on_two_ranks(name):
    assert_outcome(FAULTS[name], *ways.guard_in_ddp(FAULTS[name], None))


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.shows_in_one_call])
def test_explain_names_the_same_fault_and_changes_nothing(name):
    fault = FAULTS[name]
    model, _ = fault.build()
    batch = fault.batches()[fault.at if fault.spoil else 0]
    before = state_of(model)
    incident = safetrain.explain(lambda model: model(**batch)["loss"].backward(), model, precision=fault.precision)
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
            loss = model(**batch)["loss"]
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
    elif fault.spoil is not None:
        assert not gradient(batches[fault.at], "fp32").norm() < 100 * gradient(batches[0], "fp32").norm()
    else:
        reference = gradient(batches[0], "fp32")
        assert not (gradient(batches[0], fault.precision) - reference).norm() < 0.2 * reference.norm()
