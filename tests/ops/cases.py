"""Every op beside a plain PyTorch reference, with ordinary inputs and with inputs at its edge."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from safetrain import ops


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable
    plain: Callable
    inputs: tuple[Callable, ...]
    returns: str  # "input", "fp32", or "input or autocast" for fp32 under autocast only

    def draw(self, dtype=torch.float64, device="cpu"):
        return [make().to(device, dtype).requires_grad_() for make in self.inputs]


def normal(*shape):
    return lambda: torch.randn(shape)


def between(low, high, *shape):
    return lambda: torch.empty(shape).uniform_(low, high)


def boxes():
    low = torch.rand(3, 2) * torch.tensor([1.0, 5.0])
    return torch.cat([low, low + (0.5 + torch.rand(3, 2)) * torch.tensor([1.0, 5.0])], dim=1)


def mask(x):
    return torch.arange(x.numel(), device=x.device).reshape(x.shape) % 3 != 1


def labels(x):
    return torch.tensor([2, -100, 0], device=x.device)


def class_weights(x):
    return torch.arange(1, 5, device=x.device, dtype=x.dtype)


def plain_focal(x, t, gamma):
    hit = x.sigmoid() * t + (1 - x.sigmoid()) * (1 - t)
    entropy = F.binary_cross_entropy_with_logits(x, t, reduction="none")
    return ((0.25 * t + 0.75 * (1 - t)) * (1 - hit) ** gamma * entropy).mean()


def plain_dice(p, t, smooth=0.0):
    return (1 - (2 * (p * t).sum(1) + smooth) / (p.sum(1) + t.sum(1) + smooth)).mean()


def area(low, high):
    size = (high - low).clamp(min=0)
    return size[..., 0] * size[..., 1]


def iou_and_union(a, b):
    common = area(a[..., :2].maximum(b[..., :2]), a[..., 2:].minimum(b[..., 2:]))
    union = area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - common
    return common / union, union


def plain_iou(a, b):
    return iou_and_union(a[:, None], b)[0]


def plain_giou(a, b):
    iou, union = iou_and_union(a, b)
    hull = area(a[:, :2].minimum(b[:, :2]), a[:, 2:].maximum(b[:, 2:]))
    return 1 - iou + (hull - union) / hull


def plain_ciou(a, b):
    iou, _ = iou_and_union(a, b)
    diagonal = (a[:, 2:].maximum(b[:, 2:]) - a[:, :2].minimum(b[:, :2])).square().sum(1)
    distance = ((a[:, :2] + a[:, 2:] - b[:, :2] - b[:, 2:]) / 2).square().sum(1)
    angles = [torch.atan((box[:, 2] - box[:, 0]) / (box[:, 3] - box[:, 1])) for box in (a, b)]
    aspect = 4 / math.pi**2 * (angles[0] - angles[1]) ** 2
    return 1 - iou + distance / diagonal + (aspect / (1 - iou + aspect)).detach() * aspect


def twins(name, plain, inputs, returns, label="", call=lambda f, *x: f(*x), **options):
    ours = partial(getattr(ops, name), **options)
    title = "-".join([name, *filter(None, [label]), *(f"{key}={value}" for key, value in options.items())])
    return Case(title, partial(call, ours), partial(call, partial(plain, **options)), tuple(inputs), returns)


def with_affine(f, x, weight, bias):
    return f(x, weight=weight, bias=bias)


def with_labels(f, x):
    return f(x, labels(x))


LIKE, WIDE = "input or autocast", "fp32"
MATRIX, MAP, UNIT = normal(3, 4), normal(2, 2, 5), between(0.05, 0.95, 3, 4)

CASES = [
    twins("std", torch.std, [MATRIX], LIKE),
    twins("std", torch.std, [MAP], LIKE, dim=(0, -1), correction=0, keepdim=True),
    twins("var", torch.var, [MATRIX], WIDE, dim=0),
    Case(
        "mean_std",
        lambda x: torch.stack(ops.mean_std(x, 1)),
        lambda x: torch.stack([x.mean(1), x.std(1)]),
        (MATRIX,),
        LIKE,
    ),
    twins("instance_norm", F.instance_norm, [MAP], "input"),
    twins("instance_norm", F.instance_norm, [MAP], "input", eps=1e-30),
    twins("instance_norm", F.instance_norm, [MAP, normal(2), normal(2)], "input", "affine", with_affine),
    twins(
        "adaptive_instance_norm",
        lambda x, scale, shift: F.instance_norm(x) * scale[..., None] + shift[..., None],
        [MAP, normal(2, 2), normal(2, 2)],
        "input",
    ),
    twins("rms_norm", F.rms_norm, [MATRIX, normal(4)], LIKE, call=lambda f, x, w: f(x, [4], w), eps=0.1),
    *[twins("norm", torch.norm, [MATRIX], WIDE, p=p, dim=1) for p in (2, 1, 3, 0.5, -2, math.inf)],
    twins("normalize", F.normalize, [MATRIX], LIKE),
    twins("normalize", F.normalize, [MATRIX], LIKE, p=3, eps=1.7),
    twins("cosine_similarity", F.cosine_similarity, [MATRIX, normal(1, 4)], LIKE),
    twins("pairwise_distance", F.pairwise_distance, [MATRIX, MATRIX], WIDE),
    twins("masked_mean", lambda x, m: x[m].mean(), [MATRIX], LIKE, call=lambda f, x: f(x, mask(x))),
    twins(
        "masked_softmax",
        lambda x, m: x.masked_fill(~m, -math.inf).softmax(-1),
        [MATRIX],
        LIKE,
        call=lambda f, x: f(x, mask(x)),
    ),
    twins("sqrt", torch.sqrt, [UNIT], LIKE),
    twins("signed_sqrt", lambda x: x.sign() * x.abs().sqrt(), [MATRIX], LIKE),
    twins("log", torch.log, [UNIT], LIKE),
    twins("acos", torch.acos, [between(-0.95, 0.95, 3, 4)], LIKE),
    twins("divide", torch.divide, [MATRIX, between(0.1, 2, 4)], WIDE),
    twins("mse_loss", F.mse_loss, [MATRIX, MATRIX], WIDE),
    twins("mse_loss", F.mse_loss, [MATRIX, MATRIX], WIDE, reduction="sum"),
    twins("mse_loss", F.mse_loss, [MATRIX, MATRIX, UNIT], WIDE, "weight", lambda f, x, t, w: f(x, t, weight=w)),
    twins("cross_entropy", F.cross_entropy, [MATRIX], WIDE, call=with_labels),
    twins(
        "cross_entropy",
        F.cross_entropy,
        [MATRIX],
        WIDE,
        "weight",
        lambda f, x: f(x, labels(x), class_weights(x)),
        label_smoothing=0.1,
    ),
    twins(
        "cross_entropy",
        F.cross_entropy,
        [normal(2, 4, 2), between(0, 0.5, 2, 4, 2)],
        WIDE,
        "soft",
        lambda f, x, t: f(x, t, class_weights(x)),
        label_smoothing=0.1,
    ),
    twins("binary_cross_entropy", F.binary_cross_entropy, [UNIT, UNIT], WIDE),
    twins(
        "binary_cross_entropy_with_logits",
        F.binary_cross_entropy_with_logits,
        [MATRIX, UNIT],
        WIDE,
        call=lambda f, x, t: f(x, t, class_weights(x), pos_weight=class_weights(x)),
    ),
    *[twins("focal_loss", plain_focal, [MATRIX, UNIT], WIDE, gamma=gamma) for gamma in (0.5, 2)],
    *[twins("dice_loss", plain_dice, [UNIT, UNIT], WIDE, smooth=smooth) for smooth in (0, 1)],
    twins("box_iou", plain_iou, [boxes, boxes], WIDE),
    twins("generalized_box_iou_loss", plain_giou, [boxes, boxes], WIDE),
    twins("complete_box_iou_loss", plain_ciou, [boxes, boxes], WIDE),
]


def value_and_gradients(f, *inputs, seed=None, create_graph=False):
    """The output of `f`, then its gradient in each input."""
    inputs = [x if x.requires_grad else x.clone().requires_grad_() for x in inputs]
    out = f(*inputs)
    seed = torch.ones_like(out) if seed is None else seed.to(out)
    return [out, *torch.autograd.grad(out, inputs, seed, create_graph=create_graph)]


def all_finite(tensors):
    return all(x.isfinite().all() for x in tensors)


def assert_rounds_to(actual, exact, dtype, roundings=16, floor=0.0):
    """Assert that `actual` is within a few roundings of `dtype`, taken at the size of the largest element."""
    info = torch.finfo(dtype)
    allowed = roundings * info.eps * max(exact.abs().max().item(), floor, info.tiny)
    torch.testing.assert_close(actual.double(), exact.double(), rtol=0, atol=allowed)
