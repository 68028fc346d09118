import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from safetrain import Guard, LossScale, ops
from safetrain.monitors.divergence import DivergenceMonitor
from safetrain.monitors.jumps import GradientJumps
from safetrain.replay.stats import StepStats
from tests.diagnosis.test_blame import Applying
from tests.helpers import Counted, classifier, cross_entropy, labelled_batches, marked_line, scaled_step


def train(model, loss_fn=cross_entropy, steps=14, lr=1e-2, **options):
    guard = Guard(model, optim.Adam(model.parameters(), lr=lr), **{"precision": "fp16", **options})
    assert all(guard.step(loss_fn, batch).applied for batch in labelled_batches(steps))
    return guard


def around(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Applying(function), nn.Linear(8, 3))


def rms_norm(x):
    x = 400 * x
    return x * (x * x).mean(-1, keepdim=True).rsqrt()  # here


def clamped(x):
    limit = torch.finfo(x.dtype).max
    return (x * 2e5).clamp(-limit, limit) / 2e5  # here


def negative(x):
    return (-(400 * x) * (400 * x) / 6e5).exp()  # here


@pytest.mark.parametrize("function", [rms_norm, clamped, negative])
def test_an_overflow_that_a_later_op_swallows_is_found_and_mended(function):
    model, batch = around(function), labelled_batches(1)[0]
    with torch.autocast(batch[0].device.type, dtype=torch.float16):
        wrong = model(batch[0])
    assert wrong.isfinite().all() and not torch.allclose(wrong.float(), model(batch[0]), atol=0.05)
    guard = train(model)
    (incident,) = guard.incidents
    assert (incident.kind, incident.step, incident.line) == ("forward_overflow", 0, marked_line(function))
    assert guard.promoted == ["1"]


@pytest.mark.parametrize(
    "mask",
    [
        lambda x, hidden: x.masked_fill(hidden, -torch.inf).softmax(-1),
        lambda x, hidden: (x - hidden.to(x.dtype) * 1e9).softmax(-1),
        lambda x, hidden: (x - 20 + hidden.to(x.dtype) * torch.finfo(x.dtype).min).softmax(-1),
        lambda x, hidden: x + (x.detach() * 1e5).tanh(),
        lambda x, hidden: x + x.masked_fill(hidden, torch.inf).amin(-1, keepdim=True),
        lambda x, hidden: x + (x + hidden.to(x.dtype) * 1e9).min(-1, keepdim=True).values,
    ],
)
def test_masks_and_saturation_are_healthy(mask):
    assert train(around(lambda x: mask(x, torch.arange(8) > 5))).incidents == []


def faint(model, batch):
    return 1e-16 * cross_entropy(model, batch)


def test_gradients_that_underflow_get_a_higher_scale_or_fp32():
    model, scaler = classifier(noisy=False), torch.amp.GradScaler(torch.get_default_device().type)
    scaled_step(model, optim.Adam(model.parameters()), scaler, faint, labelled_batches(1)[0])
    assert not model[0].weight.grad.any()
    raised = train(classifier(noisy=False), faint)
    assert [(i.kind, i.action, i.step) for i in raised.incidents] == [("gradient_underflow", "raised_scale", 0)]
    fixed = train(classifier(noisy=False), faint, loss_scale=LossScale(initial=1024, fixed=True))
    assert [(i.kind, i.action) for i in fixed.incidents] == [("gradient_underflow", "promoted")]
    assert fixed.step(faint, labelled_batches(1)[0]).grad_norm > 0


def with_a_side_branch(main, side, **options):
    model = nn.ModuleDict({"main": nn.Linear(8, 3), "side": nn.Linear(8, 3)})
    return train(model, lambda m, b: main * cross_entropy(m.main, b) + side * cross_entropy(m.side, b), **options)


def test_one_faint_branch_moves_to_fp32_alone():
    guard = with_a_side_branch(1e-2, 2e-7, loss_scale=LossScale(initial=1, fixed=True))
    assert ([incident.kind for incident in guard.incidents], guard.promoted) == (["gradient_underflow"], ["side"])


