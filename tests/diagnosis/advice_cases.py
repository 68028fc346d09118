"""For each sentence of advice, a program that earns it, and the same program with the advice `followed`."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.attention import SDPBackend, sdpa_kernel

from safetrain import Guard, LossScale, TrainingHalted, ops, torch_private
from safetrain.incidents import advice
from safetrain.optim import GuardedAdam
from tests.diagnosis import rounding_programs
from tests.guard import test_faulty_kernels as kernels
from tests.ways_in import faults


@dataclass
class Case:
    sentence: str
    run: Callable
    """Takes `followed` and a device, and returns the incidents of a short training."""


CASES = {}


def earns(sentence):
    def register(run):
        CASES[run.__name__] = Case(sentence, run)
        return run

    return register


def train(model, loss_fn, device, batch=None, *, steps=2, optimizer=None, **options):
    model.to(device)
    guard = Guard(model, optimizer or optim.SGD(model.parameters(), 1e-6), **{"precision": "fp32", **options})
    batch = (torch.randn(6, 8) if batch is None else batch).to(device)
    with contextlib.suppress(TrainingHalted):
        applied = [guard.step(loss_fn, batch).applied for _ in range(steps)]
        assert guard.incidents or all(applied)
    return guard.incidents


def after_a_layer(sentence, precision="fp32", **options):
    """Register `function(x, followed)`, whose input is a linear layer's output and whose mean is the loss."""

    def register(function):
        def run(followed, device):
            def loss_fn(model, batch):
                return function(model(batch), followed).float().mean()

            return train(nn.Linear(8, 8), loss_fn, device, precision=precision, **options)

        CASES[function.__name__] = Case(sentence, run)
        return function

    return register


def mean_square(model, batch):
    return model(batch).float().square().mean()


def zero_row(x):
    return x * (torch.arange(len(x), device=x.device) > 0)[:, None]


def last_columns(x):
    return torch.arange(8, device=x.device).expand(x.shape) > 5


def first_row(x):
    return (torch.arange(len(x), device=x.device) == 0)[:, None].expand(x.shape)


def in_fp32(x):
    return torch.autocast(x.device.type, enabled=False)


@earns(advice.REPAIR_SAMPLES)
def nan_in_a_sample(followed, device):
    batch = torch.randn(6, 8).index_fill(0, torch.tensor(2), torch.nan)
    return train(nn.Linear(8, 8), mean_square, device, batch[batch.isfinite().all(1)] if followed else batch)


@earns(advice.REPAIR_OUTSIDER)
def nan_in_class_weights(followed, device):
    weights = 1 / torch.tensor([0.0, *range(1, 8)], device=device).clamp(min=followed)
    return train(nn.Linear(8, 8), lambda model, batch: (model(batch) * weights).mean(), device)


@earns(advice.NORMALISE_ENTRY)
def raw_readings(followed, device):
    return train(nn.Linear(8, 8), mean_square, device, torch.rand(6, 8) * (1 if followed else 1e5), precision="fp16")


@earns(advice.NORMALISE_ENTRY)
def raw_readings_whose_squares_overflow(followed, device):
    def loss_fn(model, batch):
        return (model(batch) * model(batch)).float().mean()

    return train(nn.Linear(8, 8), loss_fn, device, torch.rand(6, 8) * (1 if followed else 3e4), precision="fp16")


def with_a_weight(value, followed, device, precision):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].bias.data[3] = value
    if followed:
        model[0].reset_parameters()
    return train(model, mean_square, device, precision=precision)


@earns(advice.INITIALISE_WEIGHT)
def nan_left_in_memory(followed, device):
    return with_a_weight(math.nan, followed, device, "fp32")


@earns(advice.INITIALISE_WEIGHT)
def huge_number_left_in_memory(followed, device):
    return with_a_weight(3.3e12, followed, device, "fp16")


@earns(advice.LOWER_THE_RATE)
def weights_that_grew(followed, device):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    optimizer = optim.SGD(model.parameters(), 0.01 if followed else 1e5)
    return train(model, mean_square, device, optimizer=optimizer, steps=4, audit_every=None)


