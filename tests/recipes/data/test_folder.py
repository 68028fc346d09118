import shutil

import numpy as np
import pytest
from PIL import Image

from safetrain_recipes.data import DataError, ImageFolder

from .helpers import picture, save, stems, write


def fill(root, classes=("cat", "dog"), count=5):
    for name in classes:
        for index in range(count):
            save(root / name / f"{name}{index}.png", picture((20 + index, 30)))
    return root


def labels(samples):
    return [label for _, label in samples]


def test_each_class_is_held_out_alike_wherever_the_folder_lies(tmp_path):
    splits = ImageFolder(root=fill(tmp_path / "a")).images()
    assert (splits.classes, labels(splits.val), len(splits.train)) == (["cat", "dog"], [0, 1], 8)
    assert splits.train[0][0].shape == (3, 32, 32)
    shutil.copytree(tmp_path / "a", tmp_path / "unzipped" / "pets")
    for stray in ("cat/.DS_Store", "cat/._cat0.png", "dog/notes.txt", ".ipynb_checkpoints/x.png", "empty/Thumbs.db"):
        write(tmp_path / "unzipped" / "pets" / stray, "x")
    moved = ImageFolder(root=str(tmp_path / "unzipped")).images()
    assert (moved.classes, stems(moved.val), moved.skipped) == (splits.classes, stems(splits.val), 0)


@pytest.mark.parametrize(
    ("train", "val"), [("train", "val"), ("Training", "Test"), ("seg_train/seg_train", "seg_test/seg_test")]
)
def test_split_folders_are_honoured(tmp_path, train, val):
    fill(tmp_path / train)
    fill(tmp_path / val, ["Dog"], 2)
    splits = ImageFolder(root=tmp_path).images()
    assert (splits.classes, len(splits.train), labels(splits.val)) == (["cat", "dog"], 10, [1, 1])


def test_train_alone_is_a_class(tmp_path):
    assert ImageFolder(root=fill(tmp_path, ["bus", "train"])).images().classes == ["bus", "train"]


@pytest.mark.parametrize("labelled", [True, False])
def test_an_unlabelled_test_folder_is_not_used_for_validation(tmp_path, caplog, labelled):
    fill(tmp_path / "train")
    save(tmp_path / "test" / "1.png")
    assert labels(ImageFolder(root=tmp_path).images(labelled=labelled).val) == [0, 1]
    assert "no class folder" in caplog.text


def test_a_class_found_only_in_validation_is_refused(tmp_path):
    fill(tmp_path / "train")
    fill(tmp_path / "val", ["dogs"], 1)
    with pytest.raises(DataError, match=r"no class 'dogs'. Did you mean 'dog'"):
        ImageFolder(root=tmp_path).images()


def test_a_flat_folder_is_for_unlabelled_use(tmp_path):
    source = ImageFolder(root=fill(tmp_path, ["faces"], 2) / "faces")
    splits = source.images(16, 1, labelled=False)
    assert (splits.classes, labels(splits.train), labels(splits.val)) == (["faces"], [0], [0])
    with pytest.raises(DataError, match="folder per class"):
        source.images()


@pytest.mark.parametrize("labelled", [True, False])
def test_a_stray_picture_does_not_cost_the_classes(tmp_path, caplog, labelled):
    save(fill(tmp_path) / "preview.png")
    assert ImageFolder(root=tmp_path).images(labelled=labelled).classes == ["cat", "dog"]
    assert "preview.png" in caplog.text


def test_classes_pick_and_order_folders(tmp_path):
    fill(tmp_path, ["a", "b", "c"])
    splits = ImageFolder(root=tmp_path, classes=["c", "a"]).images()
    assert [(stem[0], label) for stem, label in zip(stems(splits.val), labels(splits.val), strict=True)] == [
        ("a", 1),
        ("c", 0),
    ]
    with pytest.raises(DataError, match="no such class folder"):
        ImageFolder(root=tmp_path, classes=["a", "z"]).images()


def test_cut_off_images_are_named_before_training_or_skipped(tmp_path, caplog):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    for path in (fill(tmp_path) / "cat" / "[red]cut.jpg", tmp_path / "dog" / "cut.png"):
        write(path, save(path, noise).read_bytes()[:1500])
    with pytest.raises(DataError, match=r"(?s)2 samples.*\[red\]cut.jpg.*cut.png.*skip_bad=true"):
        ImageFolder(root=tmp_path).images()
    splits = ImageFolder(root=tmp_path, skip_bad=True).images()
    assert (splits.skipped, len(splits.train) + len(splits.val)) == (2, 10)
    assert "Skipped 2 bad samples" in caplog.text


def test_the_list_of_problems_is_bounded(tmp_path):
    for index in range(30):
        write(tmp_path / f"{index}.png", "x")
    with pytest.raises(DataError, match="More than 10 samples") as error:
        ImageFolder(root=tmp_path).images(labelled=False)
    assert str(error.value).count(".png") == 10
    with pytest.raises(DataError, match="No usable training images"):
        ImageFolder(root=tmp_path, skip_bad=True).images(labelled=False)


def test_changes_to_images_are_told(tmp_path, caplog):
    save(tmp_path / "clear.png", Image.new("RGBA", (4, 4)))
    save(tmp_path / "dim.png", Image.fromarray(np.full((4, 4), 255, dtype=np.uint16)))
    save(tmp_path / "film.gif", save_all=True, append_images=[picture().rotate(180)])
    ImageFolder(root=tmp_path).images(labelled=False)
    assert all(words in caplog.text for words in ("shown as white", "nearly black", "several frames"))


def test_pixels_are_read_only_when_asked_for(tmp_path):
    train = ImageFolder(root=fill(tmp_path)).images().train
    assert train[0][0].min() == -1
    Image.new("L", (5, 5), 255).save(train.files[0].path)
    assert train[0][0].min() == 1
