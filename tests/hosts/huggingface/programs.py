"""Tiny random models of transformers, and Trainers for them. Nothing is downloaded."""

import os

import torch
import transformers
from torch import nn

VOCABULARY, LENGTH = 32, 8
IS_VERSION_4 = transformers.__version__.startswith("4.")


def llama(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.LlamaConfig(**sizes | tokens | {"attention_dropout": 0.1} | settings)
    return transformers.LlamaForCausalLM(config)


def overflowing_llama():
    model = llama(attention_dropout=0.0)
    mlp = model.model.layers[0].mlp
    for layer, factor in ((mlp.gate_proj, 300), (mlp.up_proj, 300), (mlp.down_proj, 3000)):
        layer.weight.data *= factor
    return model


def t5(*, overflows=False):
    """With `overflows`, it has the real T5's fault: a feed-forward layer puts out more than fp16 holds."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    )
    if overflows:
        dense = model.decoder.block[0].layer[-1].DenseReluDense
        dense.wi.weight.data *= 100
        dense.wo.weight.data *= 3000
    return model


def texts(count=24, *, unlabelled=()):
    """Each has another number of labels, so that a mean of means is not the mean."""
    tokens = torch.randint(2, VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    masked = [LENGTH if at in unlabelled else at % 5 for at in range(count)]
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(LENGTH) < hidden, -100)}
        for row, hidden in zip(tokens, masked, strict=True)
    ]


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": (self.body(x).squeeze(1) - labels).square().mean()}


def points(count=24, *, bad=()):
    values = torch.randn(count, 5, generator=torch.Generator().manual_seed(1))
    values[list(bad), 0] = torch.nan
    return [{"x": row[:4], "labels": row[4]} for row in values]


def arguments(folder, kind=transformers.TrainingArguments, *, device="cpu", **settings):
    """Two batches of two examples make a step, in the data's order."""
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "max_steps": 6,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "use_cpu": torch.device(device).type == "cpu",
        "bf16": False,
    }
    forget_accelerates_state()
    settings = defaults | settings
    if IS_VERSION_4:
        del settings["train_sampling_strategy"]  # conftest.py keeps the order.
        settings = {name.replace("activation_check", "gradient_check"): value for name, value in settings.items()}
    args = kind(str(folder), **settings)
    args._n_gpu = min(args.n_gpu, 1)
    return args


def forget_accelerates_state():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=not torch.distributed.is_initialized())
    GradientState._reset_state()
    if IS_VERSION_4:  # Its arguments leave their precision in the environment.
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


def trainer(folder, model, data, kind=transformers.Trainer, *, callbacks=None, **settings):
    return kind(model, arguments(folder, **settings), train_dataset=data, eval_dataset=data[:4], callbacks=callbacks)


def history(trainer):
    """The logs, less the times."""
    timed = ("runtime", "per_second", "_time")
    return [{k: v for k, v in row.items() if not k.endswith(timed)} for row in trainer.state.log_history]


def steps(trainer):
    return [row for row in history(trainer) if "loss" in row]


def same_weights(one, other):
    first, second = one.model.state_dict(), other.model.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def is_finite(model):
    return all(bool(tensor.isfinite().all()) for tensor in model.state_dict().values())
