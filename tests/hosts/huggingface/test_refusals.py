"""What is refused before training, and the names in transformers and accelerate that the host relies on."""

import types

import accelerate
import pytest
import torch
import transformers
from transformers.training_args import OptimizerNames

import safetrain
from safetrain import ConfigurationError

from .programs import Regressor, points, trainer


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("args.deepspeed", "zero3.json", "DeepSpeed runs backward"),
        ("accelerator.state.distributed_type", accelerate.DistributedType.MEGATRON_LM, "Megatron runs backward"),
        ("args.optim", OptimizerNames.LOMO, "'lomo' updates the weights inside backward"),
        ("args.optim", OptimizerNames.GALORE_ADAMW_LAYERWISE, "'galore_adamw_layerwise' updates"),
        ("is_fsdp_enabled", True, "FSDP1"),
        ("model.tp_size", 2, "Tensor parallelism"),
        ("accelerator.state.parallelism_config", types.SimpleNamespace(cp_size=2), "Context parallelism"),
        ("accelerator.state._mixed_precision", "fp8", "fp8 is not supported"),
        ("args._n_gpu", 2, "torchrun --nproc-per-node=2"),
    ],
)
def test_a_set_up_is_refused_by_name(tmp_path, path, value, message):
    made = owner = trainer(tmp_path, Regressor(), points())
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    setattr(owner, name, value)
    with pytest.raises(ConfigurationError, match=message):
        safetrain.protect(made)


def test_the_users_own_optimizer_that_steps_in_backward_is_refused(tmp_path):
    class Lomo(torch.optim.SGD):
        def fused_backward(self): ...

    made = trainer(tmp_path, Regressor(), points())
    made.optimizer = Lomo(made.model.parameters())
    safetrain.protect(made)
    with pytest.raises(ConfigurationError, match="Lomo updates the weights inside backward"):
        made.train()
    assert made.state.global_step == 0


@pytest.mark.parametrize(
    "name",
    ["_inner_training_loop", "_prepare_inputs", "_save_checkpoint", "_save_scaler", "_load_scaler", "_get_output_dir"],
)
def test_a_version_whose_seam_has_changed_is_refused(tmp_path, monkeypatch, name):
    made = trainer(tmp_path, Regressor(), points())
    monkeypatch.setattr(transformers.Trainer, name, lambda self, other: None)
    with pytest.raises(ConfigurationError, match=rf"transformers {transformers.__version__}: Trainer\.{name}.*other"):
        safetrain.protect(made)


def test_only_a_causal_model_shifts_its_labels(tmp_path):
    from safetrain.hosts.transformers import private_api

    from .programs import llama, t5, texts

    assert [private_api.shifts_labels(trainer(tmp_path, model(), texts())) for model in (llama, t5)] == [True, False]


def test_mistakes_in_the_call_are_named(tmp_path):
    made = trainer(tmp_path, Regressor(), points())
    with pytest.raises(ConfigurationError, match="has its own optimizer"):
        safetrain.protect(made, torch.optim.SGD(made.model.parameters()))
    safetrain.protect(made)
    with pytest.raises(ConfigurationError, match="protected already"):
        safetrain.protect(made)
