import base64
import io

import numpy as np
import pytest
from PIL import Image

from safetrain.report import write_report

from .runs import add_picture, counts, incident, make_run, parse, row, skipped, write_lines


def small_report(folder):
    path = write_report(folder)
    assert path.stat().st_size < 5_000_000
    return parse(path.read_text(encoding="utf-8"))


def noise(side):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), dtype=np.uint8))


@pytest.mark.parametrize("steps", [20_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_size_does_not_grow_with_steps(tmp_path, steps):
    values = np.random.default_rng(0).random(steps).tolist()
    values[steps // 3] = 777.0
    rows = (skipped(step) if step % 1000 == 999 else row(step, loss=value) for step, value in enumerate(values))
    write_lines(tmp_path / "metrics.jsonl", rows)
    page = small_report(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 150_000
    assert (counts(page)["Steps"], counts(page)["Skipped"]) == (f"{steps:,}", f"{steps // 1000:,}")
    assert "max 777" in page.chart("loss").text


def test_a_flood_of_incidents_hides_neither_a_rare_one_nor_the_halt(tmp_path):
    flood = [incident(step=step, action="skipped") for step in range(2000)]
    incidents = [*flood, incident(kind="no_gradient", action="reported"), incident(action="halted")]
    page = small_report(make_run(tmp_path, incidents=incidents, status="halted"))
    assert "1,902 of 2,002 incidents are left out" in page["incidents"].text
    assert "no_gradient" in page["incident-2001"].text
    assert "halted" in page["incident-2002"].text


def test_many_pictures_are_thinned_from_first_to_latest(tmp_path):
    make_run(tmp_path)
    for step in range(50):
        add_picture(tmp_path, f"{step:04}.png")
    page = small_report(tmp_path)
    names = [image.attrs["alt"] for image in page.all("img")]
    assert (names[0], names[-1]) == ("0049.png", "0000.png")
    assert "34 of 50 pictures are left out" in page["samples"].text


@pytest.mark.parametrize(
    ("mode", "colour", "grey"), [("RGB", (90, 90, 90), 90), ("I;16", 90 * 256, 90), ("RGBA", (0, 0, 0, 0), 255)]
)
def test_a_large_picture_keeps_its_shade(tmp_path, mode, colour, grey):
    add_picture(make_run(tmp_path), "0.png", Image.new(mode, (600, 600), colour))
    page = small_report(tmp_path)
    data = base64.b64decode(page.all("img")[0].attrs["src"].partition(",")[2])
    assert np.asarray(Image.open(io.BytesIO(data))).mean() == pytest.approx(grey, abs=2)
    assert "reduced quality" in page["samples"].text


def test_everything_at_once_still_fits(tmp_path):
    long = '"' * 5000  # Each quote takes five bytes in the page.
    fields = dict.fromkeys(("module", "op", "file", "detail", "fix", "outcome", "message"), long)
    incidents = [incident(step=n, kind=f"kind{n}", context=[[1, long[:400]]] * 20, **fields) for n in range(110)]
    rows = [row(step, **{f"extra{n}": step for n in range(200)}) for step in range(3)]
    names = [f"{n}{long[:300]}" for n in range(400)]
    make_run(tmp_path, rows, incidents, promoted=names, metrics=dict.fromkeys(names, 1.0))
    (tmp_path / "config.yaml").write_text(long * 1200)
    add_picture(tmp_path, "0.png", noise(1400))
    page = small_report(tmp_path)
    assert len(page.all("img")) == 1
    assert "185 more metrics left out" in page["charts"].text
    for section in ("incidents", "layers", "config"):
        assert "left out" in page[section].text
