import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import Guard, TrainingHalted
from safetrain.compare.meters import peak_bytes
from safetrain.diagnosis import propagation, tracer
from tests.helpers import (
    Counted,
    classifier,
    cross_entropy,
    labelled_batches,
    marked_line,
    poisoned,
    read_lines,
)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net_with(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), Applying(function), nn.Linear(8, 3))


def first_incident(model, loss_fn=cross_entropy, *batches, **options):
    guard = Guard(model, optim.SGD(model.parameters(), 0.1), **{"policy": "skip", **options})
    assert not guard.step(loss_fn, *(batches or labelled_batches(1))).applied
    return guard.incidents[0]


def root_of_dropped(x):
    y = x * x
    return y.sqrt()  # here


def power_in_place(x):
    return x.abs().pow_(0.5)  # here


def log_in_place_on_a_view(x):
    y = x.abs() + 0
    y[:, 2:6].t().log_()  # here
    return y * 2


def harmless_mask_then_division(x):
    weights = x.masked_fill(torch.arange(8) > 5, -torch.inf).softmax(-1)
    return weights / x.abs()  # here


def harmless_nan_beside_a_real_one(x):
    hidden = (x - 100).log()
    real = x.abs().log()  # here
    return torch.where(torch.arange(8) < 8, real, hidden)


def harmless_nan_in_the_same_tensor(x):
    hidden = (x.detach() - 100).sqrt()
    real = x / x  # here
    return torch.cat([hidden, real], 1).index_select(1, torch.arange(8, 16))


def fully_masked_row(x):
    scores = x + torch.full((8,), -torch.inf)
    return scores.softmax(-1)  # here


def mean_of_nothing(x):
    return x + x[x > 100].mean()  # here


def zero_times_infinity(x):
    bias = torch.full((8,), -torch.inf)
    return torch.zeros(8) * bias + x  # here


def too_large(x):
    y = (x.float() + 100).exp()  # here
    return y / y.sum(-1, keepdim=True)


def std_of_one(x):
    return x + x[:, :1].std(1, keepdim=True)  # here


def checkpointed(x):
    return checkpoint(root_of_dropped, x, use_reentrant=False)


def checkpointed_reentrantly(x):
    return checkpoint(root_of_dropped, x, use_reentrant=True)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0]  # here


CASES = [
    (root_of_dropped, root_of_dropped, "singular_gradient", "sqrt"),
    (power_in_place, None, "singular_gradient", "pow"),
    (log_in_place_on_a_view, None, "invalid_operation", "log"),
    (harmless_mask_then_division, None, "invalid_operation", "div"),
    (harmless_nan_beside_a_real_one, None, "invalid_operation", "log"),
    (harmless_nan_in_the_same_tensor, None, "invalid_operation", "div"),
    (fully_masked_row, None, "invalid_operation", "softmax"),
    (mean_of_nothing, None, "invalid_operation", "mean"),
    (zero_times_infinity, None, "invalid_operation", "mul"),
    (too_large, None, "forward_overflow", "exp"),
    (std_of_one, None, "invalid_operation", "std"),
    (checkpointed, root_of_dropped, "singular_gradient", "sqrt"),
    (checkpointed_reentrantly, root_of_dropped, "singular_gradient", "sqrt"),
    (Root.apply, Root, "singular_gradient", "Root"),
]


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("function", "source", "kind", "op"), CASES, ids=[case[0].__name__ for case in CASES])
def test_the_fault_is_blamed_where_it_was_born(function, source, kind, op, precision):
    model = net_with(function)
    cross_entropy(model, labelled_batches(1)[0]).backward()
    assert not all(weight.grad.isfinite().all() for weight in model.parameters())
    incident = first_incident(model, precision=precision)
    assert (incident.kind, incident.op, incident.module) == (kind, op, "2")
    assert (incident.file, incident.line) == (__file__, marked_line(source or function))
    assert incident.phase == ("backward" if kind == "singular_gradient" else "forward")
    assert incident.fix and incident.source in str(incident)


def test_a_compiled_model_is_traced_and_stays_compiled(device):
    torch.compiler.reset()
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    model = torch.compile(net_with(root_of_dropped).to(device), backend=backend)
    incident = first_incident(model, cross_entropy, *labelled_batches(1, device=device), precision="fp32")
    assert (incident.module, incident.line) == ("2", marked_line(root_of_dropped))
    runs.clear()
    model(torch.ones(16, 8, device=device))
    assert runs


def test_a_fault_in_double_backward_is_blamed_on_its_forward_line():
    def loss_fn(model, batch):
        x = batch[0].clone().requires_grad_()
        score = (0 * model(x)).abs().pow(1.5).sum()  # here
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return (slope - 1).square().mean()

    incident = first_incident(classifier(noisy=False), loss_fn)
    assert (incident.kind, incident.op, incident.line) == ("singular_gradient", "pow", marked_line(loss_fn))


