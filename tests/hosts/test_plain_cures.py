"""What a plain loop gets from the engine: cures, audits, skips that leave nothing behind, and lasting protection."""

import contextlib
import copy
import gc
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import TrainingHalted
from safetrain.session import RecordedOptimizer
from tests.helpers import assert_identical, is_finite, labelled_batches, marked_line, poisoned, state_of
from tests.hosts.test_plain import FP16, Square, cross_entropy, fresh, train
from tests.sharded.ranks import on_ranks


def overflowing(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Square(), nn.Linear(8, 3)).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def told(protection):
    return [(each.kind, each.action) for each in protection.incidents]


@pytest.mark.parametrize("every", [1, 2])
def test_a_redone_step_makes_the_update_of_fp32(every, device):
    batches = labelled_batches(every, device=device)
    batches[0] = (batches[0][0] / (100 if every > 1 else 1), batches[0][1])  # Only the last micro-batch overflows.
    train(*(exact := overflowing(device)), batches, every=every, clip=nn.utils.clip_grad_norm_)
    protection = safetrain.protect(*(ours := overflowing(device)))
    train(*ours, batches, every=every, clip=nn.utils.clip_grad_norm_, **FP16)
    assert told(protection) == [("forward_overflow", "promoted")]
    start = overflowing(device)[0][0].weight
    torch.testing.assert_close(ours[0][0].weight - start, exact[0][0].weight - start, atol=2e-5, rtol=0.02)


@pytest.mark.parametrize(("bad", "options"), [([3], {}), ([5], {}), ([3, 4], FP16), ([3, 5], {}), ([1], FP16)])
def test_a_bad_micro_batch_costs_only_itself(bad, options, device):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)).to(device)
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    batches = labelled_batches(6, device=device)
    stock = build()
    for start in (0, 3):
        kept = [batches[at] for at in range(start, start + 3) if at not in bad]
        share = len(kept) / 3
        train(*stock, kept, lambda *args, share=share: cross_entropy(*args) * share, every=len(kept), **options)
    protection = safetrain.protect(*(ours := build()))
    train(*ours, [poisoned(batch) if at in bad else batch for at, batch in enumerate(batches)], every=3, **options)
    torch.testing.assert_close(ours[0].state_dict(), stock[0].state_dict(), atol=1e-3 if options else 1e-6, rtol=0)
    assert (set(told(protection)), protection.skipped) == ({("bad_input", "dropped")}, 0)


def test_one_term_of_a_loss_is_not_dropped():
    protection = safetrain.protect(*(ours := fresh()))
    before = state_of(*ours)
    (batch,) = labelled_batches(1)
    cross_entropy(ours[0], *batch).backward()
    ours[0](poisoned(batch)[0]).square().mean().backward()
    ours[1].step()
    assert_identical(state_of(*ours), before)
    assert told(protection) == [("bad_input", "skipped")]


