import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from safetrain import Guard, TrainingHalted
from safetrain.optim import GuardedAdam
from tests.helpers import (
    assert_identical,
    classifier,
    cross_entropy,
    is_finite,
    labelled_batches,
    plain_step,
    state_of,
)


class Block(nn.Module):
    def __init__(self, gain, reentrant=None):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.reentrant = reentrant
        with torch.no_grad():
            self.up.weight *= gain
            self.down.weight *= gain

    def branch(self, x):
        return self.down(self.up(self.norm(x)))

    def forward(self, x):
        x = x.float()
        return x + (
            self.branch(x) if self.reentrant is None else checkpoint(self.branch, x, use_reentrant=self.reentrant)
        )


def tower(reentrant=None):
    torch.manual_seed(0)
    blocks = [Block(gain, reentrant) for gain in (1, 600, 1, 600)]
    return nn.Sequential(nn.Linear(8, 8), *blocks, nn.LayerNorm(8), nn.Linear(8, 3))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_only_the_layers_that_overflow_move_to_fp32(reentrant, device):
    model, batches = tower(reentrant).to(device), labelled_batches(6, device=device)
    exact = cross_entropy(model, batches[0]).item()
    with torch.autocast(device.type, dtype=torch.float16):
        assert cross_entropy(model, batches[0]).isnan()
    guard = Guard(model, optim.AdamW(model.parameters(), 1e-4), precision="fp16")
    results = [guard.step(cross_entropy, batch) for batch in batches]
    assert all(result.applied for result in results)
    assert results[0].loss == pytest.approx(exact, rel=1e-2)
    assert guard.promoted == ["2.down", "4.down"]
    assert (guard.incidents[0].action, guard.incidents[0].module) == ("promoted", "2.down")
    assert "To make that permanent" in str(guard.incidents[0])


def test_a_promotion_leaves_the_model_alone_and_survives_saving():
    model, batch = tower(), labelled_batches(1)[0]
    keys = list(model.state_dict())
    guard = Guard(model, optim.SGD(model.parameters(), 0.01), precision="fp16")
    guard.step(cross_entropy, batch)
    assert list(model.state_dict()) == keys
    assert b"safetrain" not in pickle.dumps(model)
    with guard.autocast():
        assert cross_entropy(model, batch).isfinite()

    file = io.BytesIO()
    torch.save(guard.state_dict(), file)
    twin = copy.deepcopy(model)
    resumed = Guard(twin, optim.SGD(twin.parameters(), 0.01))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed.step(cross_entropy, batch).loss == guard.step(cross_entropy, batch).loss
    assert (resumed.precision, resumed.promoted, resumed.incidents) == ("fp16", guard.promoted, guard.incidents)


def test_a_promotion_reaches_a_compiled_model():
    torch.compiler.reset()
    model, (x, y) = classifier(noisy=False), labelled_batches(1)[0]
    guard = Guard(torch.compile(model, backend="aot_eager"), optim.SGD(model.parameters(), 0.01), precision="fp16")
    assert all(guard.step(cross_entropy, (x * (1e5 if step > 4 else 1), y)).applied for step in range(9))
    assert guard.promoted == ["0"]


@pytest.mark.parametrize("cast", [lambda x: x, lambda x: x.half(), lambda x: x.to(torch.float16)])
def test_a_culprit_in_the_loss_function_moves_to_fp32_without_the_model(cast):
    model, dtypes = classifier(noisy=False), []
    model[2].register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))

    def loss_fn(model, batch):
        error = cast(model(batch[0])) * 1000
        return (error * error).mean() / 1e6

    guard = Guard(model, optim.SGD(model.parameters(), 0.01), precision="fp16")
    assert all(guard.step(loss_fn, batch).applied for batch in labelled_batches(5))
    assert guard.promoted == ["<loss function>"]
    assert dtypes[-1] == torch.float16


def test_rounding_in_the_layer_before_the_culprit_is_mended_there():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1), nn.Sigmoid())
    nn.init.constant_(model[1].bias, 9.0)
    guard = Guard(model, optim.SGD(model.parameters(), 1e-3), precision="bf16")
    assert guard.step(lambda model, x: -(1 - model(x)).log().mean(), torch.randn(4, 8)).applied
    assert guard.promoted == ["<loss function>", "2"]


def test_a_line_that_failed_for_good_once_is_still_mended_when_precision_is_the_cause():
    model = nn.Linear(8, 8, bias=False)
    guard = Guard(model, optim.SGD(model.parameters(), 1e-3), precision="fp16")
    results = [guard.step(lambda m, x: m(x).var(1).log().mean(), size * torch.randn(4, 8)) for size in (1, 0, 1e-4)]
    assert [result.applied for result in results] == [True, False, True]
    assert [incident.action for incident in guard.incidents] == ["skipped", "promoted"]


