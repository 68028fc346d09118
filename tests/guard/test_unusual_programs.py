"""Ordinary PyTorch that is easy to break from outside: errors about values, odd batches, special kinds of module."""

import collections
import copy
import pickle
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributions import Categorical

import safetrain
from safetrain import Guard
from tests.guard.test_mending import tower
from tests.helpers import classifier, cross_entropy, is_finite, labelled_batches, marked_line, poisoned


def guard_for(model, precision="fp16", **options):
    return Guard(model, optim.SGD(model.parameters(), 1e-4), precision=precision, **options)


def policy_loss(model, batch):
    return -Categorical(logits=model(batch[0]), validate_args=True).log_prob(batch[1]).mean()


def test_a_bad_value_that_makes_torch_raise_is_mended_or_skipped_like_any_other():
    model, batch = tower(), labelled_batches(1)[0]
    with torch.autocast("cpu", dtype=torch.float16), pytest.raises(ValueError, match="constraint"):
        policy_loss(model, batch)
    assert safetrain.explain(policy_loss, model, batch, precision="fp16").module == "2.down"
    guard = guard_for(model)
    assert [guard.step(policy_loss, each).applied for each in (batch, poisoned(batch))] == [True, False]
    assert guard.promoted == ["2.down", "4.down"]
    assert guard.incidents[1].kind == "bad_input" and "ValueError" in guard.incidents[1].detail


def test_a_mask_constant_that_fp16_cannot_hold_is_mended():
    def loss_fn(model, batch):
        logits = model(batch[0]).masked_fill(torch.tensor([False, False, True]), -1e9)  # here
        return F.cross_entropy(logits, batch[1] % 2)

    guard = guard_for(classifier())
    assert guard.step(loss_fn, labelled_batches(1)[0]).applied
    assert (guard.incidents[0].kind, guard.incidents[0].line) == ("forward_overflow", marked_line(loss_fn))


def test_an_error_that_only_mentions_nan_is_raised():
    def loss_fn(model, batch):
        cross_entropy(model, batch)
        raise RuntimeError("nan is not a valid option")

    with pytest.raises(RuntimeError, match="valid option"):
        guard_for(classifier()).step(loss_fn, labelled_batches(1)[0])


def test_a_promoted_output_that_a_later_branch_cannot_take_widens_the_promotion():
    def loss_fn(model, batch):
        hidden = model[0](batch[0] * 1e5) / 1e5
        if batch[1]:
            hidden = model[1](batch[0]).index_add(0, torch.arange(16), hidden)
        return hidden.float().square().mean()

    guard, x = guard_for(nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])), torch.randn(16, 8)
    assert [guard.step(loss_fn, (x, branch)).applied for branch in (False, True)] == [True, True]


def test_an_overflow_under_inference_mode_is_blamed_on_its_layer():
    with_teacher = torch.inference_mode()(lambda model, x: model(x))
    incident = safetrain.explain(with_teacher, tower(), torch.randn(4, 8), precision="fp16")
    assert (incident.kind, incident.module) == ("forward_overflow", "2.down")


@pytest.mark.parametrize(
    "wrap",
    [lambda t: t.sum().item(), lambda t: t.numpy(), lambda t: types.SimpleNamespace(sample=t, names=np.array(["a"]))],
)
def test_explain_looks_inside_floats_arrays_and_objects(wrap):
    assert safetrain.explain(lambda x: wrap(x.log()), torch.ones(2)) is None
    assert safetrain.explain(lambda x: wrap(x.log()), torch.zeros(2)).op == "log"


def test_harmless_missing_labels_do_not_pass_for_an_earlier_bad_input():
    def loss_fn(model, batch):
        known = ~batch[1].isnan()
        return (model(batch[0])[known] - batch[1][known]).square().mean() + (batch[2] * model[0].bias[0] ** 2).sqrt()

    guard, x, y = guard_for(classifier(), "fp32"), torch.randn(16, 8), torch.randn(16, 3)
    y[0] = torch.nan
    guard.step(loss_fn, (x, y.index_fill(0, torch.tensor(1), torch.inf), 1.0))
    guard.step(loss_fn, (x, y, 0.0))
    assert [incident.kind for incident in guard.incidents] == ["bad_input", "singular_gradient"]


