import copy
import json
import re
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import safetrain
from safetrain import ops
from safetrain.compare.comparison import Comparison, Measurement
from safetrain.compare.meters import peak_bytes
from tests.guard.test_mending import tower
from tests.helpers import assert_identical, classifier, cross_entropy, labelled_batches, state_of


def test_it_measures_each_precision_and_leaves_the_model_as_it_was(device, tmp_path):
    model, batch = classifier(noisy=device.type == "cpu").to(device), labelled_batches(1, device=device)[0]
    model[0].bias.grad = gradient = torch.ones(16, device=device)
    before = state_of(model), torch.get_rng_state()
    comparison = safetrain.compare_precisions(model, cross_entropy, batch, seconds=0.01)
    assert_identical((state_of(model), torch.get_rng_state()), before)
    assert model[0].bias.grad is gradient and model[0].weight.grad is None
    full, bf16, fp16 = comparison.results.values()
    assert 0 == full.gradient_distance < fp16.gradient_distance < bf16.gradient_distance < 0.2
    assert all(each.samples_per_second > 0 and each.peak_bytes > 0 for each in (full, bf16, fp16))
    comparison.save(tmp_path)
    assert {"hardware", "tf32", "verdicts"} <= set(json.loads((tmp_path / "benchmark.json").read_text()))
    assert len(ElementTree.parse(tmp_path / "benchmark.svg").findall("{*}rect")) == 10


def test_it_names_the_layers_that_overflow_and_keeps_their_names_as_text():
    model = nn.Sequential()
    model.add_module("[/x]", tower())
    comparison = safetrain.compare_precisions(model, cross_entropy, labelled_batches(1)[0], seconds=0.01)
    fp16 = comparison.results["fp16"]
    assert fp16.gradient_distance is None
    assert {each.layer for each in fp16.nearest_overflow if each.margin < 1} == {"[/x].2.down", "[/x].4.down"}
    assert "[/x].2.down" in str(comparison) and "not finite" in str(comparison)


@pytest.mark.parametrize(("rate", "words"), [(50, "slower than fp32"), (101, "no faster"), (200, "2.00x as fast")])
def test_the_verdict_is_plain(rate, words):
    def measured(rate):
        return Measurement(rate, (rate - 5, rate + 5), 1, 0.0, 1.0, [], [])

    assert words in Comparison({"fp32": measured(100), "fp16": measured(rate)}, "", "", "", []).verdicts[0]


def compared(*arguments, **options):
    return safetrain.compare_precisions(*arguments, seconds=0.01, **options)


