"""A Guard on a model that `fully_shard` has divided. Each test's body runs on every rank."""

import copy
import dataclasses
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from safetrain import ConfigurationError, Guard, TrainingHalted, autocast, reproduce, torch_private
from safetrain.parallel.collective_abort import FailedElsewhere, raising_on_all_ranks
from safetrain.parallel.ranks import all_ranks
from safetrain.precision.promotion import EVERYTHING
from tests.helpers import Copies, Ops, assert_identical, marked_line, plain_step
from tests.launching import needs_sharding
from tests.sessions import engine_of
from tests.sharded import models
from tests.sharded.models import Block, batch, is_at_rest, loss_fn, rank, same_everywhere, sharded, whole
from tests.sharded.ranks import Job, on_ranks

pytestmark = [pytest.mark.slow, needs_sharding]

LAYOUTS = [
    (2, None),
    (2, 2),
    pytest.param(4, None, marks=pytest.mark.slow),
    pytest.param(4, 2, marks=pytest.mark.slow),
]


def guard_for(model, **options):
    options.setdefault("precision", "fp32")
    return Guard(model, torch.optim.AdamW(model.parameters(), 1e-2), **options)


def described(guard):
    return [dataclasses.asdict(incident) for incident in guard.incidents]


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("size", "replicas"), LAYOUTS)
@on_ranks(2)
def test_a_healthy_run_has_the_bits_of_a_plain_loop(size, replicas, reentrant):
    reference, norms = sharded(replicas=replicas, reentrant=reentrant), []
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-2)
    for number in range(6):
        optimizer.zero_grad()
        for x in (batch(2 * number), batch(2 * number + 1)):
            (loss_fn(reference, x) / 2).backward()
        norms.append(whole(nn.utils.clip_grad_norm_(reference.parameters(), 1.5)).item())
        optimizer.step()
    model = sharded(replicas=replicas, reentrant=reentrant)
    guard = guard_for(model, max_grad_norm=1.5)
    results = [guard.step(loss_fn, batch(2 * number), batch(2 * number + 1)) for number in range(6)]
    assert max(norms) > 1.5
    assert [result.grad_norm for result in results] == pytest.approx(norms, rel=1e-5)
    assert_identical(whole(model.state_dict()), whole(reference.state_dict()))
    assert not guard.incidents
    assert is_at_rest(model)


class AllOps(Ops):
    sees_sharding = True

    @property
    def collectives(self):
        return sum(name.strip("_").startswith(("allreduce", "allgather", "reduce_scatter")) for name in self.names)


@pytest.mark.parametrize(("size", "replicas"), LAYOUTS)
@on_ranks(2)
def test_a_healthy_step_adds_one_collective_and_one_read(size, replicas):
    model = sharded(replicas=replicas)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    guard = Guard(model, optimizer, precision="fp32", ema_decay=0.9, max_grad_norm=1e3)
    for number in range(5):
        guard.step(loss_fn, batch(number))
    with AllOps() as guarded, Copies() as copies:
        guard.step(loss_fn, batch(5))
    with AllOps() as stock:
        loss_fn(model, batch(5)).backward()
    assert stock.collectives
    assert guarded.collectives == stock.collectives + 1
    assert guarded.reads + copies.reads == 1


@on_ranks(2)
def test_in_a_plain_loop_one_ranks_nan_reaches_every_shard():
    model = sharded()
    model.blocks[1].fault = "backward" if rank() == 1 else None
    plain_step(model, torch.optim.AdamW(model.parameters()), loss_fn, batch(0))
    assert model.stem.weight.to_local().isnan().all()


