import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from safetrain import Guard, TrainingHalted, compare_precisions, explain
from tests.diagnosis.rounding_programs import MENDED, STORED, WIDENED, AutocastPositions, Years, mlp
from tests.helpers import Counted, assert_identical, marked_line
from tests.sessions import hosted_step, session_for

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def run(model, batch):
    return model(batch)


def built(program, precision, fixed=False):
    torch.manual_seed(0)
    return program(HALVES[precision], fixed)


def trained(model, precision, steps=4, loss_fn=run, **options):
    optimizer = optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    guard = Guard(model, optimizer, precision=precision, **options)
    assert all(guard.step(loss_fn, model.batch()).applied for _ in range(steps))
    return guard


def cases(programs):
    """fp16 differs from bf16 only in its constants, so the default run leaves it to CI."""
    return [
        pytest.param(each, name, id=f"{each.__name__}-{name}", marks=[pytest.mark.slow] * (name == "fp16"))
        for each in programs
        for name in each.precisions
    ]


def line_to_blame(program):
    return marked_line(getattr(program, "blamed", program))


def gradient(model, half=None):
    """Of plain PyTorch, on a batch that is the same in every call."""
    torch.manual_seed(1)
    with torch.autocast(torch.get_default_device().type, dtype=half, enabled=half is not None):
        loss = model(model.batch())
    return torch.cat([each.flatten() for each in torch.autograd.grad(256 * loss.float(), list(model.parameters()))])


