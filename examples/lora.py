"""Fine-tune flan-t5 with LoRA in fp16, export the adapter, and run it again without a Trainer or a Guard.

pip install transformers peft
python examples/lora.py [--4bit] [MODEL [RUN_FOLDER]]

With --4bit it is QLoRA: the base has 4-bit weights and the optimizer 8-bit state. That needs bitsandbytes.
"""

import sys

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, BitsAndBytesConfig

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


def base_model(name, in_4bit):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if in_4bit else None
    return AutoModelForSeq2SeqLM.from_pretrained(name, quantization_config=quantization)


def train(name, folder, batch, steps=20, in_4bit=False):
    lora = LoraConfig(task_type="SEQ_2_SEQ_LM", r=8, lora_dropout=0.05)
    model = get_peft_model(base_model(name, in_4bit), lora).train()
    if in_4bit:
        from bitsandbytes.optim import AdamW8bit as AdamW
    else:
        from torch.optim import AdamW
    optimizer = AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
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


def reload(name, folder, in_4bit=False):
    model = PeftModel.from_pretrained(base_model(name, in_4bit), f"{folder}/adapter")
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def main(name="google/flan-t5-small", folder="runs/lora", in_4bit=False):
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = encoded(tokenizer)
    summary = train(name, folder, batch, in_4bit=in_4bit)

    model = reload(name, folder, in_4bit)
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
    main(*(each for each in sys.argv[1:] if each != "--4bit"), in_4bit="--4bit" in sys.argv)
