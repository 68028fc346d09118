"""State that models keep outside their buffers, and what loss functions do besides computing a loss."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from safetrain import ConfigurationError, Guard, LossScale, autocast, protect
from safetrain.state import nests
from tests.helpers import assert_identical, classifier, cross_entropy, labelled_batches, plain_step, poisoned


def square(model, x):
    return model(x).float().square().mean()


def sgd(model):
    return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1)


class Rebinding(nn.Linear):
    memory = None

    def forward(self, x):
        y = super().forward(x) + (0 if self.memory is None else self.memory[0] / 2)
        self.memory = y.detach(), y.detach()
        return y


class InPlace(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.memory = {}

    def forward(self, x):
        total = self.memory.setdefault("total", torch.zeros(4, device=x.device))
        return super().forward(x + total.add_(x.mean(0) / 10))


class Appending(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.memory = []

    def forward(self, x):
        self.memory.append(x.mean(0))
        return super().forward(x + torch.stack(self.memory).mean(0))


@pytest.mark.parametrize("bad_step", [0, 6])
@pytest.mark.parametrize("kind", [Rebinding, InPlace, Appending])
def test_tensors_in_attributes_are_put_back(kind, bad_step, device):
    model, data = kind(4, 4).to(device), torch.randn(10, 3, 4, device=device)
    data[bad_step, 0, 0] = torch.nan
    plain, clean = copy.deepcopy(model), copy.deepcopy(model)
    with torch.no_grad():
        assert [square(plain, x) for x in data][-1].isnan()
    guard = Guard(model, sgd(model), precision="fp32")
    assert [guard.step(square, x).applied for x in data] == [step != bad_step for step in range(10)]
    for x in (*data[:bad_step], *data[bad_step + 1 :]):
        plain_step(clean, sgd(clean), square, x)
    assert_identical((model.state_dict(), model.memory), (clean.state_dict(), clean.memory))
    assert [incident.kind for incident in guard.incidents] == ["bad_input"]


def test_a_cache_goes_back_together_with_its_length():
    class Cached(nn.Linear):
        table, length = None, 0

        def forward(self, x):
            if len(x) > self.length:
                self.table, self.length = torch.arange(len(x))[:, None] / 10, len(x)
            return super().forward(x + self.table[: len(x)])

    model = Cached(4, 4)
    guard = Guard(model, sgd(model), precision="fp16")
    batches = [torch.ones(2, 4), torch.full((5, 4), torch.nan), torch.ones(4, 4)]
    assert [guard.step(square, x).applied for x in batches] == [True, False, True]


def test_metrics_and_other_objects_count_each_trained_batch_once(device):
    torchmetrics = pytest.importorskip("torchmetrics")

    class ScriptLog:
        def __init__(self):
            self.rows = []

        def state_dict(self):
            return {"rows": self.rows}

        def load_state_dict(self, state):
            self.rows = state["rows"]

    def loss_fn(model, batch):
        logits = model["net"](batch[0])
        model["accuracy"].update(logits.argmax(1), batch[1])
        model["labels"](batch[1].float())
        tally.rows.append(len(logits))
        return F.cross_entropy(logits, batch[1])

    accuracy, tally = torchmetrics.Accuracy("multiclass", num_classes=3), ScriptLog()
    model = nn.ModuleDict({"net": classifier(), "accuracy": accuracy, "labels": torchmetrics.CatMetric()}).to(device)
    batches = labelled_batches(8, device=device)
    batches[5] = poisoned(batches[5])
    guard = Guard(model, sgd(model), precision="fp16", also_restore=[tally])
    assert sum(guard.step(loss_fn, batch).applied for batch in batches) == 7
    assert (accuracy.tp + accuracy.fn).item() == len(model["labels"].compute()) == sum(tally.rows) == 7 * 16
    assert accuracy.update_count == 7
    with pytest.raises(ConfigurationError, match="state_dict"):
        Guard(model, sgd(model), also_restore=[{"rows": 0}])


class Momentum(nn.Module):
    def __init__(self, move):
        super().__init__()
        self.query, self.move, self.moving = nn.Linear(16, 16), move, True
        self.key = copy.deepcopy(self.query).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                self.move(key, query, 0.1 * self.moving)
        return self.query(x) - self.key(x.flip(0))


MOVES = {
    "in place": lambda key, query, share: share and key.lerp_(query, share),
    "through data": lambda key, query, share: key.data.lerp_(query, share),
    "rebinding data": lambda key, query, share: setattr(key, "data", key.lerp(query, share)),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_momentum_encoder_moves_once_a_step(move, device):
    model, data = Momentum(MOVES[move]).to(device), torch.randn(9, 3, 16, device=device)
    clean, data[6, 0, 0] = copy.deepcopy(model), torch.nan
    guard = Guard(model, sgd(model), precision="fp32")
    for step, x in enumerate(data):
        guard.step(square, x)
        if step != 6:
            plain_step(clean, sgd(clean), square, x)
    assert_identical(model.state_dict(), clean.state_dict())
    assert [incident.kind for incident in guard.incidents] == ["bad_input"]


@pytest.mark.parametrize("move", MOVES)
def test_a_weight_that_could_not_be_put_back_is_never_called_untouched(move):
    model, x = Momentum(MOVES[move]), torch.randn(3, 16)
    guard, model.moving = Guard(model, sgd(model)), False
    for _ in range(6):
        guard.step(square, x)
    model.moving = True
    guard.step(square, x * torch.nan)
    assert "'key.weight'" in guard.incidents[0].detail
    assert not any("untouched" in str(incident) for incident in guard.incidents)
    before = copy.deepcopy(model.state_dict())
    guard.step(square, x * torch.nan)
    assert_identical(model.state_dict(), before)


class Quantiser(nn.Module):
    """Its codebook follows a running average, and the optimizer that holds it never gives it a gradient."""

    def __init__(self, rebinds):
        super().__init__()
        torch.manual_seed(0)
        self.rebinds = rebinds
        self.encoder = nn.Linear(4, 4)
        self.codebook = nn.Embedding(1, 4)

    def forward(self, x):
        z = self.encoder(x).float()
        codes = self.codebook(torch.zeros(len(x), dtype=torch.long, device=x.device))
        average = self.codebook.weight.detach().lerp(z.detach().mean(0), 0.5)
        if self.rebinds:
            self.codebook.weight = nn.Parameter(average)
        else:
            self.codebook.weight.data.copy_(average)
        return z + (codes - z).detach()


def train(model, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        with autocast("bf16", x.device.type):
            loss = square(model, x)
        loss.backward()
        optimizer.step()


def train_protected(model, batches, *, in_a_script):
    if in_a_script:
        protection = protect(model, optimizer := sgd(model))
        train(model, optimizer, batches)
        return protection
    guard = Guard(model, sgd(model), precision="bf16")
    for x in batches:
        guard.step(square, x)
    return guard


@pytest.mark.parametrize("in_a_script", [False, True])
@pytest.mark.parametrize(("rebinds", "bad_step"), [(True, 0), (True, 6), (False, 6)])
def test_a_codebook_moves_once_a_step_and_not_for_a_bad_batch(rebinds, bad_step, in_a_script, device):
    data = torch.randn(12, 8, 4, device=device)
    data[bad_step, 0, 0] = torch.nan
    ruined, clean, model = (Quantiser(rebinds).to(device) for _ in range(3))
    train(ruined, sgd(ruined), data)
    assert ruined.codebook.weight.isnan().any()
    train(clean, sgd(clean), [x for x in data if x.isfinite().all()])
    told = train_protected(model, data, in_a_script=in_a_script)
    assert_identical(model.state_dict(), clean.state_dict())
    assert [each.kind for each in told.incidents if each.action != "noted"] == ["bad_input"]


class SetFromTheData(nn.Module):
    """Its first batch becomes its codebook, as with k-means. A plain flag says that this is done."""

    def __init__(self, rebinds):
        super().__init__()
        torch.manual_seed(0)
        self.rebinds = rebinds
        self.encoder = nn.Linear(4, 4)
        self.codebook = nn.Embedding(8, 4).requires_grad_(False)
        self.is_set = False

    def forward(self, x):
        if not self.is_set and self.rebinds:
            self.codebook.weight = nn.Parameter(x.clone(), requires_grad=False)
        elif not self.is_set:
            self.codebook.weight.data.copy_(x)
        self.is_set = True
        return self.encoder(x) - self.codebook.weight


@pytest.mark.parametrize("first_is_bad", [False, True])
@pytest.mark.parametrize(("rebinds", "in_a_script"), [(True, False), (True, True), (False, False)])
def test_a_weight_that_is_set_once_is_not_lost_to_a_replay(rebinds, in_a_script, first_is_bad, device):
    data = torch.randn(4, 8, 4, device=device)
    clean, model = (SetFromTheData(rebinds).to(device) for _ in range(2))
    train(clean, sgd(clean), data)
    train_protected(model, [data[0] * torch.nan] * first_is_bad + list(data), in_a_script=in_a_script)
    assert_identical(model.state_dict(), clean.state_dict())


class Centred(nn.Linear):
    """The same with a buffer, which may be its own or a child's."""

    def __init__(self, in_a_child):
        torch.manual_seed(0)
        super().__init__(4, 4)
        self.child = nn.Module()
        self.in_a_child = in_a_child
        (self.child if in_a_child else self).register_buffer("centre", torch.zeros(4))
        self.is_set = False

    def forward(self, x):
        centre = self.child.centre if self.in_a_child else self.centre
        if not self.is_set:
            centre.data.copy_(x.mean(0))
        self.is_set = True
        return super().forward(x - centre)


