"""A Trainer with a sharded model: validation, the best weights, rollback, and sharding on request."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import safetrain
from safetrain import ConfigurationError
from safetrain.trainer.distributed.fsdp import requested_plan
from tests.helpers import assert_identical, marked_line
from tests.launching import needs_sharding
from tests.sharded import models
from tests.sharded.models import is_at_rest, rank, same_everywhere, whole
from tests.sharded.ranks import on_ranks
from tests.sharded.test_guard import LAYOUTS
from tests.sharded.trainers import Regressor, Tied, batches, is_sharded, learned, program

pytestmark = [pytest.mark.slow, needs_sharding]

LAUNCHER = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize(("size", "replicas"), LAYOUTS)
@on_ranks(2)
def test_it_trains_and_validates_as_ddp_does_though_some_ranks_have_fewer_batches(size, replicas, count):
    validation, outcomes = [*batches(count)[:-1], batches(1, size=3)[0]], []
    for shard in (False, True):
        trainer = program(shard=shard, replicas=replicas, noisy=False, accumulate=2, max_grad_norm=0.5)
        outcomes.append([trainer.fit(batches(40), validation)["metrics"], learned(trainer)])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-6)
    assert is_at_rest(trainer.model)


class Sampler(Regressor):
    """Its ranks run the model different numbers of times, around collectives of their own."""

    def evaluate(self, loader):
        x = batches(1)[0].to(self.device)
        for _ in range(3 * rank()):
            x = x + self.model(x)
        dist.all_reduce(x)
        own = [self.model.blocks[1](x).sum()] if self.is_main else []
        return {"sampled": float(x.sum()), "block": float(self.gather(own)[0][0])}


@pytest.mark.parametrize("variant", ["plain", "prefetching", "kept whole"])
@pytest.mark.parametrize(("size", "replicas"), LAYOUTS)
@on_ranks(2)
def test_each_rank_may_run_the_model_as_often_as_it_likes_in_evaluate(size, replicas, variant):
    metrics = []
    for shard in (False, True):
        trainer = program(shard=shard, replicas=replicas, kind=Sampler, noisy=False, validate_every=2)
        first, second = trainer.model.blocks
        if shard and variant == "prefetching":
            first.set_modules_to_forward_prefetch([second])
        if shard and variant == "kept whole":
            trainer.model.set_reshard_after_forward(False)
        metrics.append(trainer.fit(batches(40))["metrics"])
    assert metrics[1] == pytest.approx(metrics[0], rel=1e-4)
    assert is_at_rest(trainer.model)


class FaultyValidation(Regressor):
    def validation_step(self, model, x):
        return {"loss": (model(x) * 0 + 1 - 2 * rank()).log().mean()}  # here


@on_ranks(2)
def test_one_ranks_nan_in_validation_is_explained():
    trainer = program(kind=FaultyValidation)
    trainer.fit(batches(20), batches(3))
    (incident,) = trainer.incidents
    assert (incident.op, incident.rank, incident.line) == ("log", 1, marked_line(FaultyValidation))


class BestAtStep2(Regressor):
    def evaluate(self, loader):
        if self.step == 2:
            self.validated = whole(self.model.state_dict())
        return {"loss": abs(self.step - 2)}


@pytest.mark.parametrize("on_disk", [False, True])
@on_ranks(2)
def test_the_best_averaged_weights_come_back(on_disk, tmp_path):
    trainer = program(tmp_path if on_disk else None, kind=BestAtStep2, best="min:loss", validate_every=1)
    trainer.fit(batches(20))
    trainer.load_best()
    assert_identical(whole(trainer.model.state_dict()), trainer.validated)
    assert is_sharded(trainer)


class Wrecking(safetrain.Callback):
    def __init__(self):
        self.states = {}

    def on_step_end(self, trainer, row):
        self.states[trainer.step] = learned(trainer)
        if trainer.step == 6 and rank() == 1:
            trainer.model.first.weight.detach().to_local()[0, 0] = torch.nan


@pytest.mark.parametrize("source", ["memory", "checkpoint"])
@on_ranks(2)
def test_one_ranks_broken_shard_takes_all_back(source, tmp_path):
    options = {"rollback": safetrain.Rollback(every=4)} if source == "memory" else {"checkpoint_every": 4}
    watcher = Wrecking()
    trainer = program(None if source == "memory" else tmp_path, max_steps=9, callbacks=[watcher], **options)
    assert trainer.fit(batches(40))["rollbacks"] == 1
    (incident,) = trainer.incidents
    assert (incident.action, incident.tensor, incident.rank) == ("rolled_back", "first.weight", 1)
    assert_identical(watcher.states[7], watcher.states[4])
    assert not torch.equal(watcher.states[9][0]["first.weight"], watcher.states[7][0]["first.weight"])
    assert is_at_rest(trainer.model)


def units_of(trainer):
    return [name for name, module in trainer.model.named_modules() if isinstance(module, FSDPModule)]


@on_ranks(2)
def test_the_key_shards_rank_0s_weights_as_the_user_would():
    by_hand = program(fsdp=True)
    on_request = program(shard=False, weights_seed=rank(), fsdp=True)
    for trainer in (by_hand, on_request):
        trainer.fit(batches(20))
    assert units_of(on_request) == ["", "blocks.0", "blocks.1"]
    assert_identical(learned(on_request), learned(by_hand))


@pytest.mark.parametrize(
    ("variables", "units"),
    [
        ({"FSDP_AUTO_WRAP_POLICY": "NO_WRAP"}, [""]),
        ({"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}, ["", "blocks.0", "blocks.1"]),
        (
            {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_TRANSFORMER_CLS_TO_WRAP": "Linear,Tanh"},
            ["", "frozen", "blocks.0.0", "blocks.1.0", "head"],
        ),
        (
            {"FSDP_AUTO_WRAP_POLICY": "SIZE_BASED_WRAP", "FSDP_MIN_NUM_PARAMS": "30"},
            ["", "frozen", "blocks.0.0", "blocks.1.0"],
        ),
        ({"PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "2"}, [""]),
    ],
)
@on_ranks(2)
def test_the_launchers_wrapping_is_followed(variables, units):
    with mock.patch.dict(os.environ, LAUNCHER | variables):
        trainer = program(shard=False)
        assert trainer.fit(batches(20))["skipped"] == 0
    assert units_of(trainer) == units
    assert trainer.model.head.weight.device_mesh.ndim == 1 + ("PARALLELISM_CONFIG_DP_REPLICATE_SIZE" in variables)


@on_ranks(2)
def test_a_model_that_only_rank_0_has_loaded_reaches_every_rank():
    with torch.device("cpu" if rank() == 0 else "meta"):
        model = Tied()
    loaded = whole(model.state_dict()) if rank() == 0 else None
    Regressor(model, torch.optim.AdamW(model.parameters()), device=models.device(), fsdp=True)
    divided = whole(model.state_dict())
    assert same_everywhere({name: value.tolist() for name, value in divided.items()})
    assert_identical(divided, loaded or divided)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"FSDP_VERSION": "1"}, "FSDP1"),
        ({"FSDP_OFFLOAD_PARAMS": "true"}, "fsdp_offload_params"),
        ({"FSDP_ACTIVATION_CHECKPOINTING": "true"}, "gradient_checkpointing_enable"),
        ({"FSDP_IGNORED_MODULES": "head"}, "ignored_params"),
        ({"FSDP_RESHARD_AFTER_FORWARD": "hybrid_shard"}, "fsdp_reshard_after_forward"),
        ({"PARALLELISM_CONFIG_TP_SIZE": "2"}, "tensor parallelism"),
    ],
)
def test_what_the_launcher_asks_for_and_would_not_get_is_refused(variables, words):
    with mock.patch.dict(os.environ, LAUNCHER | variables), pytest.raises(ConfigurationError, match=words):
        requested_plan(False)


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused():
    def refused(words, model, make=Regressor, **options):
        with pytest.raises(ConfigurationError, match=words):
            make(model, torch.optim.SGD(model.parameters()), **options)

    with_a_scalar = Tied()
    with_a_scalar.scale = nn.Parameter(torch.ones(()))
    refused("'scale' is a scalar", with_a_scalar, fsdp=True)
    refused("no shape yet", nn.LazyLinear(2), fsdp=True)
    refused("contiguous", nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last), fsdp=True)
    refused("meta device", Tied().to("meta"), fsdp=True)
    with mock.patch.dict(os.environ, LAUNCHER):
        refused("wrapped in DDP", DistributedDataParallel(Tied()))
        refused("asks for FSDP", DistributedDataParallel(Tied()), safetrain.Guard)
        misspelt = {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_TRANSFORMER_CLS_TO_WRAP": "Sequental"}
        with mock.patch.dict(os.environ, misspelt):
            refused("Did you mean 'Sequential'", Tied())
    with mock.patch.dict(os.environ):
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        refused("the Trainer sees 1", fully_shard(Tied(), mesh=models.mesh()))


def test_a_single_process_says_that_it_does_not_shard(caplog):
    trainer = program(shard=False, fsdp=True)
    assert "only one process" in caplog.text
    assert trainer.fit(batches(4))["steps"] == 4