@earns(advice.ALLOCATE_ZEROS)
def partly_written_memory(followed, device):
    def loss_fn(model, batch):
        out = (torch.zeros if followed else torch.empty)(6, 8, device=device)
        out[:4] = model(batch[:4])
        return out.square().mean()

    # In this mode torch.empty leaves NaN, and not just now and then.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return train(nn.Linear(8, 8), loss_fn, device)
    finally:
        torch.use_deterministic_algorithms(False)


@after_a_layer(advice.COMPUTE_IN_FP32, "fp16")
def large_intermediate(x, followed):
    with in_fp32(x) if followed else contextlib.nullcontext():
        big = 400 * (x.float() if followed else x)
        return F.layer_norm(big @ big.T, (6,)).abs()


@after_a_layer(advice.BOUND_THE_EXPONENT)
def handwritten_softmax(x, followed):
    scores = 200 * x
    weights = (scores - scores.amax(1, keepdim=True) if followed else scores).exp()
    return (weights / weights.sum(1, keepdim=True)).square()


@earns(advice.KEEP_BUFFER_IN_FP32)
def half_running_variance(followed, device):
    model = nn.Sequential(nn.BatchNorm1d(8, affine=False).half(), nn.Linear(8, 8))
    if followed:
        model[0].float()
    return train(model, mean_square, device, (torch.randn(6, 8) * 5000).half(), precision="fp16")


@earns(advice.REMOVE_AUTOCAST)
def autocast_left_in_the_loss(followed, device):
    def loss_fn(model, batch):
        with contextlib.nullcontext() if followed else torch.autocast(device.type, torch.float16):
            return (model(batch) * 1e5).float().abs().mean() / 1e5

    return train(nn.Linear(8, 8), loss_fn, device, precision="bf16")


def attention(scores):
    return scores.softmax(-1).square()


@after_a_layer(advice.FILL_THE_MASK, "fp16")
def lowest_number_plus_a_score(x, followed):
    scores, hidden, lowest = x - 30, first_row(x), torch.finfo(x.dtype).min
    return attention(scores.masked_fill(hidden, lowest) if followed else scores + hidden.to(x.dtype) * lowest)


@after_a_layer(advice.FILL_THE_MASK, "fp16")
def mask_constant_as_a_factor(x, followed):
    hidden = first_row(x)
    return attention(x.masked_fill(hidden, torch.finfo(x.dtype).min) if followed else x - hidden.to(x.dtype) * 1e9)


@after_a_layer(advice.FILL_THE_MASK, "fp16")
def mask_made_in_fp32(x, followed):
    mask = first_row(x) * torch.finfo(torch.float32).min
    return attention(x.masked_fill(first_row(x), torch.finfo(x.dtype).min) if followed else x + mask.to(x.dtype))


@after_a_layer(advice.FILL_THE_MASK, "fp16")
def mask_constant_that_raises(x, followed):
    return attention(x.masked_fill(last_columns(x), torch.finfo(x.dtype).min if followed else -1e9))


@after_a_layer(advice.MASK_BEFORE_EXP)
def exp_then_times_the_mask(x, followed):
    decay, hidden = x + 100 * last_columns(x), last_columns(x)
    return decay.masked_fill(hidden, -torch.inf).exp() if followed else decay.exp() * ~hidden


@after_a_layer(advice.MASK_BEFORE_EXP, "bf16")
def exp_then_tril(x, followed):
    hidden = torch.ones_like(x, dtype=torch.bool).triu(1)
    decay = x + 100 * hidden
    return decay.masked_fill(hidden, -torch.inf).exp() if followed else decay.exp().tril()


@after_a_layer(advice.MASK_THE_INPUT)
def branch_that_where_does_not_take(x, followed):
    used = x > 0.01
    return torch.where(used, (torch.where(used, x, 1.0) if followed else x).pow(0.4), x)


@after_a_layer(advice.UNMASK_ONE)
def fully_masked_row(x, followed):
    hidden = first_row(x)
    return (
        ops.masked_softmax(x, ~hidden).square()
        if followed
        else attention(x + x.new_zeros(()).masked_fill(hidden, -torch.inf))
    )


@after_a_layer(advice.SELECT_THE_INFINITY)
def zero_times_infinity(x, followed):
    hidden = last_columns(x)
    return attention(torch.where(hidden, -torch.inf, x) if followed else x + hidden.float() * -torch.inf)


@after_a_layer(advice.SMALLER_CONSTANT)
def constant_beyond_fp32(x, followed):
    return (x.double() if followed else x) * 1e-20 * 1e39 * 1e-19


