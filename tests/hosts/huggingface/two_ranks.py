"""What each of two processes runs for test_two_ranks.py: `-m ...two_ranks FOLDER DEVICE SCENARIO...`."""

import functools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import safetrain

from . import programs
from .programs import Regressor, history, llama, points, t5, texts

FOLDER, DEVICE, RANK = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
trainer = functools.partial(programs.trainer, device=DEVICE, max_steps=4)
PLUGIN = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}


def outcome(made, *, protected=True, resume=None):
    protection = safetrain.protect(made) if protected else None
    made.train(resume)
    weights = {name: getattr(w, "full_tensor", w.detach)().detach().cpu() for name, w in made.model.named_parameters()}
    incidents = [(each.kind, each.action, each.step, each.rank) for each in protection.incidents] if protected else []
    return {
        "weights": weights,
        "logs": history(made),
        "incidents": incidents,
        "promoted": protection and protection.promoted,
        "wrapper": type(made.model_wrapped).__name__,
    }


def spoil(made, step):
    """On rank 1, in the first batch of a step."""

    def hook(module, inputs, output):
        now = made.state.global_step == step and RANK == 1 and module.training
        return output * (output.abs().sum() * -1).sqrt() if now and not made.accelerator.sync_gradients else output

    made.model.model.layers[0].mlp.register_forward_hook(hook)
    return made


def beside_stock(make):
    return {"stock": outcome(make(), protected=False), "ours": outcome(make())}


def resumed(folder, make):
    saving = {"save_strategy": "steps", "save_steps": 2}
    whole = outcome(make(folder / "whole", **saving))
    dist.barrier()
    return {
        "whole": whole,
        "resumed": outcome(make(folder / "again", **saving), resume=str(folder / "whole/checkpoint-2")),
    }


def healthy(folder):
    return beside_stock(lambda: trainer(folder, llama(), texts(32), max_grad_norm=0.1))


def bad_batch(folder):
    return outcome(trainer(folder, Regressor(), points(32, bad=[10])))


def mended(folder):
    return resumed(folder, lambda at, **saving: trainer(at, t5(overflows=True), texts(32), fp16=True, **saving))


def unlabelled(folder):
    # Step 1 has no labels on either rank. In step 2, rank 1 has none.
    return outcome(trainer(folder, t5(), texts(32, unlabelled=[*range(8, 16), 18, 19, 22, 23])))


def trl_skip(folder):
    from .preferences import sft

    return {
        "stock": outcome(sft(folder, device=DEVICE), protected=False),
        "ours": outcome(spoil(sft(folder, device=DEVICE), 1)),
    }


def sharded(folder, make=llama, data=None, **settings):
    """On a CPU accelerate's plugin falls back to DDP, so there transformers shards the model as it loads it."""
    if DEVICE != "cpu":
        return trainer(folder, make(), data or texts(32), **PLUGIN, **settings)
    programs.arguments(folder)  # Starts the process group.
    make().save_pretrained(folder / "model")
    dist.barrier()
    config = DistributedConfig(fsdp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=config)
    return trainer(folder, model, data or texts(32), **settings)


def sharded_healthy(folder):
    return beside_stock(lambda: sharded(folder, max_grad_norm=0.1, eval_strategy="steps", eval_steps=2))


def sharded_skip(folder):
    return outcome(spoil(sharded(folder, data=texts(32, unlabelled=range(24, 32))), 1))


def sharded_mended(folder):
    def make(at, **saving):
        saving = saving if DEVICE != "cpu" else {}
        return sharded(at, programs.overflowing_llama, fp16=True, eval_strategy="steps", eval_steps=2, **saving)

    return resumed(folder, make) if DEVICE != "cpu" else {"whole": outcome(make(folder))}


if __name__ == "__main__":
    for name in sys.argv[3:]:
        torch.save(globals()[name](FOLDER / name), FOLDER / f"{name}-{RANK}.pt")
    dist.destroy_process_group()
