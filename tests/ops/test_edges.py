"""Singular points and the ends of each dtype's range. Each test first shows what plain PyTorch does there."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from safetrain import ops

from .cases import all_finite, plain_ciou, plain_dice, plain_focal, plain_giou, plain_iou, value_and_gradients

ZEROS, ONES = torch.zeros(2, 3), torch.ones(2, 3)
NOTHING = torch.zeros(2, 3, dtype=torch.bool)
IGNORED = torch.full((2,), -100)
POINT, BOX = tensor([[1.0, 1.0, 1.0, 1.0]]), tensor([[0.0, 0.0, 2.0, 1.0]])


def both(name, plain, *arguments, **options):
    return [lambda x, f=f: f(x, *arguments, **options) for f in (getattr(ops, name), plain)]


# Ours, plain PyTorch, the input, and our value. Our first derivative is 0 at each.
SINGULAR = {
    "std of a flat row": (ops.std, lambda x: x.var().sqrt(), ONES * 0.1, 0),
    "std of one element": (*both("std", torch.std), torch.ones(1), 0),
    "var of one element": (*both("var", torch.var), torch.ones(1), 0),
    "std of nothing": (*both("std", torch.std, 0), torch.ones(0, 2), 0),
    "mean_std of nothing": (lambda x: sum(ops.mean_std(x)), torch.mean, torch.ones(0), 0),
    "instance_norm without eps": (
        partial(ops.instance_norm, eps=0),
        lambda x: (x - x.mean()) / x.std(),
        ONES[None],
        0,
    ),
    "rms_norm without eps": (*both("rms_norm", F.rms_norm, [3], eps=0), ZEROS, 0),
    "norm of zero": (ops.norm, lambda x: x.square().sum().sqrt(), ZEROS, 0),
    "3-norm of zero": (partial(ops.norm, p=3), lambda x: x.abs().pow(3).sum().pow(1 / 3), ZEROS, 0),
    "normalize without eps": (*both("normalize", F.normalize, eps=0), ZEROS, 0),
    "distance to itself": (
        lambda x: ops.pairwise_distance(x, ONES, eps=0),
        lambda x: (x - ONES).square().sum(1).sqrt(),
        ONES,
        0,
    ),
    "empty selection": (*both("masked_mean", lambda x, m: x[m].mean(), NOTHING), ONES, 0),
    "masked row": (*both("masked_softmax", lambda x, m: x.masked_fill(~m, -math.inf).softmax(-1), NOTHING), ONES, 0),
    "row of -inf": (*both("masked_softmax", lambda x, m: x.softmax(-1), ~NOTHING), -ONES * math.inf, 0),
    "sqrt": (*both("sqrt", torch.sqrt), ZEROS, 0),
    "signed_sqrt": (*both("signed_sqrt", lambda x: x.sign() * x.abs().sqrt()), ZEROS, 0),
    "acos of 1": (*both("acos", torch.acos), ONES, 0),
    "acos of -1": (*both("acos", torch.acos), -ONES, math.pi),
    "0 / 0": (lambda x: ops.divide(x, x), lambda x: x / x, ZEROS, 0),
    "1 / 0": (lambda x: ops.divide(1, x), lambda x: 1 / x, ZEROS, 0),
    "mse of nothing": (*both("mse_loss", F.mse_loss, torch.ones(0)), torch.ones(0), 0),
    "mse without weight": (*both("mse_loss", F.mse_loss, ZEROS, weight=ZEROS), ONES, 0),
    "all targets ignored": (*both("cross_entropy", F.cross_entropy, IGNORED), ONES, 0),
    "all classes weightless": (*both("cross_entropy", F.cross_entropy, IGNORED * 0, ZEROS[0]), ONES, 0),
    "bce of nothing": (
        *both("binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits, torch.ones(0)),
        torch.ones(0),
        0,
    ),
    "focal below gamma 1": (*both("focal_loss", plain_focal, ONES, gamma=0.25), ONES * 200, 0),
    "empty dice": (*both("dice_loss", plain_dice, ZEROS), ZEROS, 0),
    "iou of points": (*both("box_iou", plain_iou, POINT), POINT, 0),
    "giou of points": (*both("generalized_box_iou_loss", plain_giou, POINT), POINT, 1),
    "ciou of points": (*both("complete_box_iou_loss", plain_ciou, POINT), POINT, 1),
    "ciou of identical boxes": (*both("complete_box_iou_loss", plain_ciou, BOX), BOX, 0),
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", SINGULAR)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_singular_point(name, dtype):
    ours, plain, x, expected = SINGULAR[name]
    assert not all_finite(value_and_gradients(plain, x))
    x = x.to(dtype, copy=True).requires_grad_()
    seed = torch.ones_like(ours(x), requires_grad=True)
    value, gradient = value_and_gradients(ours, x, seed=seed, create_graph=True)
    torch.testing.assert_close(value, torch.full_like(value, expected))
    assert not gradient.any()
    assert all_finite(torch.autograd.grad(gradient.sum(), (x, seed), materialize_grads=True))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_log_of_zero_is_that_of_the_smallest_number(dtype):
    zero = torch.zeros(1, dtype=dtype)
    assert zero.log().isinf()
    value, gradient = value_and_gradients(ops.log, zero)
    torch.testing.assert_close(value, zero.nextafter(zero + 1).double().log().to(dtype))
    assert gradient == 0


@pytest.mark.parametrize(
    ("ours", "plain", "x"),
    [
        (*both("normalize", F.normalize), ZEROS),
        (*both("cosine_similarity", F.cosine_similarity, ONES), ZEROS),
        (*both("binary_cross_entropy", F.binary_cross_entropy, ONES), ZEROS),
        (*both("binary_cross_entropy", F.binary_cross_entropy, ZEROS), ONES),
    ],
)
def test_no_gradient_of_one_over_eps_reaches_fp16(ours, plain, x):
    value, gradient = value_and_gradients(lambda x: plain(x.float()), x.half())
    assert gradient.isinf().all()
    our_value, our_gradient = value_and_gradients(ours, x.half())
    assert torch.equal(our_value.float(), value)
    assert not our_gradient.any()


def test_a_confident_logit_keeps_its_small_loss():
    logit, label = tensor([-30.0]), tensor([0.0])
    assert F.binary_cross_entropy_with_logits(logit, label) == 0
    assert ops.binary_cross_entropy_with_logits(logit, label).item() == pytest.approx(math.exp(-30), rel=1e-6, abs=0)


def test_bce_keeps_torchs_limits():
    p, t = tensor([1e-60, 1e-14, 1 - 1e-14], dtype=torch.float64), tensor([1.0, 1.0, 0.0], dtype=torch.float64)
    ours, plain = both("binary_cross_entropy", F.binary_cross_entropy, t, reduction="none")
    torch.testing.assert_close(value_and_gradients(ours, p), value_and_gradients(plain, p))


def test_a_value_outside_the_domain_is_not_hidden():
    assert ops.sqrt(tensor(-1e-9)).isnan()
    assert ops.log(tensor(-1e-9)).isnan()
    assert ops.acos(tensor(1.001)).isnan()
    assert ops.divide(tensor(math.inf), 0).isnan()
    assert ops.norm(tensor([math.nan, 1.0]), p=0).isnan()
    assert ops.binary_cross_entropy(tensor([1.5, -0.5, 0.5]), tensor([1.0, 0, 2]), reduction="none").isnan().all()


@pytest.mark.parametrize("f", [ops.std, ops.var, ops.norm, ops.normalize, ops.instance_norm, ops.sqrt, ops.log])
def test_an_inf_is_not_hidden(f):
    assert not all_finite([f(tensor([[[math.inf, 1.0, 2.0]]]))])


def test_a_cosine_rounded_past_one_is_an_angle_of_zero():
    cosine = tensor(1.0).nextafter(tensor(2.0))
    assert cosine.acos().isnan()
    assert ops.acos(cosine) == 0


def test_masked_elements_take_no_part():
    x, mask = tensor([1.0, math.nan, 1.0]), tensor([True, False, True])
    assert (x * mask).sum().isnan()
    assert [y.tolist() for y in value_and_gradients(lambda x: ops.masked_mean(x, mask), x)] == [1, [0.5, 0, 0.5]]
    assert ops.masked_softmax(x, mask).tolist() == [0.5, 0, 0.5]


def test_a_class_that_both_sides_rule_out_adds_nothing():
    logits, target = tensor([[0.0, 0.0, -math.inf]]), tensor([[0.5, 0.5, 0.0]])
    assert F.cross_entropy(logits, target).isnan()
    value, gradient = value_and_gradients(lambda x: ops.cross_entropy(x, target), logits)
    assert value.item() == pytest.approx(math.log(2))
    assert not gradient.any()


def test_a_faint_prediction_of_an_empty_mask():
    ours, plain = both("dice_loss", plain_dice, ZEROS)
    faint, loss_scale = ONES * 1e-36, tensor(65536.0)
    assert not all_finite(value_and_gradients(plain, faint, seed=loss_scale))
    value, gradient = value_and_gradients(ours, faint, seed=loss_scale)
    assert value == 1
    assert not gradient.any()


def test_a_flat_or_single_element_channel_gives_exactly_the_bias():
    weight, bias = tensor([2.0, 3.0]), tensor([0.3, -0.7])
    flat = torch.full((1, 2, 7), 1e6 / 3)
    assert not torch.equal(F.instance_norm(flat, weight=weight, bias=bias)[0, :, 0], bias)
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        F.instance_norm(flat[..., :1])
    for x in (flat, flat[..., :1]):
        assert torch.equal(ops.instance_norm(x, weight=weight, bias=bias), bias[:, None].expand_as(x))
    assert not value_and_gradients(ops.instance_norm, flat[..., :1])[1].any()


def test_a_huge_flat_channel_keeps_its_true_gradient():
    seed = torch.randn(1, 1, 8)
    _, gradient = value_and_gradients(ops.instance_norm, torch.full((1, 1, 8), 1e38), seed=seed)
    torch.testing.assert_close(gradient, (seed - seed.mean()) / math.sqrt(1e-5))


def test_fp16_std_of_nearly_flat_input():
    x, seed = tensor([0.0, 0.0, 0.0, 1e-4]).half(), tensor(1024.0)
    assert not all_finite(value_and_gradients(torch.std, x, seed=seed))
    exact = value_and_gradients(torch.std, x.double(), seed=seed)[1]
    torch.testing.assert_close(value_and_gradients(ops.std, x, seed=seed)[1], exact.half())


@pytest.mark.parametrize(
    ("ours", "plain", "x"),
    [
        (*both("var", torch.var), tensor([-300.0, 300.0]).half()),
        (*both("norm", torch.norm), tensor([6e4, 6e4]).half()),
        (*both("norm", torch.norm, 40), tensor([100.0, 99.0])),
        (lambda x: ops.mse_loss(x, x * 0), lambda x: F.mse_loss(x, x * 0), tensor([3e19] + [0.0] * 9)),
        (*both("masked_mean", lambda x, m: x[m].mean(), ~NOTHING), ONES * 3e38),
        (*both("cross_entropy", F.cross_entropy, tensor([0, 0])), tensor([[-1e38, 1e38]] * 2)),
        (lambda x: ops.box_iou(x, x / 2), lambda x: plain_iou(x, x / 2), BOX.half() * 1000),
        (*both("std", torch.std), tensor([1e300, -1e300, 0], dtype=torch.float64)),
    ],
)
def test_an_intermediate_that_overflows_in_torch(ours, plain, x):
    assert not all_finite([plain(x)])
    exact = plain(x / 1e200) * 1e200 if x.dtype == torch.float64 else plain(x.double())
    torch.testing.assert_close(ours(x).double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("f", [ops.sqrt, ops.signed_sqrt, ops.log, ops.instance_norm, ops.normalize])
def test_a_true_gradient_too_large_for_fp16_is_inf(f):
    x, seed = tensor([[[1e-4, 2e-4], [3e-4, 5e-4]]]).half(), tensor([[[6e4, 0], [0, 0]]])
    assert value_and_gradients(f, x.double(), seed=seed)[1].abs().max() > 65504
    assert value_and_gradients(f, x, seed=seed)[1].isinf().any()