FAULTS = {
    "input": ("bad_input", None),
    "forward": ("invalid_operation", "log"),
    "backward": ("singular_gradient", "sqrt"),
    "huge": ("gradient_overflow", "mul"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("size", "replicas"), LAYOUTS)
@on_ranks(2)
def test_one_ranks_fault_is_named_and_skipped_on_all_without_a_trace(size, replicas, fault):
    reference = sharded(replicas=replicas)
    healthy = guard_for(reference)
    for number in (0, 2):
        healthy.step(loss_fn, batch(number))
    model, x = sharded(replicas=replicas), batch(1)
    guard = guard_for(model, policy="skip" if fault == "backward" else "mend")
    guard.step(loss_fn, batch(0))
    if rank() == size - 1:
        model.blocks[1].fault = fault
        x[1, 1] = torch.nan if fault == "input" else x[1, 1]
    assert not guard.step(loss_fn, x, x).applied
    assert is_at_rest(model)
    model.blocks[1].fault = None
    assert guard.step(loss_fn, batch(2)).applied
    assert_identical(whole(model.state_dict()), whole(reference.state_dict()))
    (incident,) = guard.incidents
    assert (incident.kind, incident.op, incident.rank) == (*FAULTS[fault], size - 1)
    if fault != "input":
        where = ("blocks.1", models.__file__, marked_line(Block, f"# {fault}"))
        assert (incident.module, incident.file, incident.line) == where
    assert same_everywhere(described(guard))


@on_ranks(2)
def test_a_bad_micro_batch_is_dropped_and_a_singular_gradient_replaced_on_all_ranks():
    reference, model, x = sharded(), sharded(), batch(1)
    torch.manual_seed(1)
    guard_for(reference).step(loss_fn, batch(0), batch(2))
    x[1, 1] = torch.nan if rank() else 0
    model.blocks[1].fault = "backward" if rank() else None
    guard = guard_for(model)
    torch.manual_seed(1)
    assert guard.step(loss_fn, batch(0), x, batch(2)).applied
    torch.testing.assert_close(whole(model.state_dict()), whole(reference.state_dict()))
    assert [(each.action, each.rank) for each in guard.incidents] == [("dropped", 1), ("replaced", 1)]


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("by_policy", [False, True])
@on_ranks(2)
def test_an_overflow_on_one_rank_is_promoted_on_all(by_policy, reentrant):
    model = sharded(torch.float16 if by_policy else None, reentrant=reentrant)
    guard = guard_for(model, precision="auto" if by_policy else "fp16")
    assert guard.step(loss_fn, batch(0)).scale > 1
    assert guard.precision == "fp16"
    model.blocks[0].gain = 1000.0 if rank() == 1 else 1.0
    assert all(guard.step(loss_fn, batch(number)).applied for number in range(1, 5))
    (incident,) = guard.incidents
    assert (incident.kind, incident.action, incident.rank) == ("forward_overflow", "promoted", 1)
    assert (incident.line, guard.promoted) == (marked_line(Block, "# overflow"), ["blocks.0"])
    assert ("still gathers" in str(incident)) == by_policy
    assert is_at_rest(model)


@on_ranks(2)
def test_the_advice_for_a_promotion_under_a_policy_works():
    model = models.plain()
    model.blocks[0].gain = 1000.0
    wide = MixedPrecisionPolicy(param_dtype=torch.float32, output_dtype=torch.float16)
    fully_shard(model.blocks[0], mesh=models.mesh(), mp_policy=wide)
    fully_shard(model, mesh=models.mesh(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.float16))
    guard = guard_for(model, precision="auto")
    assert all(guard.step(loss_fn, batch(number)).applied for number in range(4))
    assert not guard.incidents


def with_a_weight_beyond_fp16(policy, own_policy=None):
    """The weight meets only zeros, so the model is sound in any dtype that can hold it."""
    model = models.plain()
    model.stem.weight.data[0] = 0
    model.stem.bias.data[0] = 0
    model.blocks[0].up.weight.data[0, 0] = 1e5
    if own_policy is not None:
        fully_shard(model.blocks[0].up, mesh=models.mesh(), mp_policy=own_policy)
    fully_shard(model, mesh=models.mesh(), mp_policy=MixedPrecisionPolicy(param_dtype=policy))
    return model


@on_ranks(2)
def test_the_advice_for_a_weight_that_a_policy_overflows_works():
    with pytest.raises(TrainingHalted, match="shard that layer by itself"):
        guard_for(with_a_weight_beyond_fp16(torch.float16), precision="auto").step(loss_fn, batch(0))
    wide = MixedPrecisionPolicy(param_dtype=torch.float32, output_dtype=torch.float16)
    for model in (with_a_weight_beyond_fp16(torch.bfloat16), with_a_weight_beyond_fp16(torch.float16, wide)):
        guard = guard_for(model, precision="auto")
        assert guard.step(loss_fn, batch(0)).applied
        assert not guard.incidents


@on_ranks(2)
def test_a_policy_alone_computes_as_in_a_plain_loop_and_after_a_load():
    reference = sharded(torch.bfloat16)
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-2)
    losses = [plain_step(reference, optimizer, loss_fn, batch(number)) for number in range(3)]
    model, seen = sharded(torch.bfloat16), set()
    guard = guard_for(model, precision="auto")
    guard.load_state_dict(guard.state_dict())
    model.register_forward_hook(lambda *_: seen.add(torch.is_autocast_enabled(models.device().type)))
    results = [guard.step(loss_fn, batch(number)) for number in range(3)]
    means = torch.tensor(losses, device=models.device()) / 2
    dist.all_reduce(means)
    assert [result.loss for result in results] == pytest.approx(means.tolist(), rel=0.03)
    assert (guard.precision, seen, guard.incidents) == ("bf16", {False}, [])


