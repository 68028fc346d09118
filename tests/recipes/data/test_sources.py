import pickle
from collections import Counter
from pathlib import Path

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

import safetrain
from safetrain_recipes.data import DataError, Digits, DigitScenes, FashionMnist, ImageFolder, Voc, Yolo

CONF = Path(__file__).parents[3] / "conf" / "data"
SOURCES = {
    "digits": Digits,
    "digit_scenes": DigitScenes,
    "fashion_mnist": FashionMnist,
    "folder": ImageFolder,
    "yolo": Yolo,
    "voc": Voc,
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_config_gives_its_source_with_all_defaults(name):
    config = OmegaConf.load(CONF / f"{name}.yaml")
    assert instantiate(config) == SOURCES[name]()
    assert set(config) - {"_target_"} == set(vars(SOURCES[name]()))


def test_digits_hold_out_a_fifth_of_each_class():
    splits = Digits().images()
    assert (len(splits.train), len(splits.val), splits.size, splits.channels) == (1438, 359, 8, 1)
    assert set(Counter(label for _, label in splits.val).values()) <= {35, 36, 37}
    train, val = ({image.numpy().tobytes() for image, _ in part} for part in (splits.train, splits.val))
    assert not train & val


@pytest.mark.parametrize(("size", "channels"), [(8, 1), (20, 3)])
def test_digits_span_the_range_and_are_safe_to_change(size, channels):
    samples = Digits().images(size, channels).train
    images = torch.stack([image for image, _ in samples])
    assert (images.shape[1:], images.dtype) == ((channels, size, size), torch.float32)
    assert (images.min(), images.max()) == (-1, 1)
    samples[0][0].zero_()
    assert torch.equal(samples[0][0], images[0])


@pytest.mark.parametrize("size", [16, 64])
def test_a_scenes_boxes_hold_all_its_ink_and_do_not_overlap(size):
    for image, boxes in DigitScenes(val_scenes=60).detections(size).val:
        cover = torch.zeros(size, size)
        for x, y, width, height in (boxes[:, 1:] * size).tolist():
            inside = (
                slice(round(y - height / 2), round(y + height / 2)),
                slice(round(x - width / 2), round(x + width / 2)),
            )
            cover[inside] += 1
            assert image[0][inside].max() > -0.5
        assert 1 <= len(boxes) <= 3
        assert cover.max() == 1
        assert (image[0][cover == 0] == -1).all()


def test_digits_give_a_detector_the_same_scenes_every_time():
    scenes, again = DigitScenes().detections(), pickle.loads(pickle.dumps(Digits().detections()))
    assert all(map(torch.equal, scenes.train[5], again.train[5]))
    assert not torch.equal(scenes.train[5][0], scenes.val[5][0])
    assert (len(scenes.train._glyphs), len(scenes.val._glyphs)) == (1438, 359)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: Yolo().images(), "data=folder"),
        (lambda: DigitScenes().images(), "data=digits"),
        (lambda: ImageFolder().detections(), "data=yolo or data=voc"),
        (lambda: Digits(root="photos").images(), "would be ignored.*data=folder"),
        (lambda: Digits().images(channels=4), "1 .grey. or 3"),
        (lambda: Digits().images(size=0), "from 1 to 4096"),
        (lambda: Voc().detections(), "data.root is not set"),
        (lambda: Yolo(classes="cat").detections(), "list of names"),
        (lambda: Yolo(classes=["a", "a"]).detections(), "more than once"),
        (lambda: ImageFolder(val_fraction=20).images(), "val_fraction"),
        (lambda: ImageFolder(skip_bad="no").images(), "true or false"),
    ],
)
def test_wrong_requests_name_the_choices(ask, message):
    with pytest.raises(safetrain.ConfigurationError, match=message):
        ask()


def test_a_missing_folder_names_the_nearest(tmp_path):
    (tmp_path / "photos" / "Cats").mkdir(parents=True)
    with pytest.raises(DataError, match=r"does not exist.*photos.Cats\.$"):
        ImageFolder(root=tmp_path / "fotos" / "cat").images()
