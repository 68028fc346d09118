"""YOLO data sets that can be read in more than one way."""

from pathlib import Path

import pytest

from safetrain_recipes.data import DataError, Yolo

from .helpers import save, write

SPLITS = "train: images/train\nval: images/val\n"
ROBOFLOW = "train: ../train/images\nval: ../valid/images\nnames: [cat, dog]"


def fill(images, labels, names, listing="classes.txt"):
    """Two images of each class, named after it and numbered as in `names`."""
    for number, name in enumerate(names):
        for copy in range(2):
            stem = f"{name.lower()} {number}{copy}"
            save(images / f"{stem}.png")
            write(labels / f"{stem}.txt", f"{number} 0.5 0.5 0.2 0.2")
    if listing:
        write(labels / listing, "\n".join(names))


def fill_splits(root, train, val, listings=("classes.txt", "classes.txt")):
    for split, names, listing in zip(("train", "val"), (train, val), listings, strict=True):
        fill(root / "images" / split, root / "labels" / split, names, listing)
    return root


def export(root, text=ROBOFLOW, splits=("train", "valid")):
    for split in splits:
        fill(root / split / "images", root / split / "labels", ["cat", "dog"], None)
    return write(root / "data.yaml", text).parent


def read(root, **options):
    return Yolo(root=root, **options).detections(8)


def files(splits):
    return [*splits.train.files, *splits.val.files]


def misread(splits):
    named = ((Path(path).stem.split()[0], splits.classes[int(boxes[0, 0])].lower()) for path, boxes in files(splits))
    return {pair for pair in named if pair[0] != pair[1]}


def folders(splits, root):
    return {Path(file.path).resolve().parent.relative_to(root.resolve()).as_posix() for file in files(splits)}


@pytest.mark.parametrize("text", [None, SPLITS, SPLITS + "nc: 2", SPLITS + "names: [cat, dog]"])
@pytest.mark.parametrize("val", [["dog", "cat"], ["Dog"]])
def test_splits_that_number_differently_are_matched_by_name(tmp_path, caplog, text, val):
    if text:
        write(tmp_path / "data.yaml", text)
    splits = read(fill_splits(tmp_path, ["cat", "dog"], val))
    assert (splits.classes, misread(splits)) == (["cat", "dog"], set())
    assert "matched by name" in caplog.text


@pytest.mark.parametrize("listing", ["classes.txt", "_darknet.labels", "obj.names"])
def test_folders_that_were_labelled_apart_give_all_their_classes(tmp_path, listing):
    for name in ("cat", "dog"):
        fill(tmp_path / name, tmp_path / name, [name], listing)
    assert (read(tmp_path).classes, misread(read(tmp_path))) == (["cat", "dog"], set())
    ordered = read(tmp_path, classes=["dog", "cat"])
    assert (ordered.classes, misread(ordered)) == (["dog", "cat"], set())


def test_merged_exports_follow_their_own_yaml_files(tmp_path):
    for name, classes in (("a", ["cat", "dog"]), ("b", ["dog", "bird"])):
        fill(tmp_path / name / "images", tmp_path / name / "labels", classes, None)
        write(tmp_path / name / "data.yaml", f"names: {classes}")
    write(tmp_path / "data.yaml", "train: [a/images, b/images]\nnames: [bird, cat, dog]")
    assert (read(tmp_path).classes, misread(read(tmp_path))) == (["bird", "cat", "dog"], set())


def test_letters_keep_their_case(tmp_path):
    splits = read(fill_splits(tmp_path, ["a", "A"], ["A", "a"]))
    assert [int(boxes[0, 0]) for _, boxes in splits.val.files] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("train", "val", "text", "classes"),
    [
        (["cat"], ["cat", "dog"], SPLITS, ["cat", "dog"]),
        (["Cat", "Dog"], ["cat", "dog"], SPLITS, ["Cat", "Dog"]),
        (["chat", "chien"], ["chat", "chien"], SPLITS + "names: [cat, dog]", ["cat", "dog"]),
        (["cat", "dog"], ["cat", "dog"], SPLITS + "nc: 3", ["0", "1", "2"]),
    ],
)
def test_lists_that_agree_keep_their_numbers_without_a_word(tmp_path, caplog, train, val, text, classes):
    splits = read(write(fill_splits(tmp_path, train, val) / "data.yaml", text))
    assert (splits.classes, [int(boxes[0, 0]) for _, boxes in splits.val.files]) == (classes, [0, 0, 1, 1])
    assert "classes.txt" not in caplog.text