def test_it_times_the_step_that_a_guard_would_run(device):
    model, batch = tower().to(device), labelled_batches(1, device=device)[0]
    comparison = compared(model, cross_entropy, batch)
    guard = safetrain.Guard(model, torch.optim.SGD(model.parameters(), 0.1), precision="fp16")
    guard.step(cross_entropy, batch)
    fp16 = comparison.results["fp16"]
    assert fp16.promoted == guard.promoted != [] and fp16.mended_distance < 0.05
    assert [each.kind for each in fp16.incidents] == [each.kind for each in guard.incidents]
    assert str(comparison).endswith(f"\n{comparison.advice}") and not re.search(r"e[+-]\d+x", str(comparison))
    assert json.loads(comparison.to_json())["results"]["fp16"]["promoted"] == guard.promoted


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, safetrain.optim.GuardedAdamW])
def test_the_optimizer_is_timed_and_left_as_it_was(kind, device):
    model, batch = classifier(noisy=False).to(device), labelled_batches(1, device=device)[0]
    optimizer = kind(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    safetrain.Guard(model, optimizer, scheduler=scheduler).step(cross_entropy, batch)
    before, stepped = copy.deepcopy((model.state_dict(), optimizer.state_dict())), []
    with register_optimizer_step_pre_hook(lambda each, *_: stepped.append(each)):
        comparison = compared(model, cross_entropy, batch, optimizer=optimizer)
    assert len(stepped) > 15 and all(type(each) is kind and each is not optimizer for each in stepped)
    assert_identical((model.state_dict(), optimizer.state_dict()), before)
    assert "and the optimizer" in str(comparison)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("casts", [True, False])
def test_frozen_parts_may_be_in_half_precision(dtype, casts, device):
    model = nn.Sequential(nn.Linear(8, 8).to(dtype).requires_grad_(False), nn.Linear(8, 1)).to(device)

    def loss(model, x):
        return (model[1](model[0](x.to(dtype)).float()) if casts else model(x)).square().mean()

    results = compared(model, loss, torch.randn(16, 8, device=device)).results
    assert all(each.mended_distance < 0.05 for each in results.values()) and model[0].weight.dtype == dtype


def test_it_covers_both_updates_of_a_gan():
    critic, generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), nn.Linear(4, 4)

    def critic_loss(critic, real):
        return ops.gradient_penalty(critic, real, generator(torch.randn_like(real)))

    def generator_loss(generator, real):
        return (critic(generator(real)) * 1e6).float().mean() / 1e6

    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
    comparison = compared([critic, generator], [critic_loss, generator_loss], torch.randn(32, 4), optimizer=optimizers)
    assert "of 2 updates" in str(comparison) and comparison.results["fp16"].incidents[0].kind == "forward_overflow"
    assert all(weight.grad is None for each in (critic, generator) for weight in each.parameters())
    with pytest.raises(safetrain.ConfigurationError, match="2 models, 1 loss functions"):
        compared([critic, generator], critic_loss, torch.randn(32, 4))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        x = self.layer(x)
        return x * torch.arange(2040, 2040 + len(x)).to(x.dtype).float().sin()[:, None]


def test_it_reports_a_precision_loss():
    model, batch = nn.Sequential(Positions(), nn.Linear(8, 1)), torch.randn(24, 8)
    comparison = compared(model, lambda model, x: (model(x) - x[:, :1]).square().mean(), batch)
    bf16 = comparison.results["bf16"]
    assert [each.kind for each in bf16.incidents] == ["precision_loss"] and "precision loss" in str(comparison)
    assert bf16.mended_distance < 0.05 < bf16.gradient_distance


def test_a_batch_that_fails_in_fp32_too_gets_no_precision_advised():
    comparison = compared(nn.Linear(2, 1), lambda model, x: model(x).sum(), torch.full((4, 2), torch.nan))
    assert "fails in fp32 too" in comparison.advice and "In fp32, bf16 and fp16: bad input" in str(comparison)


FAULT = safetrain.Incident(kind="precision_loss", action="reported")


@pytest.mark.parametrize(
    ("bf16", "fp16", "words"),
    [
        ({"rate": 200}, {"rate": 203}, "Use bf16: it is 2.00x"),
        ({"rate": 200}, {"rate": 300}, "Use fp16: it is 3.00x"),
        ({"rate": 200, "promoted": ["rotary"]}, {"rate": 200}, "Use fp16: "),
        ({"rate": 300, "promoted": ["rotary"]}, {"rate": 200}, "Use bf16, with 'rotary' in fp32"),
        ({"rate": 300, "incidents": [FAULT]}, {"rate": 200}, "Use fp16: "),
        ({"rate": 300, "incidents": [FAULT]}, {"rate": 300, "distance": None}, "Use fp32 until"),
        ({"rate": 90, "memory": 50}, {"rate": 80}, "Use fp32 unless memory is short: bf16 needs 50%"),
        ({"rate": 102}, {"rate": 80}, "Use fp32: "),
    ],
)
def test_the_advice_follows_the_measurements(bf16, fp16, words):
    def measured(rate, memory=100, distance=0.01, **more):
        return Measurement(rate, (rate - 5, rate + 5), memory, distance, 1.0, [], [], distance, **more)

    results = {"fp32": measured(100), "bf16": measured(**bf16), "fp16": measured(**fp16)}
    assert Comparison(results, "", "", "", []).advice.startswith(words)


def test_peak_memory_counts_what_is_alive_at_once():
    def allocate():
        first = torch.zeros(1000)
        for _ in range(3):
            (first + 1).view(10, 100)

    assert peak_bytes(allocate, torch.device("cpu")) == 8000
