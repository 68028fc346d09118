import json
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import safetrain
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


def test_peak_memory_counts_what_is_alive_at_once():
    def allocate():
        first = torch.zeros(1000)
        for _ in range(3):
            (first + 1).view(10, 100)

    assert peak_bytes(allocate, torch.device("cpu")) == 8000
