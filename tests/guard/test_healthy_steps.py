import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from safetrain import ConfigurationError, Guard, LossScale
from safetrain.optim import GuardedAdamW
from tests.helpers import (
    Copies,
    Counted,
    Ops,
    assert_identical,
    classifier,
    cross_entropy,
    labelled_batches,
    plain_step,
    state_of,
)

OPTIMIZERS = ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize("name", [*OPTIMIZERS, "Adafactor"])
@pytest.mark.parametrize(("accumulate", "clip"), [(1, None), (3, 0.3)])
def test_fp32_is_bit_identical_to_the_plain_loop(name, accumulate, clip):
    def run(guarded):
        model, batches = classifier(), labelled_batches(12 * accumulate)
        optimizer = getattr(optim, name)(model.parameters(), lr=1e-2)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        guard = Guard(model, optimizer, precision="fp32", scheduler=scheduler, max_grad_norm=clip)
        loss_fn = Counted(cross_entropy)
        for parts in zip(*[iter(batches)] * accumulate, strict=True):
            if guarded:
                guard.step(loss_fn, *parts)
                continue
            optimizer.zero_grad()
            for part in parts:
                (loss_fn(model, part) / accumulate).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            scheduler.step()
        assert guard.incidents == []
        return state_of(model, optimizer, scheduler), torch.get_rng_state(), loss_fn.calls

    assert_identical(run(guarded=True), run(guarded=False))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_sparse_frozen_and_unused_parameters_with_two_optimizers(precision):
    def build():
        torch.manual_seed(0)
        parts = {"embed": nn.Embedding(9, 4, sparse=True), "frozen": nn.Linear(4, 4), "head": nn.Linear(4, 9)}
        model = nn.ModuleDict(parts | {"unused": nn.Linear(1, 1)})
        model.frozen.requires_grad_(False)
        dense = [weight for name, weight in model.named_parameters() if "embed" not in name]
        return model, [optim.SparseAdam(list(model.embed.parameters()), lr=0.01), optim.SGD(dense, lr=0.1)]

    def loss_fn(model, tokens):
        return F.cross_entropy(model.head(model.frozen(model.embed(tokens))), tokens)

    tokens = torch.tensor([1, 1, 4, 7, 1])
    (model, optimizers), (plain, plain_optimizers) = build(), build()
    guard = Guard(model, optimizers, precision=precision, max_grad_norm=100)
    for _ in range(12):
        result = guard.step(loss_fn, tokens)
        plain.zero_grad()
        loss_fn(plain, tokens).backward()
        for each in plain_optimizers:
            each.step()
    norm = torch.cat([w.grad.to_dense().flatten() for w in plain.parameters() if w.grad is not None]).norm()
    tolerance = 0 if precision == "fp32" else 2e-3
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)
    assert result.grad_norm == pytest.approx(norm.item(), rel=1e-2)
    assert guard.incidents == []


@pytest.mark.parametrize("as_tensors", [False, True])
def test_micro_batches_make_a_weighted_mean_even_if_one_has_no_targets(as_tensors):
    (x, y), model, whole = labelled_batches(1, size=12)[0], classifier(noisy=False), classifier(noisy=False)
    y[9:] = -100
    parts = [(x[:2], y[:2]), (x[2:9], y[2:9]), (x[9:], y[9:])]
    weights = [(part[1] >= 0).sum() for part in parts] if as_tensors else [2, 7, 0]
    result = Guard(model, optim.SGD(model.parameters(), 1.0)).step(cross_entropy, *parts, weights=weights)
    assert result.loss == pytest.approx(plain_step(whole, optim.SGD(whole.parameters(), 1.0), cross_entropy, (x, y)))
    torch.testing.assert_close(model.state_dict(), whole.state_dict())


def test_clipping_and_the_hook_see_unscaled_gradients():
    model, reference, batch, seen = classifier(noisy=False), classifier(noisy=False), labelled_batches(1)[0], {}
    cross_entropy(reference, batch).backward()

    def hook(gradients):
        seen.update({name: gradient.clone() for name, gradient in gradients.items()})

    guard = Guard(model, optim.SGD(model.parameters(), 1.0), precision="fp16", max_grad_norm=0.01, before_update=hook)
    assert guard.step(cross_entropy, batch).scale > 1000
    torch.testing.assert_close(seen, {name: w.grad for name, w in reference.named_parameters()}, rtol=0.02, atol=1e-3)
    moved = nn.utils.parameters_to_vector(model.parameters()) - nn.utils.parameters_to_vector(reference.parameters())
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("clip", [None, 0.01])
def test_a_fused_adam_unscales_and_clips_like_the_others(clip, device):
    def moments(fused):
        model = classifier(noisy=False).to(device)
        optimizer = optim.AdamW(model.parameters(), lr=0.0, fused=fused)
        scale = LossScale(initial=4.0, growth_interval=2)
        guard = Guard(model, optimizer, precision="fp16", max_grad_norm=clip, loss_scale=scale)
        scales = {guard.step(cross_entropy, batch).scale for batch in labelled_batches(5, device=device)}
        assert len(scales) > 1
        assert not hasattr(optimizer, "grad_scale")
        return [state["exp_avg"] for state in optimizer.state.values()]

    torch.testing.assert_close(moments(True), moments(False), rtol=1e-5, atol=0)


