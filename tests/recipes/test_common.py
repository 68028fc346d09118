import numpy as np
import pytest
import scipy.linalg
import torch
from safetensors.torch import save_file
from torch import nn

from safetrain import ConfigurationError
from safetrain_recipes.common.augment import random_view
from safetrain_recipes.common.card import ModelCard, load_model
from safetrain_recipes.common.frechet import frechet_distance
from safetrain_recipes.common.judge import Judge
from safetrain_recipes.common.pictures import to_picture
from safetrain_recipes.common.predicting import picture_name
from safetrain_recipes.common.subsets import Spread
from safetrain_recipes.common.training import schedule
from safetrain_recipes.data import Digits


def stacked(samples):
    images, labels = zip(*samples, strict=True)
    return torch.stack(images), torch.tensor(labels)


@pytest.fixture(scope="module")
def digits():
    return Digits().images()


@pytest.mark.parametrize("counts", [(200, 300), (8, 300), (5, 7)], ids=["many", "mixed", "fewer than pixels"])
def test_frechet_distance_is_the_textbook_formula(counts):
    first, second = torch.randn(counts[0], 12) @ torch.randn(12, 12), torch.rand(counts[1], 12) * 3
    a, b = np.cov(first.double().T), np.cov(second.double().T)
    shared = np.sqrt(scipy.linalg.eigvals(a @ b).real.clip(0)).sum()
    expected = float((first.mean(0) - second.mean(0)).square().sum()) + np.trace(a + b) - 2 * shared
    assert frechet_distance(first, second) == pytest.approx(expected, rel=1e-5)


def test_frechet_distance_tells_real_digits_from_noise_and_from_a_collapse(digits):
    (train, labels), (val, _) = stacked(digits.train), stacked(digits.val)
    assert frechet_distance(val, val) < 1e-9
    assert frechet_distance(train, val) < 0.5
    assert frechet_distance(train[labels < 5], val) > 1.5
    assert frechet_distance(torch.rand_like(train) * 2 - 1, val) > 30


def test_frechet_distance_of_single_images_is_their_squared_distance():
    assert frechet_distance(torch.zeros(1, 3, 2, 2), torch.ones(1, 3, 2, 2)) == 12


def test_the_judge_knows_real_digits_and_notices_missing_ones(digits):
    judge, (images, labels) = Judge(digits.train), stacked(digits.val)
    assert judge.accuracy(images, labels) > 0.97
    assert judge.accuracy(images, (labels + 1) % 10) < 0.02
    assert judge.classes_present(images) == 10
    assert judge.classes_present(images[labels < 7]) == 7


def test_a_spread_reaches_every_part_of_a_sorted_data_set():
    assert list(Spread(range(100), 4)) == [0, 25, 50, 75]
    assert list(Spread(range(3), 4)) == [0, 1, 2]


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_the_strongest_jitter_keeps_the_shape_of_tiny_images(size):
    rng = np.random.default_rng(0)
    for _ in range(30):
        image, window = random_view(torch.rand(3, size, size), rng, jitter=0.4, flip=False)
        assert image.shape == (3, size, size)
        assert window.left < window.right and window.top < window.bottom


@pytest.mark.parametrize(("decay_steps", "expected"), [(0, [0.25, 1, 1, 1, 1]), (12, [0.25, 1, 0.75, 0.01, 0.01])])
def test_the_learning_rate_warms_up_and_decays_only_if_asked_to(decay_steps, expected):
    (factor,) = schedule(torch.optim.SGD(nn.Linear(1, 1).parameters()), 3, decay_steps).lr_lambdas
    assert [factor(step) for step in (0, 3, 6, 12, 100)] == expected


def test_pictures_span_black_to_white():
    assert np.asarray(to_picture(torch.tensor([[[-2.0, -1.0], [0.0, 1.0]]]))).tolist() == [[0, 0], [128, 255]]


def test_a_class_name_cannot_lead_a_picture_out_of_its_folder():
    assert picture_name(3, "T-shirt/../top") == "00003_T-shirt____top.png"


def test_a_model_comes_back_from_its_card_and_weights(tmp_path):
    card, model = ModelCard(["猫", "dog"], 8, 1, {"in_features": 2, "out_features": 3}), nn.Linear(2, 3)
    card.save(tmp_path)
    with pytest.raises(ConfigurationError, match=r"no model\.safetensors"):
        load_model(tmp_path, nn.Linear, "cpu")

    save_file(nn.ModuleDict({"a": model, "b": nn.Linear(1, 1)}).state_dict(), tmp_path / "model.safetensors")
    loaded, loaded_card = load_model(tmp_path, nn.Linear, "cpu", prefix="a.")
    assert loaded_card == card and torch.equal(loaded.weight, model.weight) and not loaded.training
    with pytest.raises(ConfigurationError, match="no usable Linear"):
        load_model(tmp_path, nn.Linear, "cpu", prefix="b.")
