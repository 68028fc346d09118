"""How many passes a step takes, counted and never timed."""

import copy

import pytest
import torch
from torch import nn, optim

from safetrain import Guard, ops
from tests.helpers import (
    Counted,
    assert_identical,
    classifier,
    cross_entropy,
    labelled_batches,
    poisoned,
    without_a_derivative,
)


def singular(model, batch):
    return without_a_derivative(cross_entropy(model, batch))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("fault", ["batch", "gradient"])
def test_a_known_fault_takes_at_most_one_further_pass(fault, precision, device):
    model, batches = classifier(noisy=False).to(device), labelled_batches(6, device=device)
    guard = Guard(model, optim.Adam(model.parameters()), precision=precision)
    loss_fn, bad = Counted(cross_entropy if fault == "batch" else singular), batches[0]
    for batch in batches:
        loss_fn.calls = 0
        assert guard.step(cross_entropy, batch).applied
        assert not guard.step(loss_fn, poisoned(bad) if fault == "batch" else bad).applied
    assert loss_fn.calls <= 2
    assert [incident.count for incident in guard.incidents] == [6]


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.up.weight.data *= gain
        self.down.weight.data *= gain

    def forward(self, x):
        return x.float() + self.down(self.up(self.norm(x)))


def test_many_layers_that_overflow_alike_take_no_more_passes_than_one(device):
    passes = []
    for large in ([3], [0, 2, 3, 5, 6, 7]):
        model = nn.Sequential(*(Block(1000 if at in large else 1) for at in range(8)), nn.LayerNorm(8)).to(device)
        guard = Guard(model, optim.Adam(model.parameters()), precision="fp16", audit_every=None)
        loss_fn = Counted(cross_entropy)
        assert guard.step(loss_fn, labelled_batches(1, device=device)[0]).applied
        assert sorted(guard.promoted) == [f"{at}.down" for at in large]
        passes.append(loss_fn.calls)
    assert passes[1] <= passes[0] + 1  # The search for the loss scale may differ.


class Critic(nn.Sequential):
    """It counts the backward passes that reach its input."""

    def __init__(self, gain=1.0):
        super().__init__(nn.Linear(8, 16), nn.ELU(), nn.Linear(16, 1))
        self[0].weight.data *= gain
        self.backwards = []

    def forward(self, x):
        x.register_hook(lambda _: self.backwards.append(None))
        return super().forward(x)


def penalty(critic, batch):
    return ops.gradient_penalty(critic, batch[0], -batch[0], mix=0.25)


def guarded_critic(device, gain=1.0):
    torch.manual_seed(0)
    critic = Critic(gain).to(device)
    optimizer = optim.Adam(critic.parameters(), 1e-3)
    return critic, optimizer, Guard(critic, optimizer, precision="fp16")


def test_a_penalty_keeps_its_scale_between_steps(device):
    (critic, _, guard), inner_passes = guarded_critic(device), []
    for batch in labelled_batches(20, device=device):
        critic.backwards.clear()
        assert guard.step(penalty, batch).applied
        inner_passes.append(len(critic.backwards))
    assert [count - inner_passes[-1] for count in inner_passes[14:]] == [0, 0, 2, 0, 0, 0]


def test_a_kept_scale_that_overflows_is_chosen_anew_and_is_no_incident(device):
    guard, batches = guarded_critic(device, gain=1e-5)[2], labelled_batches(7, device=device)
    for batch in batches[:6]:
        guard.step(lambda *args: 0.01 * penalty(*args), batch)
    guard.load_state_dict(guard.state_dict() | {"penalty_scales": [2.0**30]})
    assert guard.step(penalty, batches[6]).applied
    assert guard.incidents == [] and guard.state_dict()["penalty_scales"][0] <= 2**12


def test_a_run_with_a_kept_scale_resumes_exactly(device):
    first, second, batches = guarded_critic(device, 1e-4), guarded_critic(device), labelled_batches(12, device=device)
    for batch in batches[:6]:
        first[2].step(penalty, batch)
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    for critic, _, guard in (first, second):
        critic.backwards.clear()
        for batch in batches[6:]:
            guard.step(penalty, batch)
    assert_identical(first[0].state_dict(), second[0].state_dict())
    assert len(first[0].backwards) == len(second[0].backwards)
