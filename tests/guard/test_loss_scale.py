import pytest
import torch
from torch import optim

from safetrain import ConfigurationError, Guard, LossScale
from tests.helpers import (
    Counted,
    classifier,
    cross_entropy,
    is_finite,
    labelled_batches,
    poisoned,
    scaled_step,
    without_a_derivative,
)


def guarded(**options):
    model = classifier(noisy=False)
    return model, Guard(model, optim.Adam(model.parameters(), lr=1e-3), precision="fp16", **options)


def times(factor):
    return lambda model, batch: factor * cross_entropy(model, batch)


def test_a_grad_scaler_loses_the_first_batches():
    model = classifier(noisy=False)
    optimizer, scaler = optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    for batch in labelled_batches(8):
        scaled_step(model, optimizer, scaler, times(1e4), batch)
    assert not optimizer.state


@pytest.mark.parametrize("factor", [1e-5, 1e-2, 1.0, 1e3, 1e6])
def test_the_scale_is_found_on_the_first_batch_in_a_few_passes(factor, device):
    model, guard = guarded()
    reference, batches = classifier(noisy=False), labelled_batches(20, device=device)
    model.to(device)
    (factor * cross_entropy(reference.to(device), batches[0])).backward()
    loss_fn = Counted(times(factor))
    first = guard.step(loss_fn, batches[0])
    assert loss_fn.calls <= 4 + 2  # The audit compares it with fp32.
    exact = torch.nn.utils.get_total_norm([weight.grad for weight in reference.parameters()])
    assert first.grad_norm == pytest.approx(exact.item(), rel=5e-3)
    assert (first.scale > 2**16) == (factor < 0.1)
    assert all(guard.step(loss_fn, batch).applied for batch in batches[1:])
    assert (guard.redone, guard.incidents) == (0, [])


def test_an_overflow_redoes_the_batch_and_only_a_second_one_lowers_the_scale():
    _, guard = guarded(audit_every=None)
    batch = labelled_batches(1)[0]
    found = guard.step(times(1), batch).scale
    result = guard.step(times(1e3), batch)
    assert result.applied and result.scale < found
    assert guard.step(times(1), batch).scale == found
    guard.step(times(1e3), batch)
    assert guard.loss_scale.value < found
    assert (guard.redone, guard.incidents) == (2, [])


def test_the_scale_grows_up_to_its_ceiling():
    _, guard = guarded(loss_scale=LossScale(initial=256, growth_interval=2, maximum=1024))
    scales = [guard.step(cross_entropy, batch).scale for batch in labelled_batches(8)]
    assert scales == [256, 256, 512, 512, 1024, 1024, 1024, 1024]


def test_a_lasting_fault_sinks_a_grad_scaler_and_leaves_our_scale_alone():
    model, batch = classifier(noisy=False), labelled_batches(1)[0]
    optimizer, scaler = optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    for each in [poisoned(batch)] * 170 + [batch]:
        scaled_step(model, optimizer, scaler, cross_entropy, each)
    assert scaler.get_scale() == 0 and not is_finite(model)

    model, guard = guarded(max_skips=None)
    found = guard.step(cross_entropy, batch).scale
    for _ in range(30):
        guard.step(cross_entropy, poisoned(batch))
        guard.step(lambda model, batch: without_a_derivative(model(batch[0]).float()).sum(), batch)
    assert guard.step(cross_entropy, batch).scale == found
    assert is_finite(model) and guard.skipped == 60

    guard.loss_scale.load_state_dict(scaler.state_dict())
    assert guard.step(cross_entropy, batch).applied


def test_a_fixed_scale_never_moves():
    _, guard = guarded(loss_scale=LossScale(initial=1024, fixed=True, growth_interval=1), policy="skip")
    batch = labelled_batches(1)[0]
    results = [guard.step(times(factor), batch) for factor in (1, 1, 1e4, 1)]
    assert [(result.applied, result.scale) for result in results] == [(ok, 1024) for ok in (True, True, False, True)]
    assert guard.incidents[0].kind == "gradient_overflow"


def test_each_guard_has_its_own_scale_and_a_grad_scalers_state_loads():
    settings = LossScale()
    (_, first), (_, second) = guarded(loss_scale=settings), guarded(loss_scale=settings)
    second.loss_scale.load_state_dict(torch.amp.GradScaler("cpu", init_scale=512).state_dict())
    batch = labelled_batches(1)[0]
    assert first.step(cross_entropy, batch).scale != 512
    assert second.step(cross_entropy, batch).scale == 512


@pytest.mark.parametrize("settings", [{"fixed": True}, {"initial": 0}, {"minimum": 8, "maximum": 4}, {"hysteresis": 0}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ConfigurationError):
        LossScale(**settings)