@after_a_layer(advice.SMALLER_CONSTANT, "fp16")
def constant_that_fp32_would_not_cure(x, followed):
    return x * 1e-3 * (1e2 if followed else 1e39)


@after_a_layer(advice.FINITE_CONSTANT)
def infinite_constant(x, followed):
    return x.masked_fill(last_columns(x), -1e4 if followed else -torch.inf)


@after_a_layer(advice.LARGER_EPS, "fp16")
def eps_added_in_fp16(x, followed):
    x = zero_row(x)
    return x / (x.abs().amax(1, keepdim=True) + (1e-3 if followed else 1e-8))


@after_a_layer(advice.LARGER_EPS, "fp16")
def eps_as_a_floor_in_fp16(x, followed):
    return x.relu().clamp(min=1e-3 if followed else 1e-12).log()


@after_a_layer(advice.LARGER_EPS, "fp16")
def eps_under_a_root_in_fp16(x, followed):
    x = zero_row(x)
    return ((x * x).mean(1) + (1e-3 if followed else 1e-12)).sqrt()


@after_a_layer(advice.WIDER_MARGIN, "bf16")
def margin_below_one(x, followed):
    p = (x + 20).sigmoid()
    return (1 - p.clamp(max=1 - (torch.finfo(p.dtype).eps if followed else 1e-6))).log()


@after_a_layer(advice.WIDER_MARGIN, "fp16")
def margin_of_an_angle(x, followed):
    bound = 1 - (torch.finfo(x.dtype).eps if followed else 1e-7)
    return (3 * x).clamp(-bound, bound).atanh()


@after_a_layer(advice.FROM_LOGITS, "bf16")
def log_of_a_saturated_sigmoid(x, followed):
    return F.logsigmoid(-(x + 9)) if followed else (1 - (x + 9).sigmoid()).log()


@after_a_layer(advice.FROM_LOGITS)
def log_of_a_softmax(x, followed):
    return (200 * x).log_softmax(1) if followed else (200 * x).softmax(1).log()


@after_a_layer(advice.SUBTRACT_FIRST, "bf16")
def distance_from_expanded_squares(x, followed):
    a = 10 + (x.float() if followed else x) / 100
    if followed:
        return ops.norm(a[:, None] - a, dim=-1)
    squares = a.square().sum(1)
    return (squares[:, None] + squares - 2 * a @ a.T).sqrt()


@after_a_layer(advice.SUBTRACT_FIRST)
def variance_from_two_means(x, followed):
    a = 1000 + x / 100
    return ops.std(a, 1) if followed else ((a * a).mean(1) - a.mean(1) ** 2).sqrt()


@after_a_layer(advice.SAFE_STD)
def root_of_a_variance(x, followed):
    spread = None if followed else zero_row(x).var(1)
    return ops.std(zero_row(x), 1) if followed else spread.sqrt() + 1e-5


@after_a_layer(advice.SAFE_SQRT)
def distance_of_zero(x, followed):
    return (ops.sqrt if followed else torch.sqrt)(zero_row(x).square().sum(1))


@after_a_layer(advice.SAFE_LOG)
def log_of_silence(x, followed):
    return (ops.log if followed else torch.log)(zero_row(x).square())


@after_a_layer(advice.SAFE_DIVIDE)
def zero_over_zero(x, followed):
    return (ops.divide if followed else torch.div)(zero_row(x), zero_row(x).abs().sum(1, keepdim=True))


@after_a_layer(advice.SAFE_ACOS)
def angle_of_zero(x, followed):
    return (ops.acos if followed else torch.acos)(1 - zero_row(x).tanh().abs())


@after_a_layer(advice.KEEP_POSITIVE)
def log_of_a_negative_variance_head(x, followed):
    return (F.softplus(x) if followed else x).log()


@after_a_layer(advice.KEEP_POSITIVE, "fp16")
def fractional_power_of_zero(x, followed):
    x = zero_row(x).abs()
    return (x.clamp(min=0.01) if followed else x).pow(0.3)


@after_a_layer(advice.KEEP_INSIDE_ONE)
def arcsine_out_of_range(x, followed):
    eps = torch.finfo(x.dtype).eps
    return ((3 * x).clamp(-1 + eps, 1 - eps) if followed else 3 * x).asin()


