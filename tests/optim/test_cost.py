"""Reads, ops and memory of a healthy step, and the entry points for a caller that checks gradients itself."""

import warnings

import pytest
import torch
from torch import nn

from safetrain.optim import GuardedAdamW, repair_moments
from safetrain.optim._slab import AUDIT_EVERY
from safetrain.optim.adam import probe_state, step_checked

from .helpers import Calls, assert_identical, give_gradients, make_params, params_of, snapshot, train


def checked_step(optimizer):
    probe_state(optimizer)
    step_checked(optimizer)


@pytest.mark.parametrize(("step", "reads"), [(GuardedAdamW.step, 1), (checked_step, 0)])
def test_reads_and_ops_do_not_grow_with_the_number_of_tensors(step, reads):
    def record(tensors):
        optimizer = train(GuardedAdamW(make_params(shapes=[(3,)] * tensors)), 2)
        with Calls() as calls:
            step(optimizer)
        return calls

    few, many = record(2), record(50)
    assert few.names == many.names
    assert many.reads == reads


def test_the_full_check_is_rare_and_reads_nothing():
    optimizer = train(GuardedAdamW(make_params()), 1)
    with Calls() as calls:
        for _ in range(AUDIT_EVERY + 5):
            checked_step(optimizer)
    assert calls.names.count("split") == 2  # once for each moment
    assert calls.reads == 0


def test_fp32_weights_take_no_more_memory_than_in_torch():
    def held(cls):
        tensors = [x for state in train(cls(make_params()), 2).state.values() for x in state.values()]
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())

    assert held(GuardedAdamW) == held(torch.optim.AdamW)


def test_a_checked_step_is_a_step_to_hooks_and_schedulers():
    optimizer, fired = GuardedAdamW(make_params()), []
    optimizer.register_step_post_hook(lambda *_: fired.append(True))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    give_gradients(optimizer, 0)
    step_checked(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        schedule.step()
    assert fired == [True]
    assert_identical(snapshot(optimizer), snapshot(train(GuardedAdamW(make_params()), 1)))


@pytest.mark.parametrize("value", [-1.0, 0.0, torch.nan, torch.inf])
def test_the_probe_stays_set_until_the_state_is_repaired(value):
    (weight,) = make_params(shapes=[(1,)])
    optimizer = GuardedAdamW([("weight", weight)])
    assert probe_state(optimizer) is None
    assert probe_state(train(optimizer, 2)).shape == ()
    assert probe_state(optimizer) == 0
    optimizer.state[weight]["exp_avg_sq"].fill_(value)
    assert probe_state(optimizer) == probe_state(optimizer) == 1
    repair_moments(optimizer)
    assert probe_state(optimizer) == 0
    assert optimizer.repairs == {"weight": 1}


def test_state_can_be_lent_to_a_callers_master_weights():
    optimizer = GuardedAdamW(make_params(torch.float16))
    halves = params_of(optimizer)
    masters = [nn.Parameter(p.detach().float()) for p in halves]

    def swap(old, new):
        optimizer.param_groups[0]["params"][:] = new
        optimizer.state.update(
            {b: optimizer.state.pop(a) for a, b in zip(old, new, strict=True) if a in optimizer.state}
        )

    moments = []
    for seed in range(4):
        assert not probe_state(optimizer)
        swap(halves, masters)
        give_gradients(optimizer, seed)
        step_checked(optimizer)
        swap(masters, halves)
        moments.append(optimizer.state[halves[0]]["exp_avg"])
    assert moments[0] is moments[-1]
    reference = train(GuardedAdamW(make_params(torch.float16)), 4)
    assert_identical(masters, [state["master"] for state in reference.state.values()])