def distance(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(("program", "precision"), cases(MENDED))
def test_a_loss_is_blamed_on_its_line_and_mended_and_its_fix_works(program, precision):
    exact = gradient(built(program, precision, fixed=True))
    wrong, fixed = (distance(gradient(built(program, precision, f), HALVES[precision]), exact) for f in (False, True))
    assert not wrong <= 2 * fixed  # It may be NaN.

    guard = trained(built(program, precision), precision)
    assert [(i.kind, i.action, i.line) for i in guard.incidents] == [
        ("precision_loss", "promoted", line_to_blame(program))
    ]
    assert set(guard.promoted) <= set(program.promoted)
    assert trained(built(program, precision, fixed=True), precision).incidents == []


@pytest.mark.parametrize(("program", "precision"), cases(STORED))
def test_storage_at_fault_is_named_and_what_is_written_is_widened_and_its_fix_works(program, precision):
    guard = trained(built(program, precision), precision, program.steps)
    assert [(i.kind, i.action, i.line, i.tensor) for i in guard.incidents] == [
        (
            "precision_loss",
            "promoted" if program in WIDENED else "reported",
            line_to_blame(program),
            program.stored or None,
        )
    ]
    assert guard.promoted == []
    assert trained(built(program, precision, fixed=True), precision).incidents == []


def test_the_mended_step_has_the_gradient_of_the_fixed_program():
    model, seen = built(AutocastPositions, "bf16"), []
    guard = Guard(model, optim.SGD(model.parameters(), 0.0), precision="bf16", before_update=seen.append)
    torch.manual_seed(1)
    guard.step(run, model.batch())
    found = 256 * torch.cat([each.flatten() for each in seen[0].values()])
    assert distance(found, gradient(built(AutocastPositions, "bf16", fixed=True))) < 0.02
    assert "of these 32 whole numbers change" in guard.incidents[0].detail


def test_the_policy_decides_what_is_done():
    guard = trained(built(Years, "bf16"), "bf16", policy="skip")
    assert ([incident.action for incident in guard.incidents], guard.promoted) == (["reported"], [])
    assert trained(built(Years, "bf16"), "bf16", audit_every=None).incidents == []
    with pytest.raises(TrainingHalted, match="precision loss"):
        trained(built(Years, "bf16"), "bf16", policy="raise")


def test_a_loss_that_begins_in_mid_run_is_found_by_the_next_audit():
    model = built(Years, "bf16", fixed=True)
    guard = trained(model, "bf16", steps=6, audit_every=8)
    model.fixed = False
    for _ in range(3):
        guard.step(run, model.batch())
    assert [(incident.kind, incident.step) for incident in guard.incidents] == [("precision_loss", 8)]


@pytest.mark.parametrize("change", ["dropout", "checkpointing", "micro-batches", "bf16 weights"])
def test_it_is_found_however_the_step_is_run(change):
    model = built(AutocastPositions, "bf16")
    if change == "dropout":
        model.net.insert(2, nn.Dropout(0.3))
    if change == "bf16 weights":
        model.net.bfloat16()
    loss_fn = (lambda m, batch: checkpoint(m, batch, use_reentrant=False)) if change == "checkpointing" else run
    guard = Guard(model, optim.Adam(model.parameters()), precision="bf16")
    guard.step(loss_fn, *(model.batch() for _ in range(3 if change == "micro-batches" else 1)))
    assert (guard.incidents[0].kind, guard.promoted) == ("precision_loss", ["rotary"])


def test_it_is_found_in_a_loop_that_runs_its_own_first_pass():
    model = built(AutocastPositions, "bf16")
    optimizer = optim.Adam(model.parameters())
    session = session_for(model, optimizer, precision="bf16")
    assert hosted_step(session, model, [model.batch(), model.batch()], optimizer.step)
    assert [(i.action, i.line) for i in session.status().incidents] == [("promoted", line_to_blame(AutocastPositions))]


def test_a_search_without_memory_is_given_up_with_a_warning(caplog):
    def hungry(model, batch):
        if batch[1].bfloat16().dtype == torch.float32 or "forward" in vars(model):  # It is promoted.
            raise torch.OutOfMemoryError
        return model(batch)

    guard = trained(built(Years, "bf16"), "bf16", loss_fn=hungry, steps=1)
    assert guard.incidents == [] and "could not be tried in fp32" in caplog.text


def counts(model, batch):
    """Whole numbers are rounded, and it does no harm."""
    return F.mse_loss(model(batch.bfloat16() / 2500 - 1).float(), (batch[:, :1] / 2500 - 1) ** 2)


def test_harmless_rounding_leaves_the_run_as_it_was_and_costs_few_passes():
    states, loss_fn = [], Counted(counts)
    for audit_every in (None, 500):
        torch.manual_seed(0)
        model, loss_fn.calls = nn.Sequential(mlp(4, 8), nn.Dropout(0.1), nn.Linear(8, 1)), 0
        guard = Guard(model, optim.Adam(model.parameters()), precision="bf16", audit_every=audit_every)
        for _ in range(20):
            guard.step(loss_fn, torch.randint(5000, (32, 4)))
        states.append(model.state_dict())
    assert_identical(*states)
    assert (guard.incidents, loss_fn.calls) == ([], 20 + 2)


def vae(model, x):
    mean, log_variance = model(x).chunk(2, 1)
    divergence = -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum(1).mean()
    return F.mse_loss((mean + torch.randn_like(mean) * (log_variance / 2).exp()).float(), x[:, :4]) + divergence


def ppo(model, x):
    chosen = model(x).log_softmax(1)[:, 0]
    return -((chosen - chosen.detach()).exp() * (x[:, 0] - x[:, 0].mean())).mean()


def barlow(model, x):
    left, right = ((z - z.mean(0)) / z.std(0) for z in (model(x + 0.1 * torch.randn_like(x)) for _ in range(2)))
    return (left.T @ right / len(x) - torch.eye(8)).square().sum()


def focal(model, x):
    logits, wanted = 3 * model(x), (x > 1).float()
    right = logits.sigmoid() * wanted + (1 - logits.sigmoid()) * (1 - wanted)
    return ((1 - right) ** 2 * F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")).mean()


def critic(model, x):
    return model(x).mean() - model(x.flip(1) + 0.05).mean()


@pytest.mark.parametrize("loss_fn", [vae, ppo, barlow, focal, critic])
def test_losses_whose_terms_cancel_by_design_are_healthy(loss_fn):
    model = mlp(8, 8)
    guard = Guard(model, optim.Adam(model.parameters(), 3e-3), precision="bf16", audit_every=10)
    assert all(guard.step(loss_fn, torch.randn(64, 8)).applied for _ in range(25))
    assert guard.incidents == []


def with_backward(model, batch):
    model(batch).backward()


def without_gradients(model, batch):
    with torch.no_grad():
        return model.net(model.rotary(batch))


@pytest.mark.parametrize("function", [run, with_backward, without_gradients])
@pytest.mark.parametrize("precision", HALVES)
def test_explain_reports_it(function, precision):
    model = built(AutocastPositions, precision)
    incident = explain(function, model, model.batch(), precision=precision)
    assert (incident.kind, incident.module, incident.line) == ("precision_loss", "rotary", line_to_blame(type(model)))
    assert explain(function, model, model.batch(), precision="fp32") is None
    assert explain(function, built(AutocastPositions, precision, True), model.batch(), precision=precision) is None


def test_explain_makes_a_functions_update_only_once():
    model, updates = built(Years, "bf16"), []
    incident = explain(lambda *args: (with_backward(*args), updates.append(1)), model, model.batch(), precision="bf16")
    assert (incident.kind, updates) == ("precision_loss", [1])


def test_compare_precisions_reports_it():
    model = built(AutocastPositions, "bf16")
    comparison = compare_precisions(model, run, model.batch(), seconds=0.01)
    found = comparison.results["bf16"]
    assert [incident.kind for incident in found.incidents] == ["precision_loss"]
    assert found.mended_distance < 0.02 < 0.2 < found.gradient_distance
    assert "precision loss" in str(comparison).replace("_", " ")