@after_a_layer(advice.FLOOR_THE_INPUT, "fp16")
def tiny_denominator(x, followed):
    size = x.abs() * 1e-6 + 1e-7
    return (x * 1e-2) / (size.clamp(min=0.01) if followed else size) * 1e-3


@after_a_layer(advice.FLOOR_THE_INPUT, "fp16")
def normalising_a_zero_vector(x, followed):
    return F.normalize(zero_row(x), eps=0.01 if followed else 1e-12)


@after_a_layer(advice.FLOOR_THE_INPUT)
def log_of_almost_nothing(x, followed):
    p = (x - x.detach()) + 1e-30
    return (p.clamp(min=1e-6) if followed else p).log()


@after_a_layer(advice.LARGER_NORM_EPS, "fp16")
def layer_norm_of_a_constant(x, followed):
    return (
        F.layer_norm(x - first_row(x) * x.detach(), (8,), eps=1e-3 if followed else 1e-12)
        * torch.arange(8, device=x.device)
        * 100
    )


@after_a_layer(advice.AWAY_FROM_THE_ORIGIN, "fp16")
def phase_of_near_silence(x, followed):
    real, imaginary = x * 1e-3, x.flip(1) * 1e-3
    if followed:
        real = torch.where(torch.maximum(real.abs(), imaginary.abs()) < 0.01, 0.01, real)
    return torch.atan2(imaginary, real)


@after_a_layer(advice.SAFE_STATISTIC, "fp16")
def spread_of_nearly_flat_values(x, followed):
    return 100 * (ops.std if followed else torch.std)(x * 1e-6, 1)


@after_a_layer(advice.FILL_THE_MASK, "fp16")
def temperature_after_the_mask(x, followed):
    hidden, lowest = first_row(x), torch.finfo(x.dtype).min
    return attention((x / 0.07).masked_fill(hidden, lowest) if followed else x.masked_fill(hidden, lowest) / 0.07)


@after_a_layer(advice.SCALE_THE_JITTER)
def gaussian_with_a_singular_covariance(x, followed):
    a = x[:2].T @ x[:2]
    jitter = 1e-3 * a.diagonal().mean() + 1e-6 if followed else 0
    covariance = (a + a.T) / 2 + jitter * torch.eye(8, device=x.device)
    return torch.distributions.MultivariateNormal(x[0], covariance, validate_args=True).log_prob(x[1])


@after_a_layer(advice.SAFE_MEAN)
def mean_of_nothing(x, followed):
    return x + (ops.masked_mean(x, x > 100) if followed else x[x > 100].mean())


@after_a_layer(advice.SAFE_STATISTIC)
def spread_of_one_sample(x, followed):
    return x + (ops.std if followed else torch.std)(x[:1], 0)


@after_a_layer(advice.SAFE_CROSS_ENTROPY)
def every_target_ignored(x, followed):
    return x + (ops if followed else F).cross_entropy(x, torch.full((6,), -100, device=x.device))


@after_a_layer(advice.SHORTER_TARGETS)
def target_longer_than_its_input(x, followed):
    targets = torch.tensor([[1, 2, 3, 4], [1, 2, 0, 0]])
    scores = x.view(3, 2, 8).log_softmax(2).cpu()  # The simulated device has no CTC kernel.
    return F.ctc_loss(scores, targets, (3, 3), (4, 2), zero_infinity=followed).to(x.device)


def distinct_diagonal(matrix, followed):
    size = matrix.detach().abs().amax()
    return matrix + followed * 1e-3 * size * torch.arange(1, len(matrix) + 1, device=matrix.device).diag()


@after_a_layer(advice.PART_THE_VALUES)
def repeated_singular_values(x, followed):
    u, _, vh = torch.linalg.svd(distinct_diagonal(x[:4, :4] * first_row(x[:4, :4]) * first_row(x[:4, :4]).T, followed))
    return (u @ vh) * x[:4, :4]


@after_a_layer(advice.PART_THE_VALUES)
def repeated_eigenvalues(x, followed):
    matrix = torch.eye(6, device=x.device) + (x @ x.T - (x @ x.T).detach())
    return torch.linalg.eigh(distinct_diagonal(matrix, followed)).eigenvectors[0].square() * x[:, 0]


