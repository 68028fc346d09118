"""Kernels that the dispatcher does not see, memory that nothing has written, and what kernels keep for themselves."""

import ctypes
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import safetrain
from safetrain import Guard, torch_private
from safetrain.diagnosis.ranges import RangeObserver
from tests.diagnosis.test_errors import around, mean_square
from tests.helpers import marked_line

# NumPy stands in for the kernels, and cannot reach a real GPU's memory.
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.cpu_only]


def raw(tensor):
    """A tensor's memory, as a Triton kernel gets it."""
    kind = np.float16 if tensor.dtype == torch.float16 else np.float32
    return np.frombuffer((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), kind)


def guard_for(model, precision="fp16"):
    return Guard(model, optim.SGD(model.parameters(), 1e-3), precision=precision)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        raw(out)[:] = raw(x) ** 2
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class SquareInPlace(Square):
    @staticmethod
    def forward(ctx, x):
        raw(x)[:] **= 2
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x


class SquareIntoZeros(Square):
    @staticmethod
    def forward(ctx, x):
        out = torch.zeros_like(x)
        raw(out)[:] += raw(x) ** 2
        ctx.save_for_backward(x)
        return out


def launched_bare(x):
    out = torch.empty_like(x)
    raw(out)[:] = raw(x) ** 2
    return out


def launched_in_place(x):
    raw(x)[:] **= 2
    return x


KERNELS = [
    (lambda x: Square.apply(x * 1000).float() / 1e6, "Square"),
    (lambda x: SquareIntoZeros.apply(x * 1000).float() / 1e6, "SquareIntoZeros"),
    (lambda x: SquareInPlace.apply(x.detach() * 1000).float() / 1e6 + x, "a custom kernel"),
    (lambda x: launched_bare(x * 1000).float() / 1e6 + x, "a custom kernel"),
    (lambda x: Square.apply(Square.apply(x * 1000) / 1e6).float(), "Square"),
    (lambda x: x / Square.apply(x * 1000).mean().sqrt(), "Square"),  # The loss stays finite.
]


@pytest.mark.parametrize(("function", "op"), KERNELS)
def test_an_overflow_inside_a_kernel_is_blamed_on_it_and_mended(function, op):
    model, batch = around(function), torch.randn(6, 8)
    exact = mean_square(model, batch).item()
    with torch.autocast("cpu", torch.float16):
        assert mean_square(model, batch).item() != pytest.approx(exact, rel=1e-4)
    guard = guard_for(model)
    assert guard.step(mean_square, batch).loss == pytest.approx(exact, rel=1e-2)
    assert [(i.kind, i.op, i.module, i.file) for i in guard.incidents] == [("forward_overflow", op, "1", __file__)]
    assert guard.promoted == ["1"]


def test_a_module_that_runs_no_op_at_all_is_still_blamed():
    model = around(launched_in_place)
    incident = safetrain.explain(model, 1000 * torch.randn(6, 8), precision="fp16")
    assert (incident.kind, incident.module) == ("forward_overflow", "1")


class Steep(torch.autograd.Function):
    """Its backward overflows on the way, in fp16 and at any loss scale."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        out = torch.empty_like(gradient)
        raw(out)[:] = raw(gradient.contiguous()) * 3e4 * 3e4 / 3e4 / 3e4
        return out


class SteepInPlace(Steep):
    @staticmethod
    def backward(ctx, gradient):
        raw(gradient)[:] = raw(gradient) * 3e4 * 3e4 / 3e4 / 3e4
        return gradient


@pytest.mark.parametrize("function", [Steep, SteepInPlace])
def test_an_overflow_inside_a_backward_kernel_is_blamed_on_it_and_mended(function):
    guard = guard_for(around(function.apply))
    assert guard.step(mean_square, torch.randn(6, 8)).applied
    (incident,) = guard.incidents
    assert (incident.kind, incident.phase) == ("gradient_overflow", "backward")
    assert (incident.op, incident.module, guard.promoted) == (function.__name__, "1", ["1"])


@pytest.mark.parametrize("kernel", [Square.apply, launched_bare])
def test_a_kernel_is_not_blamed_for_what_it_was_given(kernel):
    def function(x):
        root = x.sqrt()  # here
        return kernel(kernel(root))

    incident = safetrain.explain(around(function), torch.randn(6, 8))
    assert (incident.op, incident.line) == ("sqrt", marked_line(function))


def test_a_kernel_that_fails_in_fp32_too_gets_no_guess():
    def function(x):
        out = torch.empty_like(x)
        raw(out)[:] = np.log(raw(x))
        return out + x

    guard = guard_for(around(function))
    assert not any(guard.step(mean_square, torch.randn(6, 8)).applied for _ in range(3))
    (incident,) = guard.incidents
    assert (incident.kind, incident.module, incident.fix, incident.count) == ("invalid_operation", "1", None, 3)
    assert "not known" in incident.detail


@pytest.fixture
def dirty_memory():
    """torch.empty then leaves NaN, and not just now and then."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_leftovers_in_new_memory_are_not_blamed_for_another_fault(dirty_memory):
    def function(x):
        padded = x.new_empty(8, 8)
        padded[torch.arange(6)] = x
        scores = torch.baddbmm(x.new_empty(1, 8, 8), padded[None], torch.eye(8)[None], beta=0)
        return scores[0, :6].log()  # here

    incident = safetrain.explain(around(function), torch.randn(6, 8))
    assert (incident.op, incident.line) == ("log", marked_line(function))


