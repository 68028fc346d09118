"""A torch that lacks a private API: the feature is turned off by name, and a step is still all or nothing."""

import functools
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import safetrain
from safetrain import ConfigurationError, Guard, torch_private
from safetrain.torch_private.probes import Feature
from tests.helpers import assert_identical, classifier, cross_entropy, labelled_batches, mse, poisoned, state_of

FEATURES = {name: value for name, value in vars(torch_private).items() if isinstance(value, Feature)}
# For each feature that can be turned off, a name that torch itself can do without.
REMOVED = {
    "AUTOGRAD_NODES": "torch._C:_current_autograd_node",
    "COMPILED_BACKWARD": "torch._functorch.config:backward_pass_autocast",
    "CPU_AUTOCAST": "torch._C:_IncludeDispatchKeyGuard",
    "CUDA_AUTOCAST": "torch._C:_dispatch_get_registrations_for_dispatch_key",
    "DISPATCH_MODES": "torch.utils._python_dispatch:_disable_current_modes",
    "FOREACH": "torch:_foreach_norm",
    "HALF_HARDWARE": "torch.ops:mkldnn",
    "MODULE_CALLS": "torch.nn:Module._compiled_call_impl",
    "SAVED_TENSOR_HOOKS": "torch._C._autograd:_top_saved_tensors_default_hooks",
    "SKIPPED_FRAMES": "torch._dynamo.eval_frame:set_code_exec_strategy",
    "STACK_FRAMES": "torch.autograd.graph:_engine_run_backward",
    "STEP_HOOKS": "torch.optim.optimizer:_global_optimizer_pre_hooks",
}


def forget_probes():
    for feature in FEATURES.values():
        vars(feature).pop("works", None)
        vars(feature).pop("problem", None)
    torch_private.module_call_code.cache_clear()


@pytest.fixture
def take_away(monkeypatch):
    def take(name):
        module, _, path = name.partition(":")
        parent, _, attribute = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{parent}")
        forget_probes()
        if attribute == "mkldnn":  # torch.ops would look it up again.
            monkeypatch.setattr(owner, attribute, object())
        elif attribute == "backward_pass_autocast":  # As in torch 2.8.
            monkeypatch.delitem(owner._config, attribute)
        elif attribute in ("_compiled_call_impl", "_global_optimizer_pre_hooks"):
            # torch needs these itself, so they are gone only while they are probed.
            with monkeypatch.context() as patch:
                patch.delattr(owner, attribute)
                assert any([feature.problem for feature in FEATURES.values()])  # noqa: C419
        else:
            monkeypatch.delattr(owner, attribute)

    yield take
    monkeypatch.undo()
    forget_probes()


def guarded(precision, **options):
    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    return Guard(model, optimizer, precision=precision, max_grad_norm=0.1, ema_decay=0.9, **options), model, optimizer


def trained(precision):
    guard, model, optimizer = guarded(precision, audit_every=2)
    for batch in labelled_batches(3):
        assert guard.step(cross_entropy, batch).applied
    assert not guard.incidents
    return state_of(model, optimizer)


trained_with_everything = functools.cache(trained)


def failing_in_backward(model, batch):
    loss = cross_entropy(model, batch)
    loss.register_hook(lambda gradient: gradient * torch.nan)
    return loss


def test_the_installed_torch_has_everything_and_each_feature_is_tested():
    assert {name: feature.problem for name, feature in FEATURES.items() if feature.problem} == {}
    assert FEATURES.keys() - REMOVED.keys() == {"TENSOR_INTERNALS", "SCRIPT_RECORDING", "SCALE_ON_DEVICE", "SHARDING"}