@after_a_layer(advice.SCALE_THE_JITTER)
def covariance_of_too_few_rows(x, followed):
    a = (300 * x[:2]).T @ (300 * x[:2])
    jitter = 1e-3 * a.diagonal().mean() + 1e-6 if followed else 1e-6
    return torch.linalg.cholesky(a + jitter * torch.eye(8, device=x.device))


@after_a_layer(advice.IGNORE_THE_SIGN)
def negative_determinant(x, followed):
    flipped = torch.eye(2, device=x.device).flip(0) + x[:2, :2] / 100
    return torch.linalg.slogdet(flipped).logabsdet if followed else flipped.logdet()


@after_a_layer(advice.CUSTOM_BACKWARD, "bf16")
def product_in_a_custom_backward(x, followed):
    def decorated(decorator):
        return decorator(device_type=x.device.type) if followed else lambda function: function

    class Mix(torch.autograd.Function):
        @staticmethod
        @decorated(torch.amp.custom_fwd)
        def forward(ctx, x):
            ctx.matrix = torch.eye(8, device=x.device)
            return x @ ctx.matrix

        @staticmethod
        @decorated(torch.amp.custom_bwd)
        def backward(ctx, gradient):
            return gradient @ ctx.matrix

    return Mix.apply(x)


@after_a_layer(advice.PSEUDO_INVERSE)
def inverse_of_a_singular_matrix(x, followed):
    return (torch.linalg.pinv if followed else torch.linalg.inv)(zero_row(x)[:, :6])


@after_a_layer(advice.SMALLER_LOSS, "fp16")
def loss_in_huge_units(x, followed):
    return x.float() * (1 if followed else 1e9)


@after_a_layer(advice.SMALLER_LOSS)
def gradient_too_large_to_square(x, followed):
    return x * (1 if followed else 1e25)


@earns(advice.LOWER_FIXED_SCALE)
def fixed_scale_too_high(followed, device):
    scale = LossScale(initial=2.0**10 if followed else 2.0**24, fixed=True)
    return train(nn.Linear(8, 8), mean_square, device, precision="fp16", loss_scale=scale)


@after_a_layer(advice.MATCH_DTYPES, "bf16")
def index_add_of_two_dtypes(x, followed):
    weighted = x * x.softmax(1)
    return x.index_add(0, torch.arange(6, device=x.device), weighted.to(x.dtype) if followed else weighted)


@after_a_layer(advice.MATCH_DTYPES, "fp16")
def lerp_of_two_dtypes(x, followed):
    return torch.lerp(x, x.exp().to(x.dtype) if followed else x.exp(), 0.5)


@after_a_layer(advice.RUN_IN_FP32, "bf16")
def op_without_a_half_kernel(x, followed):
    with in_fp32(x):
        return torch.fft.rfft(x.float() if followed else x).abs()


@after_a_layer(advice.LOGITS_FOR_BCE, "fp16")
def binary_cross_entropy_under_autocast(x, followed):
    target = last_columns(x).to(x.dtype)
    return F.binary_cross_entropy_with_logits(x, target) if followed else F.binary_cross_entropy(x.sigmoid(), target)


@earns(advice.MAKE_REPLAYABLE)
def counter_outside_the_model(followed, device):
    model, calls = nn.Linear(8, 8), itertools.count()
    model.register_buffer("calls", torch.zeros(()))

    def loss_fn(model, batch):
        seen = model.calls.add_(1) - 1 if followed else next(calls)
        return mean_square(model, batch) / seen

    # The advice does not remove the fault. It lets the replay find it.
    incidents = train(model, loss_fn, device, steps=1)
    return [] if followed and [incident.op for incident in incidents] == ["div"] else incidents


@earns(advice.DETECT_ANOMALY)
def failure_of_the_tracer(followed, device):
    def loss_fn(model, batch):
        return zero_row(model(batch)).square().sum(1).sqrt().mean()

    if not followed:
        with mock.patch("safetrain.diagnosis.propagation._inherited", side_effect=ZeroDivisionError):
            return train(nn.Linear(8, 8), loss_fn, device)
    with pytest.raises(RuntimeError, match="returned nan"), torch.autograd.set_detect_anomaly(True):
        loss_fn(nn.Linear(8, 8).to(device), torch.randn(6, 8, device=device)).backward()
    return []


