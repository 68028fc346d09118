"""torchao's quantised weights and low-bit optimizer state in checkpoints."""

import sys

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import safetrain
from safetrain import CheckpointError
from safetrain.state.storage import load_tree, save_tree
from tests.helpers import assert_identical, labelled_batches
from tests.trainer.test_pretrained import stored_bytes
from tests.trainer.test_trainer import Classifier

pytestmark = pytest.mark.slow  # For the import.

WIDTH = 256
QUANTISED = [
    "Int8WeightOnlyConfig",
    "Int8DynamicActivationInt8WeightConfig",
    "IntxWeightOnlyConfig",
    "Float8WeightOnlyConfig",
]


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):  # torchao's optimizers compile their update.
        yield


def network(config=None, seed=0):
    from torchao import quantization

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3))
    if config is not None:
        model[0].requires_grad_(False)
        quantization.quantize_(model[1].requires_grad_(False), getattr(quantization, config)())
    return model


def fit(folder, steps, model, make_optimizer=optim.AdamW, init_from=None, **options):
    optimizer = make_optimizer([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    options = {"precision": "fp32", "device": "cpu", "progress": False, "checkpoint_every": 1, "seed": 0} | options
    trainer = Classifier(model, optimizer, output_dir=folder, max_steps=steps, **options)
    trainer.fit(labelled_batches(9), labelled_batches(1), resume=True, init_from=init_from)
    return trainer


def predictions(trainer):
    return trainer.model(labelled_batches(1)[0][0]).detach()


@pytest.mark.parametrize("config", QUANTISED)
def test_quantised_weights_are_stored_quantised_and_once_and_resume(tmp_path, config):
    with pytest.raises((RuntimeError, NotImplementedError, ValueError)):
        safetensors.torch.save_file(network(config).state_dict(), tmp_path / "plain.safetensors")
    fit(tmp_path / "a", 3, network(config), best="min:loss")
    resumed = fit(tmp_path / "a", 6, network(config, seed=1), best="min:loss")
    unbroken = predictions(fit(tmp_path / "b", 6, network(config)))
    assert torch.equal(predictions(resumed), unbroken)
    assert type(resumed.model[1].weight) is type(network(config)[1].weight)
    (frozen,) = (tmp_path / "a/checkpoints").glob("frozen-*")
    assert frozen.stat().st_size < 2 * WIDTH * WIDTH
    resumed.load_best()
    started = []
    note = type(
        "Note", (safetrain.Callback,), {"on_fit_start": lambda _, trainer: started.append(predictions(trainer))}
    )
    fit(tmp_path / "c", 1, network(config, seed=2), init_from=tmp_path / "b", callbacks=[note()])
    assert torch.equal(started[0], unbroken)


def test_a_quantised_base_can_be_left_out_and_is_checked(tmp_path):
    fit(tmp_path, 2, network(QUANTISED[0]), save_frozen=False, keep_checkpoints=1)
    assert stored_bytes(tmp_path) < WIDTH * WIDTH
    with pytest.raises(CheckpointError, match=r"'1\.weight'"):
        fit(tmp_path, 3, network(QUANTISED[0], seed=1), save_frozen=False)
    assert fit(tmp_path, 3, network(QUANTISED[0]), save_frozen=False).step == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_low_bit_adam_resumes_bit_for_bit_and_stays_low_bit(tmp_path, name, dtype):
    import torchao.optim

    def run(folder, steps):
        options = {"precision": "fp32" if dtype == torch.float32 else "bf16", "rollback": True}
        return fit(tmp_path / folder, steps, network().to(dtype), getattr(torchao.optim, name), **options)

    run("a", 3)
    assert_identical(run("a", 6).model.state_dict(), run("b", 6).model.state_dict())
    state = load_tree(max(tmp_path.glob("a/checkpoints/step-*")) / "state.safetensors")["ensemble"]["optimizers"][0][
        "state"
    ]
    assert type(state[2]["exp_avg"]).__name__.startswith("OptimState")


def test_a_stored_tensor_class_is_never_imported(tmp_path, monkeypatch):
    weight = network(QUANTISED[0])[1].weight
    save_tree([weight], tmp_path / "state")
    monkeypatch.delitem(sys.modules, type(weight).__module__)
    with pytest.raises(CheckpointError, match="has not imported"):
        load_tree(tmp_path / "state")