def test_bad_input_names_the_micro_batch_key_and_rows():
    batches = [{"x": x, "y": y, "unused": torch.tensor(torch.nan)} for x, y in labelled_batches(3, size=20)]
    batches[1]["x"][[4, 17], 2] = torch.inf
    incident = first_incident(classifier(), lambda model, b: cross_entropy(model, (b["x"], b["y"])), *batches)
    assert (incident.kind, incident.phase, incident.tensor) == ("bad_input", "input", "batch['x']")
    assert incident.micro_batch == 1 and "micro_batches[1]['x']" in str(incident)
    assert "2 Inf in 160 values (samples 4 and 17)" in str(incident)


def test_missing_labels_that_leak_into_the_gradient_are_bad_input():
    def loss_fn(model, batch):
        return (model(batch[0]) - batch[1]).square().nanmean()

    targets = torch.randn(16, 3)
    targets[5, 1] = torch.nan
    incident = first_incident(classifier(), loss_fn, (torch.randn(16, 8), targets))
    assert (incident.kind, incident.tensor) == ("bad_input", "batch[1]")
    assert "The loss is finite" in incident.detail


def test_missing_labels_that_are_masked_do_not_take_the_blame_for_an_overflow():
    def loss_fn(model, batch):
        scaled = model(batch[0]) * 1e6  # here
        return (scaled - batch[1])[~batch[1].isnan()].square().mean()

    targets = torch.randn(16, 3)
    targets[5, 1] = torch.nan
    incident = first_incident(classifier(), loss_fn, (torch.randn(16, 8), targets), precision="fp16")
    assert (incident.kind, incident.line) == ("forward_overflow", marked_line(loss_fn))


def test_a_gradient_too_large_to_square_is_skipped():
    def loss_fn(model, batch):
        return 1e25 * cross_entropy(model, batch)  # here

    model = classifier()
    optimizer = optim.Adam(model.parameters())
    loss_fn(model, labelled_batches(1)[0]).backward()
    optimizer.step()
    assert optimizer.state[model[0].weight]["exp_avg_sq"].isinf().any()
    incident = first_incident(classifier(), loss_fn)
    assert (incident.kind, incident.line) == ("gradient_overflow", marked_line(loss_fn))


def test_a_weight_spoiled_from_outside_is_not_blamed_on_the_optimizer():
    model, batch = classifier(), labelled_batches(1)[0]
    guard = Guard(model, optim.Adam(model.parameters()))
    for _ in range(5):
        guard.step(cross_entropy, batch)
    nn.init.constant_(model[4].bias, torch.nan)
    with pytest.raises(TrainingHalted) as halt:
        guard.step(cross_entropy, batch)
    incident = halt.value.incident
    assert (incident.kind, incident.phase, incident.tensor) == ("bad_parameter", "forward", "4.bias")


def test_a_replay_that_does_not_fail_again_says_just_that():
    factors = iter([torch.nan])
    incident = first_incident(classifier(), lambda model, batch: next(factors, 1) * cross_entropy(model, batch))
    assert (incident.kind, incident.op, incident.line) == ("not_reproduced", None, None)
    assert "did not fail again" in str(incident)


def test_a_failure_inside_the_tracer_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(propagation, "_inherited", lambda *_: 1 / 0)
    incident = first_incident(net_with(root_of_dropped))
    assert incident.kind == "unexplained" and "ZeroDivisionError" in incident.detail


def test_a_recurring_fault_is_counted_and_another_one_is_still_found(monkeypatch, caplog, tmp_path):
    full_traces, label_inputs = [], tracer.Tracer._label_inputs
    monkeypatch.setattr(tracer.Tracer, "_label_inputs", lambda self: full_traces.append(label_inputs(self)))
    model, batches = net_with(log_in_place_on_a_view), labelled_batches(9)
    guard = Guard(model, optim.SGD(model.parameters(), 0.1), output_dir=tmp_path, policy="skip")
    with caplog.at_level(logging.WARNING, "safetrain"):
        for batch in batches:
            guard.step(cross_entropy, batch)
    assert (len(full_traces), len(caplog.records)) == (1, 1)
    model[2].function = fully_masked_row
    guard.step(cross_entropy, batches[0])
    records = read_lines(tmp_path / "incidents.jsonl")
    assert [(r["op"], r["count"], r["step"], r["last_step"]) for r in records] == [
        ("log", 9, 0, 8),
        ("softmax", 1, 9, 9),
    ]


def test_recurring_bad_input_needs_no_replay():
    model, loss_fn = classifier(), Counted(cross_entropy)
    guard = Guard(model, optim.SGD(model.parameters(), 0.1), precision="fp32")
    for row in range(5):
        guard.step(loss_fn, poisoned(labelled_batches(1)[0], row))
    assert (loss_fn.calls, guard.incidents[0].count) == (6, 5)