@pytest.mark.parametrize("first_is_bad", [False, True])
@pytest.mark.parametrize("in_a_script", [False, True])
@pytest.mark.parametrize("in_a_child", [False, True])
def test_nor_is_a_buffer(in_a_child, in_a_script, first_is_bad, device):
    data = torch.randn(4, 8, 4, device=device)
    clean, model = (Centred(in_a_child).to(device) for _ in range(2))
    train(clean, sgd(clean), data)
    train_protected(model, [data[0] * torch.nan] * first_is_bad + list(data), in_a_script=in_a_script)
    assert_identical(model.state_dict(), clean.state_dict())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_lazy_layer_that_never_runs_does_no_harm(precision, device):
    model = nn.ModuleList([nn.Linear(4, 4), nn.LazyLinear(4)]).to(device)
    guard = Guard(model, optimizer := torch.optim.AdamW(model.parameters()), precision=precision)
    for x in torch.randn(12, 8, 4, device=device):
        assert guard.step(lambda model, x: square(model[0], x), x).applied
    assert not guard.step(lambda model, x: square(model[0], x), x * torch.nan).applied
    assert [each.kind for each in guard.incidents if each.action != "noted"] == ["bad_input"]
    assert len(optimizer.state) == 2


class CastingItsBias(nn.Linear):
    """As the layers of bitsandbytes do."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 4)
        self.bias.requires_grad_(False)

    def forward(self, x):
        self.bias.data = self.bias.data.bfloat16()
        return F.linear(x, self.weight) + self.bias


@pytest.mark.parametrize("in_a_script", [False, True])
def test_a_weight_that_forward_casts_is_no_fault(in_a_script, device):
    data = torch.randn(6, 8, 4, device=device)
    clean, model = (CastingItsBias().to(device) for _ in range(2))
    train(clean, sgd(clean), data[:-1])
    data[-1] = torch.nan
    told = train_protected(model, data, in_a_script=in_a_script)
    assert_identical(model.state_dict(), clean.state_dict())
    assert [each.kind for each in told.incidents] == ["bad_input"]


def test_a_weight_that_forward_ties_stays_tied():
    class Tying(nn.Sequential):
        def forward(self, x):
            if not self.is_tied:
                self[1].weight = self[0].weight
                self.is_tied = True
            return super().forward(x)

    model = Tying(nn.Linear(4, 4), nn.Linear(4, 4))
    model.is_tied = False
    guard = Guard(model, sgd(model), precision="fp32")
    assert not guard.step(square, torch.full((2, 4), torch.nan)).applied
    assert model[1].weight is model[0].weight


def test_outputs_come_detached_from_the_pass_that_was_applied(device):
    def loss_fn(model, batch):
        logits = model(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "outputs": {"logits": logits, "name": "ours"}}

    model, [first, second] = classifier(noisy=False).to(device), labelled_batches(2, device=device)
    guard, second = Guard(model, sgd(model), precision="fp16"), (second[0] * 1e5, second[1])
    expected = [model(batch[0]) for batch in (first, second)]
    result = guard.step(loss_fn, first, second)
    assert guard.promoted and not result.metrics
    for output, logits in zip(result.outputs, expected, strict=True):
        assert output["name"] == "ours" and not output["logits"].requires_grad
        torch.testing.assert_close(output["logits"].float(), logits, atol=0.01, rtol=0)
    assert guard.step(loss_fn, poisoned(first)).outputs == guard.step(cross_entropy, first).outputs == ()


@pytest.mark.parametrize("as_weight", [float, torch.tensor])
def test_a_micro_batch_of_weight_zero_adds_nothing(as_weight, device):
    def masked(model, batch):
        return (model(batch[0])[:, 0].square() * batch[1]).sum() / batch[1].sum()

    model, x = nn.Linear(8, 1).to(device), torch.randn(4, 8, device=device)
    twin, full, empty = copy.deepcopy(model), (x, x.new_ones(4)), (x, x.new_zeros(4))
    (masked(twin, empty) * 0).backward()
    assert twin.weight.grad.isnan().all()
    guard = Guard(model, sgd(model), precision="fp32")
    assert guard.step(masked, full, empty, weights=[as_weight(4), as_weight(0)]).applied and not guard.incidents
    plain_step(twin, sgd(twin), masked, full)
    assert_identical(model.state_dict(), twin.state_dict())


def test_reentrant_checkpointing_may_start_on_a_later_batch(device):
    def loss_fn(model, batch):
        hidden = model[0](batch[0])
        logits = checkpoint(model[1:], hidden, use_reentrant=True) if len(hidden) > 16 else model[1:](hidden)
        return F.cross_entropy(logits, batch[1])

    batches = labelled_batches(6, device=device) + labelled_batches(2, size=32, device=device)
    model, twin = classifier().to(device), classifier().to(device)
    guard = Guard(model, sgd(model), precision="fp32")
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        assert guard.step(loss_fn, batch).applied
        torch.manual_seed(seed)
        plain_step(twin, sgd(twin), loss_fn, batch)
    assert_identical(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_an_autocast_around_the_step_changes_nothing(precision, device):
    batches, ends = labelled_batches(4, device=device), []
    for outer in (False, True):
        model = classifier().to(device)
        guard = Guard(model, sgd(model), precision=precision, loss_scale=LossScale())
        with torch.autocast(device.type, torch.bfloat16, enabled=outer):
            assert [guard.step(cross_entropy, *pair).applied for pair in (batches[:2], batches[2:])] == [True, True]
        ends.append(model.state_dict())
    assert_identical(*ends)


def test_python_numbers_in_a_batch_are_not_walked_but_are_put_back(monkeypatch):
    def loss_fn(model, batch):
        batch["ids"][3].append(-1)
        lengths.add(len(batch["ids"][3]))
        return cross_entropy(model, batch["data"])

    model, lengths, visits, children = classifier(), set(), [], nests.children
    monkeypatch.setattr(nests, "children", lambda nest: visits.append(None) or children(nest))
    batch = {"ids": [list(range(100)) for _ in range(1000)], "data": poisoned(labelled_batches(1)[0])}
    assert not Guard(model, sgd(model)).step(loss_fn, batch).applied
    assert lengths == {101} and batch["ids"][3] == list(range(100))
    assert len(visits) < 20_000
    assert [t.item() for t in nests.tensors_in([*range(50), torch.tensor(7), *range(50)])] == [7]


def test_every_gpus_random_numbers_are_replayed(simulator):
    first, second, seen = nn.Linear(4, 64).to("cuda:0"), nn.Linear(64, 4).to("cuda:1"), []

    def loss_fn(model, x):
        y = second(F.dropout(first(x).to("cuda:1")))
        seen.append(y.sum().item())
        return y.mul(0).log().sum()

    model, x = nn.Sequential(first, second), torch.ones(3, 4, device="cuda")
    Guard(model, sgd(model), precision="fp32").step(loss_fn, x)
    assert len(seen) > 1 == len(set(seen))
    loss_fn(model, x), loss_fn(model, x)
    assert seen[-2] == seen[0] != seen[-1]


def test_data_parallel_is_refused_by_name_unless_it_has_one_gpu(simulator):
    model = nn.Linear(2, 2).cuda()
    with pytest.raises(ConfigurationError, match=r"nn\.DataParallel.*DistributedDataParallel"):
        Guard(nn.DataParallel(model), sgd(model))
    guard = Guard(nn.DataParallel(model, device_ids=[0]), sgd(model))
    assert guard.step(square, torch.ones(4, 2, device="cuda")).applied
