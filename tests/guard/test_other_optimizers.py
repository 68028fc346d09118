"""Optimizers and weights of other libraries."""

import copy

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn

from safetrain import ConfigurationError, Guard
from tests.helpers import assert_identical, classifier, cross_entropy, is_finite, labelled_batches, plain_step


def square(model, x):
    return model(x).float().square().mean()


def half_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 3)).bfloat16()


@pytest.fixture
def uncompiled():
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its optimizers, which takes a minute.
        yield


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(True)
    yield Accelerator(cpu=True, gradient_accumulation_steps=4)
    AcceleratorState._reset_state(True)


def same_as_a_plain_loop(make, data, loss_fn=square, **options):
    """`make` gives a model and its optimizer. A batch of NaN comes in the middle."""
    (model, optimizer), (twin, twins_optimizer) = make(), make()
    guard = Guard(model, optimizer, **options)
    for step, x in enumerate(data):
        if step == 2:
            assert not guard.step(loss_fn, x * torch.nan).applied
        torch.manual_seed(step)
        assert guard.step(loss_fn, x).applied
        torch.manual_seed(step)
        plain_step(twin, twins_optimizer, loss_fn, x)
    assert_identical(*([weight for weight in each.parameters() if weight.requires_grad] for each in (model, twin)))
    assert [incident.kind for incident in guard.incidents] == ["bad_input"]


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_adams(name, uncompiled):
    kind = getattr(pytest.importorskip("torchao.optim"), name)

    def make():
        model = half_net().float()
        return model, kind(model.parameters())

    same_as_a_plain_loop(make, torch.randn(5, 8, 64))


@pytest.mark.parametrize("form", ["int8", "nf4"])
def test_quantised_frozen_weights(form, uncompiled):
    pytest.importorskip("torchao", minversion="0.18")  # Older ones keep NF4 elsewhere.
    from torchao import quantization

    class Nf4Linear(nn.Linear):
        def forward(self, x):
            return nf4.linear_nf4(x, self.weight) + self.bias

    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), (Nf4Linear if form == "nf4" else nn.Linear)(64, 64), nn.Linear(64, 3))
        model[1].requires_grad_(False)
        if form == "nf4":
            model[1].weight = nn.Parameter(nf4.to_nf4(model[1].weight, 16, 16), requires_grad=False)
        else:
            model[0].requires_grad_(False)
            quantization.quantize_(model[1], quantization.Int8WeightOnlyConfig())
        return model, torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])

    nf4 = pytest.importorskip(quantization.to_nf4.__module__)
    same_as_a_plain_loop(make, data := torch.randn(5, 8, 64))
    guard = Guard(*make(), precision="bf16")
    assert all(guard.step(square, x).applied for x in data) and not guard.incidents


@pytest.mark.parametrize("library", ["torchao.optim", "optimi"])
def test_stochastic_rounding_and_kahan_summation_get_no_masters(library, uncompiled):
    module = pytest.importorskip(library)

    def make():
        model = half_net()
        if library == "optimi":
            return model, module.AdamW(model.parameters(), 1e-4)
        return model, module._AdamW(model.parameters(), 1e-4, bf16_stochastic_round=True)

    same_as_a_plain_loop(make, torch.randn(5, 8, 64).bfloat16(), precision="fp32")


def test_schedule_free_evaluates_with_masters_and_goes_on_as_before():
    schedulefree, data, ends = pytest.importorskip("schedulefree"), torch.randn(8, 8, 64).bfloat16(), []
    for evaluates in (False, True):
        model = half_net()
        guard = Guard(model, optimizer := schedulefree.AdamWScheduleFree(model.parameters(), 1e-4))
        with pytest.raises(ConfigurationError, match=r"optimizer\.train\(\)"):
            guard.step(square, data[0])
        optimizer.train()
        for step, x in enumerate(data):
            guard.step(square, x)
            if evaluates and step == 5:
                trained = guard.state_dict()["masters"]["1.weight"]["weight"].clone()
                optimizer.eval()
                averaged = guard.state_dict()["masters"]["1.weight"]["weight"]
                assert not torch.equal(averaged, trained) and torch.equal(model[1].weight, averaged.bfloat16())
                optimizer.train()
        ends.append(guard.state_dict()["masters"]["1.weight"]["weight"])
    torch.testing.assert_close(*ends, atol=1e-6, rtol=0)


def test_a_wrapped_adam_is_repaired_like_a_plain_one(accelerator):
    def damaged_run(step_with):
        model = classifier()
        optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))
        step = step_with(model, optimizer)
        for at, batch in enumerate(labelled_batches(7)):
            if at == 6:
                optimizer.state[model[0].weight]["exp_avg_sq"][0, 0] = -1
            step(cross_entropy, batch)
        return model

    assert not is_finite(damaged_run(lambda *both: lambda *rest: plain_step(*both, *rest)))
    assert is_finite(damaged_run(lambda *both: Guard(*both).step))


def test_an_accumulating_accelerator_is_refused_before_it_drops_a_batch(accelerator):
    model = classifier()
    optimizer, before = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.1)), copy.deepcopy(model.state_dict())
    guard, batches = Guard(model, optimizer), labelled_batches(4)
    with accelerator.accumulate(model), pytest.raises(ConfigurationError, match="all micro-batches to one call"):
        guard.step(cross_entropy, batches[0])
    assert_identical(model.state_dict(), before)
    accelerator.sync_gradients = True
    assert guard.step(cross_entropy, *batches).applied and not torch.equal(model[0].weight, before["0.weight"])


class Forgetful(torch.optim.SGD):
    def step(self, closure=None):
        pass


class OwnList(torch.optim.Optimizer):
    """Updates the weights that it was given, whatever its groups hold."""

    def __init__(self, weights):
        self.weights = list(weights)
        super().__init__(self.weights, {"lr": 1e-2})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.weights:
            if weight.grad is not None:
                weight.sub_(weight.grad, alpha=1e-2)


def test_updates_that_move_no_weight_are_noticed(device):
    model = classifier().to(device)
    guard = Guard(model, Forgetful(model.parameters(), 0.1), precision="fp32")
    for batch in labelled_batches(12, device=device):
        guard.step(cross_entropy, batch)
    [incident] = guard.incidents
    assert incident.kind == "update_underflow" and "moved no weight" in incident.detail


def test_masters_that_the_optimizer_does_not_see_are_taken_away():
    model = half_net()
    guard = Guard(model, OwnList(model.parameters()))
    for x in torch.randn(14, 8, 64).bfloat16():
        before = copy.deepcopy(model.state_dict())
        guard.step(square, x)
    assert "taken away" in guard.incidents[-1].outcome and not guard.state_dict()["masters"]
    assert not torch.equal(model[2].weight, before["2.weight"])


@pytest.mark.parametrize("rate", [0.0, 1e-12])
def test_a_rate_too_small_to_move_anything_is_no_fault(rate):
    model = classifier()
    guard = Guard(model, torch.optim.SGD(model.parameters(), rate))
    for batch in labelled_batches(12):
        guard.step(cross_entropy, batch)
    assert not guard.incidents
