"""A healthy step waits for the device once, and launches as much for many tensors as for few."""

import collections

import pytest
import torch
from torch import nn, optim

import safetrain
from safetrain import Guard

# The search for the loss scale and the first audits are over by then, and the next is far off.
WARM_UP, COUNTED = 5, 3

OPTIMIZERS = {
    "sgd": lambda weights: optim.SGD(weights, 1e-2, momentum=0.9),
    "adamw": lambda weights: optim.AdamW(weights, 1e-2),
    "fused adamw": lambda weights: optim.AdamW(weights, 1e-2, fused=True),
    "our adamw": lambda weights: safetrain.optim.GuardedAdamW(weights, 1e-2),
}
EVERYTHING = {"max_grad_norm": 0.01, "ema_decay": 0.9}


def tower(depth):
    """Each block has four weights, two float buffers and an integer one."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(depth))).cuda()


def loss_fn(model, x):
    return (model(x).float() - x).square().mean()


def counted(simulator, step):
    for _ in range(WARM_UP):
        step()
    with simulator.counting() as cost:
        for _ in range(COUNTED):
            step()
    return cost


def cost_beyond_the_passes(simulator, depth, precision, optimizer, *, weights=torch.float32, parts=1, **options):
    """The Guard's cost, and its launches other than those of forward and backward, which must grow with the model."""
    model, batches = tower(depth).to(weights), [torch.randn(16, 4, device="cuda", dtype=weights)] * parts
    guard = Guard(model, OPTIMIZERS[optimizer](model.parameters()), precision=precision, **options)

    def passes():
        model.zero_grad()
        for x in batches:
            with safetrain.autocast(precision, "cuda"):
                loss = loss_fn(model, x)
            loss.backward()

    cost = counted(simulator, lambda: guard.step(loss_fn, *batches))
    assert guard.skipped == guard.redone == 0
    return cost, collections.Counter(cost.launches) - collections.Counter(counted(simulator, passes).launches)


def assert_cheap(simulator, *args, **options):
    (_, few), (cost, many) = (cost_beyond_the_passes(simulator, depth, *args, **options) for depth in (2, 5))
    assert len(cost.reads) == COUNTED, cost.reads
    assert cost.blocking_uploads == cost.slow_foreach == []
    assert not many - few, many - few


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.slow), EVERYTHING], ids=["bare", "clipping, EMA"]
)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_healthy_step(simulator, precision, optimizer, options):
    assert_cheap(simulator, precision, optimizer, **options)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.slow
def test_gradient_accumulation(simulator, precision):
    assert_cheap(simulator, precision, "fused adamw", parts=3, **EVERYTHING)


@pytest.mark.parametrize(("precision", "weights"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.slow
def test_half_precision_weights(simulator, precision, weights):
    assert_cheap(simulator, precision, "adamw", weights=weights, **EVERYTHING)


def test_nothing_is_launched_between_the_read_and_a_fused_update(simulator, monkeypatch):
    model, x, counts = tower(2), torch.randn(16, 4, device="cuda"), []
    optimizer = OPTIMIZERS["fused adamw"](model.parameters())
    guard, read = Guard(model, optimizer, precision="fp16"), torch.Tensor.tolist
    for _ in range(WARM_UP):
        guard.step(loss_fn, x)
    optimizer.register_step_pre_hook(lambda *_: counts.append(len(cost.launches)))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: (read(self), counts.append(len(cost.launches)))[0])
    with simulator.counting() as cost:
        guard.step(loss_fn, x)
    after_the_read, before_the_update = counts
    assert after_the_read == before_the_update > 0


def test_a_loop_over_the_weights_would_be_noticed(simulator, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "looping", lambda weights: optim.SGD(weights, 1e-2, foreach=False))
    with pytest.raises(AssertionError, match="add_"):
        assert_cheap(simulator, "fp32", "looping")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_trainer_adds_only_the_upload_of_the_batch(simulator, precision, tmp_path):
    class Training(safetrain.Trainer):
        compute_loss = staticmethod(loss_fn)

    class Marks(safetrain.Callback):
        def on_step_end(self, trainer, row):
            marks.append((len(cost.reads), len(cost.blocking_uploads), len(cost.uploads)))

    model, marks = tower(2), []
    optimizer = OPTIMIZERS["fused adamw"](model.parameters())
    options = {"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "output_dir": tmp_path, **EVERYTHING}
    with simulator.counting() as cost:
        trainer = Training(model, optimizer, precision=precision, callbacks=[Marks()], **options)
        trainer.fit(list(torch.randn(WARM_UP + COUNTED + 4, 16, 4)))
    reads, blocking_uploads, uploads = torch.tensor(marks[WARM_UP + COUNTED]) - torch.tensor(marks[WARM_UP])
    assert (reads, blocking_uploads) == (COUNTED, 0) and uploads >= COUNTED
