"""Fine-tune flan-t5 with LoRA in fp16, export the adapter, and run it again without a Trainer or a Guard.

pip install transformers peft
python examples/lora.py [MODEL [RUN_FOLDER]]
"""

import sys

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import safetrain

PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("translate English to German: We are reading a book.", "Wir lesen ein Buch."),
    ("Answer the question: What colour is the sky on a clear day?", "blue"),
    ("summarize: It rained all night, the river rose, and the bridge had to be closed.", "Rain closed the bridge."),
]


class Lora(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return model(**batch).loss

    def batch_weight(self, batch):
        return (batch["labels"] != -100).sum()

    def export_model(self, folder):
        self.model.save_pretrained(folder / "adapter")


def encoded(tokenizer):
    prompts, answers = zip(*PAIRS, strict=True)
    batch = tokenizer(list(prompts), text_target=list(answers), padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


def train(name, folder, batch, steps=20):
    lora = LoraConfig(task_type="SEQ_2_SEQ_LM", r=8, lora_dropout=0.05)
    model = get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(name), lora)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    trainer = Lora(
        model,
        optimizer,
        precision="fp16",
        output_dir=folder,
        max_steps=steps,
        validate_every=5,
        best="min:loss",
        save_frozen=False,  # Checkpoints then hold the adapter and its optimizer state, and none of the base.
        callbacks=[safetrain.EarlyStopping(patience=2)],
    )
    return trainer.fit([batch], val_loader=[batch], resume=True)


def reload(name, folder):
    model = PeftModel.from_pretrained(AutoModelForSeq2SeqLM.from_pretrained(name), f"{folder}/adapter")
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def main(name="google/flan-t5-small", folder="runs/lora"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = encoded(tokenizer)
    summary = train(name, folder, batch)

    model = reload(name, folder)
    batch = batch.to(model.device)
    # Plain autocast gives NaN for flan-t5. This keeps in fp32 the layers that the run had to put there.
    with torch.no_grad(), safetrain.autocast(model=model, promotions=folder):
        loss = model(**batch).loss.item()
        answers = model.generate(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=9)
    print(f"loss {summary['metrics']['loss']:.4f} at the end of training, and {loss:.4f} after reloading")
    print("in fp32:", summary["promoted"])
    print(*tokenizer.batch_decode(answers, skip_special_tokens=True), sep="\n")
    return summary, loss


if __name__ == "__main__":
    main(*sys.argv[1:])
