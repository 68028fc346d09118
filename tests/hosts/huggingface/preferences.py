"""TRL's trainers on a tiny random model. Each takes the step whose loss is to be spoiled."""

import datasets
import tokenizers
import torch
import transformers
import trl

from .programs import VOCABULARY, arguments, llama


def tokenizer():
    words = ["<pad>", "<eos>", *(f"w{at}" for at in range(2, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        model_input_names=["input_ids", "attention_mask"], tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def table(*columns):
    def words(row, column):
        return "".join(f" w{2 + (3 * row + 7 * column + at) % 30}" for at in range(2 + (row + column) % 3))

    return datasets.Dataset.from_dict({name: [words(row, at) for row in range(32)] for at, name in enumerate(columns)})


def _made(kind, config, folder, data, extra, settings):
    model = settings.pop("model", llama)()
    args = arguments(folder, config, **{"max_steps": 4, "activation_checkpointing": False} | settings)
    return kind(model, args=args, train_dataset=data, processing_class=tokenizer(), **extra)


def sft(folder, **settings):
    return _made(trl.SFTTrainer, trl.SFTConfig, folder, table("prompt", "completion"), {}, settings)


def dpo(folder, **settings):
    extra = {"ref_model": settings.get("model", llama)()}
    return _made(trl.DPOTrainer, trl.DPOConfig, folder, table("prompt", "chosen", "rejected"), extra, settings)


def grpo(folder, **settings):
    scored = []

    def reward(completions, **_):
        scored.append(completions)
        return [float(sum(map(ord, each)) % 17) for each in completions]

    settings = {"num_generations": 2, "max_completion_length": 3, "steps_per_generation": 1} | settings
    made = _made(trl.GRPOTrainer, trl.GRPOConfig, folder, table("prompt"), {"reward_funcs": reward}, settings)
    made.scored = scored
    return made


def spoil(trainer, step, *, raises=False):
    """Make the training passes of one step NaN. Generation runs without gradients, and is spared."""

    def hook(module, inputs, output):
        if trainer.state.global_step == step and torch.is_grad_enabled():
            output = output * (output.abs().sum() * -1).sqrt()
            if raises:
                torch.distributions.Normal(output, 1.0, validate_args=True)
        return output

    trainer.model.get_decoder().norm.register_forward_hook(hook)
