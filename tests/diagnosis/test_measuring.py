"""Precision losses that only a comparison with fp32 finds, what that costs, and the stored state that is mended."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.multiprocessing.reductions import StorageWeakRef

from safetrain import Guard, explain
from safetrain.incidents import advice
from safetrain.search.cures import smallest_set
from tests.diagnosis.rounding_programs import UNLISTED, Counter, Forecast, RepeatedLookups, Years, mlp
from tests.diagnosis.test_precision_loss import built, distance, gradient, line_to_blame, run, trained
from tests.helpers import Counted, assert_identical, cross_entropy, labelled_batches


@pytest.mark.parametrize("program", UNLISTED)
def test_a_loss_of_no_known_kind_is_blamed_on_its_line_and_mended(program):
    exact = gradient(built(program, "bf16", fixed=True))
    wrong, fixed = (distance(gradient(built(program, "bf16", f), torch.bfloat16), exact) for f in (False, True))
    assert wrong > 0.2 > 2 * fixed
    guard = trained(built(program, "bf16"), "bf16")
    assert [(i.kind, i.action, i.line) for i in guard.incidents] == [
        ("precision_loss", "promoted", line_to_blame(program))
    ]
    assert guard.promoted == ["<model>"]
    assert trained(built(program, "bf16", fixed=True), "bf16").incidents == []


@pytest.mark.parametrize("program", UNLISTED)
def test_explain_measures_too(program):
    model = built(program, "bf16")
    assert explain(run, model, model.batch(), precision="bf16").line == line_to_blame(program)
    assert explain(run, built(program, "bf16", fixed=True), model.batch(), precision="bf16") is None


def test_without_leave_to_mend_it_is_reported_once():
    guard = trained(built(Forecast, "bf16"), "bf16", steps=22, policy="skip")
    assert ([(i.action, i.count) for i in guard.incidents], guard.promoted) == ([("reported", 1)], [])


def test_a_run_that_is_resumed_just_before_the_comparison_finds_the_same():
    model = built(RepeatedLookups, "bf16")
    state = trained(model, "bf16", steps=3).state_dict()
    guard = Guard(model, optim.Adam(model.parameters()), precision="bf16")
    guard.load_state_dict(state)
    guard.step(run, model.batch())
    assert [(incident.kind, incident.step) for incident in guard.incidents] == [("precision_loss", 3)]


@pytest.mark.parametrize("program", [Years, Forecast])
def test_a_loss_that_begins_at_step_10_does_not_wait_for_the_regular_audit(program):
    model = built(program, "bf16", fixed=True)
    guard = trained(model, "bf16", steps=10)
    model.fixed = False
    for _ in range(11):
        guard.step(run, model.batch())
    assert [(incident.kind, incident.step) for incident in guard.incidents] == [("precision_loss", 20)]


def test_a_loss_that_leaves_its_trend_calls_for_an_audit():
    model = built(Forecast, "bf16", fixed=True)
    guard = trained(model, "bf16", steps=50)
    model.fixed = False
    for _ in range(4):
        guard.step(run, model.batch())
    assert [incident.kind for incident in guard.incidents] == ["precision_loss"]


def test_a_new_range_of_inputs_calls_for_an_audit_though_the_loss_is_steady():
    def waves(model, positions):
        angles = positions.bfloat16()[:, None] * torch.linspace(0.1, 1, 8)
        return F.mse_loss(model(angles.sin()), torch.randn(64, 1))

    model = mlp(8, 1)
    guard = Guard(model, optim.Adam(model.parameters()), precision="bf16")
    for step in range(40):
        guard.step(waves, torch.randint(100 if step < 25 else 4000, (64,)))
    assert [(incident.kind, incident.step) for incident in guard.incidents] == [("precision_loss", 35)]


def test_where_fp32_does_not_fit_a_part_of_the_batch_is_compared():
    def hungry(model, batch):
        if len(batch[1]) > 8 and batch[1].bfloat16().dtype == torch.float32:
            raise torch.OutOfMemoryError
        return model(batch)

    guard = trained(built(Years, "bf16"), "bf16", loss_fn=hungry, steps=1)
    assert [(incident.action, incident.line) for incident in guard.incidents] == [("promoted", line_to_blame(Years))]


def test_a_wrong_loss_is_found_though_its_gradient_is_right():
    def summed(model, batch):
        total = 0
        for each in (model(batch)[:, 0] - 2).square().bfloat16():
            total = total + each
        return total / len(batch)

    model = mlp(4, 1)
    guard = Guard(model, optim.Adam(model.parameters()), precision="bf16")
    guard.step(summed, torch.randn(1000, 4))
    assert "the loss is" in guard.incidents[0].detail and guard.incidents[0].action == "promoted"


def test_a_log_inside_torch_is_not_the_users_to_replace(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda noise: noise.fill_(1e-9))  # A rare draw, 0 in fp16.
    logits = torch.zeros(4, 8, dtype=torch.float16)
    assert explain(lambda x: F.gumbel_softmax(x), logits, precision="fp16").fix == advice.RUN_IN_FP32
    assert F.gumbel_softmax(logits.float()).isfinite().all()


def test_a_deep_net_that_amplifies_rounding_is_left_as_it_was_within_the_budget():
    states = []
    for audit_every in (None, 500):
        torch.manual_seed(0)
        blocks = [layer for _ in range(12) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())]
        model, loss_fn = nn.Sequential(*blocks, nn.Dropout(0.1), nn.Linear(8, 3)), Counted(cross_entropy)
        guard = Guard(model, optim.Adam(model.parameters()), precision="bf16", audit_every=audit_every)
        for batch in labelled_batches(20):
            guard.step(loss_fn, batch)
        states.append(model.state_dict())
    assert_identical(*states)
    assert guard.incidents == [] and 20 < loss_fn.calls <= 20 + 6


@pytest.mark.parametrize("culprits", [{0}, {700}, {3, 1023}, {1, 2, 500}])
def test_the_search_takes_a_bisection_for_each_culprit(culprits):
    tried = []
    found = smallest_set(range(1024), lambda chosen: tried.append(chosen) or culprits <= set(chosen))
    assert set(found) == culprits and len(tried) <= 11 * len(culprits)


def test_a_stalled_buffer_counts_on_and_keeps_its_digits_through_a_state_dict():
    plain, model = built(Counter, "bf16"), built(Counter, "bf16")
    plain(plain.batch())
    assert plain.seen == 512
    guard = trained(model, "bf16", steps=3)
    assert model.seen == 515
    plain.load_state_dict(copy.deepcopy(model.state_dict()))
    Guard(plain, optim.Adam(plain.parameters()), precision="bf16").load_state_dict(guard.state_dict())
    assert (plain.seen.item(), plain.seen.dtype) == (515, torch.float32)


def test_underflow_is_mended_beside_a_kernel_that_refuses_fp32():
    def faint(model, batch):
        hidden = model(batch[0])
        if hidden.dtype == torch.float32:
            raise RuntimeError("This kernel takes only fp16 and bf16.")
        return 1e-14 * F.cross_entropy(hidden, batch[1])

    model = mlp(8, 3)
    guard = Guard(model, optim.Adam(model.parameters()), precision="fp16")
    assert all(guard.step(faint, batch).grad_norm > 0 for batch in labelled_batches(4))
    assert [(incident.kind, incident.action) for incident in guard.incidents] == [
        ("gradient_underflow", "raised_scale")
    ]


def test_a_layer_whose_output_nobody_uses_is_only_noted():
    def pooled(model, batch):
        model.pooler(batch[0]).tanh()
        return cross_entropy(model.body, batch)

    model = nn.ModuleDict({"body": mlp(8, 3), "pooler": nn.Linear(8, 8)})
    guard = Guard(model, optim.Adam(model.parameters()), precision="fp32", policy="raise")
    for batch in labelled_batches(12):
        guard.step(pooled, batch)
    assert [(incident.module, incident.action) for incident in guard.incidents] == [("pooler", "noted")]


def test_trials_keep_to_the_one_attention_backend_whose_masks_do_not_depend_on_the_dtype():
    fused_allowed = []

    def attending(model, batch):
        fused_allowed.append(torch.backends.cuda.mem_efficient_sdp_enabled())
        x = model(batch[0])[None, None]
        return F.cross_entropy(F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)[0, 0], batch[1])

    model = mlp(8, 3)
    guard = Guard(model, optim.Adam(model.parameters()), precision="bf16")
    guard.step(attending, labelled_batches(1)[0])
    assert fused_allowed[0] and fused_allowed[-1] and set(fused_allowed[1:-1]) == {False}


def test_an_audited_pass_that_runs_out_of_memory_lets_go_of_its_activations():
    activations, alive = [], []

    class Hungry(nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            if not alive:
                activations.append(StorageWeakRef(y.untyped_storage()))
                if len(activations) == 4:
                    raise torch.OutOfMemoryError
            return y

    def loss_fn(model, batch):
        if activations:
            gc.collect()
            alive.append(sum(not each.expired() for each in activations))
        return cross_entropy(model, batch)

    model = nn.Sequential(*(Hungry(8, 8) for _ in range(4)))
    Guard(model, optim.Adam(model.parameters()), precision="bf16").step(loss_fn, labelled_batches(1)[0])
    assert alive[0] == 0
