"""torch's signatures, and the errors for bad arguments."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from safetrain import ops

X, MAP = torch.ones(2, 3), torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    "name",
    [
        "instance_norm",
        "rms_norm",
        "normalize",
        "mse_loss",
        "cross_entropy",
        "binary_cross_entropy",
        "binary_cross_entropy_with_logits",
    ],
)
def test_signature_is_torchs(name):
    def parameters(f):
        return [(p.name, p.default) for p in inspect.signature(f).parameters.values() if p.name != "out"]

    assert parameters(getattr(ops, name)) == parameters(getattr(F, name))


@pytest.mark.parametrize("name", ["std", "var"])
@pytest.mark.parametrize(
    ("arguments", "options"),
    [((False,), {}), ((1, False, True), {}), (([0, 2],), {"unbiased": True}), ((None,), {"correction": 0.5})],
)
def test_every_calling_form_of_the_statistics(name, arguments, options):
    x = torch.randn(2, 3, 4).permute(2, 0, 1)
    ours, plain = (getattr(module, name)(x, *arguments, **options) for module in (ops, torch))
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize(
    "options", [{}, {"p": 0}, {"p": None, "dim": (0, 1), "keepdim": True}, {"dtype": torch.float64}, {"p": -torch.inf}]
)
def test_every_calling_form_of_norm(options):
    x = torch.randn(2, 3, 4).relu()
    torch.testing.assert_close(ops.norm(x, **options), torch.norm(x, **options))


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("options", [{"reduce": False}, {"size_average": False}, {"reduce": True, "reduction": "sum"}])
def test_the_older_reduction_flags(options):
    x = torch.randn(2, 3)
    torch.testing.assert_close(ops.mse_loss(x, X, **options), F.mse_loss(x, X, **options))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 4)])
def test_cross_entropy_shapes(shape, reduction):
    x = torch.randn(shape)
    target = torch.ones(shape[:1] + shape[2:] if len(shape) > 1 else (), dtype=torch.long)
    for t in (target, torch.rand(shape)):
        ours, plain = (module.cross_entropy(x, t, X[0] / 2, reduction=reduction) for module in (ops, F))
        torch.testing.assert_close(ours, plain)


def test_scalars_integers_and_empty_batches():
    assert ops.std(torch.tensor(3.0)) == 0
    assert ops.mse_loss(torch.tensor(3.0), torch.tensor(1.0)) == 4
    assert ops.sqrt(torch.tensor(4)) == 2.0
    assert ops.divide(torch.tensor(7), 2, rounding_mode="floor") == 3
    assert ops.instance_norm(torch.ones(0, 3, 4)).shape == (0, 3, 4)
    assert ops.normalize(torch.ones(0, 3)).shape == (0, 3)
    assert ops.box_iou(torch.ones(0, 4), torch.ones(5, 4)).shape == (0, 5)
    assert ops.complete_box_iou_loss(torch.ones(0, 4), torch.ones(0, 4), "mean") == 0
    assert ops.dice_loss(torch.ones(0, 4), torch.ones(0, 4)) == 0


def test_aligned_iou_is_the_diagonal():
    first, second = (torch.rand(2, 5, 4) + torch.tensor([0, 0, 1, 1]) for _ in range(2))
    assert torch.equal(ops.box_iou(first, second, aligned=True), ops.box_iou(first, second).diagonal(0, 1, 2))


def test_a_result_can_be_changed_in_place():
    x = torch.randn(5, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(ops.std(x).mul_(2), x), torch.autograd.grad(x.std() * 2, x))


def test_broadcasting_in_mse_loss_warns():
    with pytest.warns(UserWarning, match="same shape"):
        ops.mse_loss(torch.ones(3, 1), torch.ones(3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.std(X.long()), TypeError, "floating-point"),
        (lambda: ops.sqrt(X.cfloat()), TypeError, "real tensors"),
        (lambda: ops.std(X, 2), IndexError, "out of range"),
        (lambda: ops.var(X, (0, 0)), RuntimeError, "multiple times"),
        (lambda: ops.var(X, unbiased=True, correction=0), TypeError, "only `correction`"),
        (lambda: ops.norm(X, "nuc"), ValueError, "torch.linalg"),
        (lambda: ops.normalize(X, p=0), ValueError, "positive p"),
        (lambda: ops.cosine_similarity(X, X, eps=-1), ValueError, "negative"),
        (lambda: ops.instance_norm(X), ValueError, "spatial dimension"),
        (lambda: ops.instance_norm(MAP, eps=-1), ValueError, "eps >= 0"),
        (lambda: ops.instance_norm(MAP, weight=torch.ones(4)), ValueError, "weight of shape"),
        (lambda: ops.instance_norm(MAP, use_input_stats=False), ValueError, "running_mean and running_var"),
        (lambda: ops.instance_norm(MAP, torch.ones(3)), ValueError, "both or neither"),
        (lambda: ops.adaptive_instance_norm(MAP, X.T, X), ValueError, "scale of shape"),
        (lambda: ops.rms_norm(X, [2]), ValueError, "normalized_shape"),
        (lambda: ops.rms_norm(X, [3], X), ValueError, "weight of shape"),
        (lambda: ops.masked_mean(X, X), TypeError, "bool mask"),
        (lambda: ops.masked_softmax(X, MAP.bool()), RuntimeError, "expand"),
        (lambda: ops.mse_loss(X, X, reduction="avg"), ValueError, "not a valid value for reduction"),
        (lambda: ops.cross_entropy(X, torch.tensor([0, 3])), IndexError, "out of bounds"),
        (lambda: ops.cross_entropy(X, X, label_smoothing=2), ValueError, "label_smoothing"),
        (lambda: ops.cross_entropy(X, X, ignore_index=0), ValueError, "ignore_index"),
        (lambda: ops.binary_cross_entropy(X, X[0]), ValueError, "same shape"),
        (lambda: ops.focal_loss(X, X, gamma=-1), ValueError, "gamma >= 0"),
        (lambda: ops.dice_loss(X, X, smooth=-1), ValueError, "smooth >= 0"),
        (lambda: ops.box_iou(X, X), ValueError, "x1, y1, x2, y2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
