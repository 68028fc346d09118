"""Writes to half-precision state must arrive: between steps, and in any optimizer."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import safetrain
from tests.helpers import assert_identical, marked_line
from tests.ways_in import faults, ways


class Pair(nn.Module):
    def __init__(self, teacher_dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.Linear(16, 16)
        self.teacher = nn.Linear(16, 16).requires_grad_(False).bfloat16().to(teacher_dtype)

    def forward(self, x):
        return F.mse_loss(self.student(x), self.teacher(x).detach() * 0 + x)


def in_place(slow, fast, rate=2e-3):
    slow.data.mul_(1 - rate).add_(fast.data, alpha=rate)


def rebound(slow, fast):
    slow.data = (0.998 * slow.data + 0.002 * fast.data).to(slow.dtype)


def by_lerp(slow, fast):
    slow.data.lerp_(fast.data.bfloat16(), 2e-3)


def teach(model, guard, follow, steps):
    for step in steps:
        x = torch.randn(8, 16, generator=torch.Generator().manual_seed(step)).to(model.student.weight.device)
        guard.step(lambda model, batch: model(batch), x)
        for pair in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            follow(*pair)
    return model


def guarded(model, **options):
    return safetrain.Guard(model, optim.Adam(model.student.parameters(), 1e-2), precision="bf16", **options)


@pytest.mark.parametrize("follow", [in_place, rebound])
def test_a_teacher_that_follows_between_steps_is_widened(follow, device):
    def error(model):
        return float((model.teacher.weight - exact.teacher.weight).norm())

    exact, plain, model = Pair(torch.float32).to(device), Pair().to(device), Pair().to(device)
    for each in (exact, plain):
        teach(each, guarded(each, audit_every=None), follow, range(30))
    guard = guarded(model)
    teach(model, guard, follow, range(30))
    assert [(each.kind, each.action, each.line) for each in guard.incidents] == [
        ("precision_loss", "promoted", follow.__code__.co_firstlineno + 1)
    ]
    assert error(model) < error(plain) / 4
    assert model.teacher(torch.ones(16, dtype=torch.bfloat16, device=device)).dtype == torch.bfloat16


def test_a_widened_encoder_still_runs_its_fused_kernel_outside_a_step():
    model = Pair()
    model.student = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model.teacher = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).requires_grad_(False).bfloat16().eval()
    guard = guarded(model)
    for x in torch.randn(4, 2, 3, 16):
        guard.step(lambda model, x: model.student(x).square().mean(), x)
        for name, slow in model.teacher.named_parameters():
            in_place(slow, model.student.get_parameter(name))
    assert {weight.dtype for weight in model.teacher.parameters()} == {torch.float32}
    assert model.teacher(x.bfloat16()).dtype == torch.bfloat16


def test_a_widened_teacher_resumes_exactly():
    model, resumed = Pair(), Pair()
    first, second = (optim.Adam(each.student.parameters(), 1e-2) for each in (model, resumed))
    guard, later = safetrain.Guard(model, first, precision="bf16"), safetrain.Guard(resumed, second, precision="bf16")
    teach(model, guard, in_place, range(6))
    resumed.load_state_dict(copy.deepcopy(model.state_dict()))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    later.load_state_dict(guard.state_dict())
    assert_identical(
        teach(resumed, later, in_place, range(6, 9)).state_dict(),
        teach(model, guard, in_place, range(6, 9)).state_dict(),
    )


def test_an_update_that_would_raise_in_fp32_is_only_reported():
    model = Pair()
    guard = guarded(model)
    teach(model, guard, by_lerp, range(6))
    assert [(each.action, each.tensor) for each in guard.incidents] == [("reported", "teacher.weight")]


def test_a_quick_teacher_keeps_its_bits_and_its_class():
    def quickly(slow, fast):
        in_place(slow, fast, rate=0.2)

    plain, model = Pair(), Pair()
    teach(plain, guarded(plain, audit_every=None), quickly, range(3))
    guard = guarded(model)
    teach(model, guard, quickly, range(3))  # It ends just before an audit.
    assert_identical(model.state_dict(), plain.state_dict())
    wrapped, detached = nn.Parameter(model.teacher.weight), model.teacher.weight.detach()
    assert type(pickle.loads(pickle.dumps(model)).teacher.weight) is type(model.teacher.weight) is nn.Parameter
    assert (type(wrapped), type(detached)) == (nn.Parameter, torch.Tensor)
    teach(model, guard, quickly, range(3, 5))
    assert guard.incidents == []


def test_a_teacher_whose_head_is_tied_to_its_embedding_runs_and_resumes_once_widened():
    def build():
        model = Pair()
        model.embedding = nn.Embedding(16, 16).bfloat16()
        model.embedding.weight = model.teacher.weight
        return model, guarded(model)

    (model, guard), (resumed, later) = build(), build()
    teach(model, guard, in_place, range(6))
    later.load_state_dict(guard.state_dict())
    for each in (model, resumed):
        assert each.embedding.weight is each.teacher.weight
        assert each.teacher.weight.dtype == torch.float32
        assert each.teacher(each.embedding(torch.arange(4))).dtype == torch.bfloat16
    assert torch.equal(resumed.teacher.weight, model.teacher.weight)


def test_a_watched_teacher_can_be_transformed():
    model, plain = Pair(), Pair()
    teach(model, guarded(model), in_place, range(3))  # It ends just before an audit.
    teach(plain, guarded(plain, audit_every=None), in_place, range(3))

    def jacobians(teacher):
        scaled = torch.func.jacrev(lambda x: teacher(x) * teacher.bias + teacher.bias * x)
        return torch.vmap(scaled)(torch.ones(2, 16, dtype=torch.bfloat16))

    assert isinstance(model.teacher.weight, nn.Parameter)
    assert torch.equal(jacobians(model.teacher), jacobians(plain.teacher))


def test_a_cache_that_inference_made_is_left_alone():
    model = Pair()
    with torch.inference_mode():
        model.register_buffer("table", torch.ones(4, dtype=torch.bfloat16))
    guard = guarded(model)
    teach(model, guard, lambda slow, fast: None, range(5))
    assert guard.incidents == []


class LateAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", None)

    def forward(self, x):
        if self.average is None:
            self.average = torch.ones(16, dtype=torch.bfloat16)
        self.average.mul_(0.999).add_(x.detach().mean(0), alpha=0.001)
        return x


def test_widened_state_that_forward_makes_may_be_missing():
    def build():
        model = Pair()
        model.student.register_forward_hook(lambda layer, args, output: model.statistics(output))
        model.statistics = LateAverage()
        return model, guarded(model)

    (model, guard), (resumed, later) = build(), build()
    teach(model, guard, lambda slow, fast: None, range(6))
    assert model.statistics.average.dtype == torch.float32
    later.load_state_dict(guard.state_dict())
    model.statistics.average = None
    for each, its_guard in ((model, guard), (resumed, later)):
        teach(each, its_guard, lambda slow, fast: None, range(6, 8))
        assert each.statistics.average.isfinite().all()


class StaysInHalf(nn.Linear):
    def _apply(self, function, recurse=True):
        return self


class Taught(faults.Sound):
    def __init__(self):
        super().__init__()
        self.teacher = StaysInHalf(8, 8, dtype=torch.bfloat16).requires_grad_(False)

    def forward(self, x):
        self.teacher.weight.mul_(0.999).add_(self.weight.detach(), alpha=0.001)  # here
        return super().forward(x) + self.teacher(x)


@pytest.mark.parametrize(
    "way",
    [
        "trainer",
        "script",
        pytest.param("transformers", marks=pytest.mark.slow),
        pytest.param("lightning", marks=pytest.mark.slow),
    ],
)
def test_a_teacher_is_widened_by_every_way_in(way, tmp_path):
    model, told = getattr(ways, way)(faults.Fault(part=Taught, precision="bf16"), tmp_path)
    assert [(each.action, each.line) for each in told.incidents] == [("promoted", marked_line(Taught))]
    assert not torch.equal(model.part.teacher.weight, model.part.teacher.weight.bfloat16().float())


class Scaled(optim.Optimizer):
    """Keeps a slow second moment in bf16, whatever the weights are in."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            squares = self.state[weight].setdefault("squares", torch.full_like(weight, 100, dtype=torch.bfloat16))
            squares.mul_(0.9985).addcmul_(weight.grad, weight.grad, value=0.0015)
            weight.sub_(weight.grad.sign() * squares.rsqrt())


