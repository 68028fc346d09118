import gzip
import hashlib
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from safetrain_recipes.data import DataError, FashionMnist, download, fashion_mnist
from safetrain_recipes.data.idx import read_idx

from .helpers import write

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(values):
    array = np.asarray(values, dtype=np.uint8)
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


FILES = {
    IMAGES: idx(np.full((3, 28, 28), 255)),
    LABELS: idx([9, 0, 3]),
    "t10k-images-idx3-ubyte": idx(np.zeros((2, 28, 28))),
    "t10k-labels-idx1-ubyte": idx([1, 2]),
}


def fill(folder, rename=lambda name: name + ".gz", pack=gzip.compress):
    for name, content in FILES.items():
        write(folder / rename(name), pack(content))
    return folder


def check(splits):
    assert [(image.mean(), label) for image, label in splits.train] == [(1, 9), (1, 0), (1, 3)]
    assert [(image.mean(), label) for image, label in splits.val] == [(-1, 1), (-1, 2)]
    assert (splits.classes[9], splits.train[0][0].shape) == ("Ankle boot", (1, 28, 28))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the small files in place of the real ones, and records what is asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.requests.append(self.path)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fashion_mnist, "SHA256", {name: hashlib.sha256(raw).hexdigest() for name, raw in FILES.items()})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=fill(tmp_path / "served"))) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        ("{}.gz".format, gzip.compress),
        ("{}".format, bytes),
        ("{}.gz".format, bytes),
        ("FashionMNIST/raw/{}".format, bytes),
        ("{0}/{0}".format, bytes),
        (lambda name: name.replace("-idx", ".idx"), bytes),
    ],
)
def test_files_in_root(tmp_path, server, rename, pack):
    check(FashionMnist(root=fill(tmp_path / "root", rename, pack), url=server.url).images())
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (IMAGES, gzip.compress(FILES[IMAGES])[:-12], "damaged"),
        (IMAGES, FILES[IMAGES][:-1], "length"),
        (IMAGES, FILES[LABELS], "not an IDX file of images"),
        (IMAGES, struct.pack(">4I", 0x803, 2**30, 28, 28), "1 GB"),
        (LABELS, idx([1, 2]), "has 2 labels"),
        (LABELS, idx([1, 26, 2]), "label 26 of image 1"),
    ],
    ids=["cut gzip", "cut", "swapped", "huge", "count", "class"],
)
def test_bad_files(tmp_path, server, name, content, message):
    write(fill(tmp_path / "root") / f"{name}.gz", content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        FashionMnist(root=tmp_path / "root", url=server.url).images()


def test_downloads_once_even_when_asked_twice_at_a_time(server, capsys):
    with ThreadPoolExecutor(2) as pool:
        for splits in pool.map(lambda _: FashionMnist(url=server.url).images(), range(2)):
            check(splits)
    check(FashionMnist(url=server.url).images())
    assert len(server.requests) == 4
    assert f"{IMAGES}.gz" in capsys.readouterr().err


def test_a_damaged_cache_is_mended(tmp_path, server, caplog):
    write(fill(tmp_path / "cache" / "safetrain" / "fashion-mnist") / f"{LABELS}.gz", b"\x1f\x8b")
    check(FashionMnist(url=server.url).images())
    assert server.requests == [f"/{LABELS}.gz"]
    assert "damaged" in caplog.text


def test_an_empty_root_is_filled_and_another_is_left_alone(tmp_path, server):
    (tmp_path / "empty").mkdir()
    check(FashionMnist(root=tmp_path / "empty", url=server.url).images())
    with pytest.raises(DataError, match=f"lacks {IMAGES}.*holds cat.jpg"):
        FashionMnist(root=write(tmp_path / "other" / "cat.jpg", "x").parent, url=server.url).images()
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: write(path, "<html>"), "checksum"),
        (Path.unlink, "404"),
        (lambda path: write(path, bytes(9999)), "larger"),
    ],
)
def test_a_failed_download_leaves_nothing(tmp_path, server, monkeypatch, spoil, message):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 5000)
    spoil(tmp_path / "served" / f"{IMAGES}.gz")
    with pytest.raises(DataError, match=f"{message}.*data.root"):
        FashionMnist(url=server.url).images()
    assert not list((tmp_path / "cache").rglob("*ubyte*"))


@pytest.mark.long
@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_files():
    assert all(download.is_intact(DEBIAN / f"{name}.gz", sha256) for name, sha256 in fashion_mnist.SHA256.items())
    splits = FashionMnist(root=DEBIAN).images()
    assert (len(splits.train), len(splits.val), splits.train[0][1]) == (60_000, 10_000, 9)


def test_images_that_end_in_zeros_are_refused(tmp_path):
    pixels = np.ones((40, 28, 28))
    pixels[20:] = 0
    (tmp_path / "images").write_bytes(idx(pixels))
    with pytest.raises(DataError, match="ends in zeros"):
        read_idx(tmp_path / "images", 3)
