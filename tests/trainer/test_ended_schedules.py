"""A resume that would train at a rate of 0 is refused, whatever the schedule."""

import math
import re

import pytest
import torch
import transformers
from torch import optim
from torch.optim import lr_scheduler as schedules

from safetrain import ConfigurationError, EarlyStopping
from tests.helpers import assert_identical, classifier, labelled_batches, read_lines
from tests.trainer.test_export import BestAtStep3
from tests.trainer.test_run_control import contents
from tests.trainer.test_trainer import Classifier


class Homemade:
    def __init__(self, optimizer, length):
        self.optimizer, self.length, self.last_epoch = optimizer, length, 0

    def step(self):
        self.last_epoch += 1
        self.optimizer.param_groups[0]["lr"] = 0.01 * max(0, 1 - self.last_epoch / self.length)

    def state_dict(self):
        return {"length": self.length, "last_epoch": self.last_epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


ENDING = {
    "lambda": lambda o, n: schedules.LambdaLR(o, lambda step: max(0, 1 - step / n)),
    "negative": lambda o, n: schedules.LambdaLR(o, lambda step: 1 - step / n),
    "rounding": lambda o, n: schedules.LambdaLR(o, lambda step: math.cos(math.pi / 2 * min(1, step / n))),
    "linear": lambda o, n: schedules.LinearLR(o, 1.0, 0.0, n),
    "one cycle": lambda o, n: schedules.OneCycleLR(o, 0.01, n),
    "sequential": lambda o, n: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=2), schedules.PolynomialLR(o, n - 2)], [2]
    ),
    "transformers": lambda o, n: transformers.get_linear_schedule_with_warmup(o, 2, n),
    "homemade": Homemade,
}
GOING_ON = {
    "a warm-up from 0": lambda o, n: transformers.get_constant_schedule_with_warmup(o, 50),
    "a late start": lambda o, n: schedules.LambdaLR(o, lambda step: float(step > 5000)),
    "cycles through 0": lambda o, n: schedules.CyclicLR(o, 0.0, 0.01, 4),
    "cycles with pauses": lambda o, n: schedules.LambdaLR(o, lambda step: float(step % 40 < 8)),
    "warm restarts": lambda o, n: schedules.CosineAnnealingWarmRestarts(o, 8),
    "a floor": lambda o, n: schedules.LinearLR(o, 1.0, 0.01, n),
    "a decay": lambda o, n: schedules.ExponentialLR(o, 0.3),
    "nearly long enough": lambda o, n: schedules.PolynomialLR(o, 23),
}


def fit(folder, make, length, *, lr=0.01, kind=Classifier, per="scheduler", device="cpu", **options):
    model = classifier()
    optimizer = optim.SGD(model.parameters(), lr)
    options |= {per: make(optimizer, length), "output_dir": folder, "device": device, "progress": False, "seed": 0}
    return kind(model, optimizer, **options).fit(labelled_batches(4), resume=True), model.state_dict()


@pytest.mark.parametrize("stop", [5, 8])
@pytest.mark.parametrize("name", ENDING)
def test_it_is_refused_with_nothing_lost_and_the_fix_works(name, stop, tmp_path):
    fit(tmp_path, ENDING[name], 8, max_steps=stop)
    before = contents(tmp_path)
    with pytest.raises(ConfigurationError, match="rate of 0") as refusal:
        fit(tmp_path, ENDING[name], 8, max_steps=24)
    assert contents(tmp_path) == before
    length = int(re.search(r"scheduler for (\d+) steps", str(refusal.value))[1])
    fit(tmp_path, ENDING[name], length, max_steps=24)
    assert all(row["lr"] > 0 for row in read_lines(tmp_path / "metrics.jsonl")[stop:]) and length == 24


@pytest.mark.parametrize("name", ENDING)
def test_the_other_fix_works_too(name, tmp_path):
    fit(tmp_path, ENDING[name], 8, max_steps=5)
    with pytest.raises(ConfigurationError) as refusal:
        fit(tmp_path, ENDING[name], 8, max_steps=24)
    limit = int(re.search(r"max_steps=(\d+)", str(refusal.value))[1])
    assert fit(tmp_path, ENDING[name], 8, max_steps=limit)[0]["steps"] == limit


def test_a_schedule_by_epochs_is_followed_too(tmp_path):
    fit(tmp_path, ENDING["lambda"], 3, per="epoch_scheduler", max_epochs=2)
    with pytest.raises(ConfigurationError, match=r"ends at step 12.*\(6 epochs\)"):
        fit(tmp_path, ENDING["lambda"], 3, per="epoch_scheduler", max_epochs=6)
    assert fit(tmp_path, ENDING["lambda"], 3, per="epoch_scheduler", max_epochs=3)[0]["steps"] == 12


@pytest.mark.parametrize("name", GOING_ON)
def test_a_schedule_that_goes_on_is_left_exactly_as_it_is(name, tmp_path):
    fit(tmp_path / "a", GOING_ON[name], 8, max_steps=8)
    resumed = fit(tmp_path / "a", GOING_ON[name], 8, max_steps=24)[1]
    assert_identical(resumed, fit(tmp_path / "b", GOING_ON[name], 8, max_steps=24)[1])


def test_a_rate_that_is_a_tensor_is_not_disturbed(device, tmp_path):
    def run(folder, steps):
        rate = torch.tensor(0.01, device=device)
        return fit(tmp_path / folder, ENDING["linear"], 8, lr=rate, max_steps=steps, device=device)[1]

    run("a", 4)
    assert_identical(run("a", 8), run("b", 8))


def test_a_run_that_stopped_early_may_be_queued_again(tmp_path):
    for _ in range(2):
        options = {"kind": BestAtStep3, "validate_every": 1, "callbacks": [EarlyStopping(2)], "max_steps": 100}
        assert fit(tmp_path, ENDING["linear"], 8, **options)[0]["steps"] == 5