@on_ranks(2)
def test_gradients_that_underflow_through_a_policy_get_the_loss_scale():
    def faint(model, x):
        return loss_fn(model, x) * 1e-9

    stock = sharded(torch.float16)
    faint(stock, batch(0)).backward()
    assert not whole(stock.stem.weight.grad).any()
    exact = guard_for(sharded()).step(faint, batch(0)).grad_norm
    assert guard_for(sharded(torch.float16)).step(faint, batch(0)).grad_norm == pytest.approx(exact, rel=0.02)


@on_ranks(2)
def test_a_dead_layer_is_traced_to_its_line():
    model = sharded()
    model.blocks[0].fault = "dead"
    guard = guard_for(model)
    for number in range(11):
        guard.step(loss_fn, batch(number))
    (incident,) = guard.incidents
    assert (incident.kind, incident.module) == ("no_gradient", "blocks.0.up")
    assert incident.line == marked_line(Block, "# dead")


@pytest.mark.parametrize(("policy", "value"), [(None, torch.nan), (torch.float16, 1e6)])
@on_ranks(2)
def test_a_bad_shard_halts_all_and_is_named(policy, value):
    model = sharded(policy)
    guard = guard_for(model)
    guard.step(loss_fn, batch(0))
    if rank() == 1:
        model.blocks[1].up.weight.detach().to_local()[0, 0] = value
    with pytest.raises(TrainingHalted) as halt:
        guard.step(loss_fn, batch(1))
    incident = halt.value.incident
    assert (incident.kind, incident.tensor, incident.rank) == ("bad_parameter", "blocks.1.up.weight", 1)
    assert ("MixedPrecisionPolicy" in incident.detail) == bool(policy)


