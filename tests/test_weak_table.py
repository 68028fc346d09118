"""Weak tables that the collector cannot free while Python is walking their references."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import safetrain
from safetrain.weak_table import WeakMarks, WeakTable

DEAD_OBSERVERS = """
import gc
from weakref import WeakKeyDictionary
from safetrain.weak_table import WeakTable

class Key:
    pass

for _ in range(50):
    gc.disable()
    key = Key()
    cycle = [{table}([(key, None)]) for _ in range(12)]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(1)
    gc.enable()
    del key
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Python no longer collects inside an allocation")
def test_a_key_may_die_after_its_tables_have_become_garbage(tmp_path):
    def status(table):
        return subprocess.run([sys.executable, "-c", DEAD_OBSERVERS.format(table=table)], cwd=tmp_path).returncode

    assert status("WeakKeyDictionary") != 0
    assert status("WeakTable") == 0


def test_a_value_goes_with_its_key_or_with_its_table():
    first, second = torch.ones(2), torch.ones(2)
    table = WeakTable([(first, nn.Identity()), (second, nn.Identity())])
    of_first, of_second = weakref.ref(table[first]), weakref.ref(table[second])
    del first
    assert (len(table), of_first(), table.get(second)) == (1, None, of_second())
    del table
    assert of_second() is None


def test_references_of_dead_tables_do_not_pile_up():
    key = torch.ones(2)
    for _ in range(10):
        assert key in WeakMarks([key])
    assert weakref.getweakrefcount(key) == 1


def test_audits_and_traces_leave_no_reference_to_a_weight_for_the_collector():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).bfloat16()
    storages = [weight.untyped_storage() for weight in model.parameters()]
    guard = safetrain.Guard(model, torch.optim.Adam(model.parameters()), precision="bf16")
    gc.collect()
    gc.disable()
    try:
        for value in (1, 2, float("nan"), 3, 4):
            guard.step(lambda model, x: model(x).square().mean(), torch.randn(4, 8).mul(value).bfloat16())
        before = list(map(weakref.getweakrefcount, storages))
        gc.collect()
    finally:
        gc.enable()
    assert list(map(weakref.getweakrefcount, storages)) == before
