"""Each stage alone, and a loop that runs the first pass itself."""

import copy

import pytest
import torch
from torch import nn

from safetrain import Guard
from safetrain.optimizer_families import adapt
from safetrain.precision.loss_scale import LossScaler
from safetrain.precision.promotion import PrecisionPlan
from safetrain.recovery.decider import Monitors, decide
from safetrain.recovery.decision import StepPlan
from safetrain.replay.loss_function import add_batches
from safetrain.replay.stats import StepStats
from safetrain.replay.step import Step
from safetrain.replay.trained_models import TrainedModels
from safetrain.settings import Settings
from safetrain.state.model_index import ModelIndex
from safetrain.update.updater import Updater
from tests.helpers import assert_identical, classifier, cross_entropy, labelled_batches, poisoned, state_of
from tests.sessions import hosted_step, session_for


def step_of(model, batch, dtype=torch.float32):
    step = Step(TrainedModels([model], model.parameters))
    add_batches(step, cross_entropy, [batch])
    return step, PrecisionPlan(dtype, step.model_index.device, step.model_index.paths)


def test_a_step_runs_and_is_read_without_an_optimizer(device):
    model, [batch] = classifier().to(device), labelled_batches(1, device=device)
    twin, before = copy.deepcopy(model), state_of(model)
    step, precision_plan = step_of(model, batch)
    first, again = step.run(precision_plan, 1.0), step.run(precision_plan, 4.0)
    step.rewind()
    assert_identical(state_of(model), before)
    (loss := cross_entropy(twin, batch)).backward()
    norm = nn.utils.get_total_norm([weight.grad for weight in twin.parameters()]).item()
    for stats in (first, again):
        assert (stats.loss, stats.grad_norm) == pytest.approx((loss.item(), norm))


@pytest.mark.parametrize(
    ("spoil", "policy", "applies", "actions"),
    [
        (lambda batch: batch, "mend", True, []),
        (poisoned, "mend", False, ["skipped"]),
        (lambda batch: (batch[0] * 1e5, batch[1]), "mend", True, ["promoted"]),
        (lambda batch: (batch[0] * 1e5, batch[1]), "skip", False, ["skipped"]),
    ],
)
def test_a_decision_is_a_value_and_changes_nothing(spoil, policy, applies, actions, caplog):
    model, scaler = classifier(noisy=False), LossScaler()
    before = state_of(model, scaler.scale)
    step, precision_plan = step_of(model, spoil(labelled_batches(1)[0]), torch.float16)
    plan = StepPlan(precision_plan=precision_plan, scale=8.0)
    decision = decide(step, step.run(precision_plan, 8.0), plan, Settings(policy=policy), scaler, Monitors())
    assert (decision.applies, [note.action for note in decision.notes]) == (applies, actions)
    assert bool(decision.precision_plan.promotions) == (actions == ["promoted"])
    assert not precision_plan.promotions and not caplog.records
    assert_identical(state_of(model, scaler.scale), before)


def test_an_update_needs_only_gradients_and_their_reading():
    model = nn.Linear(1, 1, bias=False)
    optimizer, start = torch.optim.SGD(model.parameters(), 0.5), model.weight.item()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    updater = Updater(ModelIndex([model], model.parameters), adapt([optimizer]), [scheduler], max_grad_norm=1.0)
    model.weight.grad = torch.tensor([[24.0]])
    stats = StepStats(8.0, 1.0, 3.0, scaled_norms_on_device=[torch.tensor(24.0)])
    updater.move_weights(updater.clip(stats, scale=8.0))
    updater.follow()
    assert (model.weight.item(), scheduler.get_last_lr()) == (pytest.approx(start - 0.5, abs=1e-6), [0.25])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_loop_that_runs_the_first_pass_itself_ends_where_a_guard_does(precision, device):
    batches = labelled_batches(12, device=device)
    batches[4], batches[5] = poisoned(batches[4]), poisoned(batches[5])
    batches[8] = (batches[8][0] * 1e5, batches[8][1])
    ours, theirs = (classifier(noisy=False).to(device) for _ in range(2))
    guard = Guard(ours, torch.optim.SGD(ours.parameters(), 0.1), precision=precision, max_grad_norm=0.5)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    session = session_for(theirs, optimizer, precision=precision)

    def clip_and_step():
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()

    for pair in zip(batches[::2], batches[1::2], strict=True):
        guard.step(cross_entropy, *pair)
        hosted_step(session, lambda batch: cross_entropy(theirs, batch), pair, clip_and_step)
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict())
    assert [(i.step, i.kind, i.action) for i in session.status().incidents] == [
        (i.step, i.kind, i.action) for i in guard.incidents
    ]
    assert session.status().skipped == guard.skipped == 1
