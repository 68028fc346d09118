"""Fine-tune google/flan-t5-small in fp16, where plain autocast gives a NaN loss. Needs `pip install transformers`."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import safetrain

NAME = "google/flan-t5-small"
PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("translate English to German: We are reading a book.", "Wir lesen ein Buch."),
    ("Answer the question: What colour is the sky on a clear day?", "blue"),
    ("summarize: It rained all night, the river rose, and the bridge had to be closed.", "Rain closed the bridge."),
]


def load():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompts, answers = zip(*PAIRS, strict=True)
    batch = tokenizer(list(prompts), text_target=list(answers), padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return AutoModelForSeq2SeqLM.from_pretrained(NAME).to(device).train(), batch.to(device)


def finetune(model, batch, steps=12):
    guard = safetrain.Guard(model, torch.optim.AdamW(model.parameters(), lr=1e-4), precision="fp16")
    return guard, [guard.step(lambda model, batch: model(**batch), batch) for _ in range(steps)]


if __name__ == "__main__":
    guard, results = finetune(*load())
    print("losses:", [round(result.loss, 3) for result in results])
    print("in fp32:", guard.promoted)
