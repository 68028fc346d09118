"""Parts in fp32 and reference passes are true fp32. A stand-in rounds as TF32 would, where torch's switches say so."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain.precision import tf32
from safetrain.precision.promotion import EVERYTHING, LOSS_FUNCTION, PrecisionPlan, Promotion
from safetrain.state.modules import module_paths
from safetrain.torch_private import DispatchMode

BACKENDS = torch.backends
SWITCHES = [BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv]
OLDER_FLAGS = [
    torch.get_float32_matmul_precision,
    lambda: BACKENDS.cuda.matmul.allow_tf32,
    lambda: BACKENDS.cudnn.allow_tf32,
]
WAYS = {
    "by default": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "one switch": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "all switches": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "bf16 on the cpu": lambda: setattr(BACKENDS.mkldnn.conv, "fp32_precision", "bf16"),
}


@pytest.fixture(autouse=True)
def _default_switches():
    yield
    BACKENDS.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    for switch in SWITCHES:
        switch.fp32_precision = "none"
    BACKENDS.cudnn.allow_tf32 = True


def settings():
    def read(flag):
        try:
            return flag()
        except RuntimeError:
            return "unreadable"

    return [switch.fp32_precision for switch in SWITCHES] + [read(flag) for flag in OLDER_FLAGS]


def is_reduced():
    return any(switch.fp32_precision in ("tf32", "bf16") for switch in SWITCHES)


class Tf32(DispatchMode):
    """Rounds the operands of fp32 matrix products to 10 bits of mantissa."""

    def on_op(self, op, args, kwargs):
        if op.__name__.partition(".")[0] in ("mm", "bmm", "addmm") and BACKENDS.cuda.matmul.fp32_precision == "tf32":
            args = [(a.view(torch.int32) & -(2**13)).view(a.dtype) if a.dtype == torch.float32 else a for a in args]
        return op(*args, **kwargs)


class Spy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen, fails):
        ctx.seen, ctx.fails = seen, fails
        seen.append(is_reduced())
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen.append(is_reduced())
        if ctx.fails:
            raise ValueError("in backward")
        return gradient, None, None


class Layer(nn.Linear):
    fails = False

    def __init__(self, inner=None):
        super().__init__(4, 4)
        self.inner, self.seen = inner or nn.Identity(), []

    def forward(self, x):
        return Spy.apply(self.inner(super().forward(x)), self.seen, self.fails)


def run(model, *promotions, loss_fn=lambda model, x: model(x).float().sum(), device="cpu"):
    precision_plan = PrecisionPlan(torch.bfloat16, torch.device(device), module_paths([model]), promotions)
    with precision_plan.installed():
        with precision_plan.forward():
            loss = loss_fn(model, torch.ones(2, 4, device=device, requires_grad=True))
        loss.backward()


@pytest.mark.parametrize("way", WAYS)
def test_only_the_promoted_part_loses_the_users_setting(way, device):
    WAYS[way]()
    before, model = settings(), nn.Sequential(Layer(), Layer(Layer()), Layer()).to(device)
    run(model, Promotion("1", spared=("1.inner",)), device=device)
    assert model[1].seen == [False, False]
    assert model[0].seen == model[1].inner.seen == model[2].seen == [True, True]
    assert settings() == before


@pytest.mark.parametrize("way", WAYS)
def test_flags_that_could_be_read_still_can_be(way):
    WAYS[way]()
    before = settings()
    with tf32.turned_off():
        assert not is_reduced()
        assert all(new != "unreadable" for old, new in zip(before, settings(), strict=True) if old != "unreadable")


@pytest.mark.parametrize("promotion", [Promotion("1"), EVERYTHING])
def test_a_backward_that_raises_leaves_the_setting_as_it_was(promotion):
    WAYS["high"]()
    before, model = settings(), nn.Sequential(Layer(), Layer())
    model[1].fails = True
    with pytest.raises(ValueError, match="in backward"):
        run(model, promotion)
    assert model[1].seen == [False, False] and settings() == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_part_is_recomputed_in_true_fp32(reentrant):
    model = nn.Sequential(Layer(), Layer(), Layer())
    run(model, Promotion("1"), loss_fn=lambda model, x: checkpoint(model, x, use_reentrant=reentrant).float().sum())
    assert model[1].seen == [False] * 3 and all(model[0].seen)


def test_a_loss_function_in_fp32_spares_its_model():
    model, seen = Layer(), []
    run(model, Promotion(LOSS_FUNCTION, ("",)), loss_fn=lambda model, x: Spy.apply(model(x), seen, False).sum())
    assert (seen, model.seen) == ([False, False], [True, True])


def test_gradients_of_a_penalty_and_of_a_side_result_are_exact():
    class Critic(nn.Linear):
        def forward(self, x):
            self.side = (x @ self.weight).square().sum()
            return super().forward(x).tanh()

    def loss_fn(model, x):
        score = model(x * 0.5).sum()
        with torch.autocast("cpu", enabled=False):
            (slope,) = torch.autograd.grad(score, x, create_graph=True)
            return slope.square().sum() + model[0].side

    def gradient(promotions):
        torch.manual_seed(0)
        model = nn.Sequential(Critic(4, 4))
        with Tf32():
            if promotions:
                run(model, *promotions, loss_fn=loss_fn)
            else:
                loss_fn(model, torch.ones(2, 4, requires_grad=True)).backward()
        return model[0].weight.grad

    exact = gradient([])
    WAYS["high"]()
    assert not torch.equal(gradient([]), exact)
    assert torch.equal(gradient([Promotion("0")]), exact)


@pytest.mark.parametrize("what", ["model", "loss function"])
def test_a_compiled_pass_with_a_promotion_is_true_fp32_throughout(what):
    seen = []

    def backend(graph, _):
        return lambda *inputs: seen.append(is_reduced()) or graph(*inputs)

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    loss_fn = lambda model, x: model(x).float().sum()  # noqa: E731
    if what == "model":
        model = torch.compile(model, backend=backend, fullgraph=True)
    else:
        loss_fn = torch.compile(loss_fn, backend=backend, fullgraph=True)
    for _ in range(2):
        run(model, Promotion("1"), loss_fn=loss_fn)
    assert seen == [what != "model", False]  # A compiled function is not known until it has been traced.


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 10_000 ** -torch.linspace(0, 1, 8)[None])

    def forward(self, positions):
        return (positions[:, None].float() @ self.frequencies).cos()


def test_a_rotary_layer_is_really_cured():
    torch.manual_seed(0)
    model, positions, outputs = nn.Sequential(Rotary(), nn.Linear(8, 1)), torch.arange(8000, 8256), []
    exact = model[0](positions)
    WAYS["high"]()
    with Tf32():
        assert (model[0](positions) - exact).norm() > 0.2 * exact.norm()
        model[0].register_forward_hook(lambda *call: outputs.append(call[-1]))
        guard = safetrain.Guard(model, torch.optim.SGD(model.parameters(), 1e-3), precision="bf16")
        for _ in range(4):
            guard.step(lambda m, x: (m(x).float()[:, 0] - exact[:, 0]).square().mean(), positions)
    assert guard.promoted and torch.equal(outputs[-1], exact)


def test_a_healthy_fp32_run_keeps_the_setting():
    model = Layer()
    guard = safetrain.Guard(model, torch.optim.SGD(model.parameters(), 0.1), precision="fp32")
    for _ in range(4):
        guard.step(lambda m, x: m(x).square().mean(), torch.randn(2, 4))
    assert all(model.seen)


def test_a_comparison_measures_tf32_against_true_fp32():
    WAYS["high"]()
    with Tf32():
        found = safetrain.compare_precisions(
            nn.Linear(16, 16), lambda m, x: m(x).square().mean(), torch.randn(8, 16), seconds=0.01
        )
    assert 1e-5 < found.results["fp32"].gradient_distance < 1e-2


@pytest.mark.parametrize("way", WAYS)
def test_the_advice_turns_it_off(way, device):
    WAYS[way]()
    advice = tf32.how_to_turn_off(device := torch.device(device))
    if "set_float32_matmul_precision('highest')" in advice:
        torch.set_float32_matmul_precision("highest")
    if "cudnn.allow_tf32 = False" in advice:
        BACKENDS.cudnn.allow_tf32 = False
    for name in ("cudnn", "mkldnn"):
        if f"{name}.conv.fp32_precision" in advice:
            getattr(BACKENDS, name).conv.fp32_precision = getattr(BACKENDS, name).rnn.fp32_precision = "ieee"
    used = SWITCHES[:3] if device.type == "cuda" else SWITCHES[3:]
    assert all(switch.fp32_precision in ("none", "ieee") for switch in used)
    assert not tf32.how_to_turn_off(device)


def test_the_advice_on_a_promotion_names_tf32_where_it_is_on(simulator):
    model = nn.Sequential(nn.Linear(4, 4)).cuda()
    nn.init.ones_(model[0].weight)
    guard = safetrain.Guard(model, torch.optim.SGD(model.parameters(), 1e-9), precision="fp16")
    guard.step(lambda m, x: m(x).float().mean(), torch.full((2, 4), 3e4, device="cuda"))
    assert guard.promoted and "cudnn.allow_tf32 = False" in guard.incidents[0].outcome