class Projection(nn.Module):
    """Its output is beyond fp16, and `permanent` is the advice for keeping it in fp32."""

    def __init__(self, permanent):
        super().__init__()
        self.layer, self.permanent = nn.Linear(8, 8), permanent
        self.layer.weight.data *= 1000

    def forward(self, x):
        with in_fp32(x) if self.permanent else contextlib.nullcontext():
            return self.layer(x.float() if self.permanent else x)


def promoted(followed, device, *, half, precision):
    model = nn.Sequential(nn.Linear(8, 8), Projection(followed), nn.LayerNorm(8), nn.Linear(8, 8))
    model[0].weight.data *= 500
    model.to(torch.float16 if half else torch.float32)
    if followed:
        model[1].float()
    batch = torch.randn(6, 8, dtype=model[0].weight.dtype)
    incidents = train(model, mean_square, device, batch, precision=precision)
    return [incident for incident in incidents if incident.action != "master_weights"]


@earns(advice.PERMANENT_PART)
def promoted_layer(followed, device):
    return promoted(followed, device, half=False, precision="fp16")


@earns(advice.PERMANENT_PART)
def promoted_layer_with_half_weights(followed, device):
    return promoted(followed, device, half=True, precision="fp16")


@earns(advice.PERMANENT_PART_OF_HALF_MODEL)
def promoted_layer_of_a_half_model_without_autocast(followed, device):
    return promoted(followed, device, half=True, precision="fp16" if followed else "fp32")


@earns(advice.PERMANENT_EVERYTHING)
def promoted_step_of_a_half_model(followed, device):
    def loss_fn(model, batch):
        with contextlib.nullcontext() if followed else torch.autocast(device.type, torch.float16):
            hidden = 400 * model(batch)
            return F.layer_norm(hidden @ hidden.T, (6,)).abs().float().mean()

    dtype = torch.float32 if followed else torch.float16
    precision = "fp32" if followed else "fp16"
    return train(nn.Linear(8, 8).to(dtype), loss_fn, device, torch.randn(6, 8).to(dtype), precision=precision)


def audited(model, device, loss_fn=mean_square, optimizer=None, **options):
    optimizer = optimizer or optim.SGD(model.parameters(), 1e-2)
    return train(model, loss_fn, device, optimizer=optimizer, steps=12, **options)


def two_layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


@earns(advice.FIND_THE_DEAD_END)
def clamped_loss(followed, device):
    return audited(two_layers(), device, lambda *args: mean_square(*args).clamp(max=math.inf if followed else 1e-3))


@earns(advice.CONNECT_THE_LAYER)
def detached_layer(followed, device):
    model = two_layers()
    model[0].requires_grad_(not followed)
    return audited(model, device, lambda model, batch: mean_square(model[1], model[0](batch).detach()))


@earns(advice.FREEZE_THE_UNUSED)
def unused_parameter(followed, device):
    model = two_layers()
    model.spare = nn.Parameter(torch.ones(8), requires_grad=not followed)
    return audited(model, device)


@earns(advice.OPTIMIZE_OR_FREEZE)
def layer_in_no_optimizer(followed, device):
    model = two_layers()
    return audited(model, device, optimizer=optim.SGD((model if followed else model[1]).parameters(), 1e-2))


@earns(advice.CREATE_THE_OPTIMIZER_LAST)
def replaced_head(followed, device):
    model = two_layers().to(device)
    early = optim.SGD(model.parameters(), 1e-2)
    model[1] = nn.Linear(8, 3)
    return audited(model, device, optimizer=None if followed else early)


@earns(advice.CONNECT_THE_LOSS)
def loss_made_anew(followed, device):
    def loss_fn(model, batch):
        loss = mean_square(model, batch)
        return loss if followed else torch.tensor(loss.item(), device=device)

    return audited(two_layers(), device, loss_fn)


@earns(advice.LOSS_NEAR_ONE)
def loss_in_tiny_units(followed, device):
    return audited(
        two_layers(), device, lambda *args: mean_square(*args) * (1 if followed else 1e-15), precision="fp16"
    )


@earns(advice.KEEP_MODEL_IN_FP32)
def weights_stored_in_bf16(followed, device):
    model = two_layers().to(torch.float32 if followed else torch.bfloat16)
    return audited(model, device, optimizer=optim.AdamW(model.parameters(), 1e-5), precision="bf16")


