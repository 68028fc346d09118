"""GuardedAdam, moment repair, the EMA and master weights on local shards. Each body runs on every rank."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from safetrain import Guard
from safetrain.optim import GuardedAdamW
from tests.helpers import assert_identical, plain_step
from tests.launching import needs_sharding
from tests.sharded.models import batch, is_at_rest, loss_fn, plain, rank, same_everywhere, sharded, whole
from tests.sharded.ranks import on_ranks
from tests.sharded.test_guard import LAYOUTS, described

pytestmark = [pytest.mark.slow, needs_sharding]


def same_batch(number):
    """On two ranks its mean gradient has the bits of one process's."""
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(number)).to(batch(0).device)


@pytest.mark.parametrize(
    ("dtype", "optimizer_class"),
    [
        (torch.float32, GuardedAdamW),
        (torch.bfloat16, GuardedAdamW),
        (torch.bfloat16, torch.optim.AdamW),
        (torch.float16, torch.optim.AdamW),
    ],
)
@on_ranks(2)
def test_shards_are_updated_as_one_process_updates_the_whole(dtype, optimizer_class):
    outcomes = []
    for build in (plain, sharded):
        model = build(dtype=dtype)
        optimizer = optimizer_class(model.parameters(), 1e-2 if dtype == torch.float32 else 1e-6)
        guard = Guard(model, optimizer, precision="fp32", ema_decay=0.9)
        assert all(guard.step(loss_fn, same_batch(number)).applied for number in range(5))
        saved = guard.state_dict()
        outcomes.append(whole([model.state_dict(), optimizer.state_dict()["state"], saved["masters"], saved["ema"]]))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-7)
    assert bool(saved["masters"]) == (optimizer_class is torch.optim.AdamW)
    held = [*saved["ema"]["averages"].values(), *(state["exp_avg"] for state in optimizer.state.values())]
    assert all(isinstance(each, DTensor) and each.dtype == torch.float32 for each in held)


@pytest.mark.parametrize("gathered", [False, True])
@on_ranks(2)
def test_a_guards_state_resumes_exactly_from_shards_or_whole_tensors(gathered):
    def start():
        model = sharded(dtype=torch.float16).eval()
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, Guard(model, optimizer, precision="fp32", ema_decay=0.9)

    first, second = start(), start()
    first[2].step(loss_fn, batch(0))
    for source, target in zip(first, second, strict=True):
        state = source.state_dict()
        if isinstance(source, torch.optim.Optimizer):
            state["state"] = {at: {key: x.clone() for key, x in each.items()} for at, each in state["state"].items()}
        target.load_state_dict(whole(state) if gathered and isinstance(source, Guard) else state)
    for _, _, guard in (first, second):
        guard.step(loss_fn, batch(1))
    assert_identical(whole([each.state_dict() for each in second]), whole([each.state_dict() for each in first]))


@on_ranks(2)
def test_the_ema_is_swapped_in_and_out_after_a_forward_with_no_backward():
    model = sharded().eval()
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), precision="fp32", ema_decay=0.9)
    for number in range(3):
        guard.step(loss_fn, batch(number))
    averaged = plain().eval()
    averaged.load_state_dict(whole(guard.state_dict()["ema"]["averages"]))
    with torch.no_grad():
        before = model(batch(0))
        with guard.ema_weights():
            assert_identical(model(batch(0)), averaged(batch(0)))
        assert_identical(model(batch(0)), before)
    assert guard.step(loss_fn, batch(3)).applied
    assert is_at_rest(model)


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, GuardedAdamW])
@pytest.mark.parametrize(("size", "replicas"), LAYOUTS)
@on_ranks(2)
def test_one_ranks_damaged_moments_are_repaired_and_the_other_shards_stay(size, replicas, optimizer_class):
    states = []
    for damaged in (False, True):
        model = sharded(replicas=replicas)
        optimizer = optimizer_class(model.parameters(), 1e-3)
        guard = Guard(model, optimizer, precision="fp32")
        for number in range(3):
            if damaged and number == 2 and rank() == size - 1:
                optimizer.state[model.stem.weight]["exp_avg_sq"].to_local()[0, 0] = -1.0
            assert guard.step(loss_fn, batch(number)).applied
        states.append(whole(model.state_dict()))
    (incident,) = guard.incidents
    assert (incident.action, incident.tensor, incident.rank) == ("repaired", "stem.weight", size - 1)
    assert same_everywhere(described(guard))
    assert same_everywhere(states[1]["stem.weight"].tolist())
    assert sum(int((states[0][name] != states[1][name]).sum()) for name in states[0]) <= 1
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=2e-3)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
@on_ranks(2)
def test_replicas_that_drifted_apart_are_found(size):
    model = sharded(replicas=2)
    guard = Guard(model, torch.optim.AdamW(model.parameters()), precision="fp32")
    for number in range(3):
        if number == 2 and rank() == size - 1:
            model.stem.weight.detach().to_local().add_(0.1)
        guard.step(loss_fn, batch(number))
    (incident,) = guard.incidents
    assert (incident.action, incident.tensor, incident.rank) == ("repaired", "stem.weight", size - 1)
    assert same_everywhere(whole(model.stem.weight).tolist())


@on_ranks(2)
def test_guarded_adam_alone_matches_torchs_and_skips_on_all_ranks_together():
    states = []
    for optimizer_class in (torch.optim.AdamW, GuardedAdamW):
        model = sharded()
        optimizer = optimizer_class(model.parameters(), 1e-2, fused=True)
        for number in range(3):
            plain_step(model, optimizer, loss_fn, batch(number))
        states.append(whole([model.state_dict(), optimizer.state_dict()["state"]]))
    assert_identical(*states)
    if rank() == 1:
        model.stem.weight.grad.to_local()[0, 0] = torch.nan
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_identical(whole([model.state_dict(), optimizer.state_dict()["state"]]), states[0])
    restored = GuardedAdamW(model.parameters())
    restored.load_state_dict(optimizer.state_dict())
    assert_identical(whole(restored.state_dict()["state"]), states[0][1])
