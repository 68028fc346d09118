"""An op with no finite derivative at a point gets a sound one, and its batch is applied."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from safetrain import Guard, ops
from safetrain.search.faults import FaultSearch
from tests.helpers import Counted, assert_identical, is_finite, plain_step

POWER = torch.tensor(0.4, requires_grad=True)


def root(x):
    return torch.where(x > 0, x, 1.0).pow(0.4) * (x > 0)


# Each gets values that are 0 or between 0 and 1. Beside it stands the same function, written with care.
CASES = {
    "sqrt": (lambda x: x.sqrt(), ops.sqrt),
    "sqrt in place": (lambda x: (1 * x).sqrt_(), ops.sqrt),
    "pow": (lambda x: x**0.4, root),
    "pow by keyword": (lambda x: torch.pow(input=x, exponent=0.4), root),
    "pow of a tensor": (lambda x: x.pow(POWER.to(x.device)), root),
    "norm": (lambda x: x.square().sum(1, keepdim=True).sqrt(), lambda x: ops.norm(x, dim=1, keepdim=True)),
    "acos": (lambda x: torch.acos(1 - x), lambda x: ops.acos(1 - x)),
    "asin": (lambda x: torch.arcsin(1 - x), lambda x: torch.pi / 2 - ops.acos(1 - x)),
    "hypot": (lambda x: torch.hypot(x, 2 * x), lambda x: 5**0.5 * x),
    "xlogy": (lambda x: torch.xlogy(x, x), lambda x: x * torch.where(x > 0, x, 1.0).log()),
    "masked pow": (lambda x: torch.where(x > 0.3, (x - 0.3) ** 0.4, 0.0), lambda x: root(x - 0.3)),
    "masked sqrt": (lambda x: torch.where(x > 0.3, (x - 0.3).sqrt(), 0.0), lambda x: ops.sqrt((x - 0.3).relu())),
    "masked log": (lambda x: torch.where(x > 0, x.log(), 0.0), lambda x: torch.where(x > 0, x, 1.0).log()),
    "masked division": (lambda x: torch.where(x > 0, 1 / x, 0.0), lambda x: ops.divide(1.0, x)),
}


class Edge(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.edge = nn.Linear(4, 4), Edge(function)

    def forward(self, x):
        is_blank = (x == 0).all(1, keepdim=True)
        return self.edge(self.linear(x).sigmoid() * ~is_blank)


def blank_first(device="cpu"):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))
    x[0] = 0
    return x.to(device)


def mean(model, batch):
    return model(batch).float().mean()


def sgd(model):
    return optim.SGD(model.parameters(), 0.1)


def told(guard):
    return [(each.action, each.module, each.count) for each in guard.incidents]


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_that_of_the_careful_twin(name, device):
    careless, careful = (Net(function).to(device) for function in CASES[name])
    model, batch = copy.deepcopy(careless), blank_first(device)
    loss = plain_step(careless, sgd(careless), mean, batch)
    assert not is_finite(careless)

    guard, loss_fn = Guard(model, sgd(model), precision="fp32"), Counted(mean)
    assert guard.step(loss_fn, batch).loss == loss
    calls = loss_fn.calls
    guard.step(loss_fn, batch)
    assert loss_fn.calls == calls + 1
    for _ in range(2):
        plain_step(careful, sgd(careful), mean, batch)
    torch.testing.assert_close(model.state_dict(), careful.state_dict())
    assert told(guard) == [("replaced", "edge", 1)]
    assert "forward" not in vars(model.edge)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_half_precision_nothing_is_promoted_for_it(precision, device):
    model = Net(torch.sqrt).to(device)
    guard = Guard(model, sgd(model), precision=precision)
    assert all(guard.step(mean, blank_first(device)).applied for _ in range(5))
    assert (told(guard), guard.promoted) == ([("replaced", "edge", 1)], [])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_trace_is_enough(precision, monkeypatch):
    traces, why_failed = [], FaultSearch.why_failed
    monkeypatch.setattr(FaultSearch, "why_failed", lambda *args: traces.append(None) or why_failed(*args))
    model = Net(torch.sqrt)
    assert Guard(model, sgd(model), precision=precision).step(mean, blank_first()).applied
    assert len(traces) == 1


@pytest.mark.parametrize("function", [torch.sqrt, lambda x: torch.acos(1 - x)], ids=["same op", "another op"])
def test_an_op_that_only_rounding_takes_to_its_pole_keeps_its_derivative(function):
    def loss_fn(model, batch):
        values = model(batch)
        return (0 * model.linear(batch) + 1e-9).sqrt().float().mean() + values.float().mean()

    model = Net(function)
    guard = Guard(model, sgd(model), precision="fp16")
    assert guard.step(loss_fn, blank_first()).applied
    assert sorted(told(guard), key=str) == [("promoted", None, 1), ("replaced", "edge", 1)]


def test_sound_batches_keep_their_bits_afterwards():
    model = Net(torch.sqrt)
    guard = Guard(model, sgd(model))
    guard.step(mean, blank_first())
    twin, batch = copy.deepcopy(model), torch.randn(8, 4)
    guard.step(mean, batch)
    plain_step(twin, sgd(twin), mean, batch)
    assert_identical(model.state_dict(), twin.state_dict())


def test_other_faults_behind_the_op_are_still_seen():
    model = Net(lambda x: (x - shift).sqrt())
    guard = Guard(model, sgd(model))
    shift = 0.0
    assert guard.step(mean, blank_first()).applied
    shift = 0.5
    assert not guard.step(mean, blank_first()).applied
    assert [(each.kind, each.action) for each in guard.incidents][1:] == [("invalid_operation", "skipped")]


def test_two_faults_and_an_overflow_in_one_step_are_all_mended():
    model = Net(lambda x: ((x * 300) * 3000 / 900_000).sqrt())
    guard = Guard(model, sgd(model), precision="fp16")
    assert guard.step(lambda model, batch: model(batch).float().pow(0.3).mean(), blank_first()).applied
    assert sorted(each.action for each in guard.incidents) == ["promoted", "replaced", "replaced"]


@pytest.mark.parametrize("norm", [lambda x: x.norm(dim=1), lambda x: x.square().sum(1).sqrt()])
def test_a_gradient_penalty_through_a_norm_of_zero(norm):
    def penalty(model, batch):
        batch = batch.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(batch).sum(), batch, create_graph=True)
        return (slope - 1).square().mean()

    model, careless, careful = Net(norm), Net(norm), Net(lambda x: ops.norm(x, dim=1))
    for plain in (careless, careful):
        plain_step(plain, sgd(plain), penalty, blank_first())
    assert not is_finite(careless)
    assert Guard(model, sgd(model)).step(penalty, blank_first()).applied
    torch.testing.assert_close(model.state_dict(), careful.state_dict())


@pytest.mark.parametrize(("around", "reentrant"), [("module", False), ("module", True), ("op", False)])
def test_under_activation_checkpointing(around, reentrant):
    model = Net(torch.sqrt if around == "module" else lambda x: checkpoint(torch.sqrt, x, use_reentrant=False))
    guard = Guard(model, sgd(model))

    def loss_fn(model, batch):
        return checkpoint(model, batch.clone().requires_grad_(), use_reentrant=reentrant).mean()

    assert guard.step(loss_fn if around == "module" else mean, blank_first()).applied


@pytest.mark.slow
def test_a_compiled_model_compiles_once_more():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, careful = Net(torch.sqrt), Net(ops.sqrt)
    guard = Guard(torch.compile(model, backend=backend, fullgraph=True), sgd(model))
    for batch in [torch.randn(8, 4)] * 2 + [blank_first()] * 5:
        assert guard.step(mean, batch).applied
        plain_step(careful, sgd(careful), mean, batch)
    torch.testing.assert_close(model.state_dict(), careful.state_dict())
    assert len(graphs) == 2


def test_it_is_saved_with_the_guard():
    model, resumed = Net(torch.sqrt), Net(torch.sqrt)
    guard, later, loss_fn = Guard(model, sgd(model)), Guard(resumed, sgd(resumed)), Counted(mean)
    guard.step(mean, blank_first())
    later.load_state_dict(guard.state_dict())
    assert later.step(loss_fn, blank_first()).applied and loss_fn.calls == 1


def test_a_fault_that_was_skipped_before_a_resume_is_mended_after_it():
    model = Net(torch.sqrt)
    guard, later = Guard(model, sgd(model), policy="skip"), Guard(model, sgd(model))
    assert not guard.step(mean, blank_first()).applied
    later.load_state_dict(guard.state_dict())
    assert later.step(mean, blank_first()).applied


def test_where_no_sound_derivative_exists_the_batch_is_skipped():
    model = Net(lambda x: torch.linalg.eigh(x[:1, :1] * torch.eye(3)).eigenvectors * torch.arange(9.0).view(3, 3))
    guard = Guard(model, sgd(model))
    assert not guard.step(mean, torch.randn(8, 4)).applied
    assert [(each.kind, each.action) for each in guard.incidents] == [("singular_gradient", "skipped")]