@earns(advice.LEAVE_THE_BATCH)
def batch_scaled_in_place(followed, device):
    def loss_fn(model, batch):
        return mean_square(model, batch / 255 if followed else batch.div_(255) if batch.amax() > 1e3 else batch / 255)

    model = nn.Linear(8, 8).to(device)
    guard = Guard(model, optim.SGD(model.parameters(), 1e-6), precision="fp16")
    for size in [1] * 6 + [3e6]:  # The last needs a lower loss scale, and so a second pass.
        guard.step(loss_fn, size * torch.rand(6, 8, device=device))
    return [incident for incident in guard.incidents if incident.action == "skipped"]


@earns(advice.LOWER_THE_RATE_OR_CLIP)
def running_away(followed, device):
    model = nn.Linear(8, 8)
    return audited(model, device, optimizer=optim.SGD(model.parameters(), 0.1 if followed else 5))


@earns(advice.INITIALISE_WEIGHT)
def huge_number_that_fails_no_step(followed, device):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    model[0].bias.data[3] = 3.3e12
    if followed:
        model[0].reset_parameters()
    return audited(model, device, precision="bf16")


def rounding_case(sentence, program):
    def run(followed, device):
        with device:
            model = program(torch.bfloat16, fixed=followed)
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            guard = Guard(model, optim.Adam(weights, 1e-2), precision="bf16")
            for _ in range(program.steps):
                guard.step(lambda model, batch: model(batch), model.batch())
        return guard.incidents

    CASES[program.__name__] = Case(sentence, run)


rounding_case(advice.KEEP_THE_NUMBERS, rounding_programs.Years)
rounding_case(advice.LEAVE_AUTOCAST, rounding_programs.VarianceFromMoments)
rounding_case(advice.WIDEN_THE_INPUTS, rounding_programs.Survival)
rounding_case(advice.SUBTRACT_THE_OFFSET, rounding_programs.OffsetBeforeANorm)
rounding_case(advice.LEAVE_AUTOCAST, rounding_programs.LearnedPhases)
rounding_case(advice.DROP_THE_CAST, rounding_programs.Alibi)
rounding_case(advice.WIDEN_THE_AVERAGE, rounding_programs.Centre)
rounding_case(advice.DROP_THE_CAST, rounding_programs.Forecast)
rounding_case(advice.CHANGE_A_COPY, rounding_programs.MergedAdapter)
rounding_case(advice.WIDEN_THE_STORED, rounding_programs.StoredRates)
rounding_case(advice.WIDEN_THE_LOADED, rounding_programs.LoadedInHalf)


@after_a_layer(advice.WIDEN_THE_INPUTS, "bf16")
def offset_before_a_softmax(x, followed):
    return attention((x.float() if followed else x) + 300.5)


@earns(advice.CHECK_THE_HOOK)
def hook_that_divides_by_zero(followed, device):
    def normalise(gradients):
        for gradient in gradients.values():
            gradient /= gradient.abs() + (1e-6 if followed else 0)

    return train(nn.Linear(8, 8), lambda model, batch: model(batch)[:, 0].mean(), device, before_update=normalise)


@earns(advice.CHANGE_IT_AFTERWARDS)
def weights_decayed_in_forward(followed, device):
    model = nn.Linear(8, 8).to(device)
    guard = Guard(model, optim.SGD(model.parameters(), 1e-6), precision="fp32")

    @torch.no_grad()
    def decay():
        model.weight.mul_(0.99)

    def loss_fn(model, batch):
        if not followed:
            decay()
        return mean_square(model, batch)

    if guard.step(loss_fn, torch.full((6, 8), math.nan, device=device)).applied and followed:
        decay()
    return [incident for incident in guard.incidents if incident.kind != "bad_input"]


@earns(advice.OTHER_ATTENTION_BACKEND)
def faulty_attention_backend(followed, device):
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(others) if followed else contextlib.nullcontext():
        return train(faults.Attention(), mean_square, device)


@earns(advice.CLEAR_THE_CAST_CACHE)
def weights_that_change_inside_autocast(followed, device):
    def loss_fn(model, batch):
        with torch_private.kernels_disabled():  # The CPU path has no cache.
            reference = model(batch).detach()
            with torch.no_grad():
                model.weight.mul_(0.5)
            if followed:
                torch.clear_autocast_cache()
            return (model(batch) - reference + 1).float().square().mean()

    return train(nn.Linear(8, 8), loss_fn, device, precision="bf16")


