"""Agreement with float64 over the whole range of each dtype."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from safetrain import ops

from .cases import all_finite, assert_rounds_to, boxes, plain_ciou, plain_giou, plain_iou, value_and_gradients

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
seeds = st.integers(0, 2**16)
# 0 is the dtype's smallest normal number and 1 its largest.
positions = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)

OTHER = torch.tensor([1.0, -2.0, 0.5, 3.0, 0.0, 1.0])
MASK = OTHER > 0

PAIRS = {
    "std": (partial(ops.std, dim=-1, correction=0), partial(torch.std, dim=-1, correction=0)),
    "var": (partial(ops.var, dim=-1), partial(torch.var, dim=-1)),
    "mean": (lambda x: ops.mean_std(x, -1)[0], lambda x: x.mean(-1)),
    "instance_norm": (ops.instance_norm, lambda x: F.layer_norm(x - x.mean(-1, keepdim=True), [6])),
    "instance_norm without eps": (
        partial(ops.instance_norm, eps=0),
        lambda x: (x - x.mean(-1, keepdim=True)) / x.std(-1, correction=0, keepdim=True),
    ),
    "rms_norm": (lambda x: ops.rms_norm(x, [6], eps=1e-6), lambda x: F.rms_norm(x, [6], eps=1e-6)),
    "norm": (partial(ops.norm, dim=-1), partial(torch.norm, dim=-1)),
    "3-norm": (partial(ops.norm, p=3, dim=-1), partial(torch.norm, p=3, dim=-1)),
    "normalize": (partial(ops.normalize, dim=-1), partial(F.normalize, dim=-1)),
    "cosine_similarity": (
        lambda x: ops.cosine_similarity(x, OTHER.to(x), -1, eps=0),
        lambda x: F.cosine_similarity(x, OTHER.to(x), -1, eps=0),
    ),
    "masked_mean": (lambda x: ops.masked_mean(x, MASK, -1), lambda x: x[..., MASK].mean(-1)),
    "mse_loss": (lambda x: ops.mse_loss(x, torch.zeros_like(x)), lambda x: x.square().mean()),
    "signed_sqrt": (ops.signed_sqrt, lambda x: x.sign() * x.abs().sqrt()),
}


def magnitude(dtype, position):
    info = torch.finfo(dtype)
    return math.exp(math.log(info.tiny) * (1 - position) + math.log(info.max * 0.99) * position)


def assert_matches_float64(ours, plain, *inputs):
    """Values and gradients match to rounding, and are Inf exactly if the true ones are too large."""
    exact_inputs = [x.double() for x in inputs]
    seed = torch.randn_like(plain(*exact_inputs)).bfloat16()
    expected = value_and_gradients(plain, *exact_inputs, seed=seed)
    for actual, exact in zip(value_and_gradients(ours, *inputs, seed=seed), expected, strict=True):
        fits = exact.to(actual.dtype).isfinite()
        assert actual[~fits].isinf().all()
        roundings = 2 if actual.dtype.itemsize == 2 else 64
        assert_rounds_to(actual.where(fits, 0), exact.where(fits, 0), actual.dtype, roundings)


@pytest.mark.parametrize("name", PAIRS)
@quick
@given(dtype=dtypes, position=positions, centre=st.sampled_from([0.0, 0.7]), seed=seeds)
def test_any_magnitude(name, dtype, position, centre, seed):
    torch.manual_seed(seed)
    x = centre + torch.empty(2, 2, 6, dtype=torch.float64).uniform_(-1, 1) * (1 - centre)
    x = (x * magnitude(dtype, position)).to(dtype)
    assume(x.all())  # An exact 0 is a singular point.
    assert_matches_float64(*PAIRS[name], x)


@pytest.mark.parametrize("name", ["std", "var", "instance_norm"])
@quick
@given(dtype=dtypes, position=st.floats(0.3, 0.95), seed=seeds)
def test_values_a_few_roundings_apart(name, dtype, position, seed):
    torch.manual_seed(seed)
    steps = torch.stack([torch.randperm(6) for _ in range(4)]).reshape(2, 2, 6)
    x = (1 + 2 * torch.finfo(dtype).eps * steps.double()) * magnitude(dtype, position)
    assert_matches_float64(*PAIRS[name], x.to(dtype))


@pytest.mark.parametrize(
    ("ours", "plain"),
    [(ops.box_iou, plain_iou), (ops.generalized_box_iou_loss, plain_giou), (ops.complete_box_iou_loss, plain_ciou)],
)
@quick
@given(exponent=st.integers(-110, 124), seed=seeds)
def test_boxes_of_any_size(ours, plain, exponent, seed):
    torch.manual_seed(seed)
    assert_matches_float64(ours, plain, boxes() * 2.0**exponent, boxes() * 2.0**exponent)


@quick
@given(st.lists(st.integers(0, 2), min_size=8, max_size=8))
def test_touching_empty_and_inverted_boxes(corners):
    first, second = torch.tensor(corners, dtype=torch.float32).reshape(2, 1, 4)
    for f, highest in ((ops.box_iou, 1), (ops.generalized_box_iou_loss, 2), (ops.complete_box_iou_loss, 3)):
        value, *gradients = value_and_gradients(f, first, second)
        assert 0 <= value <= highest
        assert all_finite(gradients)


@quick
@given(logit=st.floats(width=32, allow_nan=False, allow_infinity=False), label=st.booleans(), gamma=st.floats(0, 5))
def test_losses_from_any_logit(logit, label, gamma):
    x, t = torch.full((4,), logit), torch.full((4,), float(label))
    margin = torch.tensor(logit if label else -logit, dtype=torch.float64)
    entropy = -F.logsigmoid(margin)
    focal = entropy * torch.sigmoid(-margin) ** gamma
    for f, exact in (
        (ops.binary_cross_entropy_with_logits, entropy),
        (partial(ops.focal_loss, alpha=None, gamma=gamma), focal),
    ):
        value, gradient = value_and_gradients(lambda x, f=f: f(x, t), x)
        assert_rounds_to(value, exact, torch.float32, roundings=128, floor=1e-30)
        assert gradient.isfinite().all()