@on_ranks(2)
def test_a_micro_batch_of_weight_0_adds_nothing_and_still_joins_the_collectives():
    def mean_of_some(model, pair):
        return (model(pair[0]).square() * pair[1]).sum() / torch.tensor(pair[1])

    norms = []
    for count in (1.0, 0.0):
        guard = guard_for(sharded().eval())
        own = count if rank() == 1 else 1.0
        result = guard.step(mean_of_some, (batch(0), own), (batch(1), 1.0), weights=[1 - rank(), 1])
        norms.append(result.grad_norm)
        assert result.applied
    assert norms[0] == norms[1]


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks(2)
def test_an_error_on_all_ranks_leaves_nothing_stale(phase):
    def fail(_):
        raise KeyError("a bug")

    def failing(model, x):
        model.blocks[1].fault = "raise" if phase == "forward" else None
        with model.blocks[0].up.register_forward_hook(lambda _, __, out: out.register_hook(fail) and None):
            return loss_fn(model, x)

    reference = sharded()
    guard_for(reference).step(loss_fn, batch(1))
    model = sharded()
    guard = guard_for(model)
    with pytest.raises(KeyError):
        guard.step(failing, batch(0))
    assert is_at_rest(model)
    model.blocks[1].fault = None
    guard.step(loss_fn, batch(1))
    assert_identical(whole(model.state_dict()), whole(reference.state_dict()))


@on_ranks(2)
def test_a_trial_that_raises_on_one_rank_is_given_up_on_all():
    model = sharded()
    model.blocks[0].fault = "raise" if rank() == 1 else None
    with pytest.raises(KeyError if rank() == 1 else FailedElsewhere), raising_on_all_ranks(all_ranks(models.device())):
        loss_fn(model, batch(0)).backward()

    def without_room_for_fp32(model, x):
        if rank() == 0 and not torch.is_autocast_enabled(models.device().type):
            raise torch.OutOfMemoryError
        return loss_fn(model, x)

    model = sharded()
    model.blocks[0].gain = 1000.0
    guard = guard_for(model, precision="fp16")
    assert guard.step(without_room_for_fp32, batch(0)).applied
    assert guard.promoted == ["blocks.0"]


def step_with_a_bug_on_rank_1():
    model = sharded()
    model.blocks[1].fault = "raise" if rank() == 1 else None
    guard_for(model).step(loss_fn, batch(0))


def test_an_exception_on_one_rank_ends_the_job():
    job = Job(2)
    try:
        job.start(step_with_a_bug_on_rank_1)
        outcomes = {at: (succeeded, text) for at, succeeded, text in job.outcomes()}
    finally:
        job.close()
    assert not outcomes[0][0]
    assert "KeyError: 'a bug'" in outcomes[1][1]


@on_ranks(2)
def test_another_sharded_model_in_the_loss_keeps_its_gradients():
    model, critic = sharded(), sharded(seed=1)
    guard = guard_for(model, also_restore=[critic])
    for number in range(2):
        assert guard.step(lambda model, x: critic(model(x).expand(-1, 8)).mean(), batch(number)).applied
    assert is_at_rest(critic)


@on_ranks(2)
def test_a_saved_incident_opens_with_the_plain_model(tmp_path):
    model = sharded()
    model.blocks[1].fault = "forward" if rank() == 1 else None
    guard = guard_for(model, output_dir=tmp_path, save_incidents=1)
    guard.step(loss_fn, batch(0))
    unsharded = models.plain(seed=1)
    unsharded.blocks[1].fault = "forward"
    assert reproduce(guard.incidents[0].saved_to, unsharded, loss_fn).line == guard.incidents[0].line
    assert_identical(whole(unsharded.state_dict()), whole(model.state_dict()))


@on_ranks(2)
def test_what_is_not_supported_is_refused_by_name():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def refused(words, model, weights=None, **options):
        with pytest.raises(ConfigurationError, match=words):
            Guard(model, torch.optim.SGD(weights or model.parameters()), **options)

    cpu = torch.device("cpu")
    refused("FSDP1", FullyShardedDataParallel(models.plain(), device_id=cpu))
    refused("DeepSpeed", type("DeepSpeedEngine", (nn.Linear,), {})(2, 2))
    refused("tensor parallelism", parallelize_module(models.plain(), models.mesh(), {"stem": ColwiseParallel()}))
    both = parallelize_module(models.plain(), models.mesh(1)["shard"], {"stem": ColwiseParallel()})
    refused("tensor parallelism", fully_shard(both, mesh=models.mesh(1)["replicate"]))
    refused("pipeline parallelism", PipelineStage(part := nn.Linear(2, 2), rank(), 2, cpu), part.parameters())
    alone = DeviceMesh("cpu", [[0], [1]], mesh_dim_names=("stage", "shard"))["shard"]
    refused("pipeline parallelism", fully_shard(models.plain(), mesh=alone))
    partly = models.plain()
    early = list(copy.copy(partly).parameters())
    fully_shard(partly.blocks[0], mesh=models.mesh())
    refused("'stem.weight' is trained but not sharded", partly)
    refused("after fully_shard", fully_shard(partly, mesh=models.mesh()), early)
    refused("MixedPrecisionPolicy computes in bf16", sharded(torch.bfloat16), precision="fp16")
    refused("fully_shard on both", models.plain(), also_restore=[sharded()])


