"""`protect(model, optimizer)`, on loops as people write them. Each loop is run stock too."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import ConfigurationError, TrainingHalted
from safetrain.hosts.script import PATCHES
from safetrain.report import write_report
from tests.guard.test_half_only_kernels import Block
from tests.helpers import (
    assert_identical,
    classifier,
    is_finite,
    labelled_batches,
    marked_line,
    poisoned,
    read_lines,
    state_of,
)


def kind_of(model):
    return next(model.parameters()).device.type


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def train(model, optimizer, batches, loss_fn=cross_entropy, *, half=None, scale=None, every=1, clip=None):
    scaler = torch.amp.GradScaler(kind_of(model), init_scale=scale or 1.0, enabled=scale is not None)
    for at, (x, y) in enumerate(batches, 1):
        with torch.autocast(kind_of(model), half, enabled=half is not None):
            loss = loss_fn(model, x, y) / every
        scaler.scale(loss).backward()
        if at % every == 0:
            if clip:
                scaler.unscale_(optimizer)
                clip(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return scaler


def two_calls(model, x, y):
    return F.cross_entropy(model(x), y) + F.mse_loss(model(x + 1), model(x - 1).detach())


def with_evaluation(model, x, y):
    model.eval()
    with torch.inference_mode():
        model(x.nan_to_num())
    model(x.nan_to_num())
    return cross_entropy(model.train(), x, y)


def with_penalty(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return cross_entropy(model, x, y) + slope.square().sum()


def by_layer(model, x, y):
    for layer in model:
        x = layer(x)
    return F.cross_entropy(x, y)


FP16 = {"half": torch.float16, "scale": 2.0**10}
LOOPS = {
    "fp32": {},
    "bf16": {"half": torch.bfloat16},
    "scaler": FP16,
    "scaler and clipping": FP16 | {"clip": nn.utils.clip_grad_norm_},
    "scaler and accumulation": FP16 | {"every": 2},
    "accumulation": {"every": 2},
    "clipped norm": {"clip": nn.utils.clip_grad_norm_},
    "clipped values": {"clip": nn.utils.clip_grad_value_},
    "keywords": {"loss_fn": lambda model, x, y: F.cross_entropy(model(input=x), y)},
    "two calls": {"loss_fn": two_calls},
    "evaluation": {"loss_fn": with_evaluation},
    "penalty": {"loss_fn": with_penalty},
    "layer by layer": {"loss_fn": by_layer},
    "forward by name": {"loss_fn": lambda model, x, y: F.cross_entropy(model.forward(x), y)},
    "checkpoint": {"loss_fn": lambda model, x, y: F.cross_entropy(checkpoint(model, x, use_reentrant=False), y)},
}


def fresh(device="cpu", *, noisy=True, **options):
    model = classifier(noisy=noisy).to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, **options)


@pytest.mark.parametrize("name", LOOPS)
def test_a_healthy_run_is_bit_identical(name, device):
    batches = labelled_batches(6, device=device)
    train(*(stock := fresh(device)), batches, **LOOPS[name])
    protection = safetrain.protect(*(ours := fresh(device)))
    train(*ours, batches, **LOOPS[name])
    assert_identical(state_of(*ours), state_of(*stock))
    assert (protection.incidents, protection.skipped) == ([], 0)


@pytest.mark.parametrize("name", LOOPS)
def test_a_bad_batch_changes_nothing(name, device):
    batches, every = labelled_batches(6, device=device), LOOPS[name].get("every", 1)
    bad = list(map(poisoned, batches[2 : 2 + every]))
    train(*(stock := fresh(device)), batches[:2] + bad, **LOOPS[name])
    assert not is_finite(stock[0])
    protection = safetrain.protect(*(ours := fresh(device)))
    train(*ours, batches[:2], **LOOPS[name])
    before = state_of(*ours)
    train(*ours, bad, **LOOPS[name])
    assert_identical(state_of(*ours), before)
    train(*ours, batches[4:], **LOOPS[name])
    assert is_finite(ours[0])
    assert not torch.equal(ours[0][0].weight, before[0]["0.weight"])
    found = [(each.kind, each.step, each.count) for each in protection.incidents]
    assert found == [("bad_input", 2 // every, 1)] * every
    assert protection.skipped == 1


def test_a_bad_input_has_the_scripts_own_name_and_line():
    protection = safetrain.protect(*(ours := fresh()))
    train(*ours, [poisoned(labelled_batches(1)[0])])
    (incident,) = protection.incidents
    assert (incident.tensor, incident.source) == ("x", "return F.cross_entropy(model(x), y)")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("options", [{}, {"every": 2}, {"clip": nn.utils.clip_grad_value_}], ids=",".join)
@pytest.mark.slow_on_cuda
def test_a_scalers_overflows_are_no_incidents(fused, options, device):
    batches, options = labelled_batches(24, device=device), options | {"half": torch.float16, "scale": 2.0**24}
    scaler = train(*(stock := fresh(device, fused=fused)), batches, **options)
    assert scaler.get_scale() < 2**22
    protection = safetrain.protect(*(ours := fresh(device, fused=fused)))
    assert train(*ours, batches, **options).get_scale() == scaler.get_scale()
    assert_identical(state_of(*ours), state_of(*stock))
    assert (protection.incidents, protection.skipped) == ([], 0)


def test_a_fused_optimizer_skips_a_fault(device):
    protection = safetrain.protect(*(ours := fresh(device, fused=True)))
    train(*ours, (batches := labelled_batches(2, device=device)), **FP16)
    before = state_of(*ours)
    train(*ours, [poisoned(batches[0])], **FP16)
    assert_identical(state_of(*ours), before)
    assert protection.skipped == 1


def test_a_scale_that_grew_without_bound_is_no_incident():
    batches, options = labelled_batches(3), {"half": torch.bfloat16, "scale": 2.0**90}
    train(*(stock := fresh(fused=True)), batches, **options)
    protection = safetrain.protect(*(ours := fresh(fused=True)))
    train(*ours, batches, **options)
    assert_identical(state_of(*ours), state_of(*stock))
    assert protection.incidents == []


class Faulty(nn.Module):
    """Fails on a batch whose first value is 0."""

    def __init__(self, fault):
        super().__init__()
        self.body, self.fault = classifier(), fault

    def forward(self, x):
        logits, is_sound = self.body(x), x[0, 0] != 0
        if self.fault == "forward":
            return logits + (logits.abs() + 1).mul(is_sound * 2 - 1).log()  # forward
        if self.fault == "backward":
            return logits + (logits.square() + 1).mul(is_sound).sqrt()  # backward
        if self.fault == "huge":
            return logits * torch.where(is_sound, 1, 1e30)
        return torch.distributions.Normal(logits, 1).mean


def triggering(batch):
    x = batch[0].clone()
    x[0, 0] = 0
    return x, batch[1]


def faulty(fault, device="cpu", **options):
    model = Faulty(fault).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, safetrain.protect(model, optimizer, **options)


@pytest.mark.parametrize("loop", ["fp32", "scaler", "clipped values", "accumulation"])
@pytest.mark.parametrize(("phase", "op"), [("forward", "log"), ("backward", "sqrt")])
def test_a_fault_in_the_model_gets_its_line_at_once(phase, op, loop, device):
    *ours, protection = faulty(phase, device)
    batches = labelled_batches(4, device=device)
    train(*ours, [*batches[:3], triggering(batches[3])], **LOOPS[loop])
    (incident,) = protection.incidents
    assert (incident.phase, incident.op, incident.line) == (phase, op, marked_line(Faulty, f"# {phase}"))
    assert is_finite(ours[0])
    assert protection.skipped == (phase == "forward" and loop != "accumulation")


def test_a_gradient_that_clipping_would_hide_is_caught():
    *ours, protection = faulty("huge")
    before = state_of(*ours)
    train(*ours, [triggering(labelled_batches(1)[0])], clip=nn.utils.clip_grad_norm_)
    assert_identical(state_of(*ours), before)
    assert protection.skipped == 1


def test_an_error_from_a_bad_value_costs_one_batch():
    *ours, protection = faulty("raises")
    before = state_of(*ours)
    train(*ours, [poisoned(labelled_batches(1)[0])])
    assert [(each.kind, each.tensor, each.action) for each in protection.incidents] == [("bad_input", "x", "skipped")]
    assert_identical(state_of(*ours), before)


def test_a_bug_is_only_raised():
    protection = safetrain.protect(*(ours := fresh()))
    with pytest.raises(RuntimeError, match="shapes"), torch.autocast("cpu"):
        ours[0](torch.ones(2, 5))
    assert protection.incidents == []


def bad_forward(model, x, y):
    out = model(x).float()
    return F.cross_entropy(out, y) + (out.abs() + 1).mul(x[0, 0] != 0).log().mean()  # here


def bad_backward(model, x, y):
    out = model(x).float()
    return F.cross_entropy(out, y) + (out.square() + 1).mul(x[0, 0] != 0).sqrt().mean()  # here


def bad_penalty(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return (slope.square().sum(1) + 1).mul(x[0, 0] != 0).sqrt().mean()  # here


@pytest.mark.parametrize("loop", ["fp32", "scaler"])
@pytest.mark.parametrize(
    ("loss_fn", "action"), [(bad_forward, "skipped"), (bad_backward, "replaced"), (bad_penalty, "replaced")]
)
def test_a_fault_in_the_loss_code_gets_its_line_at_once(loss_fn, action, loop, device):
    protection = safetrain.protect(*(ours := fresh(device)))
    good = labelled_batches(3, device=device)
    train(*ours, [good[0], triggering(good[1]), *good, triggering(good[2])], loss_fn, **LOOPS[loop])
    assert [(each.line, each.action, each.step) for each in protection.incidents] == [(marked_line(loss_fn), action, 1)]
    assert protection.skipped == 2 * (action == "skipped")
    assert is_finite(ours[0])


def test_the_recording_of_the_loss_code_changes_no_result():
    good = labelled_batches(4)
    train(*(stock := fresh(noisy=False)), good, bad_forward)
    safetrain.protect(*(ours := fresh(noisy=False)))
    train(*ours, [triggering(good[0]), *good[:2], triggering(good[0]), *good[2:]], bad_forward)
    assert_identical(state_of(*ours), state_of(*stock))


class Square(nn.Module):
    def forward(self, x):
        x = x * 300
        return (x * x) / 1e5


@pytest.mark.parametrize(("policy", "promoted", "skipped"), [("mend", ["1"], 0), ("skip", [], 4)])
def test_a_part_that_overflows_fp16_is_promoted(policy, promoted, skipped, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Square(), nn.Linear(8, 3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    protection = safetrain.protect(model, optimizer, policy=policy)
    train(model, optimizer, labelled_batches(4, device=device), **FP16)
    assert (protection.promoted, protection.skipped) == (promoted, skipped)
    with torch.no_grad(), torch.autocast(kind_of(model), torch.float16):
        assert model(labelled_batches(1, device=device)[0][0]).isfinite().all() == bool(promoted)
    assert "forward" not in vars(model[1])


class OverflowingBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(8, 8)
        nn.init.constant_(self.wide.bias, 1e5)

    def forward(self, x):
        return x + self.wide(x).float() / 1e7


def test_a_deep_model_gets_the_promotions_of_a_guard_in_as_few_passes():
    def deep():
        torch.manual_seed(0)
        model = nn.Sequential(*(OverflowingBlock() for _ in range(64)), nn.Linear(8, 3))
        passes = []
        model.register_forward_pre_hook(lambda *_: passes.append(None))
        return model, torch.optim.SGD(model.parameters(), lr=0.0), passes

    batches = labelled_batches(2)
    model, optimizer, guarded_passes = deep()
    guard = safetrain.Guard(model, optimizer, precision="fp16", audit_every=None)
    guard.step(lambda model, batch: cross_entropy(model, *batch), batches[0])
    model, optimizer, passes = deep()
    protection = safetrain.protect(model, optimizer)
    train(model, optimizer, batches[:1], **FP16)
    assert len(passes) <= len(guarded_passes)
    train(model, optimizer, batches[1:], **FP16)
    assert protection.promoted == list(guard.promoted) == [f"{block}.wide" for block in range(64)]
    assert protection.skipped == 0


def gan(batches, protected, scale=None):
    torch.manual_seed(0)
    generator, critic = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), classifier()
    g_step, c_step = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
    protection = protected and safetrain.protect([generator, critic], [g_step, c_step])
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=scale is not None)
    for real, _ in batches:
        c_step.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scale is not None):
            fake = generator(torch.randn(16, 4))
            losses = F.softplus(-critic(real).float()).mean(), F.softplus(critic(fake.detach()).float()).mean()
        for loss in losses:
            scaler.scale(loss).backward()
        scaler.step(c_step)
        g_step.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scale is not None):
            loss = F.softplus(-critic(fake).float()).mean()
        scaler.scale(loss).backward()
        scaler.step(g_step)
        scaler.update()
    return (generator, critic, g_step, c_step), protection


@pytest.mark.parametrize("scale", [None, 2.0**24])
def test_a_gan(scale):
    batches = labelled_batches(10)
    stock, _ = gan(batches, False, scale)
    ours, protection = gan(batches, True, scale)
    assert_identical(state_of(*ours), state_of(*stock))
    assert protection.incidents == []
    ours, protection = gan([*batches, poisoned(batches[0]), batches[1]], True, scale)
    assert is_finite(ours[0])
    assert is_finite(ours[1])
    assert ([each.tensor for each in protection.incidents], protection.skipped) == (["real"], 1)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.Adam])
def test_closures(kind):
    def run(protected, bad_call=None):
        model, calls, (batch,) = classifier(noisy=False), [], labelled_batches(1)
        optimizer = kind(model.parameters(), **{"max_iter": 3} if kind is torch.optim.LBFGS else {})
        protection = protected and safetrain.protect(model, optimizer)

        def closure():
            optimizer.zero_grad()
            calls.append(loss := cross_entropy(model, *poisoned(batch) if len(calls) == bad_call else batch))
            loss.backward()
            return loss

        optimizer.step(closure)
        after_one = state_of(model, optimizer)
        optimizer.step(closure=closure)
        return after_one, state_of(model, optimizer), len(calls), protection

    _, stock, calls, _ = run(False)
    assert_identical(run(True)[1], stock)
    after_one, after_two, _, protection = run(True, bad_call=calls - 1)
    assert_identical(after_two, after_one)
    assert protection.skipped == 1


def test_a_recurrent_state_that_the_script_carries(device):
    torch.manual_seed(0)
    model = nn.LSTM(8, 4).to(device)
    optimizer, state = torch.optim.SGD(model.parameters(), lr=0.1), None
    protection = safetrain.protect(model, optimizer)
    batches = labelled_batches(3, device=device)
    for x, _ in [batches[0], poisoned(batches[1]), batches[2]]:
        out, state = model(x, state)
        optimizer.zero_grad()
        out.square().mean().backward()
        optimizer.step()
        state = tuple(each.detach() for each in state)
    assert ([each.tensor for each in protection.incidents], protection.skipped) == (["x"], 1)
    assert is_finite(model)


def test_a_scripts_own_check_of_the_loss_still_gets_batch_norm_back():
    model, optimizer = fresh()
    protection, good = safetrain.protect(model, optimizer), labelled_batches(3)
    for batch in [good[0], poisoned(good[0]), *good]:
        if (loss := cross_entropy(model, *batch)).isfinite():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert is_finite(model)
    assert [each.kind for each in protection.incidents] == ["bad_input"]


def test_gradients_that_are_set_by_hand_are_checked():
    model, optimizer = fresh()
    protection, before = safetrain.protect(model, optimizer), state_of(model, optimizer)
    loss = cross_entropy(model, *poisoned(labelled_batches(1)[0]))
    for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters())), strict=True):
        weight.grad = gradient
    optimizer.step()
    assert_identical(state_of(model, optimizer), before)
    assert protection.skipped == 1


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.filterwarnings("error")
def test_a_scheduler_is_neither_held_back_nor_alarmed(scheduler_first):
    model, optimizer = fresh()
    if not scheduler_first:
        safetrain.protect(model, optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    safetrain.protect(model, optimizer)
    train(model, optimizer, [poisoned(labelled_batches(1)[0])])
    scheduler.step()
    assert is_finite(model)
    assert scheduler.last_epoch == 1


def test_copies_and_pickles_hold_nothing_of_ours():
    safetrain.protect(*(ours := fresh()))
    train(*ours, labelled_batches(1))
    torch.save((*ours, copy.deepcopy(ours), ours[0](torch.ones(2, 8))), file := io.BytesIO())
    assert b"safetrain" not in file.getvalue()
    assert torch.jit.script(ours[0])(torch.ones(2, 8)).shape == (2, 3)
    assert torch.fx.symbolic_trace(ours[0])(torch.ones(2, 8)).shape == (2, 3)
    assert torch.func.vmap(ours[0].eval())(torch.ones(4, 2, 8)).shape == (4, 2, 3)


def test_no_batch_is_kept_alive_by_a_sum_of_losses():
    model, optimizer = fresh()
    safetrain.protect(model, optimizer)
    total, x = 0, torch.randn(4, 8)
    total += model(x).sum()
    total.backward()
    optimizer.step()
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_torch_is_put_back_when_the_optimizer_goes(capsys):
    stock = torch.autograd.backward, torch.amp.GradScaler.step

    def one_run_of_a_sweep():
        protection = safetrain.protect(*(ours := fresh()))
        train(*ours, [poisoned(labelled_batches(1)[0])])
        return protection, weakref.ref(ours[0])

    protection, alive = one_run_of_a_sweep()
    gc.collect()
    assert (torch.autograd.backward, torch.amp.GradScaler.step, alive()) == (*stock, None)
    assert "1 optimizer step, 1 skipped, 1 incident." in capsys.readouterr().err
    assert protection.skipped == 1


def test_a_run_of_skips_halts_and_the_report_draws_it(tmp_path):
    safetrain.protect(*(ours := fresh()), max_skips=3, output_dir=tmp_path)
    with pytest.raises(TrainingHalted, match="3 of the last 3"):
        train(*ours, [poisoned(batch) for batch in labelled_batches(5)])
    PATCHES.end()
    assert [(each["action"], each["count"]) for each in read_lines(tmp_path / "incidents.jsonl")] == [
        ("skipped", 3),
        ("halted", 1),
    ]
    assert "x arrived with" in write_report(tmp_path).read_text()


def test_a_weight_that_is_not_finite_halts():
    safetrain.protect(*(ours := fresh()))
    ours[0][0].weight.data[0, 0] = torch.nan
    with pytest.raises(TrainingHalted, match=r"0\.weight"):
        train(*ours, labelled_batches(1))


def test_a_healthy_step_reads_the_device_twice(simulator):
    safetrain.protect(*(ours := fresh("cuda")))
    train(*ours, batches := labelled_batches(5, device="cuda"))  # Past the first audits.
    with simulator.counting() as cost:
        train(*ours, batches[:1])
    assert (len(cost.reads), cost.blocking_uploads) == (2, [])


def test_what_cannot_work_is_refused():
    model, optimizer = fresh()
    for arguments, options, message in [
        ((model,), {}, "optimizer too"),
        ((model, 3), {}, "got a int"),
        ((model, fresh()[1]), {}, "none of this model's"),
        ((model, optimizer), {"precision": "fp16"}, "torch.autocast"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            safetrain.protect(*arguments, **options)
    safetrain.protect(model, optimizer)
    model[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(ConfigurationError, match="inside backward"):
        train(model, optimizer, labelled_batches(1))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wrapper", "in place", "whole step"])
def test_compiled(how):
    def run(batches, protected):
        torch.compiler.reset()
        (model, optimizer), graphs, loss_fn = fresh(), [], cross_entropy
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        protection = protected and safetrain.protect(model, optimizer)
        if how == "in place":
            model = nn.Sequential(model)
            (holder := Faulty("forward")).body = model
            holder.compile(**options)
            model = holder
        elif how == "wrapper":
            model = torch.compile(model, **options)
        else:
            loss_fn = torch.compile(cross_entropy, **options)
        train(model, optimizer, batches, loss_fn)
        return state_of(model, optimizer), len(graphs), protection

    batches = labelled_batches(3)
    stock = run(batches, False)
    assert stock[1] == 1
    assert_identical(run(batches, True)[:2], stock[:2])
    state, graphs, protection = run([*batches, poisoned(batches[0])], True)
    assert_identical(state, stock[0])
    assert (graphs, protection.skipped) == (1, 1)


@pytest.mark.parametrize("keeps_its_locals", [False, True])
def test_naming_a_bad_input_leaves_the_loops_variables_alone(keeps_its_locals):
    def loop(model, optimizer):
        settings, outputs = locals() if keeps_its_locals else None, []
        for x, y in labelled_batches(4):
            x = x * torch.nan if len(outputs) == 1 else x
            logits = model(x)
            outputs.append(weakref.ref(logits))
            F.cross_entropy(logits, y).backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        return settings, outputs[1]() is None

    model, optimizer = fresh()
    protection = safetrain.protect(model, optimizer)
    settings, is_freed = loop(model, optimizer)
    assert [(incident.kind, incident.tensor) for incident in protection.incidents] == [("bad_input", "x")]
    assert settings["optimizer"] is optimizer if keeps_its_locals else is_freed


def half_only(x):
    assert x.dtype != torch.float32
    return x.tanh()


def test_a_guard_beside_a_protected_loop_keeps_its_step_to_itself():
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    protection = safetrain.protect(model, optimizer)
    batches = labelled_batches(2)
    train(model, optimizer, [batches[0], poisoned(batches[1])])
    told = list(protection.incidents)

    other = nn.Sequential(Block(lambda x: half_only(x)), nn.Linear(8, 1))
    guard = safetrain.Guard(other, torch.optim.SGD(other.parameters(), 1e-4), precision="fp16")
    assert guard.step(lambda model, x: model(x).float().square().mean(), torch.randn(16, 8)).applied
    assert [each.action for each in guard.incidents] == ["promoted"]
    assert protection.incidents == told
    train(model, optimizer, [poisoned(batches[0])])
    assert is_finite(model) and protection.skipped == 2


def test_an_optimizer_that_nothing_else_holds_takes_its_step():
    stock, model = classifier(noisy=False), classifier(noisy=False)
    safetrain.protect(model, torch.optim.SGD(model.parameters(), 0.1))
    for each in (stock, model):
        cross_entropy(each, *labelled_batches(1)[0]).backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_identical(model.state_dict(), stock.state_dict())


class Sam(torch.optim.Optimizer):
    """Like the usual one, it steps the optimizer inside it from `second_step`, and its `step` is never called."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.inner = torch.optim.SGD(self.param_groups, 0.1, momentum=0.9)

    def first_step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["before"] = weight.data.clone()
            weight.data.add_(weight.grad, alpha=0.05)
        self.zero_grad()

    def second_step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = self.state[weight]["before"]
        self.inner.step()
        self.zero_grad()


