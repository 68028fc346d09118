"""A protected SFTTrainer on a base that bitsandbytes has quantised."""

import pytest
import torch
import transformers

import safetrain
from tests.helpers import assert_identical

from .programs import llama

pytest.importorskip("trl")
pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")
from .preferences import sft, spoil  # noqa: E402

pytestmark = pytest.mark.slow

QUANTISATIONS = {
    "4 bits in bf16": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "8 bits": {"load_in_8bit": True},
}


def adapters(trainer):
    return [weight for weight in trainer.model.parameters() if weight.requires_grad]


@pytest.mark.parametrize("name", QUANTISATIONS)
def test_it_trains_as_the_stock_one_resumes_and_explains_a_bad_step(tmp_path, name):
    llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")

    def model():
        config = transformers.BitsAndBytesConfig(**QUANTISATIONS[name])
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config)
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))

    def trainer(folder):
        return sft(tmp_path / folder, model=model, optim="adamw_bnb_8bit", save_strategy="steps", save_steps=2)

    stock = trainer("stock")
    stock.train()
    ours = trainer("ours")
    protection = safetrain.protect(ours)
    ours.train()
    told = [(each.kind, each.action) for each in protection.incidents]
    assert set(told) <= {("update_underflow", "master_weights")}  # TRL keeps the adapters in bf16.
    if not told:
        assert_identical(adapters(ours), adapters(stock))

    resumed = trainer("resumed")
    safetrain.protect(resumed)
    resumed.train(resume_from_checkpoint=str(tmp_path / "ours/checkpoint-2"))
    assert_identical(adapters(resumed), adapters(ours))

    spoiled = trainer("spoiled")
    protection = safetrain.protect(spoiled)
    spoil(spoiled, 1)
    spoiled.train()
    assert [(each.op, each.step) for each in protection.incidents if each.action == "skipped"] == [("sqrt", 1)]
