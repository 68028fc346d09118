import unicodedata

import pytest

from safetrain_recipes.data import DataError, Yolo

from .helpers import boxes_by_stem, save, stems, write

LABELS = "0 0.5 0.5 0.2 0.4\n1 0.25 0.75 0.1 0.1\n"
BOXES = [[0, 0.5, 0.5, 0.2, 0.4], [1, 0.25, 0.75, 0.1, 0.1]]
YAML = "train: images/train\nval: images/val\nnames: [cat, dog]\n"
EVERY = dict.fromkeys("abc", BOXES)


def fill(root, layout="{kind}/{split}", names="abc"):
    for name, split in zip(names, ["train", "train", "val"], strict=True):
        save(root / layout.format(kind="images", split=split) / f"{name}.png")
        write(root / layout.format(kind="labels", split=split) / f"{name}.txt", LABELS)
    return root


def read(root, **options):
    return Yolo(root=root, **options).detections(8)


def with_labels(root, content, **options):
    write(fill(root) / "data.yaml", YAML)
    write(root / "labels" / "train" / "a.txt", content)
    return read(root, **options)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + LABELS.replace("\n", "\r\n"),
        LABELS.replace("\n", "\r"),
        LABELS.encode("utf-16"),
        LABELS + "\x1a",
        "\n\n" + LABELS.replace(" ", "\t").replace("\n", " \n\n"),
        LABELS.replace(" ", ","),
        LABELS.replace(" ", ", "),
        LABELS.replace(".", ","),
        LABELS.replace(".", ",").replace(" ", ";"),
        LABELS + LABELS,
        "#boxes\n0.0 5e-1 .5 0.2 0.4  # cat\n1.000e+00 0.25 0.75 0.1 0.1",
        "0 0.4 0.3 0.6 0.3 0.5 0.7\n1 0.25 0.75 0.1 0.1",
    ],
)
def test_labels_as_people_save_them(tmp_path, content):
    assert boxes_by_stem(with_labels(tmp_path, content)) == EVERY


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2 is out of range.*0 to 1"),
        ("-1 0.5 0.5 0.1 0.1", "class -1"),
        ("0.5 0.5 0.1 0.1 1", "class 0.5"),
        ("cat 0.5 0.5 0.1 0.1", "must be its number"),
        ("0 20 10 8 4", "20 looks like pixels"),
        ("0 0.5 0.5 0.1", "has 4 values"),
        ("0 0.5 0.5 0.1 0.1 0.9", "confidence"),
        ("0 nan 0.5 0.1 0.1", "'nan' is not a number"),
        ("0 0.5 0.5 0 0.1", "no area"),
        ("0 0.5 0.5 -0.2 0.1", "negative"),
    ],
)
def test_bad_lines_are_named_or_skipped(tmp_path, line, message):
    with pytest.raises(DataError, match=f"a.txt, line 4: .*{message}"):
        with_labels(tmp_path, f"{LABELS}\n{line}")
    splits = read(tmp_path, skip_bad=True)
    assert (splits.skipped, stems(splits.train)) == (1, ["b"])


