"""What is refused before training, and the names in transformers and accelerate that the host relies on."""

import sys
import types

import accelerate
import pytest
import torch
import transformers
from transformers.training_args import OptimizerNames

import safetrain
from safetrain import ConfigurationError

from .programs import IS_VERSION_4, Regressor, is_finite, points, trainer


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


def test_a_version_that_is_too_old_is_told_so(tmp_path, monkeypatch):
    made = trainer(tmp_path, Regressor(), points())
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.46.3")
    with pytest.raises(ConfigurationError, match=r"4\.46\.3 is too old.*transformers>=4\.50"):
        safetrain.protect(made)


def test_methods_that_another_library_has_wrapped_are_accepted(tmp_path, monkeypatch):
    def passing_on(stock):
        return lambda self, *args, **kwargs: stock(self, *args, **kwargs)

    for name in ("compute_loss", "training_step", "_inner_training_loop"):
        monkeypatch.setattr(transformers.Trainer, name, passing_on(getattr(transformers.Trainer, name)))
    made = trainer(tmp_path, Regressor(), points(bad=range(4, 8)))
    protection = safetrain.protect(made)
    made.train()
    assert protection.skipped == 1 and is_finite(made.model)


def test_a_loop_that_goes_past_the_checks_is_stopped_at_its_first_step(tmp_path):
    class OwnLoop(transformers.Trainer):
        def _inner_training_loop(self, *args, **kwargs):
            self.create_optimizer()
            self.optimizer = self.accelerator.prepare(self.optimizer)
            self.callback_handler.on_train_begin(self.args, self.state, self.control)
            self.model(torch.ones(2, 4), torch.ones(2))["loss"].backward()
            self.optimizer.optimizer.step()
            self.callback_handler.on_step_end(self.args, self.state, self.control)

    made = trainer(tmp_path, Regressor(), points(), OwnLoop)
    safetrain.protect(made)
    with pytest.raises(ConfigurationError, match="OwnLoop took a step without"):
        made.train()


@pytest.mark.skipif(IS_VERSION_4, reason="transformers 4 does not say")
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
