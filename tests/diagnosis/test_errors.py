"""A pass that raises: bad values are skipped, what fp32 cures is mended, and a bug stays the user's own."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributions import Categorical, Normal

import safetrain
from safetrain import Guard, TrainingHalted
from tests.helpers import assert_identical, marked_line, state_of
from tests.sessions import hosted_step, session_for


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function, device=None):
    return nn.Sequential(nn.Linear(8, 8), Applying(function), nn.Linear(8, 3)).to(device)


def guard_for(model, precision="bf16", **options):
    return Guard(model, optim.SGD(model.parameters(), 1e-3), precision=precision, **options)


def mean_square(model, batch):
    return model(batch).float().square().mean()


def rows(x):
    return torch.arange(len(x), device=x.device)


def index_add(x):
    return torch.zeros_like(x).index_add(0, rows(x), x * x.softmax(1))  # here


def index_put(x):
    out = torch.zeros(x.shape, device=x.device)
    out[rows(x)] = x  # here
    return out


def masked_scatter(x):
    return x.masked_scatter(x > 0, x.exp())  # here


def lerp(x):
    return torch.lerp(x, x.exp(), 0.5)  # here


def cross_entropy_of_probabilities(x):
    return F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x), reduction="none")  # here


def cholesky(x):
    with torch.autocast(x.device.type, enabled=False):
        return torch.linalg.cholesky(x.T @ x + torch.eye(8, dtype=x.dtype, device=x.device))  # here


def fft(x):
    with torch.autocast(x.device.type, enabled=False):
        return torch.fft.irfft(torch.fft.rfft(x))  # here


def own_check(x):
    if x.dtype != torch.float32:
        raise TypeError("any words at all")  # here
    return x


def kernel_table(x):
    return {torch.float32: torch.relu}[x.dtype](x)  # here


CURED = [index_add, index_put, masked_scatter, lerp, cross_entropy_of_probabilities, cholesky, fft]
CURED += [own_check, kernel_table]


@pytest.mark.parametrize("function", CURED)
def test_an_error_that_fp32_cures_is_explained_and_mended(function, device):
    model, batch = around(function, device), torch.randn(6, 8, device=device)
    with safetrain.autocast("bf16", device), pytest.raises((RuntimeError, TypeError, KeyError)):
        model(batch)
    where = ("invalid_operation", "1", marked_line(function))
    explained = safetrain.explain(model, batch, precision="bf16")
    assert (explained.kind, explained.module, explained.line) == where
    guard = guard_for(model)
    assert all(guard.step(mean_square, batch).applied for _ in range(3))
    assert [(i.kind, i.module, i.line) for i in guard.incidents] == [where]
    assert guard.promoted == ["1"]


def test_the_other_policies_explain_such_an_error_and_mend_nothing():
    guard = guard_for(around(index_add), policy="skip")
    assert not guard.step(mean_square, torch.randn(6, 8)).applied
    assert (guard.promoted, guard.incidents[0].op) == ([], "index_add")
    with pytest.raises(TrainingHalted, match="index_add"):
        guard_for(around(index_add), policy="raise").step(mean_square, torch.randn(6, 8))


def test_a_bad_batch_does_not_turn_such_an_error_into_a_bug():
    guard = guard_for(around(index_add))
    assert [guard.step(mean_square, torch.randn(6, 8) * size).applied for size in (torch.nan, 1)] == [False, True]
    assert [incident.action for incident in guard.incidents] == ["skipped", "promoted"]


def test_an_error_is_mended_beside_a_kernel_that_refuses_fp32():
    def half_only(x):
        if torch.is_autocast_enabled(x.device.type):
            return x.bfloat16()
        raise RuntimeError("only half precision is supported")

    guard = guard_for(nn.Sequential(*around(index_add), Applying(half_only)))
    assert guard.step(mean_square, torch.randn(6, 8)).applied
    assert guard.promoted == ["1"]


def whiten(x):
    factor = torch.linalg.cholesky(x.T @ x)  # here
    return torch.linalg.solve_triangular(factor, x.T, upper=False).T


def test_a_singular_matrix_in_one_batch_is_a_skipped_step(device, tmp_path):
    model, good = around(whiten, device), torch.randn(64, 8, device=device)
    with pytest.raises(torch.linalg.LinAlgError):
        model(good[:2])
    guard, before = guard_for(model, "fp32", output_dir=tmp_path, save_incidents=1), state_of(model)
    assert not guard.step(mean_square, good[:2]).applied
    assert_identical(state_of(model), before)
    assert [guard.step(mean_square, batch).applied for batch in (good, good[:3], good)] == [True, False, True]
    (incident,) = guard.incidents
    assert (incident.op, incident.line, incident.count) == ("linalg_cholesky", marked_line(whiten), 2)
    assert safetrain.reproduce(incident.saved_to, model, mean_square).line == incident.line


def asserted(x):
    assert x.isfinite().all(), f"something is off with {x}"
    return x


@pytest.mark.cpu_only  # On a GPU, multinomial's check is a device-side assert.
@pytest.mark.parametrize(
    "check",
    [
        asserted,
        lambda x: x * int(x.detach().sum()),
        lambda x: x + Categorical(logits=x, validate_args=True).entropy().mean(),
        lambda x: Normal(x, 1.0, validate_args=True).mean,
        lambda x: x * torch.multinomial(x.softmax(1), 1),
        lambda x: x * torch.linalg.svdvals(x)[0],
    ],
)
def test_an_error_that_a_bad_value_caused_is_blamed_on_that_value(check):
    guard = guard_for(around(check), "fp32")
    assert [guard.step(mean_square, torch.randn(6, 8) * size).applied for size in (torch.nan, 1)] == [False, True]
    assert [(incident.kind, incident.tensor) for incident in guard.incidents] == [("bad_input", "batch")]


def wrong_shape(predicted, labels):
    return (predicted - labels)[~labels.isnan()] @ predicted  # here


def shapes_that_differ_only_with_missing_labels(predicted, labels):
    return F.binary_cross_entropy_with_logits(predicted[~labels.isnan()], labels.flatten())  # here


def nan_in_the_message(predicted, labels):
    raise ValueError(f"nan overflow dtype {labels} {labels.mean()!r:.0}")  # here


def bug_after_a_check_for_missing_labels(predicted, labels):
    if labels.isnan().any():
        labels = labels.nan_to_num()
    raise RuntimeError("not implemented")  # here


def double_precision(predicted, labels):
    return predicted @ labels.double().T  # here


BUGS = [
    wrong_shape,
    shapes_that_differ_only_with_missing_labels,
    nan_in_the_message,
    bug_after_a_check_for_missing_labels,
    double_precision,
]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_raises_with_its_own_frames_though_the_batch_holds_nan(bug, precision):
    def loss_fn(model, batch):
        return (bug if batch["buggy"] else F.mse_loss)(model(batch["x"]), batch["labels"])

    model, batch = nn.Linear(8, 3), {"x": torch.randn(6, 8), "labels": torch.randn(6, 3), "buggy": False}
    batch["labels"][0, 0] = torch.nan
    guard, before = guard_for(model, precision), state_of(model)
    guard.step(loss_fn, batch)  # So that this very NaN is a known fault.
    for run in (guard.step, lambda *args: safetrain.explain(args[0], model, args[1], precision=precision)):
        with pytest.raises((RuntimeError, ValueError)) as error:
            run(loss_fn, batch | {"buggy": True})
        assert [entry.lineno + 1 for entry in error.traceback if entry.name == bug.__name__] == [marked_line(bug)]
        assert "labels" in next(entry for entry in error.traceback if entry.name == bug.__name__).locals
        assert error.value.__context__ is None
    assert_identical(state_of(model), before)
    assert (guard.promoted, [incident.count for incident in guard.incidents]) == ([], [1])


def test_an_error_that_does_not_come_again_is_raised_and_promotes_nothing():
    calls = itertools.count()

    def loss_fn(model, batch):
        if next(calls) == 0:
            raise RuntimeError("the disk hiccuped")
        return mean_square(model, batch)

    guard = guard_for(nn.Linear(8, 3))
    with pytest.raises(RuntimeError, match="hiccuped"):
        guard.step(loss_fn, torch.randn(6, 8))
    assert guard.promoted == guard.incidents == []


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_an_autocast_inside_the_loss_does_not_defeat_mending(precision, device):
    def loss_fn(model, batch):
        with torch.autocast(device.type, torch.float16):
            return model(batch).float().abs().mean() / 1e5

    guard = guard_for(around(torch.relu, device), precision)
    assert guard.step(loss_fn, torch.full((2, 8), 1e5, device=device)).applied
    assert guard.promoted[0] == "0"
    assert ("an autocast or a cast in your own code" in guard.incidents[0].detail) == (precision != "fp16")


def test_errors_in_a_hosts_own_first_pass_are_mended_skipped_or_raised_alike(device):
    def hosted(function, precision):
        torch.manual_seed(0)
        model = around(function, device)
        optimizer = optim.SGD(model.parameters(), 1e-3)
        session = session_for(model, optimizer, precision=precision)

        def step(*batches, loss_fn=mean_square):
            return hosted_step(session, lambda batch: loss_fn(model, batch), batches, optimizer.step)

        return model, session, step

    good = torch.randn(64, 8, device=device)
    (model, session, step), (twin, *_) = hosted(index_add, "bf16"), hosted(index_add, "bf16")
    assert step(good, -good) and guard_for(twin).step(mean_square, good, -good).applied
    assert_identical(state_of(model), state_of(twin))
    assert [(each.op, each.action) for each in session.status().incidents] == [("index_add", "promoted")]

    model, session, step = hosted(whiten, "fp32")
    assert [step(good, good[:2]), step(good[:2], good), step(good, good)] == [False, False, True]
    assert [(each.op, each.count) for each in session.status().incidents] == [("linalg_cholesky", 2)]

    with pytest.raises(RuntimeError) as error:
        step(good, loss_fn=lambda model, batch: double_precision(model(batch), batch[:, :3]))
    assert "labels" in next(entry for entry in error.traceback if entry.name == "double_precision").locals