def test_a_gradient_that_is_negligible_beside_the_rest_is_left_to_flush():
    guard = with_a_side_branch(1, 1e-13)
    assert (guard.incidents, guard.promoted) == ([], [])


def penalty(critic, batch):
    images = batch[0].reshape(-1, 1, 2, 4)
    return ops.gradient_penalty(critic, images, -images)


def conv_critic(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 8, 1, bias=False), middle, nn.Conv2d(8, 1, 1, bias=False))


@pytest.mark.parametrize(
    "middle",
    [
        *(nn.ReLU(), nn.LeakyReLU(), nn.ReLU6(), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d((1, 2))),
        *(nn.AdaptiveMaxPool2d(1), nn.ReflectionPad2d(1), nn.ReplicationPad2d(1)),
    ],
    ids=lambda middle: type(middle).__name__,
)
def test_the_zeros_of_a_second_derivative_cost_an_audit_no_extra_pass(middle):
    critic, loss_fn = conv_critic(middle), Counted(penalty)
    guard = train(critic, loss_fn, steps=5, lr=1e-4, loss_scale=LossScale(initial=16, fixed=True))
    assert (guard.incidents, loss_fn.calls) == ([], 5 + 2)  # Those of the comparison with fp32.


def test_underflow_is_still_found_beside_the_zeros_of_a_second_derivative():
    critic = conv_critic(nn.LeakyReLU())
    guard = train(critic, lambda *args: 1e-12 * penalty(*args), steps=2, loss_scale=LossScale(initial=16, fixed=True))
    assert [(incident.kind, incident.action) for incident in guard.incidents] == [("gradient_underflow", "promoted")]


def rounding(x):
    return x.round()  # here


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("function", "line"), [(torch.Tensor.detach, None), (rounding, marked_line(rounding))])
def test_a_layer_that_runs_and_gets_no_gradient_is_reported_once(function, line, precision):
    (incident,) = train(around(function), steps=30, precision=precision).incidents
    assert (incident.kind, incident.module, incident.line, incident.count) == ("no_gradient", "0", line, 1)


def test_a_network_that_dies_in_mid_run_is_reported():
    model = around(torch.relu)
    model[2].requires_grad_(False)
    guard = train(model)
    nn.init.constant_(model[0].bias, -100.0)
    for batch in labelled_batches(5):
        guard.step(cross_entropy, batch)
    assert [(incident.kind, incident.op) for incident in guard.incidents] == [("no_gradient", "relu")]


def test_a_loss_that_is_cut_off_from_the_weights_is_skipped():
    model = classifier()
    guard = Guard(model, optim.Adam(model.parameters()))
    assert not guard.step(lambda model, batch: cross_entropy(model, batch).detach(), labelled_batches(1)[0]).applied
    assert guard.incidents[0].kind == "no_gradient"


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.a, self.b = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("lr", [1e-2, 1e-5])
def test_lora_and_zero_initialised_layers_are_healthy(precision, lr):
    model = nn.Sequential(Lora(), Lora(), nn.Linear(8, 3))
    nn.init.zeros_(model[2].weight)
    assert train(model, steps=30, lr=lr, precision=precision).incidents == []


def test_a_satisfied_hinge_loss_and_an_unused_head_are_healthy_and_cost_no_extra_pass():
    model = nn.ModuleDict({"used": nn.Linear(8, 3), "unused": nn.Linear(8, 3)})
    for loss in (lambda m, b: F.relu(m.used.bias + 0.5).sum(), lambda m, b: cross_entropy(m.used, b)):
        loss_fn = Counted(loss)
        assert train(model, loss_fn, steps=30, lr=0.3, precision="fp32").incidents == []
        assert loss_fn.calls == 30


def test_a_loss_that_is_0_from_the_start_is_reported():
    guard = train(nn.Linear(8, 1), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1] * 0))
    assert [incident.kind for incident in guard.incidents] == ["no_gradient"]


def test_a_head_that_was_replaced_after_the_optimizer_was_made_is_reported():
    model = classifier()
    guard = Guard(model, optim.Adam(model.parameters()))
    model[4] = nn.Linear(16, 3)
    for batch in labelled_batches(12):
        guard.step(cross_entropy, batch)
    assert "after replacing layers" in guard.incidents[0].fix