def test_an_optimizer_inside_a_wrapper_is_held_back_whatever_steps_it():
    def trained(batches, protects):
        model = classifier()
        optimizer = Sam(model.parameters())
        protection = protects and safetrain.protect(model, optimizer)
        for batch in batches:
            for half_of_a_step in (optimizer.first_step, optimizer.second_step):
                cross_entropy(model, *batch).backward()
                half_of_a_step()
        return model, protection

    batches = labelled_batches(4)
    assert not is_finite(trained([*batches, poisoned(batches[0])], False)[0])
    model, protection = trained([*batches, poisoned(batches[0])], True)
    assert_identical(model.state_dict(), trained(batches, False)[0].state_dict())
    assert protection.skipped == 1


@pytest.mark.parametrize("in_place", [False, True])
def test_a_loss_module_keeps_its_running_centre_through_a_bad_batch(in_place):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, logits, y):
            loss = F.cross_entropy(logits - self.centre, y)
            self.centre = (Tensor.lerp_ if in_place else Tensor.lerp)(self.centre, logits.detach().mean(0), 0.1)
            return loss

    def trained(batches, protects):
        both = nn.ModuleList([classifier(), Centred()])
        optimizer = torch.optim.SGD(both[0].parameters(), 0.1)
        if protects:
            safetrain.protect(both[0], optimizer)
        loss_fn = both[1]
        train(both[0], optimizer, batches, lambda model, x, y: loss_fn(model(x), y))
        return both

    batches = labelled_batches(3)
    assert not is_finite(trained([*batches, poisoned(batches[0])], False)[1])
    assert_identical(trained([*batches, poisoned(batches[0])], True).state_dict(), trained(batches, False).state_dict())
