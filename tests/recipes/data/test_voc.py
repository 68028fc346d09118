import pytest
from PIL import Image

from safetrain_recipes.data import DataError, Voc

from .helpers import boxes_by_stem, picture, save, stems, write

XML = """<annotation>
  <filename>stale.jpg</filename>
  <size><width>40</width><height>20</height></size>
  <object>
    <name>chät</name>
    <difficult>0</difficult>
    <part><name>head</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>4</xmax><ymax>4</ymax></bndbox></part>
    <bndbox>
      <xmin>11</xmin><ymin>1</ymin>
      <xmax>20</xmax><ymax>10</ymax>
    </bndbox>
  </object>
</annotation>
"""
BOXES = [[0, 0.375, 0.25, 0.25, 0.5]]
EVERY = dict.fromkeys("abc", BOXES)


def fill(root, images="JPEGImages", xmls="Annotations"):
    for name, split in zip("abc", ["train", "train", "valid"], strict=True):
        save(root / images.format(split) / f"{name}.png")
        write(root / xmls.format(split) / f"{name}.xml", XML)
    return root


def read(root, **options):
    return Voc(root=root, **options).detections(8)


def with_xml(root, content, **options):
    write(fill(root) / "Annotations" / "a.xml", content)
    return read(root, **options)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + XML.replace("\n", "\r\n").replace("  ", "\t"),
        '\n<?xml version="1.0" encoding="utf-8"?>' + XML,
        ('<?xml version="1.0" encoding="GB18030"?>' + XML).encode("gb18030"),
        XML.encode("utf-16"),
        XML.replace(">11<", "> 11.0\n<").replace(">10<", ">10,00<"),
        XML.replace(">40<", ">0<"),
        XML.replace("size>", "other>"),
        XML.replace("<annotation>", '<annotation xmlns="urn:x">').replace("bndbox", "BndBox"),
        XML.replace("ä", "a\u0308"),
    ],
    ids=["windows", "late declaration", "chinese", "utf-16", "decimals", "size 0", "no size", "tags", "decomposed"],
)
def test_xml_as_tools_write_it(tmp_path, content):
    splits = with_xml(tmp_path, content)
    assert (splits.classes, boxes_by_stem(splits)) == (["chät"], EVERY)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (XML.replace(">11<", ">left<"), ", line 9: 'left' is not a number"),
        ("\n" + XML.replace(">20</xmax", ">1,020</xmax"), ", line 11: .*two ways"),
        (XML.replace(">11<", ">30<"), ", line 8: .*min above its max"),
        (XML.replace(">11<", ">50<").replace(">20</xmax", ">60</xmax"), ", line 4: .*no area"),
        (XML.replace(">11<", ">0.2<").replace(">20</xmax", ">0.5</xmax").replace(">10<", ">1<"), ".*fractions"),
        (XML.replace("<ymax>10</ymax>", ""), ", line 8: .*no <ymax>"),
        (XML.replace("chät", ""), ", line 4: .*no <name>"),
        (XML.replace("chät", "chat"), ", line 4: .*Did you mean 'chät'"),
        (XML.replace("stale", "R&D"), ", line 2: .*&amp;"),
        (XML[:90], ", line 3: .*not valid XML"),
        (XML.replace(">40<", ">10<"), ": its size is 10 x 20"),
        ('<!DOCTYPE a [<!ENTITY x "xx"><!ENTITY y "&x;&x;">]>' + XML.replace("chät", "&y;"), ": XML entities"),
        ("<svg/>", ": .*not a Pascal VOC"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_xml_is_named_or_skipped(tmp_path, content, message):
    with pytest.raises(DataError, match=f"a.xml{message}"):
        with_xml(tmp_path, content, classes=["chät"])
    splits = read(tmp_path, classes=["chät"], skip_bad=True)
    assert (splits.skipped, sorted(boxes_by_stem(splits))) == (1, ["b", "c"])


@pytest.mark.parametrize(
    "content",
    [
        "",
        " \r\n",
        "\ufeff",
        "\n".encode("utf-16"),
        bytes(300),
        '<?xml version="1.0"?>\n',
        XML[:60],
        XML[:60] + "\0" * 99,
    ],
    ids=["empty", "white space", "mark", "utf-16", "zeros", "declaration", "cut off", "ends in zeros"],
)
def test_a_lost_annotation_is_no_background(tmp_path, content):
    with pytest.raises(DataError, match=r"a\.xml"):
        with_xml(tmp_path, content)
    splits = read(tmp_path, skip_bad=True)
    assert (splits.skipped, sorted(boxes_by_stem(splits))) == (1, ["b", "c"])


def test_an_empty_list_of_a_split_is_named(tmp_path, caplog):
    write(fill(tmp_path) / "ImageSets/Main/train.txt", "a\nb\nc")
    empty = write(tmp_path / "ImageSets/Main/val.txt", "")
    assert len(read(tmp_path).val) == 1 and str(empty) in caplog.text


@pytest.mark.parametrize("content", ["<annotation/>", None])
def test_backgrounds(tmp_path, content):
    save(fill(tmp_path) / "JPEGImages" / "d.png")
    if content is not None:
        write(tmp_path / "Annotations" / "d.xml", content)
    assert boxes_by_stem(read(tmp_path)) == EVERY | {"d": []}


def test_difficult_objects_can_be_left_out(tmp_path):
    assert boxes_by_stem(with_xml(tmp_path, XML.replace(">0<", ">1<"))) == EVERY
    assert boxes_by_stem(read(tmp_path, keep_difficult=False))["a"] == []


def test_an_image_scaled_after_annotating(tmp_path, caplog):
    save(fill(tmp_path) / "JPEGImages" / "a.png", picture((80, 40)))
    assert boxes_by_stem(read(tmp_path)) == EVERY
    assert "another size" in caplog.text


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_boxes_drawn_on_the_upright_photo_stay(tmp_path, suffix):
    (fill(tmp_path) / "JPEGImages" / "a.png").unlink()
    save(tmp_path / "JPEGImages" / f"a.{suffix}", picture((20, 40)), turn=6)
    assert boxes_by_stem(read(tmp_path)) == EVERY


@pytest.mark.parametrize("turn", [5, 6, 7, 8])
def test_boxes_drawn_before_exif_rotation_turn_with_the_photo(tmp_path, turn):
    stored = Image.new("L", (40, 20))
    stored.paste(255, (10, 0, 20, 10))
    fill(tmp_path)
    for name in "abc":
        save(tmp_path / "JPEGImages" / f"{name}.png", stored, turn=turn)
    image, boxes = Voc(root=tmp_path).detections(40, 1).train[0]
    rows, columns = (image[0] > 0).nonzero().float().T
    assert [(columns.mean() + 0.5) / 40, (rows.mean() + 0.5) / 40] == pytest.approx(boxes[0, 1:3].tolist())
    assert boxes[0, 3:].tolist() == [0.5, 0.25]


@pytest.mark.parametrize(
    ("images", "xmls"),
    [("{}", "{}"), ("{}/images", "{}/annotations"), ("images/{}", "annotations/{}"), ("images/{}", "annotations")],
)
def test_split_folders(tmp_path, images, xmls):
    splits = read(fill(tmp_path, images, xmls))
    assert (stems(splits.val), boxes_by_stem(splits)) == (["c"], EVERY)


@pytest.mark.parametrize(
    ("sets", "train", "val"),
    [
        ({"train": "\ufeffa\r\n\r\n", "val": "b", "trainval": "a\nb", "test": "c"}, ["a"], ["b"]),
        ({"train": "a", "val": "", "trainval": "a.png\nJPEGImages/b.png", "test": "c  1"}, ["a", "b"], ["c"]),
        ({"trainval": "a\nb\nc", "val": "b"}, ["a", "c"], ["b"]),
    ],
)
def test_image_sets(tmp_path, sets, train, val):
    root = fill(tmp_path / "VOCdevkit" / "VOC2007")
    save(root / "SegmentationClass" / "a.png")
    for name, text in sets.items():
        write(root / "ImageSets" / "Main" / f"{name}.txt", text)
    splits = read(tmp_path)
    assert (stems(splits.train), stems(splits.val)) == (train, val)


def test_a_listed_name_without_an_image(tmp_path):
    write(fill(tmp_path) / "ImageSets" / "Main" / "train.txt", "a\nz")
    with pytest.raises(DataError, match=r"train.txt, line 2: .*'z'"):
        read(tmp_path)


def test_several_years_need_a_choice(tmp_path):
    for year in ("VOC2007", "VOC2012"):
        write(fill(tmp_path / year) / "ImageSets" / "Main" / "train.txt", "a\nb")
    with pytest.raises(DataError, match=r"VOC2007, VOC2012.*Name one"):
        read(tmp_path)


def test_filename_is_the_second_way_to_an_image(tmp_path):
    (fill(tmp_path, ".", ".") / "a.xml").unlink()
    write(tmp_path / "project.xml", "<project/>")
    write(tmp_path / "0001.XML", XML)
    with pytest.raises(DataError, match=r"0001.XML: there is no image"):
        read(tmp_path)
    write(tmp_path / "0001.XML", XML.replace("stale.jpg", "C:\\photos\\A.png"))
    assert boxes_by_stem(read(tmp_path)) == EVERY


@pytest.mark.parametrize("encoding", ["ISO-8859-1", "windows-1252", "UTF-16", "UTF-8"])
def test_the_declared_encoding_is_followed(tmp_path, encoding):
    content = f'<?xml version="1.0" encoding="{encoding}"?><!-- made by hand -->\n{XML}'.encode(encoding)
    assert with_xml(tmp_path, content).classes == ["chät"]


def test_another_encoding_than_the_declared_one_is_named(tmp_path):
    with pytest.raises(DataError, match=r"a.xml, line \d: .*save it in the encoding it declares"):
        with_xml(tmp_path, XML.encode("cp1252"))