class Kahan(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 1e-5})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            rest = self.state[weight].setdefault("rest", torch.zeros_like(weight))
            rest.sub_(weight.grad.sign(), alpha=1e-5)
            before = weight.clone()
            weight.add_(rest)
            rest.add_(before.sub_(weight))


class Dithered(Kahan):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            bits = (weight.float() - 1e-5 * weight.grad.sign()).view(torch.int32)
            weight.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -65536).view(torch.float32))


def fit(make, dtype, steps, device="cpu", **options):
    torch.manual_seed(0)
    model = nn.Linear(32, 32, bias=False).to(device, dtype)
    optimizer = make(model.parameters())
    guard = safetrain.Guard(model, optimizer, precision="bf16", **options)
    for x in torch.randn(steps, 8, 32).to(device):
        guard.step(lambda model, batch: F.mse_loss(model(batch), batch), x)
    return guard, model.weight, optimizer.state[model.weight]


@pytest.mark.parametrize(("dtype", "action"), [(torch.bfloat16, "master_weights"), (torch.float32, "promoted")])
def test_a_second_moment_that_never_decays_is_widened_once_that_matters(dtype, action):
    guard, _, state = fit(Scaled, dtype, 210, audit_every=200)
    assert [(each.kind, each.action, each.tensor, each.step) for each in guard.incidents] == [
        ("update_underflow", action, "squares", 200)
    ]
    assert state["squares"].max() < 99


@pytest.mark.parametrize("foreach", [False, True])
def test_weight_decay_that_rounds_away_brings_masters(foreach, device):
    def make(weights):
        return optim.AdamW(weights, 0.03, betas=(0.5, 0.9), weight_decay=0.06, foreach=foreach)

    guard, _, _ = fit(make, torch.bfloat16, 201, device, audit_every=200)
    (incident,) = (each for each in guard.incidents if each.kind == "update_underflow")
    assert (incident.action, incident.op) == ("master_weights", "a decay")


@pytest.mark.parametrize("make", [Kahan, Dithered])
def test_optimizers_that_keep_small_updates_by_themselves_are_left_alone(make):
    guard, weight, _ = fit(make, torch.bfloat16, 5)
    assert guard.incidents == []
    assert_identical(weight, fit(make, torch.bfloat16, 5, audit_every=None)[1])