def test_an_overflowing_gradient_of_half_weights_is_no_bad_input():
    model = nn.Linear(8, 1).half()
    guard = guard_for(model)
    guard.step(lambda model, x: 1e9 * model(x).float().mean(), torch.ones(4, 8))
    assert guard.incidents[-1].kind == "gradient_overflow"


def test_half_weights_under_activation_checkpointing_are_mended():
    model = tower(reentrant=False).half()
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.float()
    guard = guard_for(model)
    assert guard.step(cross_entropy, labelled_batches(1)[0]).applied
    assert guard.promoted == ["2.down", "4.down"]


def test_a_copy_made_while_promotions_are_installed_is_a_plain_model_of_its_own():
    model, batch = tower(), labelled_batches(1)[0]
    guard = guard_for(model)
    guard.step(cross_entropy, batch)
    with guard.autocast():
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = model(batch[0])
    nn.init.zeros_(model[2].down.weight)
    assert all(torch.equal(each(batch[0]), expected) for each in copies)


def test_a_promotion_compiles_as_one_graph():
    torch.compiler.reset()
    guard = guard_for(torch.compile(tower(), backend="aot_eager", fullgraph=True))
    assert all(guard.step(cross_entropy, batch).applied for batch in labelled_batches(6))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_arrays_and_plain_objects_that_the_loss_changes_are_put_back(kind):
    seen = []

    def loss_fn(model, batch):
        batch.pixels /= 255
        seen.append(float(batch.pixels.max()))
        return batch.factor * model(torch.as_tensor(batch.pixels).float()).float().square().mean()

    guard = guard_for(nn.Linear(2, 1))
    for factor in (1, 1, 1, 1, 1, 1e3):
        assert guard.step(loss_fn, types.SimpleNamespace(pixels=kind([[255.0, 0.0]]), factor=factor)).applied
    assert len(seen) > 6 and set(seen) == {1.0}


def test_a_bad_first_batch_leaves_a_lazy_batch_norm_clean():
    model, batch = nn.Sequential(nn.Linear(8, 3), nn.LazyBatchNorm1d()), labelled_batches(1)[0]
    guard = guard_for(model)
    assert [guard.step(cross_entropy, each).applied for each in (poisoned(batch), batch)] == [False, True]
    assert is_finite(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_modules_train():
    model = nn.ModuleList([torch.jit.script(classifier()), torch.jit.script(nn.Linear(1, 1))])
    guard, batches = guard_for(model, "fp32"), labelled_batches(12)
    applied = [
        guard.step(lambda m, b: cross_entropy(m[0], b), each).applied for each in [*batches, poisoned(batches[0])]
    ]
    assert applied == [True] * 12 + [False] and is_finite(model)


def test_higher_order_ops_train():
    def loss_fn(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(torch.cond(logits.sum() > 0, torch.sin, torch.cos, (logits,)), batch[1])

    guard = guard_for(classifier())
    assert all(guard.step(loss_fn, batch).applied for batch in labelled_batches(5))


def test_a_saved_named_tuple_keeps_its_names(tmp_path):
    def loss_fn(model, batch):
        return cross_entropy(model, (batch.x, batch.y))

    guard = guard_for(model := classifier(), output_dir=tmp_path, save_incidents=1)
    guard.step(loss_fn, collections.namedtuple("Batch", "x y")(*poisoned(labelled_batches(1)[0])))
    assert safetrain.reproduce(guard.incidents[0].saved_to, model, loss_fn).kind == "bad_input"


def test_a_model_under_vmap_is_audited_and_its_faults_are_traced(caplog):
    def loss_fn(model, batch):
        return torch.vmap(model)(batch[0].bfloat16()).float().square().mean()

    model = classifier(noisy=False).bfloat16()
    guard = Guard(model, torch.optim.SGD(model.parameters(), 1.0))
    first, second = labelled_batches(2)
    with caplog.at_level("INFO", "safetrain"):
        assert guard.step(loss_fn, first).applied and not guard.step(loss_fn, poisoned(second)).applied
    assert guard.incidents[-1].kind == "bad_input" and "could not be tried in fp32" not in caplog.text
