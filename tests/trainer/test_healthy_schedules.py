"""`rollback=True` is safe to leave on. `pytest -s` prints the totals."""

import statistics

import pytest
import torch
from torch import nn

import safetrain
from tests.trainer.schedules import SCHEDULES, network

SEEDS = (0, 1, 2)
# The end is the median test loss at these distances from it. One alone depends on how recent the last odd batch is.
JUDGED = range(0, 43, 7)


def setup(schedule, seed):
    torch.manual_seed(seed)
    model = network()
    optimizer = schedule.optimizer(model.parameters(), lr=schedule.lr)
    batches = [schedule.batch(step) for step in range(schedule.steps)]
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.rate), batches, schedule.test_batch()


def plain_loop(schedule, seed):
    """The test loss before and after."""
    model, optimizer, scheduler, batches, test = setup(schedule, seed)
    untrained, losses = schedule.loss(model, test).item(), []
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        schedule.loss(model, batch).backward()
        if schedule.max_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), schedule.max_grad_norm)
        optimizer.step()
        scheduler.step()
        if schedule.steps - step in JUDGED:
            losses.append(schedule.loss(model, test).item())
    return untrained, statistics.median(losses)


def with_rollback(schedule, seed):
    class Scheduled(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return schedule.loss(model, batch)

    class Judge(safetrain.Callback):
        def on_step_end(self, trainer, row):
            if schedule.steps - trainer.step in JUDGED:
                losses.append(schedule.loss(model, test).item())

    losses = []
    model, optimizer, scheduler, batches, test = setup(schedule, seed)
    options = {"scheduler": scheduler, "max_grad_norm": schedule.max_grad_norm, "device": "cpu", "progress": False}
    summary = Scheduled(model, optimizer, rollback=True, callbacks=[Judge()], **options).fit(batches)
    return summary, statistics.median(losses)


@pytest.mark.slow
def test_odd_but_healthy_runs_end_as_well_as_in_a_plain_loop():
    skipped = rollbacks = identical = 0
    harmed = []
    for name, schedule in SCHEDULES.items():
        for seed in SEEDS:
            untrained, plain = plain_loop(schedule, seed)
            assert plain < untrained, f"{name}: a plain loop does not learn it"
            summary, ours = with_rollback(schedule, seed)
            skipped, rollbacks = skipped + summary["skipped"], rollbacks + summary["rollbacks"]
            identical += ours == plain
            if ours - plain > 0.1 * (untrained - plain):  # A tenth of what was learnt.
                harmed.append((name, seed, untrained, plain, ours))
    runs = len(SCHEDULES) * len(SEEDS)
    print(f"{runs} runs: {skipped} steps skipped, {rollbacks} rollbacks, {identical} end exactly as the plain loop.")
    assert not harmed
    assert skipped == rollbacks == 0