@on_ranks(2)
def test_a_gradient_penalty_and_a_constant_loss_are_refused_before_any_update():
    def penalty(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    model = sharded()
    guard, before = guard_for(model), whole(model.state_dict())
    with pytest.raises(ConfigurationError, match=r"gradient penalty .* sharded model Net"):
        guard.step(penalty, batch(0))
    with pytest.raises(ConfigurationError, match="depends on no weight"):
        guard.step(lambda model, x: loss_fn(model, x).detach(), batch(0))
    assert is_at_rest(model)
    assert_identical(whole(model.state_dict()), before)


@on_ranks(2)
def test_an_error_that_half_precision_raises_on_every_rank_is_mended():
    def likelihood(model, x):
        return -torch.distributions.Normal(model(x).float(), 1.0).log_prob(x[:, :1]).mean()

    model, stock = sharded(), sharded()
    model.blocks[0].gain = stock.blocks[0].gain = 1000.0
    with pytest.raises(ValueError, match="loc"), autocast("fp16", models.device()):
        likelihood(stock, batch(0))
    guard = guard_for(model, precision="fp16")
    assert all(guard.step(likelihood, batch(number)).applied for number in range(3))
    assert guard.promoted == ["blocks.0"]
    assert is_at_rest(model)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.inner(x)
        position = torch.arange(3000, 3032, device=x.device).view(4, 8).to(hidden.dtype)  # here
        return hidden * position.sin()


@pytest.mark.parametrize("by_policy", [False, True])
@on_ranks(2)
def test_a_finite_loss_of_precision_is_found_and_promoted_on_all(by_policy):
    model = models.plain()
    model.blocks[0] = Positions().to(models.device())
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if by_policy else None)
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=models.mesh(), mp_policy=policy)
    guard = guard_for(model, precision="auto" if by_policy else "bf16")
    assert all(guard.step(loss_fn, batch(number)).applied for number in range(3))
    (incident,) = guard.incidents
    assert (incident.kind, incident.action, incident.line) == ("precision_loss", "promoted", marked_line(Positions))
    assert guard.promoted == ["blocks.0"]
    assert same_everywhere(described(guard))
    assert is_at_rest(model)


@on_ranks(2)
def test_a_pass_in_fp32_keeps_no_widened_weight_until_backward():
    model, alive = sharded(torch.bfloat16), []
    precision_plan = engine_of(guard_for(model)).precision_plan.promoting(EVERYTHING)

    class Widenings(torch_private.DispatchMode):
        def on_op(self, op, args, kwargs):
            result = op(*args, **kwargs)
            if torch_private.op_name(op) == "_to_copy" and isinstance(args[0], nn.Parameter):
                alive.append(weakref.ref(result.untyped_storage()))
            return result

    with precision_plan.installed():
        with precision_plan.forward(), Widenings():
            loss = loss_fn(model.eval(), batch(0))
        assert alive and not any(storage() is not None for storage in alive)
        loss.backward()
    loss_fn((exact := sharded()).eval(), batch(0)).backward()
    torch.testing.assert_close(whole(model.stem.weight.grad), whole(exact.stem.weight.grad), rtol=0.05, atol=0.02)