def in_weight_dtype(model, batch):
    return F.cross_entropy(model(batch[0].to(model[0].weight.dtype)).float(), batch[1])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "make",
    [optim.Adam, optim.RMSprop, optim.Adagrad, optim.SGD, GuardedAdam, lambda w, lr: optim.AdamW(w, lr, fused=True)],
)
@pytest.mark.slow_on_cuda
def test_a_half_model_trains_like_an_fp32_one(make, precision, device):
    half, full = classifier(noisy=False).half().to(device), classifier(noisy=False).half().float().to(device)
    start = nn.utils.parameters_to_vector(full.parameters())
    optimizer, reference = make(half.parameters(), lr=1e-4), make(full.parameters(), lr=1e-4)
    guard = Guard(half, optimizer, precision=precision)
    for batch in labelled_batches(20, device=device):
        assert guard.step(in_weight_dtype, batch).applied
        plain_step(full, reference, in_weight_dtype, batch)
    masters = torch.cat([entry["weight"].flatten() for entry in guard.state_dict()["masters"].values()])
    exact = nn.utils.parameters_to_vector(full.parameters())
    assert (masters - exact).norm() < 0.05 * (exact - start).norm()
    assert_identical(nn.utils.parameters_to_vector(half.parameters()), masters.half())
    assert all(a is b for a, b in zip(optimizer.param_groups[0]["params"], half.parameters(), strict=True))
    (incident,) = guard.incidents
    assert incident.action == "master_weights" and "MB" in str(incident)


def test_an_overflow_in_a_half_model_is_mended_too():
    model = tower().half()
    for block in model[1:5]:
        block.norm.float()
    model[5].float()
    guard = Guard(model, optim.SGD(model.parameters(), 1e-4), precision="fp16")
    assert guard.step(cross_entropy, labelled_batches(1)[0]).applied
    assert guard.promoted == ["2.down", "4.down"]


def test_masters_follow_a_write_to_the_weights_and_resume_exactly():
    def build():
        model = classifier(noisy=False).half()
        optimizer = optim.Adam(model.parameters(), lr=1e-4)
        return model, optimizer, Guard(model, optimizer)

    model, optimizer, guard = build()
    batches = labelled_batches(8)
    for batch in batches[:5]:
        guard.step(in_weight_dtype, batch)
    model[0].bias.data.fill_(3.0)
    twin = build()
    for owner, saved in zip(twin, state_of(model, optimizer, guard), strict=True):
        owner.load_state_dict(saved)
    for batch in batches[5:]:
        guard.step(in_weight_dtype, batch)
        twin[2].step(in_weight_dtype, batch)
    assert (model[0].bias - 3).abs().max() < 0.01
    assert_identical(state_of(*twin), state_of(model, optimizer, guard))


def test_bf16_weights_get_masters_only_once_updates_round_away():
    def run(lr, guarded):
        model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        nn.init.ones_(model.weight)
        optimizer = optim.Adam(model.parameters(), lr=lr)
        guard = Guard(model, optimizer, precision="bf16")
        for _ in range(30):
            arguments = (lambda model, _: -model.weight.sum(), None)
            guard.step(*arguments) if guarded else plain_step(model, optimizer, *arguments)
        return model.weight.item(), [incident.kind for incident in guard.incidents]

    assert run(1e-3, guarded=False) == (1.0, [])
    assert run(1e-3, guarded=True) == (pytest.approx(1.029, abs=0.005), ["update_underflow"])
    assert run(0.1, guarded=True)[1] == []


@pytest.mark.parametrize("make", [optim.Adam, GuardedAdam])
@pytest.mark.parametrize("value", [-1.0, 0.0, torch.inf, torch.nan])
@pytest.mark.parametrize("loaded", [False, True])
def test_impossible_adam_state_is_repaired_before_the_update(make, value, loaded):
    model, batches = classifier(noisy=False), labelled_batches(8)
    optimizer = make(model.named_parameters(), lr=1e-3)
    guard = Guard(model, optimizer)
    for batch in batches[:6]:
        guard.step(cross_entropy, batch)
    saved = copy.deepcopy(optimizer.state_dict()) if loaded else optimizer.state_dict()
    saved["state"][2]["exp_avg_sq"].fill_(value)
    if loaded:
        optimizer.load_state_dict(saved)
    before = model[2].weight.detach().clone()
    assert guard.step(cross_entropy, batches[6]).applied
    assert 0 < (model[2].weight - before).abs().max() < 0.02
    (incident,) = guard.incidents
    assert (incident.kind, incident.action, incident.tensor) == ("optimizer_state", "repaired", "2.weight")


def test_damage_by_another_optimizer_is_blamed_on_it_at_the_next_step():
    model, batches = classifier(noisy=False), labelled_batches(8)
    optimizer = optim.RMSprop(model.parameters())
    guard = Guard(model, optimizer)
    for batch in batches[:5]:
        guard.step(cross_entropy, batch)
    optimizer.state[model[0].bias]["square_avg"].fill_(-1.0)
    guard.step(cross_entropy, batches[5])
    assert not is_finite(model)
    with pytest.raises(TrainingHalted) as halt:
        guard.step(cross_entropy, batches[6])
    incident = halt.value.incident
    assert (incident.kind, incident.phase, incident.tensor) == ("optimizer_state", "optimizer", "0.bias")
