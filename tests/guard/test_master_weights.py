"""Master weights give the results of fp32 ones in less memory, and give way to a step that does not fit."""

import copy
import gc

import pytest
import torch
from torch import nn, optim

from safetrain import Guard
from safetrain.compare.meters import peak_bytes
from safetrain.optim import GuardedAdam
from safetrain.update.half_weights import make_room
from safetrain.update.remainders import MasterBlock, join
from tests.helpers import assert_identical, state_of
from tests.sessions import engine_of

HALVES = [torch.bfloat16, torch.float16]


def square(model, x):
    return model(x.to(model[0].weight.dtype)).float().square().mean()


def net(dtype, device="cpu"):
    """Its first weight is updated in several parts, and the small ones share a block."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(200, 251), nn.LayerNorm(251), nn.Linear(251, 3)).to(device, dtype)


def batches(count, device="cpu"):
    return torch.randn(count, 4, 200, generator=torch.Generator().manual_seed(1)).to(device)


def with_all_masters(model, optimizer, **options):
    guard = Guard(model, optimizer, precision="fp32", **options)
    engine_of(guard).updater.masters.add(list(model.parameters()))
    return guard


def masters_of(guard):
    return [entry["weight"] for entry in guard.state_dict()["masters"].values()]


def give_way(guard):
    return make_room(engine_of(guard).updater, engine_of(guard).trained.ranks)


def plain_masters(model, make, data, max_norm=None):
    """The textbook loop: an fp32 copy of each weight, all updated at once."""
    masters = [nn.Parameter(weight.detach().float()) for weight in model.parameters()]
    optimizer = make(masters)
    getattr(optimizer, "train", lambda: None)()
    for x in data:
        gradients = torch.autograd.grad(square(model, x), list(model.parameters()))
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient.float()
        if max_norm:
            nn.utils.clip_grad_norm_(masters, max_norm)
        optimizer.step()
        with torch.no_grad():
            for weight, master in zip(model.parameters(), masters, strict=True):
                weight.copy_(master)
    return [master.detach() for master in masters]


def assert_moved_alike(found, expected, start):
    found, expected = (nn.utils.parameters_to_vector(each) for each in (found, expected))
    moved = expected - nn.utils.parameters_to_vector(start).float()
    assert (found - expected).norm() <= 1e-3 * moved.norm() != 0


@pytest.mark.parametrize("dtype", HALVES)
def test_a_remainder_holds_its_master(dtype, device):
    torch.manual_seed(0)
    exact = torch.randn(300_000) * 10 ** torch.empty(300_000).uniform_(-9, 4)
    edges = torch.tensor([0, -0.0, 1, 1 - 2**-24, 1 + 2**-8, 1 + 2**-11, 65504, torch.inf, -torch.inf])
    exact = torch.cat([exact, edges]).to(device)
    weight = torch.empty_like(exact, dtype=dtype)
    block = MasterBlock([weight], 1)
    block.allocate()
    block.write(exact.clone())
    found = block.read()
    assert torch.equal(weight, exact.to(dtype)) and torch.equal(found.to(dtype), weight)
    if dtype == torch.bfloat16:
        assert (found.view(torch.int32) - exact.view(torch.int32)).abs().max() <= 1
        assert (found != exact).sum() < 10
    else:
        assert ((found == exact) | ((exact.abs() < 2**-16) & ((found - exact).abs() <= 2**-40))).all()
    block.load([exact])
    assert torch.equal(block.read(), exact)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("remainder", [-32767, -1, 1, 32767])
def test_no_remainder_changes_any_weight(dtype, remainder, device):
    weights = torch.arange(-(2**15), 2**15).short().view(dtype).to(device)
    remainders = torch.full_like(weights, remainder, dtype=torch.int16)
    masters = join(weights, remainders, out=torch.empty_like(weights, dtype=torch.float32))
    torch.testing.assert_close(masters.to(dtype), weights, rtol=0, atol=0, equal_nan=True)
    if dtype == torch.bfloat16:
        assert torch.equal(masters.view(torch.int32) != weights.float().view(torch.int32), (weights / weights) == 1)


def test_fp16_masters_halfway_between_two_weights_come_back(device):
    weights = torch.arange(0x7C00).short().view(torch.float16).float()
    halfway = (weights[1:] + weights[:-1]) / 2
    exact = torch.cat([halfway, -halfway]).to(device)
    block = MasterBlock([torch.empty_like(exact, dtype=torch.float16)], 1)
    block.allocate()
    block.write(exact.clone())
    assert (block.read() - exact).abs().max() <= 2**-40


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [0.0, -0.0, 1.0, 1.9921875, -torch.inf])
def test_a_write_to_the_weights_wins_over_their_remainders(dtype, value):
    weight = torch.empty(200_000, dtype=dtype)
    block = MasterBlock([weight], 1)
    block.allocate()
    block.write(torch.randn(200_000))
    weight.fill_(value)
    assert torch.equal(block.read().to(dtype), weight)


class CountsAndNormalises(optim.AdamW):
    """As Prodigy's, its step depends on all gradients, and on how often it was called."""

    calls = 0

    def step(self, closure=None):
        self.calls += 1
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01 / self.calls)
        super().step()


