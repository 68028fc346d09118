"""Weights that do not learn: which are a fault, and which merely rest."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from safetrain import Guard
from tests.helpers import classifier, cross_entropy, labelled_batches


def train(model, weights=None, loss_fn=cross_entropy, steps=12, **options):
    guard = Guard(model, optim.Adam(weights or model.parameters(), 1e-2), **options)
    assert all(guard.step(loss_fn, batch).applied for batch in labelled_batches(steps))
    return guard


def test_a_trainable_layer_in_no_optimizer_is_named_and_both_fixes_work():
    model = classifier(noisy=False)
    before = model[2].weight.clone()
    (incident,) = train(model, model[0].parameters()).incidents
    assert (incident.kind, incident.tensor, incident.step) == ("no_gradient", "2.weight", 3)
    assert torch.equal(model[2].weight, before)
    assert train(model).incidents == []
    model[2].requires_grad_(False)
    assert train(model, model[0].parameters()).incidents == []


def test_a_parameter_of_the_loss_that_is_in_no_optimizer_is_reported():
    centres = nn.Parameter(torch.randn(3, 3))
    guard = train(classifier(), loss_fn=lambda model, batch: (model(batch[0]) - centres[batch[1]]).square().mean())
    assert ["shape (3, 3)" in incident.detail for incident in guard.incidents] == [True]


def test_a_layer_that_is_unfrozen_and_not_given_to_the_optimizer_is_found_by_the_next_audit():
    model = classifier(noisy=False)
    model[0].requires_grad_(False)
    guard = train(model, model[2].parameters(), steps=6, audit_every=8)
    model[0].requires_grad_(True)
    for batch in labelled_batches(6):
        guard.step(cross_entropy, batch)
    assert [(incident.module, incident.step) for incident in guard.incidents] == [("0", 11)]


@pytest.mark.parametrize("home", ["model", "closure", "also_restore"])
def test_a_network_with_an_optimizer_of_its_own_is_fine_before_its_first_update(home):
    generator, critic = nn.Linear(8, 8), classifier()
    critics_optimizer = optim.SGD(critic.parameters(), 0.1)
    model = nn.Sequential(generator, critic) if home == "model" else generator
    others = [critic] if home == "also_restore" else []
    guard = train(model, generator.parameters(), lambda _, b: critic(generator(b[0])).mean(), also_restore=others)
    assert guard.incidents == [] and not critics_optimizer.state


def test_weights_that_are_moved_by_hand_are_fine():
    model = classifier(noisy=False)
    guard = Guard(model, optim.Adam(model[0].parameters()))
    for batch in labelled_batches(6):
        guard.step(cross_entropy, batch)
        for weight in model[2].parameters():
            weight.data.mul_(0.99)
    assert guard.incidents == []


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask_token, self.layers = nn.Parameter(torch.zeros(8)), classifier()

    def forward(self, x):
        return self.layers(x)


def test_an_unused_parameter_is_named_itself_and_stops_no_run():
    model = nn.Sequential(Backbone())
    (incident,) = train(model, policy="raise").incidents
    assert (incident.tensor, incident.module, incident.action) == ("0.mask_token", None, "noted")
    model[0].mask_token.requires_grad_(False)
    assert train(model).incidents == []


def idle_expert(model, batch):
    x, rows = batch[0], (batch[0][:, 0] > 1e3).nonzero()[:, 0]
    return F.cross_entropy(model.main(x).index_add(0, rows, model.side(x[rows])), batch[1])


def gated_expert(model, batch):
    gates = torch.tensor([0.0, -torch.inf]).softmax(0)
    return F.cross_entropy(gates[0] * model.main(batch[0]) + gates[1] * model.side(batch[0]), batch[1])


def resting_hinge(model, batch):
    return cross_entropy(model.main, batch) + F.relu(model.side(batch[0]) - 100).mean()


def resting_margin(model, batch):
    scores = model.side(batch[0]).float()
    return cross_entropy(model.main, batch) + F.margin_ranking_loss(scores + 100, scores.flip(0), torch.ones(1, 1))


def weight_of_zero(model, batch):
    return cross_entropy(model.main, batch) + 0.0 * cross_entropy(model.side, batch)


@pytest.mark.parametrize("loss_fn", [idle_expert, gated_expert, resting_hinge, resting_margin, weight_of_zero])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_what_merely_rests_gets_one_mild_note(loss_fn, precision, caplog):
    caplog.set_level(logging.INFO, "safetrain")
    model = nn.ModuleDict({"main": nn.Linear(8, 3), "side": classifier(noisy=False)})
    assert train(model, loss_fn=loss_fn, precision=precision).incidents == []
    assert [record.levelname for record in caplog.records if "'side" in record.message] == ["INFO"]