@pytest.mark.parametrize(
    ("content", "message"), [(bytes(5 * 2**20), "larger than 4 MB"), (b"PK\3\4\0", "not text")], ids=["large", "binary"]
)
def test_files_that_are_not_labels(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        with_labels(tmp_path, content)


def test_a_box_over_the_edge_is_cut_back(tmp_path, caplog):
    assert boxes_by_stem(with_labels(tmp_path, "0 0.9 0.5 0.4 0.2"))["a"] == [[0, 0.85, 0.5, 0.3, 0.2]]
    assert "cut back" in caplog.text


def test_empty_and_missing_labels_are_backgrounds(tmp_path, caplog):
    save(tmp_path / "images" / "train" / "d.png")
    write(tmp_path / "labels" / "train" / "e.txt", LABELS)
    assert [boxes.shape for _, boxes in with_labels(tmp_path, "").train] == [(0, 5), (2, 5), (0, 5)]
    assert all(name in caplog.text for name in ("d.png", "e.txt"))


def test_keypoints_are_not_taken_for_an_outline(tmp_path):
    with_labels(tmp_path, LABELS.replace("\n", " 0.1 0.1 0.9 0.9\n"))
    assert boxes_by_stem(read(write(tmp_path / "data.yaml", YAML + "kpt_shape: [2, 2]"))) == EVERY


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        ("{kind}/{split}", "path: ../datasets/gone\n" + YAML),
        ("inner/{kind}/{split}", "path: inner\n" + YAML),
        ("{kind}/{split}", "train: [images\\train]\nval: Images/Val/\ntest:\nnames:\n\t1: dog\n\t0: cat"),
        ("{kind}/{split}", "train: C:\\me\\images\\train\nval: /content/set/images/val\nnames: [cat, dog]"),
        ("{split}/{kind}", "train: ../train/images\nval: ../val/images\nnc: 2\nnames: ['cat', 'dog']"),
        ("{split}/{kind}", "train: train\ntest: val\nnames: [cat, dog]"),
        ("inner/{kind}/{split}", "path: /content/inner\n" + YAML),
        ("{split}", "names: [cat, dog]"),
        ("{kind}/{split}", "train: list.txt\nval: images/val\nnames: [cat, dog]"),
    ],
)
def test_data_yaml(tmp_path, layout, text):
    root = fill(tmp_path / "set", layout)
    write(root / "list.txt", "./images/train/a.png\r\n/old/images/train/b.png\r\n")
    write(root / "pets.yml", text)
    splits = read(root)
    assert (splits.classes, stems(splits.val), boxes_by_stem(splits)) == (["cat", "dog"], ["c"], EVERY)


def test_class_names_stay_text(tmp_path):
    write(fill(tmp_path) / "data.yaml", "names: [no, 007, null, 猫]")
    assert read(tmp_path).classes == ["no", "007", "null", "猫"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML + "nc: 3", "line 4: nc is 3"),
        (YAML + "train: x", "line 4: 'train' is given twice"),
        (YAML.replace("images/val", "images/vall"), "line 2: .*nearest.*val"),
        ("names: {1: cat, 2: dog}", "no class 0"),
        ("names:\n 0: cat\n 1:\n", "line 3: .*empty"),
        ("names:\n  0: 'cat'\n\t1: dog", "line 3: .*Indent"),
        ("names: cat dog", r"names: \[cat, dog\]"),
        ('train: "C:\\Users\\me"', "line 1: .*double quotes"),
        ("a: &a [x, x]\nnames: [*a, *a]", "one name"),
        ("[" * 600, "not valid YAML"),
        ("", "expected entries"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_data_yaml(tmp_path, text, message):
    with pytest.raises(DataError, match=f"data.yaml.*{message}"):
        read(write(fill(tmp_path) / "data.yaml", text))


def test_a_lost_validation_folder_is_not_replaced_by_another(tmp_path):
    write(fill(tmp_path, "{kind}") / "data.yaml", "train: images\nval: ../valid/images")
    with pytest.raises(DataError, match=r"line 2: .*does not exist"):
        read(tmp_path)


def test_validating_on_the_training_images_becomes_a_hold_out(tmp_path, caplog):
    splits = read(write(fill(tmp_path) / "data.yaml", "train: images\nval: images\nnc: 2"))
    assert (len(splits.train), len(splits.val)) == (2, 1)
    assert "every training image" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "a.png,a.txt\nb.png,b.txt",
        "\ufeffimage,label\r\na.png,a.txt\r\n\r\nb.png,b.txt\r\n,\r\n",
        'sep=;\nMy pets, 2024\nimg;text\n"a.png";"a.txt"\nb.png ; b.txt',
        ",label,image\n0,a.txt,a.png\n1,b.txt,b.png",
        "images\\a.png\tlabels\\a.txt\nB.PNG\tB.TXT",
        "a.png a.txt\nb.png b.txt\nb.png b.txt",
        "a.png\nb.png,",
        "a.png,typo.txt\nb.png,b.txt",
    ],
)
def test_csv_of_pairs(tmp_path, text):
    write(fill(tmp_path, "{kind}") / "train.csv", text)
    write(tmp_path / "test.csv", "c.png,c.txt")
    splits = read(tmp_path)
    assert (stems(splits.train), boxes_by_stem(splits), splits.classes) == (["a", "b"], EVERY, ["0", "1"])


@pytest.mark.parametrize(
    ("row", "message"),
    [("z.png,z.txt", "no image 'z.png'"), (",b.txt", "one image"), ('"b.png,b.txt\nc.png,c.txt', "quote")],
)
def test_bad_csv_rows(tmp_path, row, message):
    with pytest.raises(DataError, match=f"pairs.csv, line 3: .*{message}"):
        read(write(fill(tmp_path, "{kind}") / "pairs.csv", f"image,label\na.png,a.txt\n{row}"))