OPTIMIZERS = {
    **{
        name: lambda weights, name=name: getattr(optim, name)(weights, 1e-4)
        for name in (
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adamax",
            "AdamW",
            "ASGD",
            "NAdam",
            "RAdam",
            "RMSprop",
            "Rprop",
        )
    },
    "fused": lambda weights: optim.Adam(weights, 1e-4, amsgrad=True, fused=True),
    "foreach": lambda weights: optim.AdamW(weights, 1e-4, foreach=True),
    "momentum": lambda weights: optim.SGD(weights, 1e-3, momentum=0.9, weight_decay=0.1),
    "subclass": lambda weights: CountsAndNormalises(weights, 1e-4),
    "transformers": lambda weights: pytest.importorskip("transformers.optimization").Adafactor(weights),
    "schedule-free": lambda weights: pytest.importorskip("schedulefree").AdamWScheduleFree(weights, 1e-4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_is_that_of_whole_fp32_masters(name):
    model, data = net(torch.bfloat16), batches(4)
    optimizer = OPTIMIZERS[name](list(model.parameters()))
    guard = with_all_masters(model, optimizer, max_grad_norm=0.5)
    getattr(optimizer, "train", lambda: None)()
    assert all(guard.step(square, x).applied for x in data)
    expected = plain_masters(net(torch.bfloat16), OPTIMIZERS[name], data, max_norm=0.5)
    assert_moved_alike(masters_of(guard), expected, net(torch.bfloat16).parameters())


def test_small_weights_share_a_call_of_the_optimizer_wherever_they_lie(monkeypatch):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))).bfloat16()
    guard = with_all_masters(model, optim.AdamW(model.parameters(), fused=True))
    stock, sizes = torch._fused_adamw_, []

    def counted(weights, *rest, **options):
        sizes.append(sum(weight.numel() for weight in weights))
        stock(weights, *rest, **options)

    monkeypatch.setattr(torch, "_fused_adamw_", counted)
    guard.step(square, torch.randn(2, 128))
    assert sizes == [4 * 128, *[128 * 128] * 4]


