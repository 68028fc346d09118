"""A kernel that is at fault is named and exchanged, before anything is promoted. Each is a stand-in but float8."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import safetrain
from safetrain import Guard, torch_private
from tests.helpers import Counted, assert_identical, marked_line, plain_step
from tests.ways_in.faults import Attention, FusedLoss, Penalised


def mean_square(model, x):
    return model(x).float().square().mean()


def told(guard):
    return [(each.kind, each.action, each.op) for each in guard.incidents]


def guard_for(model, **options):
    return Guard(model, optim.SGD(model.parameters(), 1e-2), **{"precision": "fp32", **options})


def batches(count, odd=()):
    torch.manual_seed(0)
    return [x * (20 if step in odd else 1) for step, x in enumerate(torch.randn(count, 16, 8))]


@pytest.mark.parametrize("layers", [1, 3])
def test_an_attention_backend_is_exchanged_and_that_is_saved(layers, device):
    torch.manual_seed(0)
    model = nn.Sequential(*(Attention() for _ in range(layers))).to(device)
    guard = guard_for(model, precision="bf16")
    assert all(guard.step(mean_square, x.to(device)).applied for x in batches(2))
    assert told(guard) == [("faulty_kernel", "replaced", "scaled_dot_product_attention")]
    assert "With SDPBackend.CUDNN_ATTENTION, its backward" in guard.incidents[0].detail
    assert guard.incidents[0].line == marked_line(Attention)
    assert not guard.promoted
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert "forward" not in vars(model[0])

    resumed = guard_for(copy.deepcopy(model), precision="bf16")
    resumed.load_state_dict(guard.state_dict())
    assert resumed.step(mean_square, batches(1)[0].to(device)).applied
    assert resumed.incidents[0].count == 1


def test_under_the_policy_skip_the_kernel_is_named_and_kept():
    guard = guard_for(Attention(), policy="skip")
    assert not guard.step(mean_square, batches(1)[0]).applied
    assert told(guard) == [("faulty_kernel", "skipped", "scaled_dot_product_attention")]
    assert guard.state_dict()["kernel_exchanges"] == []


def test_a_fault_beside_attention_is_not_the_kernels():
    class Rooted(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)[None, None]
            return (F.scaled_dot_product_attention(hidden, hidden, hidden) * 0).sqrt() + hidden

    guard = guard_for(Rooted(8, 8))
    guard.step(mean_square, batches(1)[0])
    assert told(guard) == [("singular_gradient", "replaced", "sqrt")]


def fails_on_large_inputs(graph, _inputs):
    def run(*inputs):
        largest = max(each.detach().abs().max() for each in inputs if torch.is_tensor(each))
        return [output * (torch.nan if largest > 8 else 1.0) for output in graph(*inputs)]

    return run


def test_a_step_that_only_the_compiler_fails_is_redone_eagerly():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    reference = copy.deepcopy(model)
    optimizer = optim.SGD(reference.parameters(), 1e-2)
    guard = guard_for(torch.compile(model, backend=fails_on_large_inputs))
    for step, x in enumerate(batches(10, odd=(5, 6, 8, 9))):
        assert guard.step(mean_square, x).applied
        plain_step(reference, optimizer, mean_square, x)
        assert bool(guard.state_dict()["kernel_exchanges"]) == (step >= 8)
    assert_identical(model.state_dict(), reference.state_dict())
    assert told(guard) == [("faulty_kernel", "replaced", "torch.compile")] * 3


class NeedsADropoutMask(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.4).square().sum(1).sqrt()


def with_other_masks(graph, _inputs):
    def run(*inputs):
        torch.rand(7)
        return graph(*inputs)

    return run


@pytest.mark.parametrize("backend", [with_other_masks, pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_fault_that_returns_under_other_random_numbers_is_the_models(backend):
    torch.manual_seed(0)
    guard = guard_for(torch.compile(NeedsADropoutMask(8, 4), backend=backend), audit_every=None)
    assert all(guard.step(mean_square, x[:8]).applied for x in batches(40))
    assert told(guard) == [("singular_gradient", "replaced", "sqrt")]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_backward_that_ignores_its_gradient_is_mended(precision, device):
    def trained(loss_of):
        torch.manual_seed(0)
        model = nn.Linear(8, 8).to(device)
        guard = guard_for(model, precision=precision)
        for x in batches(4):
            guard.step(lambda model, x: loss_of(model(x).float()), *x.to(device).chunk(2))
        return model, guard

    backward = FusedLoss.backward
    model, guard = trained(FusedLoss.apply)
    assert told(guard) == [("faulty_kernel", "replaced", "FusedLoss")]
    torch.testing.assert_close(model.weight, trained(lambda x: x.square().mean())[0].weight, rtol=0, atol=1e-5)
    assert FusedLoss.backward is backward


@pytest.mark.parametrize("is_scalar", [True, False])
@pytest.mark.parametrize(
    "backward",
    [lambda g: g, lambda g: -0.3 * g, torch.sign, lambda g: g / g.norm(), lambda g: g + 1e-2 * torch.randn_like(g)],
    ids=["straight through", "reversal", "sign", "normalised", "noisy"],
)
def test_backwards_that_are_odd_on_purpose_stay_quiet(backward, is_scalar):
    class Odd(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: odd(gradient))

    odd = backward
    loss_fn = Counted(lambda m, x: Odd.apply(m(x).square().mean()) if is_scalar else Odd.apply(m(x)).square().mean())
    model = nn.Linear(8, 8)
    reference = copy.deepcopy(model)
    guard = guard_for(model)
    for x in batches(4):
        guard.step(loss_fn, x)
    assert not guard.incidents
    assert is_scalar or loss_fn.calls == 4
    optimizer = optim.SGD(reference.parameters(), 1e-2)
    for x in batches(4):
        plain_step(reference, optimizer, loss_fn, x)
    assert_identical(model.state_dict(), reference.state_dict())


def in_float8(keep_out=()):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
    config = Float8LinearConfig(emulate=True)
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name not in keep_out)


def with_an_outlier():
    x = torch.randn(16, 16)
    x[0, 0] = 1e7
    return x


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_healthy_float8_run_is_quiet_and_a_bad_batch_is_blamed(precision):
    guard = guard_for(in_float8(), precision=precision)
    assert all(guard.step(mean_square, torch.randn(16, 16)).applied for _ in range(4))
    assert not guard.incidents
    x = torch.randn(16, 16)
    x[3, 0] = torch.nan
    guard.step(mean_square, x)
    assert told(guard) == [("bad_input", "skipped", None)]
    assert guard.precision == f"{precision}+float8"
    explained = safetrain.explain(mean_square, in_float8(), x, precision=precision)
    for incident, name in [(guard.incidents[0], "batch"), (explained, "args[1]")]:
        assert (incident.kind, incident.tensor) == ("bad_input", name)
        assert "sample 3" in incident.detail


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_float8_trains_on_a_cpu_without_half_precision_hardware(precision, monkeypatch):
    monkeypatch.setattr(torch_private, "cpu_has_hardware_for", lambda dtype: False)
    guard = guard_for(in_float8(), precision=precision)
    assert guard.step(mean_square, torch.randn(16, 16)).applied
    assert (guard.incidents, guard.precision) == ([], f"{precision}+float8")


def test_only_the_layer_that_cannot_take_float8_is_taken_out():
    model = in_float8()
    reference = in_float8(keep_out=["0"])
    x = with_an_outlier()
    assert (model[0](x) - reference[0](x))[1:].norm() > 0.5 * reference[0](x)[1:].norm()
    guard = guard_for(model)
    guard.step(mean_square, x)
    assert [(each.kind, each.action, each.module) for each in guard.incidents] == [("faulty_kernel", "replaced", "0")]
    plain_step(reference, optim.SGD(reference.parameters(), 1e-2), mean_square, x)
    assert_identical(model.state_dict(), reference.state_dict())


class AttentionAtFaultInForward(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)[None, None]
        result = F.scaled_dot_product_attention(hidden, hidden, hidden)[0, 0]
        return result * torch.nan if torch.backends.cuda.cudnn_sdp_enabled() else result


@pytest.mark.parametrize(("kernel", "precision"), [("attention", "fp16"), ("compiler", "bf16"), ("float8", "bf16")])
def test_an_exchange_holds_in_evaluation_and_beside_an_export(kernel, precision, tmp_path):
    class Fit(safetrain.Trainer):
        def compute_loss(self, model, batch):
            if not model.training:
                validations.append(is_sound())
            return mean_square(model, batch) / 1e3

    def is_sound():
        if kernel == "float8":
            return torch.equal(model[0](x), F.linear(x, model[0].weight, model[0].bias))
        return bool(model(x).isfinite().all())

    validations = []
    torch.compiler.reset()
    x = with_an_outlier() if kernel == "float8" else 20 * torch.randn(16, 16)
    model = in_float8() if kernel == "float8" else nn.Sequential(nn.Linear(16, 16))
    if kernel == "attention":
        model.append(AttentionAtFaultInForward(16, 16))
    if kernel == "compiler":
        model = torch.compile(model, backend=fails_on_large_inputs)
    trainer = Fit(model, optim.SGD(model.parameters(), 1e-15), precision=precision, output_dir=tmp_path, device="cpu")
    trainer.fit([x] * 7, [x])
    assert {each.kind for each in trainer.incidents if each.action} == {"faulty_kernel"}
    assert validations == [True]
    with torch.no_grad():
        with safetrain.autocast(precision, "cpu"):
            assert not is_sound()
        with safetrain.autocast(model=model, promotions=tmp_path):
            assert is_sound()
    assert not any("forward" in vars(each) for each in model.children())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_explain_tries_other_kernels(precision):
    torch.compiler.reset()
    x = batches(1, odd=[0])[0]
    attention = safetrain.explain(lambda model: mean_square(model, x).backward(), Attention(), precision=precision)
    assert (attention.kind, attention.line) == ("faulty_kernel", marked_line(Attention))
    compiled = safetrain.explain(
        torch.compile(nn.Sequential(nn.Linear(8, 8)), backend=fails_on_large_inputs), x, precision=precision
    )
    assert (compiled.kind, compiled.op) == ("faulty_kernel", "torch.compile")


def test_accumulated_gradients_survive_a_cuda_graph(monkeypatch):
    """The stand-in gives its gradient in memory that its next forward overwrites, as mode="reduce-overhead" does."""
    pool = torch.zeros(8, 8)

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, _weight, x):
            pool.fill_(99)
            ctx.x = x
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return pool.copy_(gradient.T @ ctx.x).detach(), None

    def trained(is_known):
        monkeypatch.setattr(torch_private, "uses_cuda_graphs", lambda _: is_known)
        model = nn.Linear(8, 8, bias=False)
        nn.init.zeros_(model.weight)
        guard_for(model).step(
            lambda model, x: Graphed.apply(model.weight, x).sum(), torch.ones(1, 8), torch.full((1, 8), 3.0)
        )
        return model.weight

    assert not torch.allclose(trained(is_known=False), torch.full((8, 8), -2e-2))
    torch.testing.assert_close(trained(is_known=True), torch.full((8, 8), -2e-2))


@pytest.mark.parametrize("part", [Attention, Penalised])
def test_an_exchange_holds_in_a_compiled_model(part):
    def trained(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(part())
        guard = guard_for(wrap(model), precision="bf16")
        assert all(guard.step(lambda model, x: mean_square(model, x) / 100, x).applied for x in batches(6))
        assert [(each.kind, each.action) for each in guard.incidents] == [("faulty_kernel", "replaced")]
        return model[0].weight

    compiled = trained(lambda model: torch.compile(model, backend="aot_eager"))
    torch.testing.assert_close(compiled, trained(lambda model: model), rtol=0, atol=1e-3)


def test_the_compiler_is_not_blamed_for_a_fault_that_needs_one_draw():
    def unlucky_once(graph, _inputs):
        def run(*inputs):
            factor = torch.nan if torch.rand(()) == unlucky else 1.0
            return [output * factor for output in graph(*inputs)]

        return run

    guard = guard_for(torch.compile(nn.Sequential(nn.Linear(8, 8), nn.Dropout()), backend=unlucky_once))
    x = batches(1)[0]
    with torch.random.fork_rng():
        unlucky = torch.rand(())
    assert guard.step(mean_square, x).applied
    assert told(guard) == [("not_reproduced", "replaced", None)]
