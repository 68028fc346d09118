"""An update that has begun is finished and counted, or else known to be torn."""

import copy
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from safetrain import CheckpointError, Guard, Trainer, TrainingHalted
from tests.helpers import Counted, assert_identical, classifier, cross_entropy, labelled_batches, plain_step, state_of


class Disturbed(torch.optim.Optimizer):
    """SGD that calls `disturb` after its first tensor."""

    def __init__(self, parameters, disturb=lambda: None):
        super().__init__(parameters, {"lr": 0.1})
        self.disturb = disturb

    @torch.no_grad()
    def step(self, closure=None):
        for at, weight in enumerate(self.param_groups[0]["params"]):
            weight.sub_(weight.grad, alpha=0.1)
            if at == 0:
                self.disturb()


def fail():
    raise MemoryError("no room")


def moved(model, start):
    return [not torch.equal(weight, start[0][name]) for name, weight in model.named_parameters()]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_update(number):
    previous = signal.signal(number, signal.default_int_handler)
    try:
        [batch], model = labelled_batches(1), classifier(noisy=False)
        start, optimizer = state_of(model), Disturbed(model.parameters(), lambda: signal.raise_signal(number))
        with pytest.raises(KeyboardInterrupt):
            plain_step(model, optimizer, cross_entropy, batch)
        assert moved(model, start) == [True, False, False, False]

        model.load_state_dict(start[0])
        guard = Guard(model, optimizer, ema_decay=0.9)
        with pytest.raises(KeyboardInterrupt):
            guard.step(cross_entropy, batch)
        assert all(moved(model, start))
        assert (guard.steps, guard.state_dict()["ema"]["updates"], guard.incidents) == (1, 1, [])
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)


def test_a_schedulers_error_comes_after_a_whole_step():
    class Failing:
        def step(self):
            raise ValueError("past the end")

    [batch], model, twin = labelled_batches(1), classifier(), classifier()
    optimizer = torch.optim.Adam(model.parameters())
    other = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    guard = Guard(model, optimizer, scheduler=[Failing(), other], ema_decay=0.9)
    torch.manual_seed(0)
    with pytest.raises(ValueError, match="past the end"):
        guard.step(cross_entropy, batch)
    torch.manual_seed(0)
    plain_step(twin, torch.optim.Adam(twin.parameters()), cross_entropy, batch)
    assert_identical(model.state_dict(), twin.state_dict())
    assert (guard.steps, other.last_epoch, guard.state_dict()["ema"]["updates"]) == (1, 1, 1)


def test_a_torn_state_is_named_and_is_neither_trained_nor_saved():
    [batch], model = labelled_batches(1), classifier(noisy=False)
    guard = Guard(model, optimizer := Disturbed(model.parameters()))
    guard.step(cross_entropy, batch)
    saved, optimizer.disturb = state_of(model, guard), fail
    with pytest.raises(MemoryError) as raised:
        guard.step(cross_entropy, batch)
    assert "torn" in raised.value.__notes__[0]
    assert [(i.kind, i.action) for i in guard.incidents] == [("optimizer_state", "halted")]
    optimizer.disturb = lambda: None
    with pytest.raises(CheckpointError, match="torn"):
        guard.state_dict()
    with pytest.raises(TrainingHalted, match="torn"):
        guard.step(cross_entropy, batch)
    model.load_state_dict(saved[0])
    guard.load_state_dict(saved[1])
    assert guard.step(cross_entropy, batch).applied


def test_a_trainer_keeps_only_checkpoints_from_before_the_tear(tmp_path):
    class Classifier(Trainer):
        def compute_loss(self, model, batch):
            if self.step == 3:
                optimizer.disturb = fail
            return cross_entropy(model, batch)

    model = classifier()
    optimizer = Disturbed(model.parameters())
    with pytest.raises(MemoryError):
        Classifier(model, optimizer, output_dir=tmp_path, checkpoint_every=2, progress=False).fit(labelled_batches(6))
    assert [path.name for path in (tmp_path / "checkpoints").glob("step-*")] == ["step-00000002"]
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("write", [lambda g: g.data.mul_(torch.nan), lambda g: g.numpy().fill(float("inf"))])
def test_what_a_hook_writes_without_a_trace_is_checked(write):
    model = classifier()
    before = state_of(model)
    guard = Guard(model, torch.optim.Adam(model.parameters()), before_update=lambda grads: write(grads["0.weight"]))
    assert not guard.step(cross_entropy, labelled_batches(1)[0]).applied
    assert_identical(state_of(model), before)
    assert guard.incidents[0].op == "before_update"


def test_after_a_device_side_assert_nothing_is_replayed_or_saved(simulator, tmp_path):
    model = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()).cuda()
    twin, x = copy.deepcopy(model), torch.full((2, 2), torch.nan, device="cuda")
    loss_fn = Counted(lambda model, x: F.binary_cross_entropy(model(x), torch.ones(2, 1, device="cuda")))
    with pytest.raises(torch.AcceleratorError):
        loss_fn(twin, x)
    simulator.asserted, loss_fn.calls = False, 0

    guard = Guard(model, torch.optim.Adam(model.parameters()), precision="fp32", output_dir=tmp_path, save_incidents=1)
    with pytest.raises(torch.AcceleratorError) as raised:
        guard.step(loss_fn, x)
    assert loss_fn.calls == 1 and not isinstance(raised.value.__context__, torch.AcceleratorError)
    assert any("binary_cross_entropy" in str(entry.statement) for entry in raised.traceback)
    assert "binary_cross_entropy or multinomial" in raised.value.__notes__[0]
    assert [path.name for path in tmp_path.iterdir()] == ["incidents.jsonl"]
