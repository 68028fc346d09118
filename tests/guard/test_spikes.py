"""A recognised spike never reaches the weights at full size."""

import pytest
import torch
from torch import nn, optim

from safetrain import Guard
from tests.helpers import cross_entropy, labelled_batches, mse, plain_step


def regression(device="cpu", make=optim.SGD):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)).to(device)
    optimizer = make(model.parameters(), 0.03, momentum=0.9) if make is optim.SGD else make(model.parameters(), 1e-2)
    return model, optimizer, [(x, x[:, :3].sin()) for x, _ in labelled_batches(40, size=32, device=device)]


def with_wrong_label(batch, label=-9999.0):
    targets = batch[1].clone()
    targets[0, 0] = label
    return batch[0], targets


def plain_loss(model, optimizer, batches):
    for batch in batches:
        plain_step(model, optimizer, mse, batch)
    return mse(model, batches[-1]).item()


def told(guard):
    return [(each.kind, each.action, each.module, each.step, each.count) for each in guard.incidents]


@pytest.mark.parametrize("make", [optim.SGD, optim.Adam])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.slow_on_cuda
def test_a_wrong_label_does_no_harm_in_any_epoch(make, precision, device):
    model, optimizer, batches = regression(device, make)
    clean = plain_loss(model, optimizer, batches * 5)
    batches[20] = with_wrong_label(batches[20], -99999.0)
    assert not plain_loss(*regression(device, make)[:2], batches * 5) < 2 * clean

    model, optimizer, _ = regression(device, make)
    guard = Guard(model, optimizer, precision=precision, audit_every=None)
    scales = [guard.step(mse, batch).scale for batch in batches * 5]
    assert mse(model, batches[-1]).item() < 2 * clean
    assert told(guard) == [("divergence", "capped", "2", 20, 5)]
    assert guard.skipped == 0 and scales[-1] == scales[0]


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e3}, {"before_update": lambda gradients: None}])
def test_the_gradient_keeps_its_direction_at_twice_the_largest_recent_norm(options):
    model, _, batches = regression()
    guard = Guard(model, optim.SGD(model.parameters(), 1e-2), **options)
    largest = max(guard.step(mse, batch).grad_norm for batch in batches[:20])
    spike = with_wrong_label(batches[20])
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(mse(model, spike), [*model.parameters()])])
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    assert guard.step(mse, spike).grad_norm == pytest.approx(gradient.norm().item(), rel=1e-4)
    moved = before - nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(moved, 1e-2 * 2 * largest * gradient / gradient.norm(), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1e3), ("fp32", 1e8), ("fp16", 1e8)])
def test_the_layer_that_a_huge_gradient_comes_from_is_named(precision, factor):
    def loss_fn(model, batch):
        hidden = model[:3](batch[0]).float()
        hidden.register_hook(lambda gradient: gradient * batch[2])
        return cross_entropy(model[3:], (hidden, batch[1]))

    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))
    guard = Guard(model, optim.Adam(model.parameters()), precision=precision)
    for step, batch in enumerate(labelled_batches(30)):
        guard.step(loss_fn, (*batch, factor if step == 25 else 1.0))
    assert told(guard) == [("divergence", "capped", "2", 25, 1)]
    assert guard.promoted == []


def test_a_stretch_of_wrong_labels_is_capped_throughout():
    model, optimizer, batches = regression()
    guard = Guard(model, optimizer)
    for batch in [*batches, *map(with_wrong_label, batches[:15]), *batches, *batches]:
        result = guard.step(mse, batch)
    assert told(guard) == [("divergence", "capped", "2", 40, 15)]
    assert result.loss < 0.2


def test_data_that_has_changed_for_good_is_no_longer_capped():
    model, optimizer, batches = regression(make=optim.Adam)
    guard = Guard(model, optimizer)
    for x, y in batches + [(x, 100 * y) for x, y in batches * 3]:
        guard.step(mse, (x, y))
    assert {each.action for each in guard.incidents} == {"capped"}
    assert max(each.last_step for each in guard.incidents) < 80


@pytest.mark.parametrize(
    ("options", "applied"), [({"skip_spikes": True}, [False, True]), ({"policy": "skip"}, [False, False])]
)
def test_spikes_are_skipped_on_request(options, applied):
    model, optimizer, batches = regression()
    guard = Guard(model, optimizer, **options)
    batches[20], batches[30] = with_wrong_label(batches[20]), with_wrong_label(batches[30])
    results = [guard.step(mse, batch) for batch in batches]
    assert [results[20].applied, results[30].applied] == applied
    assert results[-1].loss < 1
