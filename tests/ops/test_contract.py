"""What holds for every op."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from safetrain import ops

from .cases import CASES, assert_rounds_to, value_and_gradients

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
# CIoU holds one factor constant in its backward pass, so its gradient is not the derivative of its value.
TRUE_GRADIENTS = [case for case in CASES if case.name != "complete_box_iou_loss"]
ONE_CASE_AN_OP = list({case.name.split("-")[0]: case for case in reversed(CASES)}.values())


def test_every_function_has_a_case():
    functions = {name for name in ops.__all__ if name.islower()} - {"gradient_penalty"}
    assert {case.name.split("-")[0] for case in CASES} == functions


@every_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_agrees_with_torch_in_float64(case, dtype, device):
    inputs = case.draw(dtype, device)
    exact_inputs = [x.detach().double() for x in inputs]
    seed = torch.randn_like(case.plain(*exact_inputs)).bfloat16()
    ours = value_and_gradients(case.ours, *inputs, seed=seed)
    for actual, exact in zip(ours, value_and_gradients(case.plain, *exact_inputs, seed=seed), strict=True):
        assert_rounds_to(actual, exact, dtype, roundings=1 if dtype.itemsize == 2 else 32)


@pytest.mark.parametrize("case", TRUE_GRADIENTS, ids=lambda case: case.name)
def test_first_and_second_derivatives(case):
    inputs = case.draw()
    assert gradcheck(case.ours, inputs, fast_mode=True)
    assert gradgradcheck(case.ours, inputs, fast_mode=True)


def test_ciou_second_derivative_follows_the_plain_formula():
    (case,) = [case for case in CASES if case not in TRUE_GRADIENTS]
    inputs = case.draw()

    def second(f):
        return torch.autograd.grad(value_and_gradients(f, *inputs, create_graph=True)[1].square().sum(), inputs)

    torch.testing.assert_close(second(case.ours), second(case.plain))


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_output_dtype(case, dtype, device):
    inputs = case.draw(dtype, device)
    plain = case.ours(*inputs)
    with torch.autocast(device.type, dtype):
        cast = case.ours(*inputs)
    assert plain.dtype == (torch.float32 if case.returns == "fp32" else dtype)
    assert cast.dtype == (dtype if case.returns == "input" else torch.float32)
    assert torch.equal(cast.to(plain.dtype), plain)


@every_case
@pytest.mark.parametrize("rest", ["ordinary", "zero"])
def test_a_nan_goes_out(case, rest):
    for position in range(len(case.inputs)):
        inputs = [x.detach() * (rest == "ordinary") for x in case.draw(torch.float32)]
        inputs[position].view(-1)[0] = math.nan
        assert case.ours(*inputs).isnan().any()


@every_case
def test_nothing_is_read_from_the_device(case):
    # A meta tensor has no values, so any read raises.
    inputs = case.draw(torch.float16, "meta")
    _, *gradients = value_and_gradients(case.ours, *inputs)
    assert [g.shape for g in gradients] == [x.shape for x in inputs]


@every_case
def test_inputs_are_left_alone(case):
    inputs = case.draw(torch.float32)
    before = [x.detach().clone() for x in inputs]
    value_and_gradients(case.ours, *inputs)
    assert all(map(torch.equal, inputs, before))


@every_case
def test_works_with_torch_func(case):
    first, *rest = [x.detach() for x in case.draw()]
    gradient = torch.func.grad(lambda x: case.ours(x, *rest).square().sum())
    batched = torch.func.vmap(gradient)(torch.stack([first, first / 2]))
    expected = value_and_gradients(lambda x: case.plain(x, *rest).square().sum(), first / 2)[1]
    torch.testing.assert_close(batched[1], expected)


def assert_compiles(cases, backend, **options):
    inputs = [case.draw(torch.float32) for case in cases]
    leaves = [x for group in inputs for x in group]

    def run():
        return [case.ours(*group) for case, group in zip(cases, inputs, strict=True)]

    def results(f):
        outputs = f()
        return outputs, torch.autograd.grad(sum(out.sin().sum() for out in outputs), leaves)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend=backend, **options)
    torch.testing.assert_close(results(compiled), results(run), rtol=1e-4, atol=1e-4)


def test_every_op_is_captured_in_one_graph():
    assert_compiles(ONE_CASE_AN_OP, "eager")


def test_the_custom_backward_is_traced_ahead_of_time():
    assert_compiles([case for case in CASES if case.name == "std"], "aot_eager")


@pytest.mark.long
def test_compiles_with_inductor():
    assert_compiles(ONE_CASE_AN_OP, "inductor")


@pytest.mark.long
@pytest.mark.parametrize("f", [partial(ops.std, dim=-1), ops.instance_norm, partial(ops.normalize, dim=-1)])
def test_inductor_keeps_the_edges(f):
    x, seed = torch.tensor([[[0.0, 0.0, 0.0], [7.0, 7.0, 7.0], [-3e38, 3e38, 1e38]]]), torch.randn(1, 3, 3)

    def weighted(x):
        return f(x).reshape(1, 3, -1) * seed / 4

    compiled = torch.compile(weighted, fullgraph=True)
    torch.testing.assert_close(value_and_gradients(compiled, x), value_and_gradients(weighted, x), rtol=1e-4, atol=1e-5)


@pytest.mark.long
@every_case
def test_compiles_with_dynamic_shapes(case):
    assert_compiles([case], "aot_eager", dynamic=True)
