"""Fine-tune google/flan-t5-small with fp16=True, which gives the stock Trainer a NaN loss on a GPU.

It needs `pip install transformers`.
"""

from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import safetrain

NAME = "google/flan-t5-small"
CAPITALS = {"Australia": "Canberra", "Canada": "Ottawa", "Kenya": "Nairobi", "Peru": "Lima"}


def finetune(output_dir="runs/flan-t5"):
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
    examples = [tokenizer(f"What is the capital of {land}?", text_target=city) for land, city in CAPITALS.items()]
    args = Seq2SeqTrainingArguments(
        output_dir,
        fp16=True,
        learning_rate=5e-4,
        max_steps=16,
        logging_steps=1,
        save_strategy="no",
        predict_with_generate=True,
        generation_max_length=8,
    )
    trainer = Seq2SeqTrainer(model, args, DataCollatorForSeq2Seq(tokenizer, model), train_dataset=examples)

    protection = safetrain.protect(trainer)  # The one line.

    trainer.train()
    answers = tokenizer.batch_decode(trainer.predict(examples).predictions, skip_special_tokens=True)
    return trainer, protection, answers


if __name__ == "__main__":
    _, protection, answers = finetune()
    print("in fp32:", protection.promoted)
    print("answers:", answers)
