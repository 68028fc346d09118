"""Pretrained models, downloaded by name."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_sample_images

import safetrain

pytestmark = pytest.mark.long


def forward(model, batch):
    return model(**batch)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def test_flan_t5_fine_tunes_in_fp16_from_the_first_batch(transformers):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/finetune_t5.py"))
    model, batch = example["load"]()
    # Dropout is off where losses are compared, since its masks depend on the dtype on a GPU.
    with torch.no_grad():
        exact = forward(model.eval(), batch).loss.item()
        with torch.autocast(model.device.type, dtype=torch.float16):
            assert forward(model, batch).loss.isnan()
    first = example["finetune"](copy.deepcopy(model), batch, steps=1)[1][0]
    assert first.loss == pytest.approx(exact, rel=0.01)

    guard, results = example["finetune"](model.train(), batch)
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    print(f"first loss {first.loss:.5f}, fp32 {exact:.5f}; {guard.promoted} of {len(linear)} linear layers in fp32")
    assert all(result.applied for result in results)
    assert results[-1].loss < results[0].loss / 2
    assert set(guard.promoted) <= set(linear) and 0 < len(guard.promoted) <= 0.05 * len(linear)
    assert all(i.module.endswith("DenseReluDense.wo") and i.file.endswith("modeling_t5.py") for i in guard.incidents)


def test_flan_t5_fine_tunes_under_seq2seq_trainer_with_one_line(transformers, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/transformers_t5.py"))
    trainer, protection, answers = example["finetune"](tmp_path)
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    print(f"losses {losses[0]:.3f} to {losses[-1]:.3f}; in fp32: {protection.promoted}; answers: {answers}")
    assert protection.skipped == 0 and losses[-1] < losses[0] / 2
    assert protection.promoted and all(name.endswith("DenseReluDense.wo") for name in protection.promoted)
    assert answers == list(example["CAPITALS"].values())


def assert_quiet(model, batches, precision):
    guard = safetrain.Guard(model.train(), torch.optim.AdamW(model.parameters(), lr=1e-4), precision=precision)
    results = [guard.step(forward, batch) for batch in batches]
    assert all(result.applied for result in results) and results[-1].loss < results[0].loss
    assert guard.incidents == []


@pytest.mark.parametrize(
    ("name", "precision"),
    [("distilbert/distilgpt2", "fp16"), ("distilbert/distilgpt2", "bf16"), ("HuggingFaceTB/SmolLM2-135M", "bf16")],
)
def test_a_language_model_is_quiet(transformers, name, precision):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    lines = [line for line in safetrain.Guard.__doc__.splitlines() if len(line) > 60]
    batches = [tokenizer(lines[at % 4 :: 4][:2], padding=True, return_tensors="pt") for at in range(13)]
    for batch in batches:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_quiet(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), batches, precision)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_resnet_50_is_quiet(transformers, precision):
    photos = [torch.tensor(photo).permute(2, 0, 1) / 127.5 - 1 for photo in load_sample_images().images]

    def batch():
        corners = torch.randint(300, (4, 2)).tolist()
        crops = [photos[at % 2][:, y : y + 96, x : x + 96] for at, (y, x) in enumerate(corners)]
        return {"pixel_values": torch.stack(crops), "labels": torch.arange(4) % 2}

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert_quiet(model, ([batch(), batch()] * 7)[:13], precision)