def test_importing_touches_no_private_name():
    program = """
import sys, types, torch, torch.nn.parallel

class Strict:
    def __init__(self, value):
        self.value = value

    def __getattr__(self, name):
        assert not name.startswith("_") or name.endswith("__"), name
        found = getattr(self.value, name)
        return Strict(found) if isinstance(found, types.ModuleType) or found is real_module else found

real_module = torch.nn.Module
for name in [name for name in sys.modules if name.partition(".")[0] == "torch"]:
    sys.modules[name] = None if "._" in name else Strict(sys.modules[name])
sys.modules["safetrain"] = package = types.ModuleType("safetrain")
package.__path__ = [sys.argv[1]]
import safetrain.torch_private
"""
    subprocess.run([sys.executable, "-c", program, Path(safetrain.__file__).parent], check=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", REMOVED)
def test_a_step_is_all_or_nothing_without(name, precision, take_away, caplog):
    expected = trained_with_everything(precision)
    take_away(REMOVED[name])
    found = trained(precision)
    if precision == "fp32" or name not in ("CPU_AUTOCAST", "CUDA_AUTOCAST", "HALF_HARDWARE"):  # They pick the kernels.
        assert_identical(found, expected)

    guard, model, optimizer = guarded(precision)
    good, other = labelled_batches(2)
    guard.step(cross_entropy, good)
    before = state_of(model, optimizer)
    faults = [
        (cross_entropy, poisoned(other)),
        (lambda model, batch: (cross_entropy(model, batch) - 100).log(), other),
        (failing_in_backward, other),
    ]
    for loss_fn, batch in faults:
        assert not guard.step(loss_fn, batch).applied
        assert_identical(state_of(model, optimizer), before)
    assert guard.step(cross_entropy, good).applied

    feature = FEATURES[name]
    assert not feature.works
    (warning,) = [message for message in caplog.messages if message.startswith(f"{feature.name} is turned off")]
    assert torch.__version__ in warning


@pytest.mark.parametrize("name", ["COMPILED_BACKWARD", "DISPATCH_MODES", "AUTOGRAD_NODES", "STACK_FRAMES"])
def test_an_overflow_is_never_skipped_silently_for_want_of(name, take_away, caplog):
    take_away(REMOVED[name])
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    nn.init.constant_(model[0].weight, 1000)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0), precision="fp16")
    result = guard.step(mse, (torch.full((4, 2), 100.0), torch.zeros(4, 1)))
    assert f"{FEATURES[name].name} is turned off" in caplog.text
    assert result.applied or name != "COMPILED_BACKWARD"


def test_an_api_that_changed_its_arguments_is_noticed(monkeypatch, take_away, caplog):
    take_away(REMOVED["FOREACH"])
    monkeypatch.setattr(torch.utils._python_dispatch, "_disable_current_modes", lambda which: None)
    trained("fp16")
    assert "Tracing ops is turned off" in caplog.text and "TypeError" in caplog.text


@pytest.fixture
def one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def refused(model, words):
    with pytest.raises(ConfigurationError, match=words) as error:
        Guard(model, torch.optim.SGD(model.parameters()))
    assert torch.__version__ in str(error.value)


def test_what_cannot_be_made_safe_is_refused_before_the_first_step(one_rank, take_away, monkeypatch):
    sharded = fully_shard(nn.Linear(2, 2), mesh=distributed.init_device_mesh("cpu", (1,)))
    with monkeypatch.context() as patch:
        patch.delattr(sharded._get_fsdp_state()._fsdp_param_groups[0], "_all_gather_result")
        refused(sharded, "fully_shard.*_all_gather_result")
    take_away(REMOVED["DISPATCH_MODES"])
    refused(sharded, "fully_shard.*_disable_current_modes")
    forget_probes()
    monkeypatch.delattr(FSDPModule, "reset_iter_state")
    refused(sharded, "fully_shard.*reset_iter_state")

    replicated = DistributedDataParallel(nn.Linear(2, 2))
    take_away("torch.nn.parallel:DistributedDataParallel._post_forward")
    refused(replicated, "DistributedDataParallel._post_forward")


def test_a_script_that_cannot_be_recorded_is_refused_and_torch_is_left_alone(take_away):
    take_away("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
    model = nn.Linear(2, 2)
    backward = torch.autograd.backward
    with pytest.raises(ConfigurationError, match="is_fx_symbolic_tracing"):
        safetrain.protect(model, torch.optim.SGD(model.parameters()))
    assert torch.autograd.backward is backward and nn.Module._compiled_call_impl is None
