"""A mend, an audit or a trace never costs the run its memory."""

import copy
import gc

import pytest
import torch
from torch import nn

from safetrain import Guard, TrainingHalted
from safetrain.update import state_checks
from tests.helpers import assert_identical, classifier, cross_entropy, labelled_batches, plain_step, poisoned, state_of


def square(model, x):
    return model(x).float().square().mean()


def half_model(dtype=torch.bfloat16):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return nn.Sequential(*[nn.Linear(128, 128) for _ in range(8)]).to("cuda", dtype)


def test_only_the_tensors_whose_updates_round_away_get_masters(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 3)).to(device, torch.bfloat16)
    guard = Guard(model, torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), precision="bf16")
    guard.step(square, torch.randn(8, 64, device=device))
    assert list(guard.state_dict()["masters"]) == ["1.weight"]
    assert "1 of the 6 tensors" in guard.incidents[0].outcome


@pytest.mark.parametrize("bytes_each", [9.5, 12, 14, 18, 40])
def test_masters_take_only_the_memory_that_there_is(bytes_each, simulator):
    gc.collect()
    simulator.limit_memory(int(bytes_each * 8 * 129 * 128))  # A plain loop needs 8 bytes for each parameter.
    model = half_model()
    guard = Guard(model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True))
    x = torch.randn(2, 128, device="cuda", dtype=torch.bfloat16)
    assert all(guard.step(square, x).applied for _ in range(6))
    count, actions = len(guard.state_dict()["masters"]), {incident.action for incident in guard.incidents}
    if bytes_each >= 18:
        assert (count, actions) == (16, {"master_weights"})
    elif bytes_each > 9.5:
        assert 8 <= count < 16 and actions == {"master_weights", "reported"}
        assert any("no memory" in incident.outcome for incident in guard.incidents)


def test_fp16_weights_without_room_for_masters_halt_before_adam_ruins_them(simulator):
    model = half_model(torch.float16)
    before = [{name: value.cpu() for name, value in model.state_dict().items()}]
    simulator.limit_memory(5 * 8 * 129 * 128)
    with pytest.raises(TrainingHalted, match="no memory for master weights"):
        Guard(model, torch.optim.AdamW(model.parameters())).step(square, torch.ones(2, 128, device="cuda"))
    assert_identical(state_of(model.cpu()), before)


class Tight(nn.Module):
    """Runs out of memory whenever `short(x)` says so."""

    def __init__(self, short):
        super().__init__()
        self.short = short

    def forward(self, x):
        if self.short(x):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x


def test_a_watched_pass_that_does_not_fit_is_given_up(caplog):
    def is_watched(_):
        return torch._C._len_torch_dispatch_stack() > 0

    model, batches = classifier(noisy=False).append(Tight(is_watched)), labelled_batches(6)
    batches[4] = poisoned(batches[4])
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), precision="fp16")
    assert [guard.step(cross_entropy, batch).applied for batch in batches] == [True] * 4 + [False, True]
    assert "OutOfMemoryError" in caplog.text and [incident.action for incident in guard.incidents] == ["skipped"]


def test_a_check_of_the_state_that_does_not_fit_is_given_up(monkeypatch, caplog):
    def no_room(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(state_checks, "may_need_repair", no_room)
    model, batches = classifier(noisy=False), labelled_batches(4)
    twin = copy.deepcopy(model)
    guard, optimizer = Guard(model, torch.optim.Adam(model.parameters())), torch.optim.Adam(twin.parameters())
    for batch in batches:
        guard.step(cross_entropy, batch)
        plain_step(twin, optimizer, cross_entropy, batch)
    assert_identical(model.state_dict(), twin.state_dict())
    assert "ran out of memory, and was given up" in caplog.text


def test_a_promotion_that_stops_fitting_is_taken_back():
    class Layer(nn.Linear):
        def forward(self, x):
            return tight(super().forward(x))

    tight = Tight(lambda x: len(x) > 4 and x.dtype == torch.float32)
    model = nn.Sequential(Layer(4, 4), nn.Tanh())
    guard = Guard(model, torch.optim.SGD(model.parameters(), 1e-3), precision="fp16")
    assert guard.step(square, torch.full((2, 4), 1e5)).applied and guard.promoted == ["0"]
    assert guard.step(square, torch.ones(8, 4)).applied and guard.promoted == []
    assert "ran out of memory" in guard.incidents[-1].detail
    tight.short = lambda x: True
    with pytest.raises(torch.OutOfMemoryError):
        guard.step(square, torch.ones(8, 4))
