import random

import numpy as np
import pytest
import torch
from torch import nn

from safetrain import Guard, TrainingHalted
from safetrain.state.snapshots.random_state import RandomState
from tests.helpers import (
    assert_identical,
    classifier,
    cross_entropy,
    is_finite,
    labelled_batches,
    poisoned,
    scaled_step,
    state_of,
)


def warmed_up(precision, device="cpu", **options):
    model = classifier().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    guard = Guard(model, optimizer, precision=precision, scheduler=scheduler, ema_decay=0.9, **options)
    for batch in labelled_batches(5, device=device):
        assert guard.step(cross_entropy, batch).applied

    def everything():
        saved = guard.state_dict()
        ours = [value.clone() for value in saved["ema"]["averages"].values()], saved["loss_scale"]
        return state_of(model, optimizer, scheduler), ours, repr(RandomState.capture(torch.device(device)).numpy)

    return model, guard, everything


def test_a_grad_scaler_skip_still_poisons_batch_norm():
    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    scaled_step(model, optimizer, torch.amp.GradScaler("cpu"), cross_entropy, poisoned(labelled_batches(1)[0]))
    assert model[1].running_mean.isnan().any()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_rejected_step_changes_nothing(precision, device):
    model, guard, everything = warmed_up(precision, device)
    before, random_before = everything(), RandomState.capture(device)

    def noisy_loss(model, batch):
        return cross_entropy(model, batch) * (1 + random.random() + np.random.rand())

    result = guard.step(noisy_loss, *map(poisoned, labelled_batches(2, device=device)))
    assert not result.applied
    assert np.isnan(result.loss)
    assert_identical(everything(), before)
    assert RandomState.capture(device).equals(random_before)
    assert all(weight.grad is None for weight in model.parameters())
    assert (guard.steps, guard.skipped) == (6, 1)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_loss_function_that_raises_changes_nothing(error):
    model, guard, everything = warmed_up("fp16")
    before, batches = everything(), labelled_batches(2)

    def fails_second(model, batch):
        loss = cross_entropy(model, batch)
        if batch is batches[1]:
            raise error
        return loss

    with pytest.raises(error):
        guard.step(fails_second, *batches)
    assert_identical(everything(), before)
    assert all(weight.grad is None for weight in model.parameters())
    assert not torch.is_autocast_enabled("cpu")


def test_a_run_with_a_skipped_batch_equals_the_run_without_it():
    def run(batches):
        model = classifier()
        guard = Guard(model, torch.optim.Adam(model.parameters()), precision="fp32")
        for batch in batches:
            guard.step(cross_entropy, batch)
        return model.state_dict()

    batches = labelled_batches(8)
    assert_identical(run([*batches[:4], poisoned(batches[0]), poisoned(batches[1]), *batches[4:]]), run(batches))


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 3)
        self.register_buffer("average", torch.zeros(8))
        self.register_buffer("mask", torch.tensor([0.0, 0.0, -torch.inf]))

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.mean(0)  # here
        return (self.layer(x.nan_to_num()) + self.mask).softmax(-1)


def test_a_rebound_buffer_is_checked_and_put_back_and_a_mask_buffer_is_healthy():
    model, (good, bad) = Tracker(), labelled_batches(2)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1))
    assert guard.step(cross_entropy, good).applied
    assert guard.incidents == []
    average = model.average
    result = guard.step(cross_entropy, poisoned(bad))
    assert np.isfinite(result.loss) and not result.applied
    assert model.average is average
    assert "reach a buffer" in str(guard.incidents[0])


def test_the_buffers_of_other_models_are_put_back_on_request():
    model, teacher = classifier(), classifier(1).requires_grad_(False)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), also_restore=[teacher])
    guard.step(lambda model, batch: (model(batch[0]) - teacher(batch[0])).sum(), poisoned(labelled_batches(1)[0]))
    assert is_finite(teacher)
    assert teacher[1].num_batches_tracked == 0


def test_a_cache_that_forward_grows_survives_a_redo():
    class Cached(nn.Linear):
        length = 0

        def forward(self, x):
            if len(x) > self.length:
                self.length = len(x)
                self.register_buffer("table", torch.arange(float(len(x)))[:, None], persistent=False)
            return super().forward(x) + self.table[: len(x)]

    model = Cached(8, 3)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), precision="fp16")
    assert guard.step(cross_entropy, labelled_batches(1, size=4)[0]).applied
    assert guard.step(lambda m, b: 1e4 * cross_entropy(m, b), labelled_batches(1, size=9)[0]).applied
    assert guard.redone == 1


@pytest.mark.parametrize(("pattern", "steps"), [([True], 10), ([True] * 9 + [False], 19)])
def test_a_run_that_does_little_but_skip_halts_with_its_state_intact(pattern, steps):
    model, guard, _ = warmed_up("fp16", max_skips=10)
    batch = labelled_batches(1)[0]
    with pytest.raises(TrainingHalted) as halt:
        for is_bad in pattern * 30:
            guard.step(cross_entropy, poisoned(batch) if is_bad else batch)
    assert (halt.value.incident.kind, halt.value.incident.action) == ("bad_input", "halted")
    assert guard.steps == 5 + steps
    assert is_finite(model)
    assert guard.step(cross_entropy, batch).applied


def test_an_unlucky_random_draw_does_not_return_for_ever():
    def loss_fn(model, batch):
        return cross_entropy(model, batch) * (torch.rand(()) - 0.2).sqrt()

    model = classifier(noisy=False)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.01))
    applied = [guard.step(loss_fn, batch).applied for batch in labelled_batches(60)]
    assert 35 < sum(applied) < 60
    assert [incident.action for incident in guard.incidents] == ["skipped", "redrawn"]


@pytest.mark.parametrize(
    ("uniform", "normal"), [(np.random.rand, np.random.randn), (random.random, lambda: random.gauss(0, 1))]
)
def test_the_state_is_captured_after_every_kind_of_draw(uniform, normal):
    """Normal numbers come in pairs, and taking the second leaves the generator itself as it was."""
    cpu = torch.device("cpu")
    for draw in [uniform, normal, normal, normal] * 4:
        state = RandomState.capture(cpu)
        first = draw()
        state.restore(cpu)
        assert draw() == first


def test_steps_leave_no_global_state_behind():
    def global_state():
        keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
        flags = torch.is_anomaly_enabled(), torch._C._is_multithreading_enabled(), torch.get_autocast_dtype("cpu")
        return repr(keys), modes, flags, len(nn.modules.module._global_forward_hooks)

    before = global_state()
    model, guard, _ = warmed_up("fp16")
    x, y = labelled_batches(1)[0]
    guard.step(cross_entropy, poisoned((x, y)))
    guard.step(cross_entropy, (x * 1e5, y))
    assert guard.promoted
    assert global_state() == before
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())