def test_gradients_that_the_hook_spoils_are_not_applied():
    model = classifier()
    guard = Guard(model, optim.SGD(model.parameters(), 1.0), before_update=lambda named: named["0.bias"].div_(0))
    before = state_of(model)
    assert not guard.step(cross_entropy, labelled_batches(1)[0]).applied
    assert_identical(state_of(model), before)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_networks_update_leaves_no_gradient_in_the_other(reentrant):
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    critic.bias.grad = torch.ones(1)

    def loss_fn(generator, noise):
        fake = generator(noise) if reentrant is None else checkpoint(generator, noise, use_reentrant=reentrant)
        return -critic(fake).mean()

    guard = Guard(generator, optim.SGD(generator.parameters(), 0.1), precision="fp16")
    assert guard.step(loss_fn, torch.randn(8, 4, requires_grad=True)).grad_norm > 0
    assert critic.weight.grad is None
    assert critic.bias.grad.item() == 1


@dataclasses.dataclass
class Sample:
    inputs: dict
    labels: list


def test_a_loss_function_that_changes_its_batch_never_trains_on_the_changed_one():
    seen = []

    def loss_fn(model, batch):
        x = batch.inputs.pop("x")
        x /= 2
        seen.append(x.sum().item())
        return batch.inputs["factor"] * F.cross_entropy(model(x), batch.labels[0])

    model = classifier()
    guard = Guard(model, optim.SGD(model.parameters(), 1e-6), precision="fp16")
    for step, (x, y) in enumerate(labelled_batches(8)):
        seen.clear()
        expected = x.sum().item() / 2
        assert guard.step(loss_fn, Sample({"x": x, "factor": 1e4 if step == 7 else 1}, [y])).applied
        assert set(seen) == {expected}
    assert len(seen) > 1


def test_a_first_change_of_the_batch_on_a_failing_step_skips_it_and_says_so():
    def spoiling(model, batch):
        batch[0].mul_(2)
        return 1e4 * cross_entropy(model, batch)

    model, batches = classifier(), labelled_batches(8)
    guard = Guard(model, optim.SGD(model.parameters(), 1e-6), precision="fp16")
    for batch in batches[:6]:
        guard.step(cross_entropy, batch)
    assert not guard.step(spoiling, batches[6]).applied
    assert "changed the batch in place" in str(guard.incidents[0])
    assert guard.step(spoiling, batches[7]).applied


def deep_guard(layers, precision, optimizer):
    model = nn.Sequential(*[m for _ in range(layers) for m in (nn.Linear(8, 8), nn.BatchNorm1d(8))])
    guard = Guard(model, optimizer(model.parameters()), precision=precision, max_grad_norm=1e-3, ema_decay=0.9)
    for batch in labelled_batches(5):
        guard.step(cross_entropy, batch)
    return model, guard