@pytest.fixture
def validating(monkeypatch):
    """torch.compile turns it off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


POLICIES = {
    "logits": lambda out, y: torch.distributions.Categorical(logits=out).log_prob(y),
    "probs": lambda out, y: torch.distributions.Categorical(out.softmax(1)).log_prob(y),
    "normal": lambda out, y: torch.distributions.Normal(out, out.exp()).rsample(),
    "beta": lambda out, y: torch.distributions.Beta(out.exp(), out.exp()).entropy(),
    "sample": lambda out, y: torch.distributions.Normal(torch.zeros_like(out), 1).log_prob(out),
}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_distribution_that_refuses_a_nan_costs_one_batch(policy, device, validating):
    def loss_fn(model, x, y):
        return POLICIES[policy](model(x), y).mean()

    good = labelled_batches(2, device=device)
    with pytest.raises(ValueError, match="Expected"):
        train(*fresh(device), [poisoned(good[0])], loss_fn)
    protection = safetrain.protect(*(ours := fresh(device)))
    train(*ours, [good[0], poisoned(good[0]), good[1]], loss_fn)
    assert [(each.kind, each.tensor, each.action) for each in protection.incidents] == [("bad_input", "x", "skipped")]
    assert protection.skipped == 1 and is_finite(ours[0])


def test_a_distribution_that_refuses_an_overflow_is_mended(validating):
    def loss_fn(model, x, y):
        return -POLICIES["logits"](model(x), y).mean()

    train(*(exact := overflowing()), batches := labelled_batches(1), loss_fn)
    protection = safetrain.protect(*(ours := overflowing()))
    train(*ours, batches, loss_fn, **FP16)
    assert (protection.promoted, protection.skipped) == (["1"], 0)
    torch.testing.assert_close(ours[0].state_dict(), exact[0].state_dict(), atol=1e-4, rtol=0)


def test_a_distributions_error_over_a_bug_reaches_the_script(validating):
    protection = safetrain.protect(*(ours := fresh()))
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0, ours[0](torch.randn(16, 8)))
    assert protection.incidents == []


@pytest.mark.slow
def test_a_distribution_still_compiles_whole():
    def log_prob(x):
        return torch.distributions.Normal(x, 1, validate_args=False).log_prob(x)

    safetrain.protect(*(ours := fresh()))
    assert torch.compile(log_prob, backend="eager", fullgraph=True)(ours[0](torch.randn(16, 8))).isfinite().all()


def test_a_distributions_error_in_a_rollout_is_explained(validating):
    protection = safetrain.protect(*(ours := fresh()))
    observation = poisoned(labelled_batches(1)[0])[0]
    with torch.no_grad(), pytest.raises(ValueError, match="logits"):
        torch.distributions.Categorical(logits=ours[0].eval()(observation))
    assert [(each.tensor, each.action) for each in protection.incidents] == [("observation", "reported")]


def test_the_loops_own_lines_are_promoted(device):
    def loss_fn(model, x, y):
        large = model(x) * 1000
        return F.cross_entropy((large * large) / 1e6, y)  # here

    protection = safetrain.protect(*(ours := fresh(device)))
    train(*ours, labelled_batches(6, device=device), loss_fn, **FP16)
    assert [(each.line, each.action, each.count) for each in protection.incidents] == [
        (marked_line(loss_fn), "promoted", 1)
    ]
    assert protection.skipped == 0


def test_a_bad_label_is_named():
    protection = safetrain.protect(*(ours := fresh()))
    prices = torch.full((16, 3), torch.nan)
    F.mse_loss(ours[0](torch.randn(16, 8)), prices).backward()
    assert [(each.kind, each.tensor) for each in protection.incidents] == [("bad_input", "prices")]


def test_a_teachers_overflow_is_mended():
    teacher = overflowing()[0].requires_grad_(False).eval()

    def distilled(model, x, y):
        with torch.no_grad():
            target = teacher(x).softmax(1)
        return F.cross_entropy(model(x), target)

    protection = safetrain.protect(*(ours := fresh()))
    train(*ours, labelled_batches(4), distilled, **FP16)
    assert (told(protection), protection.skipped) == ([("forward_overflow", "promoted")], 0)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def test_across_a_gap_in_the_recording_the_cure_costs_one_batch():
    protection = safetrain.protect(*(ours := overflowing()))
    train(*ours, labelled_batches(4), lambda model, x, y: F.cross_entropy(Doubled.apply(model(x)), y), **FP16)
    assert (protection.promoted, protection.skipped) == (["1"], 1)
    assert "this one update was skipped" in protection.incidents[0].outcome


def test_fabrics_hook_on_a_models_result_leaves_no_gap():
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", precision="bf16-mixed")
    protection = safetrain.protect(*(ours := fresh()))
    model, optimizer = fabric.setup(*ours)
    good, bad = labelled_batches(2)
    for batch in (good, poisoned(bad)):
        fabric.backward(cross_entropy(model, *batch))
    optimizer.step()
    assert (told(protection), protection.skipped) == ([("bad_input", "dropped")], 0)


def test_two_optimizers_that_share_a_loss_share_its_cure():
    model, _ = overflowing()
    optimizers = [torch.optim.SGD(model[at].parameters(), lr=0.01) for at in (0, 2)]
    protection, before = safetrain.protect(model, optimizers), copy.deepcopy(model)
    with torch.autocast("cpu", torch.float16):
        loss = cross_entropy(model, *labelled_batches(1)[0])
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    assert (told(protection), protection.skipped) == ([("forward_overflow", "promoted")], 0)
    assert loss.isfinite() and is_finite(model)
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


def test_a_restart_takes_up_the_cures_before_its_first_evaluation(tmp_path):
    safetrain.protect(*(first := overflowing()), output_dir=tmp_path)
    train(*first, (batches := labelled_batches(2)), **FP16)
    model, optimizer = overflowing()
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert not model(batches[0][0]).isfinite().all()
        safetrain.protect(model, optimizer, output_dir=tmp_path)
        assert model(batches[0][0]).isfinite().all()


def test_bf16_weights_that_stall_get_masters():
    model = fresh()[0].bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    protection = safetrain.protect(model, optimizer)
    train(model, optimizer, [(x.bfloat16(), y) for x, y in labelled_batches(6)])
    assert ("update_underflow", "master_weights") in told(protection)


@pytest.mark.parametrize("clears_a_moment", [False, True])
def test_the_state_of_fp16_weights_is_not_rounded_by_a_restart(clears_a_moment, device):
    def small_loss(*args):
        return 0.01 * cross_entropy(*args).float()

    def restarted(protected):
        model, optimizer = fresh(device, noisy=False)
        model.half()
        protection = safetrain.protect(model, optimizer) if protected else None
        model.load_state_dict(weights)
        optimizer.load_state_dict(copy.deepcopy(saved))
        return model, optimizer, protection

    def moments(optimizer, key):
        return optimizer.state_dict()["state"][0][key]

    batches = [(x.half(), y) for x, y in labelled_batches(4, device=device)]
    model, optimizer = fresh(device, noisy=False)
    safetrain.protect(model.half(), optimizer)
    train(model, optimizer, batches[:3], small_loss)
    weights, saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    assert moments(optimizer, "exp_avg_sq").all()
    assert not moments(restarted(False)[1], "exp_avg_sq").any()

    ours, resumed, protection = restarted(True)
    for each in (optimizer, resumed) if clears_a_moment else ():
        moments(each, "exp_avg").zero_()
    train(model, optimizer, batches[3:], small_loss)
    train(ours, resumed, batches[3:], small_loss)
    assert told(protection) == [("update_underflow", "master_weights")]
    assert torch.equal(moments(resumed, "exp_avg_sq"), moments(optimizer, "exp_avg_sq"))
    torch.testing.assert_close(moments(resumed, "exp_avg"), moments(optimizer, "exp_avg"), atol=1e-7, rtol=0)


class Shrinking(nn.Linear):
    """As a momentum encoder is, its weight is changed by forward."""

    through_data = False

    def forward(self, x):
        with torch.no_grad():
            (self.weight.data if self.through_data else self.weight).mul_(0.9)
        return super().forward(x)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_weight_that_forward_writes_moves_once_in_an_audit_and_not_in_a_skip(through_data, device):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(Shrinking(8, 8), nn.Linear(8, 3)).to(device)
        model[0].through_data = through_data
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    batches = labelled_batches(4, device=device)
    train(*(stock := build()), batches[:3], half=torch.bfloat16)
    protection = safetrain.protect(*(ours := build()))
    train(*ours, [*batches[:3], (batches[3][0] * torch.nan, batches[3][1])], half=torch.bfloat16)
    assert told(protection) == [("bad_input", "skipped")]
    assert_identical(state_of(*ours), state_of(*stock))


def test_a_lazy_layer_that_never_runs_brings_no_further_audits():
    def passes(spare):
        model = nn.ModuleList([fresh(noisy=False)[0], spare])
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        safetrain.protect(model, optimizer)
        calls = []
        model[0].register_forward_hook(lambda *_: calls.append(None))
        train(model[0], optimizer, labelled_batches(30), half=torch.bfloat16)
        return len(calls)

    assert passes(nn.LazyLinear(3)) <= passes(nn.Linear(3, 3))


def test_a_bad_batch_is_undone_where_gradients_are_set_by_hand_under_a_scaler(device):
    def run(protected):
        model, optimizer = fresh(device)
        protection = safetrain.protect(model, optimizer) if protected else None
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10)
        for x, y in [*batches, (batches[0][0] * torch.nan, batches[0][1])]:
            with torch.autocast(device.type, torch.float16):
                loss = cross_entropy(model, x, y)
            weights = list(model.parameters())
            for weight, gradient in zip(weights, torch.autograd.grad(scaler.scale(loss), weights), strict=True):
                weight.grad = gradient
            scaler.step(optimizer)
            scaler.update()
        return model, protection

    batches = labelled_batches(2, device=device)
    assert not is_finite(run(False)[0])
    model, protection = run(True)
    assert is_finite(model)
    assert told(protection) == [("bad_input", "reported")]


def test_the_buffers_of_a_layer_that_is_added_in_mid_run_are_put_back(device):
    def grown(last_batches, protected):
        model, optimizer = fresh(device, noisy=False)
        protection = safetrain.protect(model, optimizer) if protected else None
        train(model, optimizer, batches[:2])
        model.append(nn.BatchNorm1d(3, device=device))
        optimizer.add_param_group({"params": model[-1].parameters()})
        train(model, optimizer, [*batches[2:], *last_batches])
        return model, protection

    batches = labelled_batches(4, device=device)
    bad = [(batches[0][0] * torch.nan, batches[0][1])]
    assert not is_finite(grown(bad, False)[0])
    model, protection = grown(bad, True)
    assert told(protection) == [("bad_input", "skipped")]
    assert_identical(state_of(model), state_of(grown([], False)[0]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("traced", [False, True])
def test_a_torchscript_model_is_protected(traced):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
        model = torch.jit.trace(model, batches[0][0]) if traced else torch.jit.script(model)
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    batches = labelled_batches(4)
    train(*(stock := build()), batches[:3], half=torch.bfloat16)
    protection = safetrain.protect(*(ours := build()))
    train(*ours, [*batches[:3], (batches[3][0] * torch.nan, batches[3][1])], half=torch.bfloat16)
    assert told(protection) == [("bad_input", "skipped")]
    assert_identical(state_of(*ours), state_of(*stock))


def test_a_learning_rate_that_is_too_high_promotes_nothing():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=10.0)
    protection = safetrain.protect(model, optimizer)
    train(model, optimizer, labelled_batches(3), half=torch.float16)
    assert protection.promoted == []
    assert "learning rate" in protection.incidents[0].fix


def test_an_audit_leaves_a_models_counters_and_generators_alone():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x + torch.rand(8, generator=self.generator) / self.calls)

    def run(protected):
        torch.manual_seed(0)
        model = Counting(8, 3)
        model.calls, model.generator = 0, torch.Generator().manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        protected and safetrain.protect(model, optimizer)
        train(model, optimizer, labelled_batches(5), half=torch.bfloat16)
        return state_of(model, optimizer)

    assert_identical(run(True), run(False))


def test_an_audit_leaves_an_object_among_the_arguments_alone():
    class Caching(nn.Linear):
        def forward(self, x, cache):
            cache.entries.append(x)
            return super().forward(x)

    model, cache = Caching(8, 3), types.SimpleNamespace(entries=[])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    safetrain.protect(model, optimizer)
    train(model, optimizer, labelled_batches(4), lambda model, x, y: model(x, cache).mean(), half=torch.bfloat16)
    assert len(cache.entries) == 4


def test_an_error_that_the_script_handles_reaches_it():
    def loss_fn(model, x, y):
        logits = model(x)
        try:
            torch.linalg.cholesky(logits[:3] * 0 - 1)
        except torch.linalg.LinAlgError:
            handled.append(True)
        return F.cross_entropy(logits, y)

    handled = []
    protection = safetrain.protect(*(ours := fresh()))
    train(*ours, labelled_batches(2), loss_fn)
    assert (handled, protection.incidents) == ([True, True], [])


def test_so_does_one_that_it_suppresses():
    def loss_fn(model, x, y):
        logits = model(x)
        with contextlib.suppress(ValueError):
            return torch.distributions.Normal(logits, logits * torch.nan).entropy().mean()
        return F.cross_entropy(logits, y)

    train(*(stock := fresh()), labelled_batches(2), loss_fn)
    protection = safetrain.protect(*(ours := fresh()))
    train(*ours, labelled_batches(2), loss_fn)
    assert protection.incidents == []
    assert_identical(state_of(*ours), state_of(*stock))


def test_a_fault_is_traced_through_activation_checkpointing():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model = Checkpointed(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    protection = safetrain.protect(model, optimizer)
    train(model, optimizer, [poisoned(labelled_batches(1)[0])], half=torch.float16, scale=128.0)
    assert told(protection) == [("bad_input", "skipped")]


def test_an_error_in_the_loss_code_costs_one_batch():
    def loss_fn(model, x, y):
        return F.binary_cross_entropy(model(x).sigmoid(), torch.ones(16, 3))

    batches = [poisoned(labelled_batches(1)[0]), *labelled_batches(2)]
    with pytest.raises(RuntimeError):
        train(*fresh(), batches, loss_fn)
    protection = safetrain.protect(*(ours := fresh()))
    try:  # Around the whole loop, it is no reason to let the error through.
        train(*ours, batches, loss_fn)
    except RuntimeError:
        pytest.fail("The error ended the loop.")
    assert (told(protection), protection.skipped) == ([("bad_input", "skipped")], 1)


def test_a_skip_leaves_the_scale_alone_and_no_nan_to_clip(device):
    def strict_clip(weights, limit):
        nn.utils.clip_grad_norm_(weights, limit, error_if_nonfinite=True)

    protection = safetrain.protect(*(ours := fresh(device)))
    batches = [poisoned(batch) for batch in labelled_batches(4, device=device)]
    assert train(*ours, batches, clip=strict_clip, **FP16).get_scale() == FP16["scale"]
    assert protection.skipped == 4


def test_a_frozen_backbones_statistics_are_put_back():
    backbone = nn.BatchNorm1d(8).requires_grad_(False)
    safetrain.protect(*(ours := fresh()))
    train(*ours, [poisoned(labelled_batches(1)[0])], lambda model, x, y: cross_entropy(model, backbone(x), y))
    assert is_finite(backbone)


def test_a_skip_does_not_undo_a_loaded_state():
    model, optimizer = fresh()
    saved = state_of(model)
    checkpoint = copy.deepcopy(model.state_dict())
    safetrain.protect(model, optimizer)
    train(model, optimizer, batches := labelled_batches(2))
    model(batches[0][0])
    model.load_state_dict(checkpoint)
    train(model, optimizer, [poisoned(batches[0])])
    assert_identical(state_of(model), saved)


def test_one_bad_rollout_does_not_halt_and_a_halt_names_its_flag():
    protection = safetrain.protect(*(ours := fresh()))
    (good,) = labelled_batches(1)
    train(*ours, [good, *[poisoned(good)] * 60, good])
    assert protection.skipped == 60
    safetrain.protect(*(other := fresh()), max_skips=2)
    with pytest.raises(TrainingHalted, match="--max-skips"):
        train(*other, [good, *[poisoned(good)] * 2])


@pytest.mark.parametrize("keeps_the_first", [False, True])
def test_protection_follows_the_model_to_a_new_optimizer(keeps_the_first):
    model, first = fresh()
    protection = safetrain.protect(model, first)
    train(model, first, batches := labelled_batches(2))
    if not keeps_the_first:
        alive = weakref.ref(first)
        del first
        gc.collect()
        assert alive() is None
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), [poisoned(batches[0]), *batches, poisoned(batches[0])])
    assert is_finite(model)
    assert ([each.count for each in protection.incidents], protection.skipped) == ([2], 2)


def test_a_model_that_holds_its_optimizer_is_not_kept_alive():
    model, model.optimizer = fresh()
    safetrain.protect(model, model.optimizer)
    train(model, model.optimizer, labelled_batches(1))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_another_thread_is_protected_during_a_step():
    def job():
        protections.append(safetrain.protect(*(ours := fresh())))
        train(*ours, [poisoned(labelled_batches(1)[0])])

    def meanwhile(*_):
        thread = threading.Thread(target=job)
        thread.start()
        thread.join()

    protections = [safetrain.protect(*(outer := fresh()))]
    outer[1].register_step_post_hook(meanwhile)
    train(*outer, labelled_batches(1))
    assert [told(each) for each in protections] == [[], [("bad_input", "skipped")]]


def test_the_first_step_says_what_is_protected(capsys):
    safetrain.protect(*(ours := fresh()))
    train(*ours, labelled_batches(2), half=torch.bfloat16)
    assert capsys.readouterr().err.count("safetrain: protecting Sequential with AdamW, in bf16 autocast.") == 1


@pytest.mark.parametrize("method", ["check", "begin_update", "end_step"])
def test_a_failure_of_our_own_turns_protection_off_loudly(method, monkeypatch, caplog):
    train(*(stock := fresh()), batches := labelled_batches(3))
    monkeypatch.setattr(RecordedOptimizer, method, lambda *_, **__: 1 / 0)
    safetrain.protect(*(ours := fresh()))
    train(*ours, batches)
    assert_identical(state_of(*ours), state_of(*stock))
    assert sum("NOT protected" in message for message in caplog.messages) == 1


@pytest.mark.slow
def test_a_compiled_loss_after_an_eager_model():
    def run(batches, protected):
        torch.compiler.reset()
        graphs = []
        criterion = torch.compile(
            F.cross_entropy, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
        )
        model, optimizer = fresh()
        protected and safetrain.protect(model, optimizer)
        train(model, optimizer, batches, lambda model, x, y: criterion(model(x), y))
        return state_of(model, optimizer), len(graphs)

    batches = labelled_batches(3)
    assert_identical(run([*batches, poisoned(batches[0])], True), run(batches, False))


def spread(how, build):
    model, _ = build()
    model = fully_shard(model) if how == "sharded" else DistributedDataParallel(model, **{how: True})
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def weights_of(model):
    return [getattr(weight, "full_tensor", weight.detach)().detach() for weight in model.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sharded", "gradient_as_bucket_view", "find_unused_parameters", "static_graph"])
@on_ranks(2)
def test_two_ranks_keep_their_bits_and_skip_together(how):
    rank = torch.distributed.get_rank()
    batches = labelled_batches(10)[rank::2]
    train(*(stock := spread(how, lambda: fresh(noisy=False))), batches, half=torch.bfloat16)
    protection = safetrain.protect(*(ours := spread(how, lambda: fresh(noisy=False))))
    bad = poisoned(batches[0]) if rank else batches[0]
    train(*ours, [*batches[:4], bad, batches[4]], half=torch.bfloat16)
    protection._run.end()
    assert [(each.kind, each.rank) for each in protection.incidents] == [("bad_input", 1)]
    assert_identical(weights_of(ours[0]), weights_of(stock[0]))


@pytest.mark.slow
@on_ranks(2)
def test_a_module_that_is_first_called_after_a_sharded_model_leaves_it_protected():
    model, optimizer = spread("sharded", lambda: fresh(noisy=False))
    protection = safetrain.protect(model, optimizer)
    norm = nn.BatchNorm1d(3).requires_grad_(False)
    batches = labelled_batches(3)
    train(model, optimizer, [*batches, poisoned(batches[0])], lambda model, x, y: F.cross_entropy(norm(model(x)), y))
    protection._run.end()
    assert told(protection) == [("bad_input", "skipped")]
    assert all(weight.isfinite().all() for weight in weights_of(model))


@pytest.mark.slow
@pytest.mark.parametrize(("bad", "syncs_each"), [(4, False), (4, True), (5, True)])
@on_ranks(2)
def test_two_ranks_drop_a_micro_batch(bad, syncs_each):
    rank = torch.distributed.get_rank()
    model, optimizer = spread("gradient_as_bucket_view", lambda: fresh(noisy=False))
    protection = safetrain.protect(model, optimizer)
    for at, batch in enumerate(labelled_batches(12)[rank::2]):
        with contextlib.nullcontext() if at % 2 or syncs_each else model.no_sync():
            cross_entropy(model, *poisoned(batch) if rank and at == bad else batch).backward()
        if at % 2:
            optimizer.step()
            optimizer.zero_grad()
    protection._run.end()
    assert (told(protection), protection.skipped) == ([("bad_input", "dropped")], 0)
    weights = [None, None]
    torch.distributed.all_gather_object(weights, weights_of(model))
    assert_identical(*weights)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sharded", "gradient_as_bucket_view"])
@on_ranks(2)
def test_two_ranks_mend_together(how):
    protection = safetrain.protect(*(ours := spread(how, overflowing)))
    train(*ours, labelled_batches(6)[torch.distributed.get_rank() :: 2], half=torch.float16)
    protection._run.end()
    assert (protection.promoted, protection.skipped) == (["1"], 0)
