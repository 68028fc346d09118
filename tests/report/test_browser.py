"""Opens reports in frames of several widths, in one start of Chromium, and measures them from outside."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from safetrain.report import write_report

from .runs import add_picture, incident, make_run, row, skipped

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

IN_NAMES = "\"'><img src=x onerror=window.ran=1>{{7*7}}&amp;"  # A file name cannot hold a slash.
HOSTILE = "</title></pre></svg><script>window.ran=1</script>" + IN_NAMES
FIELDS = ("phase", "op", "module", "file", "detail", "fix", "outcome", "update", "message")
VIEWS = {"narrow": (340, "light"), "wide": (1400, "light"), "dark": (1400, "dark")}
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
PROBE = """
function measure(frame) {
  const view = frame.contentWindow, page = view.document;
  const all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const inside = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  const shade = colour => Number(colour.match(/\\d+/)[0]);
  return {
    ran: Boolean(view.ran),
    injected: all("script, [onerror]").length,
    text: page.body.textContent,
    title: page.title,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    columns: new Set(all(".chart").map(chart => box(chart).left)).size,
    lineWidth: box(page.querySelector(".line")).width,
    clipped: all(".plot text").filter(text => !inside(box(text), box(text.closest(".chart")))).length,
    pictures: all("img").map(image => image.naturalWidth),
    links: all("[href], [src]").map(element => element.getAttribute("href") ?? element.getAttribute("src")),
    ids: all("[id]").map(element => "#" + element.id),
    requests: view.performance.getEntriesByType("resource").length,
    paper: shade(view.getComputedStyle(page.body).backgroundColor),
    ink: shade(view.getComputedStyle(page.body).color),
  };
}
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  document.body.textContent = JSON.stringify(Object.fromEntries(frames.map(frame => [frame.id, measure(frame)])));
};
"""


def hostile_run(parent):
    rows = [skipped(n) if n == 7 else row(n, scale=2.0 ** (17 + n % 9), **{IN_NAMES: -n / 3e7}) for n in range(101)]
    fields = {field: f"{field}:{HOSTILE}" for field in FIELDS}
    context = [[40, "x" * 250], [41, f"source:{HOSTILE}"], [42, "\u202e\x1b[31m"]]
    incidents = [incident(kind=IN_NAMES, action=IN_NAMES, context=context, **fields), incident(action="halted")]
    summary = {"reason": f"reason:{HOSTILE}", "promoted": [f"layer:{HOSTILE}", "y" * 200], "device": IN_NAMES}
    folder = make_run(parent / IN_NAMES, rows, incidents, status="halted", metrics={f"result:{HOSTILE}": 1}, **summary)
    (folder / "config.yaml").write_text(f"config:{HOSTILE}")
    add_picture(folder, f"{IN_NAMES}.png")
    return folder


def open_in_chromium(path):
    root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = [*FLAGS, f"--user-data-dir={path.parent / 'profile'}", *(["--no-sandbox"] if root else [])]
    command = [CHROMIUM, *flags, "--dump-dom", path.as_uri()]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    page = write_report(hostile_run(folder)).read_text(encoding="utf-8")
    # Escaping has to hold by itself, so one view goes without the page's second line of defence.
    bare, removed = re.subn(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", page)
    assert removed == 1
    frames = "".join(
        f'<iframe id="{name}" width="{width}" height="800" style="color-scheme: {scheme}" '
        f'srcdoc="{html.escape(bare if name == "wide" else page)}"></iframe>'
        for name, (width, scheme) in VIEWS.items()
    )
    harness = folder / "harness.html"
    harness.write_text(f'<!doctype html><meta charset="utf-8"><script>{PROBE}</script>{frames}', encoding="utf-8")
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", open_in_chromium(harness), re.S)[1]))


def test_hostile_text_stays_text(views):
    view = views["wide"]
    assert not view["ran"] and not view["injected"]
    for field in (*FIELDS, "source", "reason", "layer", "result", "config"):
        assert f"{field}:{HOSTILE}" in view["text"]
    assert view["title"].startswith(IN_NAMES)
    assert "\\u202e\\x1b[31m" in view["text"]


@pytest.mark.parametrize(("name", "columns"), [("narrow", 1), ("wide", 2)])
def test_the_page_fits_its_window(views, name, columns):
    view = views[name]
    assert (view["overflow"], view["clipped"], view["columns"]) == (0, 0, columns)
    assert view["lineWidth"] > 180


def test_the_page_is_complete_without_a_network(views):
    assert views["narrow"]["pictures"] == [16]
    assert views["wide"]["requests"] == 0
    assert all(link in views["wide"]["ids"] or link.startswith("data:") for link in views["wide"]["links"])


def test_the_page_follows_the_colour_scheme(views):
    assert views["wide"]["paper"] > 200 > 60 > views["wide"]["ink"]
    assert views["dark"]["ink"] > 200 > 60 > views["dark"]["paper"]
