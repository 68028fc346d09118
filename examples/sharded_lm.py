"""Fine-tune a small language model whose weights, gradients and Adam state are divided among the processes.

pip install transformers
accelerate launch --config_file examples/fsdp2.yaml examples/sharded_lm.py [MODEL [RUN_FOLDER [STEPS]]]

Nothing here is about sharding: the Trainer does what the launcher's config asks for. Run it again to resume.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import safetrain

CAPITALS = {"Australia": "Canberra", "Canada": "Ottawa", "Kenya": "Nairobi", "Peru": "Lima"}


class LanguageModel(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return model(**batch, labels=batch["input_ids"], use_cache=False).loss

    def batch_weight(self, batch):
        return batch["input_ids"][:, 1:].numel()


def main(name="HuggingFaceTB/SmolLM2-135M", folder="runs/sharded-lm", steps=10):
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [f"Country: {country}. Seat of government: {city}." for country, city in CAPITALS.items()]
    batches = [dict(tokenizer(text, return_tensors="pt")) for text in texts]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    trainer = LanguageModel(model, optimizer, output_dir=folder, max_steps=int(steps), max_grad_norm=1.0)
    summary = trainer.fit(batches, val_loader=batches, resume=True)
    if trainer.is_main:
        print(f"loss {summary['metrics']['loss']:.3f}; the whole model is in {folder}/model.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
