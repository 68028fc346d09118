"""QLoRA with bitsandbytes' own layers and optimizers, on the CPU."""

import pytest
import torch
from torch import nn, optim

import safetrain
from tests.helpers import assert_identical, cross_entropy, labelled_batches, plain_step, poisoned
from tests.trainer.test_quantised import fit, predictions

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.slow  # For the import.

WIDTH = 128
STORAGES = [torch.uint8, torch.bfloat16, torch.float16, torch.float32, "8 bits"]
OPTIMIZERS = [bnb.optim.AdamW8bit, bnb.optim.AdamW32bit]


class Adapted(nn.Module):
    def __init__(self, storage):
        super().__init__()
        if storage == "8 bits":
            base = bnb.nn.Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False)
        else:
            base = bnb.nn.Linear4bit(WIDTH, WIDTH, False, torch.float32, quant_type="nf4", quant_storage=storage)
        self.base = base.to("cpu")
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH))
        self.gain = 1.0

    def forward(self, x):
        hidden = (self.base(x) + self.adapter(x)) * self.gain
        return hidden if self.gain == 1 else (hidden.half() * hidden.half()).float() / self.gain**2


def network(storage, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, WIDTH), Adapted(storage), nn.Linear(WIDTH, 3))


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize("storage", STORAGES)
def test_a_guard_trains_as_a_plain_loop_does_and_explains_a_bad_batch(storage, make_optimizer):
    model = network(storage)
    reference = network(storage)
    optimizer = make_optimizer(trainable(reference))
    guard = safetrain.Guard(model, make_optimizer(trainable(model)), precision="fp32")
    for batch in labelled_batches(5):
        assert guard.step(cross_entropy, batch).applied
        plain_step(reference, optimizer, cross_entropy, batch)
    assert not guard.incidents
    assert not guard.step(cross_entropy, poisoned(batch)).applied
    assert [(each.kind, each.tensor) for each in guard.incidents] == [("bad_input", "batch[0]")]
    assert_identical(trainable(model), trainable(reference))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_healthy_run_in_bf16_is_quiet(storage):
    model = network(storage)
    guard = safetrain.Guard(model, optim.AdamW(trainable(model)), precision="bf16")
    assert all(guard.step(cross_entropy, batch).applied for batch in labelled_batches(5))
    assert not guard.incidents


@pytest.mark.parametrize("storage", STORAGES)
def test_a_part_with_quantised_weights_is_promoted(storage):
    model = network(storage)
    model[1].gain = 1e3
    batch = labelled_batches(1)[0]
    with torch.no_grad():
        exact = nn.functional.cross_entropy(model[2](network(storage)[:2](batch[0]).square()), batch[1])
    guard = safetrain.Guard(model, optim.SGD(trainable(model), 1e-3), precision="fp16")
    assert guard.step(cross_entropy, batch).loss == pytest.approx(exact.item(), rel=0.01)
    assert [(each.kind, each.action) for each in guard.incidents] == [("forward_overflow", "promoted")]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize("storage", STORAGES)
def test_a_trainer_resumes_exactly_and_exports(tmp_path, storage, make_optimizer):
    fit(tmp_path / "a", 2, network(storage), make_optimizer, best="min:loss")
    resumed = fit(tmp_path / "a", 4, network(storage, seed=1), make_optimizer, best="min:loss", rollback=True)
    unbroken = fit(tmp_path / "b", 4, network(storage), make_optimizer)
    assert resumed.step == 4
    assert not resumed.incidents
    assert_identical(trainable(resumed.model), trainable(unbroken.model))
    assert torch.equal(predictions(resumed), predictions(unbroken))
    resumed.load_best()

    def frozen(weights, lr):
        return optim.SGD(weights, lr=0.0)

    started = fit(tmp_path / "c", 1, network(storage, seed=2), frozen, init_from=tmp_path / "b")
    assert torch.equal(predictions(started), predictions(unbroken))


@pytest.mark.parametrize("storage", [torch.bfloat16, "8 bits"])
def test_a_quantised_base_can_be_left_out(tmp_path, storage):
    fit(tmp_path / "a", 2, network(storage), save_frozen=False)
    resumed = fit(tmp_path / "a", 4, network(storage), save_frozen=False)
    assert torch.equal(predictions(resumed), predictions(fit(tmp_path / "b", 4, network(storage))))