class FlashLike(torch.autograd.Function):
    """It keeps a padded statistic for its backward, as attention kernels keep their logsumexp."""

    @staticmethod
    def forward(ctx, x):
        out, statistic = torch.empty_like(x), torch.empty(32)
        raw(out)[:], raw(statistic)[:] = raw(x), math.inf
        ctx.save_for_backward(statistic)
        return out

    @staticmethod
    def backward(ctx, gradient):
        statistic, out = ctx.saved_tensors[0].clone(), torch.empty_like(gradient)
        raw(out)[:] = raw(gradient.contiguous()) + np.exp(-raw(statistic)[0])
        return out


@torch.library.custom_op("safetrain_tests::with_statistic", mutates_args=())
def with_statistic(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clone(), x.new_full((32,), math.inf)


@torch.library.custom_op("safetrain_tests::with_statistic_backward", mutates_args=())
def with_statistic_backward(gradient: torch.Tensor, statistic: torch.Tensor) -> torch.Tensor:
    return gradient.clone()


with_statistic.register_autograd(
    lambda ctx, gradient, _: with_statistic_backward(gradient, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)
PADDING = [FlashLike.apply, lambda x: with_statistic(x)[0]]


@pytest.mark.parametrize("kernel", PADDING)
def test_padding_beside_a_kernels_result_is_not_blamed_for_another_fault(kernel):
    def function(x):
        y = kernel(x)
        return (y - y.detach().amin()).sqrt()  # here

    guard = guard_for(around(function), "fp32")
    guard.step(mean_square, torch.randn(6, 8))
    assert [(incident.op, incident.line) for incident in guard.incidents] == [("sqrt", marked_line(function))]


class LeavingInfinities(torch_private.DispatchMode):
    def on_op(self, op, args, kwargs):
        result = op(*args, **kwargs)
        return result.fill_(math.inf) if torch_private.op_name(op) == "new_empty" else result


def with_leftovers(x):
    padded = x.new_empty(8, 8)
    padded[torch.arange(6)] = x
    return padded[:6]


@pytest.mark.parametrize("function", [*PADDING, with_leftovers])
def test_neither_padding_nor_leftovers_alarm_an_audit(function):
    model, watch = around(function), RangeObserver(gradients=False, outputs=True)
    with safetrain.autocast("fp16", "cpu"), LeavingInfinities(), watch.running():
        model(torch.randn(6, 8))
    assert not watch.saw_infinity()
    guard = guard_for(model)
    assert all(guard.step(mean_square, torch.randn(6, 8)).applied for _ in range(4))
    assert guard.incidents == []


def test_the_padded_logsumexp_of_cudas_attention_is_not_blamed(simulator):
    def forward(q, k, v, *_, **__):
        seed, scores = torch.zeros((), dtype=torch.long), q @ k.mT
        return scores.softmax(-1) @ v, F.pad(scores.logsumexp(-1), (0, 12), value=math.inf), seed, seed.clone()

    simulator.register_kernel("_scaled_dot_product_efficient_attention", forward)
    simulator.register_kernel(
        "_scaled_dot_product_efficient_attention_backward", lambda g, *_, **__: (g + 0, g + 0, g + 0, None)
    )

    def loss_fn(model, batch):
        x = model(batch)
        y = torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0]
        return (y - y.detach().amin()).sqrt().sum()

    guard = guard_for(nn.Linear(8, 8).cuda(), "fp32")
    guard.step(loss_fn, torch.randn(2, 1, 20, 8, device="cuda"))
    assert [incident.op for incident in guard.incidents] == ["sqrt"]


@pytest.mark.parametrize(("function", "op"), KERNELS)
def test_a_kernel_on_the_device_is_mended(function, op, simulator):
    guard = guard_for(around(function, "cuda"))
    assert guard.step(mean_square, torch.randn(6, 8, device="cuda")).applied
    assert [(incident.op, incident.action) for incident in guard.incidents] == [(op, "promoted")]
