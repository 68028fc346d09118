"""Sharding as users ask for it: by one key under torchrun, and by accelerate's config."""

import json

import pytest
import safetensors.torch
import torch

from tests.helpers import read_lines
from tests.launching import launch, needs_sharding
from tests.recipes.runs import QUICK, run

pytestmark = [pytest.mark.slow, needs_sharding]


def layout(folder):
    return json.loads((max((folder / "checkpoints").glob("step-*")) / "manifest.json").read_text())["layout"]


@pytest.mark.parametrize("recipe", ["resnet_block", "diffusion_unet", "yolo"])
def test_a_recipe_runs_sharded_by_one_key_and_predicts_in_one_process(recipe, tmp_path):
    keys = [f"+recipe={recipe}", *QUICK[recipe], "fsdp=true", "max_steps=4", f"output_dir={tmp_path}"]
    status, output = launch("-m", "safetrain", *keys, *["data.val_scenes=6"] * (recipe == "yolo"))
    assert status == 0, output
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["steps"], summary["world_size"], summary["incidents"]) == (4, 2, 0)
    assert layout(tmp_path) == "sharded"
    assert run(recipe, tmp_path, "mode=predict") == 0


def test_the_gans_penalty_is_refused_by_name(tmp_path):
    keys = ["+recipe=wgan_gp", *QUICK["wgan_gp"], "fsdp=true", f"output_dir={tmp_path}"]
    status, output = launch("-m", "safetrain", *keys)
    assert status != 0 and "gradient penalty" in output and not list(tmp_path.rglob("*.safetensors"))


def small_llama(folder):
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=384, tie_word_embeddings=True, **sizes)).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", [None, pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.long)])
def test_the_example_fine_tunes_a_language_model_as_accelerates_config_asks(name, tmp_path):
    from transformers import AutoModelForCausalLM

    name, folder = name or small_llama(tmp_path / "base"), tmp_path / "run"
    arguments = "--config_file", "examples/fsdp2.yaml", "examples/sharded_lm.py", name, folder, 6
    status, output = launch(*arguments, launcher="accelerate with a config", seconds=500)
    assert status == 0, output
    summary, rows = json.loads((folder / "summary.json").read_text()), read_lines(folder / "metrics.jsonl")
    assert (summary["precision"], summary["incidents"], layout(folder)) == ("bf16", 0, "sharded")
    assert summary["metrics"]["loss"] < rows[0]["loss"]
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    plain.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
