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


class Carrier(nn.Linear):
    """It keeps its state in plain attributes, and writes to a frozen weight."""

    def __init__(self):
        super().__init__(4, 4)
        self.memory = torch.ones(4)
        self.table = torch.zeros(2**17)
        self.average = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, x):
        self.table += 1
        self.average.add_(1)
        self.memory = (self.memory - 1).log()
        return super().forward(x) + self.memory


def mean_of(model, x):
    return model(x).mean()


def is_untouched(carrier):
    return bool((carrier.memory == 1).all()) and not carrier.table.any() and not carrier.average.any()


def test_explain_puts_back_what_a_step_does_and_describes_the_first_run():
    x = torch.ones(2, 4)
    plain = Carrier()
    plain(x)
    assert plain(x).isnan().all()  # A second run starts from the damage of the first.
    model = Carrier()
    incident = safetrain.explain(model, x)
    assert "log(0)" in incident.detail and is_untouched(model)
    guard = Guard(model, optim.SGD([model.weight], 0.1))
    guard.step(mean_of, x)
    assert incident.detail == guard.incidents[-1].detail


def test_explain_takes_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model = nn.Linear(4, 4)
        assert safetrain.explain(model, torch.ones(2, 4), precision="fp32") is None
        assert safetrain.explain(model, torch.full((2, 4), torch.nan), precision="fp32").kind == "bad_input"


def test_reproduce_leaves_no_damage_in_the_model(tmp_path):
    def normalised():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    trained = normalised()
    path = saved_case(trained, torch.full((2, 4), torch.nan), tmp_path, mean_of)
    model = normalised()
    assert safetrain.reproduce(path, model, mean_of).kind == "bad_input"
    assert_identical(state_of(model), state_of(trained))
    assert all(weight.grad is None for weight in model.parameters())


def test_reproduce_weights_the_micro_batches_as_the_step_did(tmp_path):
    def loss_fn(model, batch):
        x, count = batch
        per_target = model(x).square().sum() * count / count
        return per_target + (model(x) * 0).sum().sqrt() * count

    def mended(model, batch):
        x, count = batch
        return model(x).square().sum() * count / count

    model = nn.Linear(2, 2)
    batches = [(torch.ones(3, 2), torch.tensor(count)) for count in (0.0, 3.0)]
    optimizer = optim.SGD(model.parameters(), 0.1)
    guard = Guard(model, optimizer, precision="fp32", policy="skip", output_dir=tmp_path, save_incidents=1)
    guard.step(loss_fn, *batches, weights=[0, 3])
    [saved] = guard.incidents
    again = safetrain.reproduce(saved.saved_to, model, loss_fn)
    assert (again.op, again.micro_batch) == (saved.op, saved.micro_batch) == ("sqrt", 1)
    assert safetrain.reproduce(saved.saved_to, model, mended) is None
    # A file without the key is a plain mean, in which the empty micro-batch's 0/0 counts.
    save_tree({key: value for key, value in load_tree(saved.saved_to).items() if key != "shares"}, tmp_path / "old")
    assert safetrain.reproduce(tmp_path / "old", model, mended).op == "div"
