"""A healthy step is run again for audits. State that the user keeps outside the model must not show that."""

import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safetrain
from safetrain import Guard
from tests.helpers import Counted, assert_identical, classifier, labelled_batches, state_of
from tests.hosts.test_plain import cross_entropy, train
from tests.sessions import hosted_step, session_for

STEPS = 6


def in_a_variable(model):
    hidden = None

    def forward(x):
        nonlocal hidden
        y = model[0](x if hidden is None else x + hidden[:, :8])
        hidden = y.detach()
        return model[2](y)

    return forward


def in_a_dict(model):
    state = {}

    def forward(x):
        y = model[0](x + state["hidden"][:, :8] if state else x)
        state["hidden"] = y.detach()
        return model[2](y)

    return forward


class Memory:
    def __init__(self):
        self.is_ready = False

    def prepare(self, x):
        if not self.is_ready:
            self.is_ready, self.last = True, torch.zeros_like(x)


def in_an_object(model):
    memory = Memory()

    def forward(x):
        memory.prepare(x)
        y = model[0](x + memory.last)
        memory.last = y.detach()[:, :8]
        return model[2](y)

    return forward


def in_generators(model):
    own = types.SimpleNamespace(torch=torch.Generator().manual_seed(0), python=random.Random(0))
    new, old = np.random.default_rng(0), np.random.RandomState(0)

    def forward(x):
        noise = torch.rand(8, generator=own.torch) * (own.python.random() + new.random() + old.rand())
        return model(x + noise.to(x))

    return forward


class Around(nn.Module):
    def __init__(self, kept):
        super().__init__()
        self.layers = classifier(noisy=False)
        self.forward = kept(self.layers)


KEPT = [in_a_variable, in_a_dict, in_an_object, in_generators]


def losses_of(model, forward, precision, dtype, **options):
    guard = Guard(model.to(dtype), torch.optim.SGD(model.parameters(), 0.1), precision=precision, **options)

    def loss_fn(_, batch):
        return F.cross_entropy(forward(batch[0].to(dtype)).float(), batch[1])

    return [guard.step(loss_fn, batch).loss for batch in labelled_batches(STEPS)], guard


@pytest.mark.parametrize("kept", KEPT)
def test_a_guards_audits_change_no_bit(kept):
    def run(**options):
        model = classifier(noisy=False)
        return losses_of(model, kept(model), "bf16", torch.float32, **options)[0], state_of(model)

    assert_identical(run(), run(audit_every=None))


@pytest.mark.parametrize("kept", KEPT)
def test_an_audit_leaves_no_fp32_state_for_a_model_in_bf16(kept):
    model = classifier(noisy=False)
    _, guard = losses_of(model, kept(model), "fp32", torch.bfloat16)
    assert (guard.steps, guard.skipped, guard.promoted) == (STEPS, 0, [])


class WarmingUp(nn.Module):
    of_the_class = 0

    def __init__(self):
        super().__init__()
        self.layers, self.calls = classifier(), 0

    def forward(self, x):
        self.calls += 1
        self.of_the_class += 0.5
        return self.layers(x) * min(1, (self.calls + self.of_the_class) / 20)


def lazy():
    return nn.Sequential(nn.LazyLinear(16), nn.Dropout(), nn.LazyBatchNorm1d(), nn.LazyLinear(4))


@pytest.mark.parametrize("make", [WarmingUp, lazy])
@pytest.mark.parametrize("hosted", [False, True])
def test_audits_are_not_seen_by_a_module_that_counts_its_calls_or_is_lazy(make, hosted, device):
    def run(**options):
        torch.manual_seed(0)
        model = make().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        session = session_for(model, optimizer, precision="bf16", **options)
        for x, y in labelled_batches(STEPS):
            loss_fn = Counted(lambda model, batch: cross_entropy(model, *batch))
            batches = [(x.to(device), y.to(device))]
            if hosted:
                hosted_step(session, functools.partial(loss_fn, model), batches, optimizer.step)
            else:
                session.step(loss_fn, batches)
            calls.append(loss_fn.calls)
        return state_of(model), getattr(model, "calls", None)

    calls = []
    assert_identical(run(), run(audit_every=None))
    assert max(calls[:STEPS]) > 1


