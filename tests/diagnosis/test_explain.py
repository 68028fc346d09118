"""`explain` on functions that call backward, and `reproduce` on a device."""

import pytest
import torch
from torch import nn, optim

import safetrain
from safetrain import Guard
from safetrain.state.storage import load_tree, save_tree
from tests.helpers import assert_identical, marked_line, state_of


def distance(model, x):
    y = model(x)
    return (y - y[:1]).square().sum(1).sqrt().mean()  # here


@pytest.mark.parametrize("backward", [torch.Tensor.backward, lambda loss: torch.autograd.backward([loss])])
def test_the_gradients_of_a_function_that_calls_backward_are_checked(backward, device):
    model, x = nn.Linear(8, 8).to(device), torch.randn(4, 8, device=device)
    optimizer, before = optim.SGD(model.parameters(), 0.1), state_of(model)

    def train_step():
        backward(loss := distance(model, x))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    incident = safetrain.explain(train_step, precision="fp32")
    assert (incident.kind, incident.op, incident.line) == ("singular_gradient", "sqrt", marked_line(distance))
    assert_identical(state_of(model), before)
    assert model.weight.grad is None


def test_the_gradient_of_an_input_is_checked_too():
    x = torch.zeros(3, requires_grad=True)
    assert safetrain.explain(lambda x: x.sqrt().sum().backward(), x).op == "sqrt"
    assert x.grad is None


def test_a_healthy_backward_accumulates_once_and_old_gradients_are_not_its_fault():
    model, x = nn.Linear(2, 1), torch.ones(1, 2)
    model.weight.grad, model.bias.grad = torch.full((1, 2), torch.nan), torch.ones(1)
    assert safetrain.explain(lambda model, x: model(x).sum().backward(), model, x, precision="fp16") is None
    assert model.bias.grad.item() == 2 and model.weight.grad.isnan().all()


def packed_loss(model, batch):
    return nn.utils.rnn.pack_padded_sequence(model(batch[0]), batch[1]).data.mul(0).log().sum()


def saved_case(model, batch, folder, loss_fn=packed_loss):
    guard = Guard(model, optim.SGD(model.parameters(), 0.1), precision="fp32", output_dir=folder, save_incidents=1)
    guard.step(loss_fn, batch)
    return guard.incidents[0].saved_to


@pytest.mark.gpu
def test_reproduce_leaves_each_tensor_on_its_kind_of_device(tmp_path):
    model = nn.Linear(2, 2).cuda()
    path = saved_case(model, (torch.ones(3, 2, 2, device="cuda"), torch.tensor([3, 2])), tmp_path)
    assert safetrain.reproduce(path, model, packed_loss).op == "log"
    assert safetrain.reproduce(path, nn.Linear(2, 2), packed_loss).op == "log"


def test_a_case_that_names_no_devices_opens_on_the_models(tmp_path, device):
    def loss_fn(model, batch):
        return model(batch).mul(0).log().sum()

    path = saved_case(nn.Linear(2, 2), torch.ones(3, 2), tmp_path, loss_fn)
    save_tree({key: value for key, value in load_tree(path).items() if key != "elsewhere"}, tmp_path / "old")
    for each in (path, tmp_path / "old"):
        assert safetrain.reproduce(each, nn.Linear(2, 2).to(device), loss_fn).op == "log"
