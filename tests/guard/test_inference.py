"""An overflow that shows only outside training is mended there, and training is left as it was."""

import copy
import math

import pytest
import torch
from torch import nn, optim

import safetrain
from safetrain import Guard
from tests.helpers import Counted, Ops, marked_line


class Energy(nn.Module):
    def forward(self, x):
        return (x * x).mean(1, keepdim=True).sqrt() / 100  # here


def network(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Energy(), nn.Linear(1, 3)).to(device)


def guard_for(model, **options):
    return Guard(model, optim.SGD(model.parameters(), 1e-3), precision="fp16", **options)


def square(model, batch):
    return model(batch).float().square().mean()


def inputs(size, device="cpu"):
    return size * torch.randn(6, 8, generator=torch.Generator().manual_seed(1)).to(device)


def summary_of(owner):
    return [(each.kind, each.action, each.module, each.line) for each in owner.incidents]


MENDED = [("forward_overflow", "promoted", "1", marked_line(Energy))]


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_a_model_that_overflows_under_the_guards_autocast_is_mended(without_gradients, device):
    model, loud = network(device).eval(), inputs(2000, device)
    guard, exact = guard_for(model), model(loud)
    with safetrain.autocast("fp16", device):
        assert not model(loud).isfinite().all()
    for _ in range(2):
        with without_gradients(), guard.autocast():
            for _ in range(2):
                torch.testing.assert_close(model(loud).float(), exact, rtol=1e-2, atol=1e-2)
    assert (summary_of(guard), guard.incidents[0].count, guard.promoted) == (MENDED, 1, [])
    assert guard.step(square, inputs(1, device)).applied


def test_a_healthy_call_runs_once_with_one_read_and_leaves_no_trace():
    model = network().eval()
    guard, before, model[1].forward = guard_for(model), set(vars(model)), Counted(lambda x, _: x[:, :1])
    model[1].register_forward_pre_hook(lambda _, args: (*args, None))
    with torch.no_grad(), guard.autocast():
        with Ops() as ops:
            model(inputs(1))
        twin = copy.deepcopy(model)
    assert (model[1].forward.calls, ops.reads) == (1, 1)
    assert set(vars(model)) == set(vars(twin)) == before


class Stream(nn.Module):
    """It keeps a state, draws random numbers, changes its input in place and masks its output."""

    def __init__(self):
        super().__init__()
        self.layers, self.seen = network(), torch.zeros(())

    def forward(self, x, cache=None):
        self.seen = self.seen + 1
        if cache is not None:
            cache.length += 1
        scores = self.layers(x.mul_(2)) + self.seen + torch.rand(3)
        return {"scores": scores.masked_fill(torch.arange(3) == 0, -math.inf)}


def test_a_call_that_is_redone_has_its_effects_once_and_a_mask_is_no_fault():
    model, twin = Stream().eval(), Stream().eval()
    guard = guard_for(model)
    for size, incidents in ((1, 0), (1000, 1), (math.nan, 1)):
        torch.manual_seed(0)
        exact, after = twin(inputs(size)), torch.rand(())
        torch.manual_seed(0)
        with torch.no_grad(), guard.autocast():
            torch.testing.assert_close(model(inputs(size)), exact, rtol=1e-2, atol=1e-2, equal_nan=True)
        assert (torch.rand(()), model.seen, len(guard.incidents)) == (after, twin.seen, incidents)


def test_what_cannot_or_must_not_be_redone_is_left_alone():
    class Cache:
        length = 0

    model, cache = Stream().eval(), Cache()
    guard = guard_for(model)
    with torch.no_grad(), guard.autocast():
        model(inputs(1000), cache)
        assert safetrain.explain(model, inputs(1000), precision="fp16").op == "mul"
    with torch.no_grad(), guard_for(model, policy="skip").autocast():
        assert not model(inputs(1000))["scores"][:, 1:].isfinite().all()
    assert (cache.length, guard.incidents) == (1, [])


@pytest.mark.slow
def test_a_compiled_model_is_mended_and_stays_compiled():
    graphs = []
    model = torch.compile(network().eval(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    guard = guard_for(model)
    for _ in range(3):
        with torch.no_grad(), guard.autocast():
            assert model(inputs(2000)).isfinite().all()
    assert (summary_of(guard), len(graphs)) == (MENDED, 2)