def scripted(make, *, protected, **options):
    model, loss_fn, *others = make()
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1)
    protection = protected and safetrain.protect(model, optimizer)
    train(model, optimizer, labelled_batches(STEPS), loss_fn, **options)
    assert not (protection and protection.incidents)
    return state_of(model), others


def assert_left_alone(make, **options):
    plain = scripted(make, protected=False, **options)
    assert_identical(scripted(make, protected=True, **options), plain)


@pytest.mark.parametrize("kept", KEPT)
def test_a_scripts_audits_change_no_bit(kept):
    assert_left_alone(lambda: (Around(kept), cross_entropy), half=torch.bfloat16)


@pytest.mark.parametrize("make", [WarmingUp, lazy])
def test_nor_does_a_scripts_module_that_counts_its_calls_or_is_lazy_see_them(make):
    def seeded():
        torch.manual_seed(0)
        return make(), cross_entropy

    assert_left_alone(seeded, half=torch.bfloat16)


def test_a_scalers_overflow_leaves_no_spent_graph_in_a_hooks_list():
    def make():
        model, features = classifier(), []
        model[0].register_forward_hook(lambda _, __, output: features.append(output))
        return model, lambda model, x, y: cross_entropy(model, x, y) + features.pop(0).float().square().mean()

    assert_left_alone(make, half=torch.float16, scale=2.0**20)


def test_a_hook_that_logs_tensors_keeps_those_of_the_scripts_own_passes():
    def make():
        model, log = classifier(), []
        model[0].register_forward_hook(lambda _, __, output: log.append(output.detach()))
        return model, cross_entropy, log

    assert_left_alone(make, half=torch.bfloat16)


class Smoothing(nn.Linear):
    calls, mean = 0, 0

    def forward(self, x, generator):
        self.calls += 1
        self.mean = self.mean + (x.mean(0) - self.mean) / self.calls
        return super().forward(x - self.mean) + torch.rand(8, generator=generator)


def test_a_frozen_module_and_a_generator_among_its_arguments_are_left_alone():
    def make():
        model, frozen, generator = classifier(), Smoothing(8, 8).requires_grad_(False), torch.Generator().manual_seed(0)
        return model, lambda model, x, y: cross_entropy(model, frozen(x, generator=generator), y)

    assert_left_alone(make, half=torch.bfloat16)


def test_an_unscaled_backward_on_top_of_a_scalers_overflow_is_no_fault():
    def run(protected):
        model = classifier()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        protection = protected and safetrain.protect(model, optimizer)
        for x, y in labelled_batches(STEPS):
            with torch.autocast("cpu", torch.float16):
                cross_entropy(model, x.requires_grad_(), y).backward()
                loss = cross_entropy(model, x.detach() + x.grad.sign() / 10, y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**20 and not (protection and protection.incidents)
        return state_of(model)

    plain = run(False)
    assert_identical(run(True), plain)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_noise_that_cannot_be_put_back_is_no_precision_loss(precision, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    guard = Guard(model, torch.optim.AdamW(model.parameters(), 0.01), precision=precision)
    noises = iter(torch.randn(500, 16, 8))

    def loss_fn(model, x):
        noise = next(noises)
        return F.mse_loss(model(x + noise).float(), noise)

    for x, _ in labelled_batches(25):
        guard.step(loss_fn, x)
    assert guard.incidents == []


def test_doubts_that_no_step_could_settle_do_not_break_a_later_audit(caplog):
    model, noises = classifier(noisy=False), iter(torch.randn(100, 16, 8))
    model.register_forward_pre_hook(lambda _, args: args[0] + next(noises))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    protection = safetrain.protect(model, optimizer)
    for step, (x, y) in enumerate(labelled_batches(22)):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = cross_entropy(model, x, y)
        loss.backward(torch.ones(()) if step == 2 else None)  # With an argument, the step is not audited.
        optimizer.step()
    assert protection.incidents == [] and "given up" not in caplog.text


@dataclasses.dataclass
class Node:
    neighbours: list


def test_a_variable_may_hold_a_cycle():
    def loss_fn(model, batch):
        nonlocal graph
        graph = Node([])
        graph.neighbours.append(Node([graph]))
        return cross_entropy(model, *batch)

    model, graph = classifier(), None
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), precision="bf16")
    assert guard.step(loss_fn, labelled_batches(1)[0]).applied