def fused(weights):
    return optim.AdamW(weights, fused=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", [fused, GuardedAdamW])
def test_a_healthy_update_reads_from_the_device_once(precision, optimizer):
    _, guard = deep_guard(2, precision, optimizer)
    batches = labelled_batches(2)
    with Copies() as copies, Ops() as ops:
        result = guard.step(lambda m, b: {"loss": cross_entropy(m, b), "mean": b[0].mean()}, *batches, weights=[1, 2])
        assert result.applied and result.loss and result.grad_norm and result.metrics["mean"]
    assert copies.reads + ops.reads == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_ops_that_the_guard_adds_do_not_grow_with_the_tensors(precision):
    def added(layers):
        model, guard = deep_guard(layers, precision, fused)
        batch = labelled_batches(1)[0]
        with Ops() as guarded:
            guard.step(cross_entropy, batch)
        with Ops() as plain:
            with guard.autocast():
                loss = cross_entropy(model, batch)
            loss.backward()
        return len(guarded.names) - len(plain.names)

    assert added(2) == added(12)


def test_the_loss_may_be_a_mapping_or_an_object_and_a_list_is_one_batch():
    model, batch = classifier(), list(labelled_batches(1)[0])
    guard = Guard(model, optim.SGD(model.parameters(), 0.1))
    result = guard.step(lambda m, b: {"loss": cross_entropy(m, b), "rows": len(b[0]), "logits": b[0]}, batch)
    assert dict(result.metrics) == {"rows": 16}
    assert guard.step(lambda m, b: types.SimpleNamespace(loss=cross_entropy(m, b)), batch).applied
    with pytest.raises(AttributeError):
        result.applied = False


def test_weights_that_are_unfrozen_or_added_later_are_trained():
    model, batch = classifier(), labelled_batches(1)[0]
    model[0].requires_grad_(False)
    optimizer = optim.SGD(model[0:2].parameters(), 0.1)
    guard = Guard(model, optimizer)
    guard.step(cross_entropy, batch)
    before = state_of(model)[0]
    model[0].requires_grad_(True)
    optimizer.add_param_group({"params": model[4].parameters()})
    guard.step(cross_entropy, batch)
    assert not torch.equal(model[0].weight, before["0.weight"])
    assert not torch.equal(model[4].weight, before["4.weight"])


def test_lazy_modules_train():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    guard = Guard(model, optim.Adam(model.parameters()), precision="fp16", ema_decay=0.9)
    assert all(guard.step(cross_entropy, batch).applied for batch in labelled_batches(5))
    assert model[1].num_batches_tracked == 5


def test_the_ema_follows_its_formula_and_is_swapped_out_again():
    model = nn.Linear(1, 1, bias=False)
    average = model.weight.item()
    guard = Guard(model, optim.SGD(model.parameters(), 1.0), ema_decay=0.3)
    for update in range(1, 9):
        guard.step(lambda model, _: model.weight.sum(), None)
        decay = min(0.3, update / (update + 9))
        average = decay * average + (1 - decay) * model.weight.item()
    live = model.weight.item()
    with guard.ema_weights():
        assert model.weight.item() == pytest.approx(average)
    assert model.weight.item() == live


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_compiled_model_is_compiled_once_however_the_scale_changes(precision):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Softplus(), nn.Flatten(), nn.Linear(16, 3))
    model.to(memory_format=torch.channels_last)
    compiled = torch.compile(model, backend=backend)
    guard, scales, dtypes = Guard(compiled, fused(model.parameters()), precision=precision), set(), set()

    def loss_fn(model, batch):
        logits = model(batch[0])
        dtypes.update([logits.dtype] * (batch[1] == 1 and guard.steps > 0))  # The first audit also runs in fp32.
        return batch[1] * logits.float().square().mean()

    for factor in [1, 1, 1, 1, 1, 1e3, 1e3, 1, torch.nan, 1]:
        scales.add(guard.step(loss_fn, (torch.randn(8, 1, 4, 4), factor)).scale)
    assert len(graphs) == 1
    assert guard.skipped == 1
    assert (len(scales) > 1, dtypes) == ((True, {torch.float16}) if precision == "fp16" else (False, {torch.float32}))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m, o: Guard(m, optim.LBFGS(m.parameters())), "needs a closure"),
        (lambda m, o: Guard(o, m), "Pass a torch.nn.Module"),
        (lambda m, o: Guard(m, [o, optim.SGD(m.parameters())]), "listed twice"),
        (lambda m, o: Guard(m, o, precision="16"), "Choose from: fp32, bf16, fp16, auto"),
        (lambda m, o: Guard(m, o, policy="skipp"), "Did you mean 'skip'"),
        (lambda m, o: Guard(m, o, max_grad_norm=-1), "above 0"),
        (lambda m, o: Guard(m, o, loss_scale=128), "LossScale"),
        (lambda m, o: Guard(m, o, save_incidents=1), "output_dir"),
        (lambda m, o: Guard(m, o, scheduler=optim.lr_scheduler.ReduceLROnPlateau(o)), "epoch_scheduler"),
        (lambda m, o: Guard(m, o).step(cross_entropy), "no batch"),
        (lambda m, o: Guard(m, o).step(cross_entropy, 1, 2, weights=[1]), "one for each"),
        (lambda m, o: Guard(m, o).step(lambda m, x: m(x), torch.ones(2, 8)), "Reduce it to a scalar"),
        (lambda m, o: Guard(m, o).step(lambda m, x: None, None), "no floating-point loss"),
    ],
)
def test_bad_arguments_name_the_fix(call, words):
    model = classifier()
    with pytest.raises(ConfigurationError, match=words):
        call(model, optim.SGD(model.parameters()))
