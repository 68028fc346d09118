"""On healthy runs the guarded optimizers are torch's."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import Adam, AdamW, lr_scheduler

from safetrain.optim import GuardedAdam, GuardedAdamW

from .helpers import assert_identical, give_gradients, make_params, params_of, snapshot, train

twins = pytest.mark.parametrize(("guarded", "plain"), [(GuardedAdam, Adam), (GuardedAdamW, AdamW)])


def assert_follows(ours, theirs):
    torch.testing.assert_close(snapshot(ours), snapshot(theirs), check_device=False)
    assert not (ours.repairs or ours.clipped)


@twins
def test_signature_and_class(guarded, plain):
    def parameters(cls):
        return [(p.name, p.default, p.kind) for p in inspect.signature(cls).parameters.values()]

    assert parameters(guarded) == parameters(plain)
    assert issubclass(guarded, plain)
    assert guarded(make_params()).state_dict() == plain(make_params()).state_dict()


@twins
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "amsgrad": True, "maximize": True},
        {"betas": (0.0, 0.9), "eps": 1e-3, "fused": True},
        {"lr": torch.tensor(0.01).double(), "betas": (torch.tensor(0.5), torch.tensor(0.75)), "foreach": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_follows_torch(guarded, plain, options, dtype, device):
    assert_follows(*(train(cls(make_params(dtype, device), **options), 20) for cls in (guarded, plain)))


def test_complex_parameters():
    assert_follows(*(train(cls(make_params(torch.complex64), amsgrad=True), 5) for cls in (GuardedAdam, Adam)))


@twins
def test_groups_mixed_dtypes_and_parameters_that_come_and_go(guarded, plain):
    def run(cls):
        params = make_params(shapes=[(3,), (0,), (2, 2)]) + make_params(torch.float64)
        optimizer = cls([{"params": params[:4], "lr": 0.1}, {"params": params[4:6], "amsgrad": True}])
        for step in range(12):
            if step == 5:
                optimizer.add_param_group({"params": params[6:], "betas": (0.5, 0.9)})
            give_gradients(optimizer, step)
            for p in params[step % 3 :: 3]:
                p.grad = None
            optimizer.step()
        optimizer.zero_grad()
        optimizer.step()
        return optimizer

    assert_follows(run(guarded), run(plain))


def test_strides_that_the_fused_kernel_gets_wrong():
    def run(cls, **options):
        params = [nn.Parameter(torch.zeros(3, 4)), nn.Parameter(torch.zeros(3, 8)[:, ::2])]
        optimizer = cls(params, **options)
        for _ in range(2):
            for p in params:
                p.grad = (torch.arange(12.0) - 4.5).reshape(4, 3).T
            optimizer.step()
        return optimizer

    assert not torch.allclose(params_of(run(Adam, fused=True))[0], params_of(run(Adam))[0])
    assert_follows(run(GuardedAdam), run(Adam))


def test_state_follows_a_parameter_that_changes_layout_or_dtype():
    ours, theirs = (train(cls(make_params(shapes=[(2, 3, 2, 2)])), 3) for cls in (GuardedAdam, Adam))
    (weight,) = params_of(ours)
    weight.data = weight.data.to(torch.float64, memory_format=torch.channels_last)
    train(ours, 3), train(theirs, 3)
    assert ours.state[weight]["exp_avg"].stride() == weight.stride()
    torch.testing.assert_close(weight.float(), params_of(theirs)[0])


def test_clearing_the_state_starts_afresh():
    optimizers = [train(cls(make_params()), 3) for cls in (GuardedAdam, Adam)]
    for optimizer in optimizers:
        del optimizer.state[params_of(optimizer)[1]]
        train(optimizer, 2).state.clear()
    assert_follows(*(train(optimizer, 2) for optimizer in optimizers))


@twins
def test_closure_and_one_cycle_schedule(guarded, plain):
    def run(cls):
        (weight,) = make_params(shapes=[(9,)])
        optimizer = cls([weight])
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=220)

        def closure():
            optimizer.zero_grad()
            loss = (weight - 5).square().sum()
            loss.backward()
            return loss

        for _ in range(220):
            loss = optimizer.step(closure)
            schedule.step()
        return optimizer, loss

    (ours, our_loss), (theirs, their_loss) = run(guarded), run(plain)
    torch.testing.assert_close(our_loss, their_loss)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(unscale_first, device):
    def run(cls):
        optimizer, scaler = cls(make_params(device=device), eps=0.1), torch.amp.GradScaler(device.type)
        for factor in (1e35, 1.0, 1e35, 2.0, 3.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in params_of(optimizer)) * factor).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return optimizer, scaler.get_scale()

    (ours, our_scale), (theirs, their_scale) = run(GuardedAdam), run(Adam)
    assert_follows(ours, theirs)
    assert (our_scale, ours.skipped_steps) == (their_scale, 2)


@twins
@pytest.mark.parametrize("amsgrad", [False, True])
def test_state_dicts_load_in_both_directions(guarded, plain, amsgrad, device):
    optimizer = train(plain(make_params(device=device), lr=0.1, amsgrad=amsgrad), 3)
    for start, cls in ((3, guarded), (6, plain), (9, guarded)):
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        file.seek(0)
        optimizer = cls(params_of(optimizer))
        optimizer.load_state_dict(torch.load(file, weights_only=True))
        train(optimizer, 3, start)
    assert_follows(optimizer, train(plain(make_params(device=device), lr=0.1, amsgrad=amsgrad), 12))


def test_loading_copies_its_input():
    source = train(Adam(make_params()), 2)
    before = snapshot(source)
    optimizer = GuardedAdam(make_params())
    optimizer.load_state_dict(source.state_dict())
    train(optimizer, 2)
    assert_identical(snapshot(source), before)


def test_loading_state_of_other_shapes_is_refused_and_changes_nothing():
    optimizer = train(GuardedAdam(make_params(shapes=[(4,)])), 2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"shape \(1,\) for a parameter of shape \(4,\)"):
        optimizer.load_state_dict(train(Adam(make_params(shapes=[(1,)])), 1).state_dict())
    with pytest.raises(ValueError, match="doesn't match the size"):
        optimizer.load_state_dict(Adam(make_params()).state_dict())
    with pytest.raises(ValueError, match="lacks"):
        optimizer.load_state_dict(train(torch.optim.Adagrad(make_params(shapes=[(4,)])), 1).state_dict())
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike(duplicate):
    optimizer = train(GuardedAdamW(make_params()), 3)
    optimizer.skipped_steps = 2
    other = duplicate(optimizer)
    assert_identical(snapshot(train(other, 3)), snapshot(train(optimizer, 3)))
    assert other.skipped_steps == 2


def test_steps_in_inference_mode():
    optimizer = GuardedAdam(make_params())
    with torch.inference_mode():
        train(optimizer, 2)
    assert_follows(train(optimizer, 2, start=2), train(Adam(make_params()), 4))


def test_a_compiled_step():
    optimizer = GuardedAdamW(make_params())
    step = torch.compile(optimizer.step, backend="aot_eager")
    for seed in range(3):
        give_gradients(optimizer, seed)
        step()
    assert_follows(optimizer, train(AdamW(make_params()), 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "Invalid learning rate"),
        ({"betas": (0.9, 1)}, "Invalid beta"),
        ({"betas": (0.9,)}, "two numbers"),
        ({"capturable": True}, "cannot be capturable"),
        ({"differentiable": True}, "cannot be differentiable"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        GuardedAdamW(make_params(), **options)


def test_sparse_gradients_get_torchs_error():
    optimizer = GuardedAdam(make_params(shapes=[(3,)]))
    params_of(optimizer)[0].grad = torch.ones(3).to_sparse()
    with pytest.raises(RuntimeError, match="SparseAdam"):
        optimizer.step()
