import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from safetrain.errors import ConfigurationError
from safetrain.report import _jsonl, write_report
from safetrain.report.__main__ import main

from .runs import add_picture, counts, incident, make_run, report, row, write_lines

FILES = ["summary.json", "metrics.jsonl", "incidents.jsonl", "config.yaml"]


def test_the_page_shows_the_whole_run(tmp_path):
    make_run(tmp_path, incidents=[incident(count=4, last_step=8)], promoted=["head.box", ""], metrics={"map50": 0.75})
    (tmp_path / "config.yaml").write_text("lr: 0.1\nmodel:\n  width: 8\n")
    (tmp_path / "checkpoints" / "step_8").mkdir(parents=True)
    for name in ("step_10.png", "step_9.png"):
        add_picture(tmp_path, name)
    page = report(tmp_path)
    for key in ("kind", "op", "module", "detail", "fix", "outcome", "message"):
        assert incident()[key] in page["incident-1"].text
    assert "/project/model.py:41" in page["incident-1"].text
    assert "4 times, last at step 8" in page["incident-1"].text
    assert [line.text for line in page.all(cls="blamed")] == ["41size = raw.exp()"]
    assert [layer.text for layer in page["layers"].all("li")] == ["head.box", "(the whole model)"]
    assert [image.attrs["alt"] for image in page.all("img")] == ["step_10.png", "step_9.png"]
    assert page["config"].all("pre")[0].text == "lr: 0.1\nmodel:\n  width: 8\n"
    assert counts(page)["map50"] == "0.75"
    assert "step_8" in page.all("footer")[0].text


@pytest.mark.parametrize(
    ("context", "shown"), [(None, 1), ([[number, "size = raw.exp()"] for number in range(100)], 15)]
)
def test_the_blamed_line_is_shown_whatever_its_context(tmp_path, context, shown):
    page = report(make_run(tmp_path, incidents=[incident(context=context)]))
    assert [line.text for line in page.all(cls="blamed")] == ["41size = raw.exp()"]
    assert len(page.all(cls="row")) == shown


@pytest.mark.parametrize(("kept", "steps"), list(zip(FILES, ["10", "10", "0", "0"], strict=True)))
def test_any_one_file_is_enough(tmp_path, kept, steps):
    (make_run(tmp_path, incidents=[incident()]) / "config.yaml").write_text("seed: 0")
    for name in set(FILES) - {kept}:
        (tmp_path / name).unlink()
    assert counts(report(tmp_path))["Steps"] == steps


@pytest.mark.parametrize("chunk_bytes", [1, 300, 1 << 20])
def test_damaged_lines_are_counted_and_named(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(_jsonl, "_CHUNK_BYTES", chunk_bytes)
    good = [json.dumps(row(step)).encode() for step in range(3)]
    lines = [good[0], b"{oops", b"\xff\0", b"", good[1], b"[1]", b'{"step": "x"}', b"[" * 9999, good[2], good[2][:20]]
    (make_run(tmp_path, status="running") / "metrics.jsonl").write_bytes(b"\n".join(lines))
    page = report(tmp_path)
    assert counts(page)["Steps"] == "3"
    assert "metrics.jsonl: 5 damaged lines left out (lines 2, 3, 6, 7 and 8)" in page["notes"].text
    assert "last line (10) is cut short" in page["notes"].text


def test_a_whole_last_line_needs_no_newline(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(json.dumps(row(0)))
    page = report(tmp_path)
    assert counts(page)["Steps"] == "1"
    assert not page.all(id="notes")


@pytest.mark.parametrize(
    ("text", "said"), [('{"form', "is damaged"), ("[]", "is damaged"), ('{"format": 2}', "has format 2")]
)
def test_a_summary_that_cannot_be_trusted_is_named(tmp_path, text, said):
    (make_run(tmp_path) / "summary.json").write_text(text)
    page = report(tmp_path)
    assert said in page["notes"].text
    assert counts(page)["Steps"] == "10"


def test_a_log_that_cannot_be_opened_is_named(tmp_path):
    (make_run(tmp_path) / "metrics.jsonl").unlink()
    (tmp_path / "metrics.jsonl").mkdir()
    assert "metrics.jsonl could not be read" in report(tmp_path)["notes"].text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "odd",
    [None, True, -1, 1.5, 10**400, float("inf"), float("nan"), "\ud800", [[1, 2], [3], None], {"a": {}}],
    ids=lambda odd: ascii(odd)[:8],
)
def test_fields_of_the_wrong_type_are_tolerated(tmp_path, odd):
    summary = json.loads((make_run(tmp_path) / "summary.json").read_text())
    (tmp_path / "summary.json").write_text(json.dumps(dict.fromkeys([*summary, "new"], odd)))
    write_lines(tmp_path / "metrics.jsonl", [row(0), dict.fromkeys([*row(1), "new"], odd) | {"step": 1}])
    write_lines(tmp_path / "incidents.jsonl", [dict.fromkeys([*incident(), "new"], odd)])
    page = report(tmp_path)
    assert (counts(page)["Steps"], counts(page)["Incidents"]) == ("2", "1")
    assert len(page.chart("loss").points("dots")) == (2 if odd in (-1, 1.5) else 1)


def test_a_half_written_picture_is_named(tmp_path):
    add_picture(make_run(tmp_path), "1.png")
    path = add_picture(tmp_path, "2.png", Image.effect_noise((64, 64), 50))
    path.write_bytes(path.read_bytes()[:200])
    page = report(tmp_path)
    assert [image.attrs["alt"] for image in page.all("img")] == ["1.png"]
    assert "could not be read: 2.png" in page["samples"].text


def test_a_failed_write_leaves_the_earlier_report(tmp_path, monkeypatch):
    path = write_report(str(make_run(tmp_path)))
    before = path.read_bytes(), set(tmp_path.iterdir())
    assert path == tmp_path / "report.html"
    assert path.stat().st_mode == (tmp_path / "summary.json").stat().st_mode

    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(ConfigurationError, match="No space left"):
        write_report(make_run(tmp_path, status="failed"))
    assert (path.read_bytes(), set(tmp_path.iterdir())) == before


@pytest.mark.parametrize(
    ("name", "said"),
    [("nowhere", "does not exist"), ("first/summary.json", "is a file"), (".", "not a run folder.*such as .*first")],
)
def test_a_wrong_folder_is_refused_with_the_fix(tmp_path, name, said):
    make_run(tmp_path / "first")
    with pytest.raises(ConfigurationError, match=said) as caught:
        write_report(tmp_path / name)
    assert "output_dir" in str(caught.value)
    assert not list(tmp_path.rglob("report.html"))


def test_lightnings_root_folder_leads_to_a_run(tmp_path):
    (tmp_path / "lightning_logs").mkdir()
    (tmp_path / "a.txt").touch()
    make_run(tmp_path / "lightning_logs/version_0")
    with pytest.raises(ConfigurationError, match=r"such as .*version_0"):
        write_report(tmp_path)


def test_the_command_fails_in_one_plain_line(tmp_path, capsys):
    assert main([str(tmp_path / "[bold]\x1b[31m")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and "[bold]\\x1b[31m" in line


def test_the_command_needs_no_other_part_of_the_trainer(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "safetrain.report", str(make_run(tmp_path))]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == str(tmp_path / "report.html")
    modules = [line.rpartition("|")[2].strip().split(".") for line in result.stderr.splitlines()]
    assert not {module[0] for module in modules} & {"torch", "hydra", "accelerate"}
    assert {module[1] for module in modules if module[0] == "safetrain" and module[1:]} == {"errors", "report", "state"}
