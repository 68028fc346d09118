"""The fine-tuning examples, as they are. The pretrained model is a small one in a folder, unless the test is `long`."""

import runpy
from pathlib import Path

import pytest
import torch

import safetrain
from tests.helpers import assert_identical, read_lines
from tests.trainer.test_pretrained import stored_bytes


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py"))


def small_t5(folder, d_kv=8):
    """Like flan-t5, it has a feed-forward layer whose output is beyond fp16."""
    from transformers import ByT5Tokenizer, T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"vocab_size": 384, "d_model": 128, "d_kv": d_kv, "d_ff": 1024, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes))
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    model.save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "name", [pytest.param(None, marks=pytest.mark.slow), pytest.param("google/flan-t5-small", marks=pytest.mark.long)]
)
def test_a_lora_adapter_is_exported_and_runs_in_fp16_without_a_guard(name, tmp_path, caplog):
    lora, name, run = example("lora"), name or small_t5(tmp_path / "base"), tmp_path / "run"
    summary, reloaded_loss = lora["main"](name, run)
    losses = [row["val/loss"] for row in read_lines(run / "metrics.jsonl") if "val/loss" in row]
    assert summary["promoted"] and summary["skipped"] == 0 and losses[-1] < losses[0]
    assert reloaded_loss == pytest.approx(summary["metrics"]["loss"], rel=1e-3)
    assert "eval mode" not in caplog.text

    model = lora["reload"](name, run)
    batch = lora["encoded"](lora["AutoTokenizer"].from_pretrained(name)).to(model.device)
    with torch.no_grad():
        assert reloaded_loss == pytest.approx(model(**batch).loss.item(), rel=0.02)
        with safetrain.autocast("fp16", model.device):
            assert model(**batch).loss.isnan()
        merged = model.merge_and_unload()
        with safetrain.autocast(model=merged, promotions=run):
            assert merged(**batch).loss.item() == pytest.approx(reloaded_loss, rel=0.02)
    adapter, checkpoint = stored_bytes(run / "adapter"), stored_bytes(run / summary["best_checkpoint"])
    print(f"adapter {adapter} bytes, checkpoint {checkpoint} bytes")
    assert checkpoint < 3 * adapter + 500_000  # Adam's two moments, and the random state.
    assert not list(run.rglob("frozen-*"))


@pytest.mark.slow
def test_a_diffusion_model_trains_beside_a_frozen_half_precision_autoencoder(tmp_path, caplog):
    diffusion = example("latent_diffusion")
    first = diffusion["main"](tmp_path / "a", 2)[1]
    trainer, summary = diffusion["main"](tmp_path / "a", 20)
    assert summary["metrics"]["loss"] < 0.9 * first["metrics"]["loss"]
    assert summary["incidents"] == 0 and not [each for each in caplog.records if each.name == "safetrain"]
    assert_identical(trainer.models["vae"].cpu().state_dict(), diffusion["autoencoder"]().half().state_dict())
    assert not trainer.models["vae"].training
    exported = diffusion["UNet2DModel"].from_pretrained(tmp_path / "a/unet").to(trainer.device)
    with trainer.inference():
        assert_identical(exported.state_dict(), trainer.models["unet"].state_dict())


@pytest.mark.slow
def test_the_lora_example_trains_on_a_4_bit_base(tmp_path):
    pytest.importorskip("bitsandbytes")
    run = tmp_path / "run"
    summary, reloaded_loss = example("lora")["main"](small_t5(tmp_path / "base", d_kv=32), run, in_4bit=True)
    losses = [row["val/loss"] for row in read_lines(run / "metrics.jsonl") if "val/loss" in row]
    assert summary["skipped"] == 0
    assert losses[-1] < losses[0]
    assert reloaded_loss == pytest.approx(summary["metrics"]["loss"], rel=0.02)