def test_sparse_gradients_and_channels_last_weights():
    def run(dtype):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(300, 64, sparse=True), nn.Conv2d(64, 40, 3)]).bfloat16().to(dtype)
        model[1].to(memory_format=torch.channels_last)
        start = [weight.detach().float().clone() for weight in model.parameters()]
        guard = with_all_masters(model, optim.SGD(model.parameters(), 1e-4)) if dtype != torch.float32 else None
        guard = guard or Guard(model, optim.SGD(model.parameters(), 1e-4))
        for _ in range(3):
            guard.step(lambda m, at: m[1](m[0](at).permute(0, 3, 1, 2)).float().sum(), torch.arange(9).view(1, 3, 3))
        ends = masters_of(guard) if dtype != torch.float32 else model.parameters()
        return [end - first for end, first in zip(ends, start, strict=True)]

    for found, expected in zip(run(torch.bfloat16), run(torch.float32), strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("dtype", HALVES)
def test_step_hooks_run_once_and_see_true_gradients_and_new_weights(dtype):
    model, seen = net(dtype), []
    optimizer = optim.SGD(model.parameters(), 0.5)

    def look(*_):
        norm = torch.stack([weight.grad.float().norm() for weight in model.parameters()]).norm()
        seen.append((norm.item(), model[2].bias.clone()))

    optimizer.register_step_pre_hook(look)
    optimizer.register_step_pre_hook(lambda *_: model[0].weight.grad.zero_() is None or None)
    optimizer.register_step_post_hook(look)
    with_all_masters(model, optimizer, max_grad_norm=0.1).step(square, batches(1)[0])
    (norm, before), (_, after) = seen
    assert norm == pytest.approx(0.1, rel=0.01)
    assert torch.equal(after, model[2].bias) and not torch.equal(before, after)
    assert torch.equal(model[0].weight, net(dtype)[0].weight)


def test_tiny_fp16_gradients_are_unscaled_in_fp32(device):
    model = nn.Linear(1, 1, bias=False).to(device, torch.float16)
    nn.init.ones_(model.weight)
    guard = Guard(model, optim.SGD(model.parameters(), 1e4), precision="fp16")
    guard.step(lambda m, x: m(x).float().sum() * 1e-8, torch.ones(1, 1, device=device))
    assert 1 - masters_of(guard)[0].item() == pytest.approx(1e-4, rel=0.01)


def test_the_ema_averages_the_masters():
    model = net(torch.bfloat16)
    guard = with_all_masters(model, optim.AdamW(model.parameters(), 1e-5), ema_decay=0.05)
    expected = [weight.detach().float() for weight in model.parameters()]
    for x in batches(3):
        guard.step(square, x)
        expected = [old.lerp(new, 0.95) for old, new in zip(expected, masters_of(guard), strict=True)]
    assert_identical(list(guard.state_dict()["ema"]["averages"].values()), expected)


@pytest.mark.parametrize("layers", [3, 12])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.slow_on_cuda
def test_the_peak_is_below_that_of_fp32_weights(layers, fused, device):
    def train(dtype):
        model = nn.Sequential(*(nn.Linear(384, 2048 // layers, dtype=dtype, device=device) for _ in range(layers)))
        optimizer = optim.AdamW(model.parameters(), 1e-5, fused=fused)
        guard = Guard(model, optimizer, precision="fp32")
        x = torch.randn(2, 384, device=device, dtype=dtype)
        for _ in range(3):
            guard.step(lambda m, x: sum(layer(x).float().square().mean() for layer in m), x)
        assert dtype == torch.float32 or guard.incidents[0].action == "master_weights"

    def peak(dtype):
        if device.type == "cuda":  # There, old garbage that is freed meanwhile would lower the peak.
            gc.collect()
        return peak_bytes(lambda: train(dtype), torch.device(device))

    assert max(map(peak, HALVES)) < peak(torch.float32)


def test_the_message_states_what_masters_add():
    model = nn.Sequential(nn.Linear(1000, 1000, bias=False)).bfloat16()
    guard = Guard(model, optim.AdamW(model.parameters(), 1e-6))
    guard.step(square, torch.randn(2, 1000))
    outcome = guard.incidents[0].outcome
    assert "add 6 MB" in outcome and "2 MB for their extra digits and 4 MB for optimizer state" in outcome
    assert "about 1.26 MB more" in outcome and "may be too high" in outcome


def state_dtypes(optimizer):
    return {value.dtype for state in optimizer.state.values() for key, value in state.items() if key != "step"}


def test_masters_give_way_by_degrees_and_do_not_come_back():
    model, data = net(torch.bfloat16), batches(12)
    optimizer = optim.AdamW(model.parameters(), 1e-5)
    guard = Guard(model, optimizer, audit_every=1)
    for x in data[:3]:
        guard.step(square, x)
    before = masters_of(guard)
    assert give_way(guard) and state_dtypes(optimizer) == {torch.bfloat16}
    assert_identical(masters_of(guard), before)
    guard.step(square, data[3])
    assert state_dtypes(optimizer) == {torch.bfloat16}
    assert 0.5e-5 < (masters_of(guard)[0] - before[0]).abs().mean() * 2 < 4e-5
    assert give_way(guard) and not give_way(guard)
    assert all(guard.step(square, x).applied for x in data[4:])
    assert not masters_of(guard) and state_dtypes(optimizer) == {torch.bfloat16}


def test_a_pass_that_does_not_fit_beside_masters_is_redone(simulator):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    size = 8 * 256 * 257
    simulator.limit_memory(20 * size)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).to("cuda", torch.bfloat16)
    guard = Guard(model, optim.AdamW(model.parameters(), 1e-5, fused=True), precision="fp32")

    def hungry(model, bytes_each):
        torch.empty(bytes_each * size, dtype=torch.uint8, device="cuda")
        return square(model, torch.randn(2, 256, device="cuda"))

    for bytes_each, has_masters in ((1, True), (1, True), (10, True), (13, False), (1, False)):
        assert guard.step(hungry, bytes_each).applied
        assert bool(engine_of(guard).updater.masters.of) == has_masters


def test_fp16_weights_under_adam_stay_finite_when_masters_give_way(device):
    model, data = net(torch.float16, device), batches(8, device)
    model[1].weight.data[:9] = 0  # Some gradients are 0 then.
    twin = copy.deepcopy(model)
    square(twin, data[0]).backward()
    optim.Adam(twin.parameters(), 1e-3).step()
    assert not all(weight.isfinite().all() for weight in twin.parameters())

    optimizer = optim.Adam(model.parameters(), 1e-3)
    guard = Guard(model, optimizer, precision="fp16")
    first = guard.step(square, data[0]).loss
    while give_way(guard):
        assert all(guard.step(square, x).applied for x in data)
    assert engine_of(guard).updater.masters.remainder_bytes() == 0 and state_dtypes(optimizer) == {torch.bfloat16}
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert guard.step(square, data[0]).loss < first


class KeepsFp32State(optim.Optimizer):
    """As bitsandbytes' optimizers, it has no kernel for state in another dtype."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 5e-5})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            if not state:
                state.update(mean=torch.zeros_like(weight, dtype=torch.float32), last=torch.zeros_like(weight))
            assert (state["mean"].dtype, state["last"].dtype) == (torch.float32, weight.dtype)
            weight.sub_(state["mean"].lerp_(weight.grad.float(), 0.1).sign() * 5e-5)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("resumed", [False, True])
def test_state_that_was_fp32_is_never_narrowed(dtype, resumed):
    def build():
        model = net(dtype)
        optimizer = KeepsFp32State(model.parameters())
        return model, optimizer, Guard(model, optimizer)

    owners, data = build(), batches(2)
    owners[2].step(square, data[0])
    if resumed:
        states, owners = state_of(*owners), build()
        for owner, state in zip(owners, states, strict=True):
            owner.load_state_dict(state)
        for weight, state in zip(owners[0].parameters(), states[1]["state"].values(), strict=True):
            owners[1].state[weight]["mean"] = state["mean"]  # As such an optimizer's own loading does.
    assert masters_of(owners[2]) and give_way(owners[2]) and not give_way(owners[2])
    assert owners[2].step(square, data[1]).applied


def test_fp32_state_that_the_user_gave_to_torchs_optimizer_stays():
    model = net(torch.bfloat16)
    optimizer = optim.SGD(model.parameters(), 1e-5, momentum=0.9)
    for weight in model.parameters():
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight, dtype=torch.float32)
    guard = Guard(model, optimizer)
    guard.step(square, batches(1)[0])
    assert give_way(guard) and not masters_of(guard) and state_dtypes(optimizer) == {torch.float32}


@pytest.mark.parametrize("dtype", HALVES)
def test_saved_masters_load_before_or_after_their_weights(dtype):
    def build():
        model = net(dtype)
        optimizer = optim.AdamW(model.parameters(), 1e-4)
        return model, optimizer, with_all_masters(model, optimizer)

    owners, twins, data = build(), build(), batches(6)
    for x in data[:3]:
        owners[2].step(square, x)
    states = state_of(*owners)
    for at in (1, 2, 0):
        twins[at].load_state_dict(states[at])
    for x in data[3:]:
        owners[2].step(square, x)
        twins[2].step(square, x)
    assert_identical(state_of(*twins), state_of(*owners))


def test_no_foreach_copy_mixes_dtypes(monkeypatch):

    stock, mixed = torch._foreach_copy_, []

    def watched(targets, sources):
        mixed.extend(len({each.dtype for each in tensors}) > 1 for tensors in (targets, sources))
        stock(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", watched)
    model = nn.ModuleList(nn.Linear(4, 4, dtype=dtype) for dtype in (*HALVES, torch.float32))
    guard = Guard(model, GuardedAdam(model.parameters()), ema_decay=0.9)
    guard.step(lambda m, x: sum(each(x.to(each.weight.dtype)).float().sum() for each in m), torch.randn(2, 4))
    averages = guard.state_dict()["ema"]["averages"]
    with guard.ema_weights():
        assert all(torch.equal(w, averages[name].to(w.dtype)) for name, w in model.named_parameters())
    assert mixed and not any(mixed)


@pytest.mark.parametrize("dtype", HALVES)
def test_remainders_in_host_memory_give_the_same_results(dtype, simulator):
    ends = []
    for moves in (False, True):
        model = net(dtype, "cuda")
        guard = with_all_masters(model, optim.AdamW(model.parameters(), 1e-5), ema_decay=0.9)
        for step, x in enumerate(batches(5, "cuda")):
            if moves and step == 2:
                assert engine_of(guard).updater.masters.move_remainders_to_host()
            guard.step(square, x)
        ends.append(state_of(model, guard))
    assert_identical(*ends)


def test_the_masters_of_a_large_model_are_saved_to_host_memory_and_load_from_there(simulator):
    def build():
        model = nn.Sequential(nn.Linear(200, 6000)).to("cuda", torch.float16)
        optimizer = optim.AdamW(model.parameters(), 1e-5)
        return model, optimizer, Guard(model, optimizer, precision="fp32")

    owners, twins = build(), build()
    owners[2].step(square, batches(1, "cuda")[0])
    assert {master.device.type for master in masters_of(owners[2])} == {"cpu"}
    for twin, state in zip(twins, state_of(*owners), strict=True):
        twin.load_state_dict(state)
    assert_identical(masters_of(twins[2]), masters_of(owners[2]))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("stages", [1, 2])
def test_a_run_resumes_exactly_after_its_masters_gave_way(dtype, stages):
    def build():
        model = net(dtype)
        optimizer = optim.AdamW(model.parameters(), 1e-5)
        return model, optimizer, Guard(model, optimizer, audit_every=1)

    owners, twins, data = build(), build(), batches(7)
    for x in data[:3]:
        owners[2].step(square, x)
    assert all(give_way(owners[2]) for _ in range(stages))
    for twin, state in zip(twins, state_of(*owners), strict=True):
        twin.load_state_dict(state)
    for x in data[3:]:
        owners[2].step(square, x)
        twins[2].step(square, x)
    assert_identical(state_of(*twins), state_of(*owners))


@pytest.mark.parametrize("dtype", HALVES)
def test_an_update_that_does_not_fit_beside_masters_is_still_made(dtype, simulator):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    size = 8 * 256 * 257
    simulator.limit_memory(30 * size)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).to("cuda", dtype)
    guard = Guard(model, optim.AdamW(model.parameters(), 1e-5), precision="fp32")
    x = torch.randn(2, 256, device="cuda")
    for _ in range(5):
        guard.step(square, x)
    before = masters_of(guard)[-1].cpu()
    taken = torch.empty(int(15.5 * size), dtype=torch.uint8, device="cuda")  # The pass takes 14 bytes each.
    assert guard.step(square, x).applied and "stored in bf16" in guard.incidents[-1].outcome
    del taken
    assert not torch.equal(masters_of(guard)[-1].cpu(), before)