def test_several_csv_files_need_a_choice(tmp_path):
    for name in ("8examples.csv", "100examples.csv"):
        write(fill(tmp_path, "{kind}") / name, "a.png,a.txt\nb.png,b.txt")
    with pytest.raises(DataError, match="Name one"):
        read(tmp_path)
    assert len(boxes_by_stem(read(tmp_path / "8examples.csv"))) == 2


def test_names_from_another_system(tmp_path):
    names = ["é 1", "ü.v2", "c"]
    fill(tmp_path, "{kind}", [unicodedata.normalize("NFD", name) for name in names])
    write(
        tmp_path / "pairs.csv",
        "".join(f"{name}.png;{name}.txt\n" for name in names).replace(" ", "\xa0").encode("cp1252"),
    )
    assert list(boxes_by_stem(read(tmp_path)).values()) == [BOXES] * 3


def test_labels_beside_images_with_classes_txt(tmp_path):
    write(fill(tmp_path, ".") / "classes.txt", "#\r\nhot dog\r\n")
    (tmp_path / "a.txt").rename(tmp_path / "A.TXT")
    assert (read(tmp_path).classes, boxes_by_stem(read(tmp_path))) == (["#", "hot dog"], EVERY)
    assert read(tmp_path, classes=["x", "y", "z"]).classes == ["x", "y", "z"]


def test_images_without_any_labels_are_refused(tmp_path):
    save(tmp_path / "images" / "a.png")
    with pytest.raises(DataError, match=r"labels/NAME\.txt"):
        read(tmp_path)


def test_validation_has_a_box_even_among_many_backgrounds(tmp_path):
    for index in range(10):
        save(fill(tmp_path, "{kind}") / "images" / f"{index}.png")
    assert sorted(len(boxes) for _, boxes in read(tmp_path, val_fraction=0.1).val) == [0, 2]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "utf-16-be with a mark"]
)
@pytest.mark.parametrize(
    "names", [["#", "$", "%", "&"], ["ä", "ö", "ü"], ["a “b”", "thé"], ["€", "£", "¥"], ["°", "±", "µ"]]
)
def test_class_names_in_each_encoding(tmp_path, names, encoding):
    raw = ("\ufeff" * ("mark" in encoding) + "\n".join(names)).encode(encoding.split()[0])
    write(fill(tmp_path, "{kind}") / "classes.txt", raw)
    assert read(tmp_path).classes == names


@pytest.mark.parametrize(
    "content", ["cat\ndog".encode("utf-16")[:-1], b"cat\ndog\n" * 200 + bytes(3)], ids=["cut off", "zeros"]
)
def test_a_damaged_class_list_is_refused(tmp_path, content):
    write(fill(tmp_path, "{kind}") / "classes.txt", content)
    with pytest.raises(DataError, match=r"classes\.txt: the file is damaged"):
        read(tmp_path)


def test_an_empty_class_list_is_named(tmp_path, caplog):
    write(fill(tmp_path, "{kind}") / "classes.txt", "")
    assert read(tmp_path).classes == ["0", "1"]
    assert "classes.txt is empty" in caplog.text


@pytest.mark.parametrize("content", ["", " \r\n", "\ufeff", "".encode("utf-16")])
def test_an_empty_label_file_is_a_background_and_is_named(tmp_path, caplog, content):
    assert boxes_by_stem(with_labels(tmp_path, content))["a"] == []
    assert f"used as background: 1 ({tmp_path / 'labels/train/a.txt'})" in caplog.text


@pytest.mark.parametrize("content", [bytes(1), bytes(38), LABELS.encode()[:18] + bytes(20), LABELS[:10]])
def test_a_lost_label_file_is_no_background(tmp_path, content):
    with pytest.raises(DataError, match=r"a\.txt"):
        with_labels(tmp_path, content)


def test_a_broken_link_is_no_background(tmp_path):
    with_labels(tmp_path, LABELS)
    label = tmp_path / "labels/train/a.txt"
    label.unlink()
    label.symlink_to(tmp_path / "gone.txt")
    with pytest.raises(DataError, match=r"a\.txt: this is a link to no file"):
        read(tmp_path)
