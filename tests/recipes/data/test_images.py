import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from safetrain_recipes.data import DataError, ImageFolder, find_images, read_image

from .helpers import picture, save, write


def deep(dtype, white):
    return Image.fromarray((np.asarray(picture().convert("L")) / 255 * white).round(4).astype(dtype))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", picture().convert("L")),
        ("grey-alpha.png", picture().convert("LA")),
        ("palette.png", picture().quantize(4)),
        ("palette.gif", picture().quantize(4)),
        ("alpha.png", picture().convert("RGBA")),
        ("cmyk.tif", picture().convert("CMYK")),
        ("16.png", deep("<u2", 65535)),
        ("16-big-endian.tif", deep(">u2", 65535)),
        ("16.pgm", deep("<u2", 65535)),
        ("float.tif", deep("f4", 1)),
        ("größe 猫.BMP", picture()),
    ],
)
def test_every_mode_reads_like_plain_rgb(tmp_path, name, image, channels):
    result = read_image(save(tmp_path / name, image), 8, channels)
    one_level = 2 / 255 if image.mode[0] in "IF" else 0  # These are not rounded to eight bits.
    torch.testing.assert_close(result, read_image(save(tmp_path / "clean.png"), 8, channels), rtol=0, atol=one_level)
    assert (result.shape, result.dtype, result.min(), result.max()) == ((channels, 8, 8), torch.float32, -1, 1)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_large_jpeg_keeps_its_colours(tmp_path, mode):
    path = save(tmp_path / "a.jpg", Image.new("RGB", (640, 480), (255, 0, 128)).convert(mode))
    assert read_image(path, 4, 3).mean((1, 2)).tolist() == pytest.approx([1, -1, 0], abs=0.03)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_exif_orientation(tmp_path, turn, suffix):
    with Image.open(save(tmp_path / "reference.png", turn=turn)) as stored:
        upright = save(tmp_path / "upright.png", ImageOps.exif_transpose(stored))
    result = read_image(save(tmp_path / f"a.{suffix}", turn=turn), 4, 1)
    torch.testing.assert_close(result, read_image(upright, 4, 1), atol=0.08, rtol=0)


def test_transparent_parts_are_white(tmp_path):
    assert (read_image(save(tmp_path / "a.png", Image.new("RGBA", (4, 4))), 4, 3) == 1).all()


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_an_oversized_image_is_refused_by_its_header(tmp_path, side):
    png = save(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path = write(tmp_path / "a.png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(DataError, match="more than 80,000,000 pixels"):
        read_image(path, 8, 3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: write(path, b""), "empty"),
        (lambda path: write(path, "<html>404</html>"), "not an image"),
        (lambda path: write(path, path.read_bytes()[:60]), "cannot be read"),
        (lambda path: path.unlink(), "no such"),
        (lambda path: save(path, deep("f4", 300), format="TIFF"), "from 0 to 300"),
    ],
)
def test_bad_files_are_named(tmp_path, spoil, message):
    spoil(save(tmp_path / "a.png"))
    with pytest.raises(DataError, match=f"a.png: .*{message}"):
        read_image(tmp_path / "a.png", 8, 3)


def test_find_images(tmp_path, caplog):
    images = [save(tmp_path / "a.PNG"), save(tmp_path / "sub" / "b.jpg")]
    for stray in (".DS_Store", "._a.PNG", "__MACOSX/a.png", "Thumbs.db", "phone.heic"):
        write(tmp_path / stray, "x")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == images
    assert find_images(images[0]) == images[:1]
    assert ": 1 (" in caplog.text
    assert "phone.heic" in caplog.text
    with pytest.raises(DataError, match="holds no images"):
        find_images(write(tmp_path / "other" / "a.txt", "").parent)


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), dtype=np.uint8))


def with_thumbnail(path):
    """As a camera writes it: a small JPEG, with an end marker of its own, inside the metadata."""
    return save(path, noise(), comment=save(path).read_bytes())


@pytest.mark.parametrize("kept", [0.4, 0.99])
@pytest.mark.parametrize("make", [lambda path: save(path, noise()), with_thumbnail])
def test_a_jpeg_that_ends_in_zeros_is_named(tmp_path, make, kept):
    raw = make(tmp_path / "a.jpg").read_bytes()
    path = write(tmp_path / "a.jpg", raw[: int(kept * len(raw))].ljust(len(raw), b"\0"))
    with pytest.raises(DataError, match=r"a.jpg: .*ends in zeros"):
        read_image(path, 8, 3)


@pytest.mark.parametrize("trailer", [bytes(4096), b"a film \xff\xda" + bytes(64)], ids=["padding", "motion photo"])
def test_zeros_after_a_whole_jpeg_are_harmless(tmp_path, trailer):
    whole = with_thumbnail(tmp_path / "whole.jpg")
    padded = write(tmp_path / "a.jpg", whole.read_bytes() + trailer)
    assert torch.equal(read_image(padded, 8, 3), read_image(whole, 8, 3))


def test_a_webp_that_ends_in_zeros_is_refused_and_a_flat_one_is_not(tmp_path):
    raw = save(tmp_path / "cut.webp", noise()).read_bytes()
    write(tmp_path / "cut.webp", raw[: len(raw) // 2].ljust(len(raw), b"\0"))
    save(tmp_path / "flat.webp", Image.new("RGB", (2000, 2000)))
    with pytest.raises(DataError, match=r"1 sample cannot be used:\n.*cut\.webp: .*ends in zeros"):
        ImageFolder(root=tmp_path).images(labelled=False)


def test_twelve_bit_data_keeps_its_levels(tmp_path):
    levels = np.arange(4096, dtype="<u2").reshape(64, 64)
    image = read_image(save(tmp_path / "a.png", Image.fromarray(levels)), 64, 3)
    assert image.shape == (3, 64, 64) and len(image.unique()) == 4096


def test_metadata_that_cannot_be_written_back_does_not_stop_the_turn(tmp_path):
    def entry(tag, kind, value):
        return struct.pack("<HHI4s", tag, kind, 1, value)

    # The resolution is text, where EXIF wants a fraction.
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entry(0x112, 3, b"\6") + entry(0x11A, 2, b"x") + bytes(4)
    odd = save(tmp_path / "odd.png", exif=exif)
    assert torch.equal(read_image(odd, 8, 1), read_image(save(tmp_path / "a.png", turn=6), 8, 1))
