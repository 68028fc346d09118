"""Autocast's cache must not serve the cast of a weight that has changed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import safetrain
from tests.helpers import assert_identical


def in_place(weight, values):
    weight.data.copy_(values)


def rebound(weight, values):
    weight.data = values.clone()


def against_a_reference(put, model, x, protected=True):
    call = model if protected else model.forward  # Which no protection of an earlier test sees.
    current = [weight.detach().clone() for weight in model.parameters()]
    for weight in model.parameters():
        put(weight, torch.ones_like(weight))
    with torch.set_grad_enabled(torch.__version__ < "2.13"):  # torch 2.9 would cache casts that have no gradient.
        reference = call(x).detach()
    for weight, values in zip(model.parameters(), current, strict=True):
        put(weight, values)
    return F.mse_loss(call(x), reference / 2)


def and_cleared(weight, values):
    in_place(weight, values)
    torch.clear_autocast_cache()


def built(device):
    torch.manual_seed(0)
    model = nn.Linear(8, 4).to(device)
    return model, optim.SGD(model.parameters(), 0.1), torch.randn(3, 16, 8).to(device)


def guarded(put, device, **options):
    model, optimizer, batches = built(device)
    guard = safetrain.Guard(model, optimizer, precision="bf16", **options)
    for x in batches:
        guard.step(lambda model, x: against_a_reference(put, model, x), x)
    return model.weight, [(each.kind, each.action) for each in guard.incidents]


@pytest.mark.parametrize("put", [in_place, rebound])
def test_a_guard_trains_as_if_the_cache_were_cleared(put, device):
    expected, incidents = guarded(and_cleared, device)
    assert incidents == []
    found, incidents = guarded(put, device)
    assert_identical(found, expected)
    if found.is_cuda:  # The CPU path has no cache.
        assert incidents == [("faulty_kernel", "replaced")]
        assert not torch.equal(guarded(put, device, audit_every=None)[0], expected)


def scripted(put, device, protected):
    model, optimizer, batches = built(device)
    protection = safetrain.protect(model, optimizer) if protected else None
    for x in batches:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = against_a_reference(put, model, x, protected)
        loss.backward()
        optimizer.step()
    assert protection is None or protection.skipped == 0
    return model.weight


@pytest.mark.parametrize("put", [in_place, rebound])
def test_so_does_a_script(put, device):
    expected = scripted(and_cleared, device, protected=False)
    assert not torch.equal(scripted(put, device, protected=False), expected)
    assert_identical(scripted(put, device, protected=True), expected)


def test_a_script_that_only_reads_its_weights_keeps_its_bits(device):
    def run(protected):
        model, optimizer, batches = built(device)
        call = model if protected else model.forward
        if protected:
            safetrain.protect(model, optimizer)
        for x in batches:
            optimizer.zero_grad()
            with torch.autocast(x.device.type, torch.bfloat16):
                first = call(x).float().square().mean()
                first += model.weight.detach().norm().mul_(0.1)
                loss = first + call(x.flip(1)).float().tanh().mean()
            loss.backward()
            optimizer.step()
        return model.weight

    assert_identical(run(protected=False), run(protected=True))