def test_tracing_holds_at_most_half_as_much_memory_again():
    model = nn.Sequential(*[m for _ in range(8) for m in (nn.Linear(64, 64), nn.GELU())])
    guard, batch = Guard(model, optim.SGD(model.parameters(), 0.01)), labelled_batches(1)[0]
    batch = torch.randn(2048, 64), torch.randint(64, (2048,))
    for _ in range(5):
        guard.step(cross_entropy, batch)
    bad, cpu = (torch.full_like(batch[0], torch.nan), batch[1]), torch.device("cpu")
    healthy = peak_bytes(lambda: guard.step(cross_entropy, batch), cpu)
    assert peak_bytes(lambda: guard.step(cross_entropy, bad), cpu) <= 1.5 * healthy
    assert guard.incidents[0].kind == "bad_input"


def test_saved_incidents_are_few_capped_and_reproducible(tmp_path):
    model, batches = net_with(root_of_dropped), labelled_batches(4)
    guard = Guard(model, optim.SGD(model.parameters(), 0.1), output_dir=tmp_path, save_incidents=2, policy="skip")
    for batch in batches:
        guard.step(cross_entropy, batch)
    assert len(list((tmp_path / "incidents").iterdir())) == 2
    saved, fresh = guard.incidents[0], net_with(root_of_dropped)
    nn.init.zeros_(fresh[0].weight)
    again = safetrain.reproduce(saved.saved_to, fresh, cross_entropy)
    assert (again.kind, again.line, again.detail) == (saved.kind, saved.line, saved.detail)
    with pytest.raises(FloatingPointError, match="singular gradient in sqrt"):
        safetrain.reproduce(saved.saved_to, fresh, cross_entropy, stop=True)
    assert safetrain.reproduce(saved.saved_to, net_with(torch.abs), cross_entropy) is None
    capped = first_incident(model, output_dir=tmp_path / "capped", save_incidents=2, max_saved_bytes=100)
    assert capped.saved_to is None and not (tmp_path / "capped" / "incidents").exists()


def test_stop_opens_the_debugger_on_the_users_frame(tmp_path):
    saved = first_incident(net_with(fully_masked_row), output_dir=tmp_path, save_incidents=1).saved_to
    with pytest.raises(FloatingPointError) as error:
        safetrain.reproduce(saved, net_with(fully_masked_row), cross_entropy, stop=True)
    assert "fully_masked_row" in [entry.name for entry in error.traceback]


def test_explain_leaves_everything_as_it_was():
    model, x = classifier(), torch.randn(4, 8)
    state = torch.get_rng_state()
    assert safetrain.explain(lambda model, x: {"out": F.relu(model(x.mul_(2)))}, model, x, precision="fp16") is None
    before = x.clone()
    incident = safetrain.explain(model, x * 1e6, precision="fp16")
    assert (incident.kind, incident.module, incident.step) == ("forward_overflow", "0", None)
    assert torch.equal(x, before) and torch.equal(state, torch.get_rng_state())
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("fault", [torch.log, lambda x: (0 * x).sqrt()], ids=["forward", "backward"])
def test_a_backward_that_cannot_change_the_blame_is_not_traced(fault, monkeypatch):
    followed = []
    follow = tracer.Tracer._follow
    monkeypatch.setattr(
        tracer.Tracer, "_follow", lambda self, call, *rest: (followed.append(call.site), follow(self, call, *rest))
    )
    incident = first_incident(net_with(torch.tanh), lambda model, batch: fault(model(batch[0])).mean())
    assert incident.phase == ("forward" if fault is torch.log else "backward")
    assert {site.phase for site in followed if site.module == "0"} == {"forward"}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_backward_is_not_traced_to_its_end_for_a_weight_that_is_used_many_times(precision, monkeypatch):
    def unrolled(model, batch):
        hidden = batch[0]
        for _ in range(4):
            hidden = model(hidden).tanh()
        return (0 * hidden).sqrt().mean()

    followed = []
    follow = tracer.Tracer._follow
    monkeypatch.setattr(tracer.Tracer, "_follow", lambda self, call: (followed.append(call.site), follow(self, call)))
    assert first_incident(nn.Linear(8, 8), unrolled, precision=precision).op == "sqrt"
    assert len({site.number for site in followed if site.backward and site.op == "tanh"}) == 1


def test_a_fault_that_a_weights_hook_takes_away_is_not_blamed():
    def loss_fn(model, batch):
        harmful = (0 * model[0](batch[0])).pow(0.25).mean()
        return harmful + (0 * model[1](batch[0])).sqrt().mean()

    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    for weight in model[1].parameters():
        weight.register_hook(torch.nan_to_num)
    assert first_incident(model, loss_fn).op == "pow"


def test_an_error_in_the_backward_of_a_bad_loss_is_still_traced():
    def insist(gradient):
        assert gradient.isfinite().all()

    def loss_fn(model, batch):
        logits = model(batch[0])
        logits.register_hook(insist)
        return logits.log().square().mean()

    incident = first_incident(net_with(torch.tanh), loss_fn)
    assert (incident.kind, incident.op) == ("invalid_operation", "log")
    assert "AssertionError" in incident.detail