def test_an_overflow_that_silences_a_layer_in_mid_run_is_found_at_once():
    model = around(lambda x: rms_norm(x / 400))
    guard = train(model)
    model[1].function = lambda x: rms_norm(10 * x)
    for batch in labelled_batches(2):
        guard.step(cross_entropy, batch)
    assert [(incident.kind, incident.action) for incident in guard.incidents] == [("forward_overflow", "promoted")]


@pytest.mark.parametrize("begins", range(40, 44))
def test_an_overflow_that_spoils_only_some_samples_in_mid_run_is_found_within_a_few_steps(begins):
    model = around(lambda x: rms_norm(x / 400))
    guard = train(model, steps=begins, lr=1e-3)
    model[1].function = lambda x: rms_norm(x * torch.where(torch.arange(16) > 0, 10, 1 / 400)[:, None].to(x.dtype))
    for batch in labelled_batches(8):
        guard.step(cross_entropy, batch)
    assert [(incident.kind, incident.action) for incident in guard.incidents] == [("forward_overflow", "promoted")]


def test_steady_norms_ask_for_no_look():
    jumps, weights, looks = GradientJumps(), [torch.zeros(16)] * 50, 0
    for step in range(1000):
        norms = (0.997**step * (0.5 * torch.randn(50)).exp()).tolist()
        jumps.observe(StepStats(1.0, measured=range(50), scaled_norms=norms), weights)
        looks += jumps.wants_a_look
    assert looks <= 10


def test_audits_can_be_turned_off():
    assert train(around(rms_norm), audit_every=None).incidents == []


def alarms(curve):
    """The steps at which a spike or an earlier harm is reported."""
    monitor = DivergenceMonitor()
    steps = []
    for step in range(600):
        loss, norm, lr = curve(step)
        spike = monitor.spike_in(loss, norm)
        if monitor.observe(step, loss, norm, lr, spike=spike) or spike:
            steps.append(step)
    return steps


def noise(spread=0.5):
    return math.exp(spread * torch.randn(()).item())


@pytest.mark.parametrize(
    "curve",
    [
        lambda t: (0.97**t * noise(1.5), 0.98**t * noise(1.5), 0.1),
        lambda t: (0.0 if t > 50 and t % 90 else noise(), 0.0 if t > 50 and t % 90 else noise(), 0.1),
        lambda t: (torch.randn(()).item() * (0.01 + t / 10), (0.05 + t / 50) * noise(), 0.1),
        lambda t: (0.01 + t / 5, 0.05 + t / 50, 0.1),
        lambda t: ((0.02 + 0.9 ** (t % 100)) * noise(0.2), noise(), 0.1 * 0.9 ** (t % 100)),
        lambda t: (2 * 0.99**t * noise(), noise(), 1e-5 * t),
    ],
    ids=["falls to 0", "hinge", "signed", "drifts", "warm restarts", "warm-up"],
)
def test_healthy_curves_raise_no_alarm(curve):
    assert alarms(curve) == []


@pytest.mark.parametrize(
    ("curve", "within"),
    [
        (lambda t: (1.1**t, 1.05**t, 0.1), range(40, 70)),
        (lambda t: (1.03**t, 1.015**t, 0.1), range(150, 400)),
        (lambda t: (1e4 if t == 1 else 1.4, 1e3 if t == 1 else 1.0, 0.1), [1]),
        (lambda t: (-0.2 if t > 200 else 0.9**t - 0.96, 1.0, 10.0 if t == 200 else 0.1), range(201, 210)),
        (lambda t: (10.0 ** min(t, 30), 3.0 ** min(t, 30), 0.1), range(1, 6)),
        (lambda t: (2.3 if t > 200 else 0.1 + 2.2 * 0.9**t, 1.0, 10.0 if t == 200 else 0.1), range(201, 210)),
    ],
    ids=["runaway", "slow runaway", "second step", "signed setback", "explodes at once", "falls back to guessing"],
)
def test_diverging_curves_raise_one_soon(curve, within):
    assert alarms(curve)[0] in within