@earns(advice.DO_NOT_COMPILE)
def faulty_compiler(followed, device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    model = model if followed else torch.compile(model, backend=kernels.fails_on_large_inputs)
    return train(model, mean_square, device, 20 * torch.randn(6, 8))


@earns(advice.LEAVE_OUT_OF_FLOAT8)
def outlier_in_float8(followed, _device):
    model = kernels.in_float8(keep_out=["0"] if followed else [])
    return train(model, mean_square, torch.device("cpu"), kernels.with_an_outlier())


@after_a_layer(advice.USE_THE_INCOMING_GRADIENT)
def backward_that_ignores_its_gradient(x, followed):
    class Followed(faults.FusedLoss):
        @staticmethod
        def backward(ctx, incoming):
            return ctx.saved_tensors[0] * incoming

    return (Followed if followed else faults.FusedLoss).apply(x)


@earns(advice.CHECK_THE_OPTIMIZER)
def step_that_is_held_back(followed, device):
    class Gated(optim.SGD):
        def step(self):
            if followed:
                super().step()

    model = two_layers()
    return audited(model, device, optimizer=Gated(model.parameters(), 1e-2))


@earns(advice.CHECK_THE_UPDATE)
def adam_without_an_eps(followed, device):
    model = nn.Linear(8, 8)
    optimizer = optim.Adam(model.parameters(), eps=1e-8 if followed else 0)
    return audited(model, device, lambda model, batch: model(batch)[:, 0].square().mean(), optimizer)


def with_a_damaged_state(optimizer_class, followed, device):
    model = nn.Linear(8, 8).to(device)
    optimizer = optimizer_class(model.parameters())
    train(model, mean_square, device, optimizer=optimizer)
    if not followed:
        optimizer.state[model.weight]["exp_avg_sq"].neg_()
    return train(model, mean_square, device, optimizer=optimizer)


@earns(advice.FIND_THE_WRITER)
def damaged_state_of_a_guarded_optimizer(followed, device):
    return with_a_damaged_state(GuardedAdam, followed, device)


@earns(advice.FIND_THE_WRITER_SOONER)
def damaged_state_of_adam(followed, device):
    return with_a_damaged_state(optim.Adam, followed, device)


@earns(advice.RELOAD_EVERYTHING)
def error_in_the_middle_of_an_update(followed, device):
    def fail(*_):
        raise OSError

    model = nn.Linear(8, 8).to(device)
    optimizer = optim.Adam(model.parameters())
    guard = Guard(model, optimizer, precision="fp32")
    batch = torch.randn(6, 8, device=device)
    checkpoint = {part: copy.deepcopy(part.state_dict()) for part in (model, optimizer, guard)}
    with optimizer.register_step_post_hook(fail), pytest.raises((OSError, TrainingHalted)):
        guard.step(mean_square, batch)
    if followed:
        for part, state in checkpoint.items():
            part.load_state_dict(state)
        assert guard.step(mean_square, batch).applied
    return guard.incidents


def with_one_odd_step(odd_step, odd_loss, device):
    """A regression in which `odd_loss(prediction, target)` stands in for the loss at one step."""
    model = nn.Linear(8, 8).to(device)
    guard = Guard(model, optim.Adam(model.parameters(), 1e-3), precision="fp32")
    for step in range(odd_step + 4):
        loss = odd_loss if step == odd_step else F.mse_loss
        guard.step(lambda model, x, loss=loss: loss(model(x), x), torch.randn(32, 8, device=device))
    return guard.incidents


@earns(advice.CHECK_THE_BATCH)
def targets_in_other_units(followed, device):
    return with_one_odd_step(30, lambda guess, target: F.mse_loss(guess, target * (1 if followed else 1e4)), device)


@earns(advice.CHECK_THE_FIRST_BATCH)
def first_targets_in_other_units(followed, device):
    return with_one_odd_step(0, lambda guess, target: F.mse_loss(guess, target * (1 if followed else 1e4)), device)


@earns(advice.FIND_THE_STEEP_OP)
def root_of_almost_nothing(followed, device):
    def loss(guess, target):
        gap = guess - guess.detach() + 1e-14
        return F.mse_loss(guess, target) + (gap + 0.1 if followed else gap).sqrt().mean()

    return with_one_odd_step(30, loss, device)