def test_a_yaml_typed_in_another_order_than_the_labels_list(tmp_path):
    write(fill_splits(tmp_path, ["dog", "cat"], ["dog", "cat"]) / "data.yaml", SPLITS + "names: [cat, dog]")
    assert (read(tmp_path).classes, misread(read(tmp_path))) == (["cat", "dog"], set())


@pytest.mark.parametrize("options", [{}, {"classes": ["cat", "dog"]}])
def test_names_that_contradict_the_data_sets_list_are_told(tmp_path, caplog, options):
    write(fill_splits(tmp_path, ["dog", "cat"], ["dog", "cat"], (None, None)) / "classes.txt", "dog\ncat")
    assert read(write(tmp_path / "data.yaml", SPLITS + "names: [cat, dog]"), **options).classes == ["cat", "dog"]
    assert "classes.txt (dog, cat) number the classes differently" in caplog.text


def test_a_class_that_the_yaml_lacks_is_refused(tmp_path):
    write(fill_splits(tmp_path, ["cat", "dog"], ["bird"]) / "data.yaml", SPLITS + "names: [cat, dog]")
    with pytest.raises(DataError, match=r"class 0 is 'bird' in .*classes.txt, and .*data.yaml .*has no such class"):
        read(tmp_path)


def test_a_folder_that_could_follow_either_list_is_refused(tmp_path):
    fill_splits(tmp_path, ["dog", "cat"], ["dog", "cat"], ("classes.txt", None))
    with pytest.raises(DataError, match=r"lists differ.*labels.val has none"):
        read(write(tmp_path / "data.yaml", SPLITS + "names: [cat, dog]"))


@pytest.mark.parametrize(
    "text",
    [
        ROBOFLOW,
        ROBOFLOW.replace("/", "\\"),
        ROBOFLOW.replace("../", "../../"),
        ROBOFLOW.replace("/images", ""),
        "path: ..\n" + ROBOFLOW.replace("../", ""),
        "path: /content/pets\n" + ROBOFLOW,
        "train: train.txt\nval: valid/images\nnc: 2",
    ],
)
def test_an_export_inside_an_older_one_reads_its_own_images(tmp_path, text):
    root = export(export(tmp_path / "v1") / "v2", text)
    write(root / "train.txt", "../train/images/cat 00.png\n../train/images/dog 10.png")
    assert folders(read(root), root) == {"train/images", "valid/images"}


def test_a_missing_split_is_not_taken_from_the_older_export(tmp_path):
    with pytest.raises(DataError, match=r"line 2: .*v2.valid.images does not exist"):
        read(export(export(tmp_path) / "v2", splits=["train"]))


def test_a_moved_export_does_not_read_the_copy_inside_it(tmp_path):
    root = export(tmp_path / "pets", ROBOFLOW.replace("../", "/content/pets/"))
    export(root / "pets")
    assert folders(read(root), root) == {"train/images", "valid/images"}


def test_paths_that_really_lead_outside_are_followed(tmp_path, caplog):
    export(tmp_path)
    assert folders(read(write(tmp_path / "conf/data.yaml", ROBOFLOW)), tmp_path) == {"train/images", "valid/images"}
    more = export(tmp_path / "v2", "train: [train/images, ../v1/train/images]\nval: valid/images\nnc: 2")
    export(tmp_path / "v1")
    assert folders(read(more), tmp_path) == {"v2/train/images", "v1/train/images", "v2/valid/images"}
    assert not caplog.text


def test_an_absolute_path_to_the_original_of_a_copy_is_followed_and_told(tmp_path, caplog):
    text = f"path: {export(tmp_path / 'v1')}\n" + ROBOFLOW.replace("../", "")
    assert folders(read(export(tmp_path / "v2", text)), tmp_path) == {"v1/train/images", "v1/valid/images"}
    assert f"and not on {tmp_path / 'v2/train/images'}" in caplog.text


def test_labels_beside_the_images_win_over_labels_outside(tmp_path):
    root = tmp_path / "images" / "v2"
    fill(root, root, ["cat", "dog"])
    save(root / "empty.png")
    for folder in (tmp_path / "labels" / "v2", tmp_path / "images" / "labels"):
        for stem in ("cat 00", "empty"):
            write(folder / f"{stem}.txt", "1 0.5 0.5 0.2 0.2")
    boxes = {Path(path).stem: boxes[:, 0].tolist() for path, boxes in files(read(root))}
    assert (boxes["cat 00"], boxes["empty"]) == ([0], [])


def test_a_root_at_the_images_finds_the_labels_next_door(tmp_path):
    assert misread(read(fill_splits(tmp_path, ["cat", "dog"], ["cat", "dog"]) / "images")) == set()
