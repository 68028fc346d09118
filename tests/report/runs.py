"""Builds run folders, and reads the pages made from them."""

import json
import re
from html.parser import HTMLParser

from PIL import Image

from safetrain.report import write_report


def row(step, **changes):
    usual = {"step": step, "epoch": 0, "seconds": step / 10, "samples_per_second": 320.0, "skipped": False}
    return {**usual, "loss": 1 + 1 / (step + 1), "grad_norm": 0.5, "scale": 65536.0, "lr": 1e-3, **changes}


def skipped(step):
    return row(step, skipped=True, loss=None, grad_norm=None)


def incident(**changes):
    return {
        "step": 3,
        "kind": "forward_overflow",
        "phase": "forward",
        "op": "aten.exp",
        "module": "head.box",
        "file": "/project/model.py",
        "line": 41,
        "source": "        size = raw.exp()",
        "context": [[40, "        raw = self.box(x)"], [41, "        size = raw.exp()"], [42, "        return size"]],
        "detail": "exp of 12.4 is 242,802, and fp16 ends at 65,504.",
        "fix": "Bound the input of exp, or keep this layer in fp32.",
        "action": "promoted",
        "outcome": "head.box runs in fp32 from now on.",
        "rank": 0,
        "update": None,
        "count": 1,
        "last_step": changes.get("step", 3),
        "message": "The whole message.",
        **changes,
    }


def write_lines(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(each) + "\n" for each in rows)


def make_run(folder, rows=None, incidents=(), **summary):
    rows = [row(step) for step in range(10)] if rows is None else list(rows)
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "metrics.jsonl", rows)
    write_lines(folder / "incidents.jsonl", incidents)
    usual = {"format": 1, "status": "finished", "reason": None, "precision": "fp16", "device": "cpu", "world_size": 1}
    usual |= {"steps": len(rows), "skipped": sum(each.get("skipped", False) for each in rows), "seconds": 1.0}
    usual |= {"metrics": {}, "promoted": [], "incidents": len(incidents), "rollbacks": 0}
    (folder / "summary.json").write_text(json.dumps(usual | summary))
    return folder


def add_picture(folder, name, image=None):
    (folder / "samples").mkdir(exist_ok=True)
    path = folder / "samples" / name
    (image or Image.new("RGB", (16, 16), "teal")).save(path, compress_level=0)
    return path


class Element:
    def __init__(self, tag, attrs=()):
        self.tag, self.attrs, self.children = tag, dict(attrs), []

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def all(self, tag=None, cls=None, **attrs):
        found = []
        for child in self.children:
            if isinstance(child, Element):
                classes = child.attrs.get("class", "").split()
                if tag in (None, child.tag) and cls in (None, *classes) and attrs.items() <= child.attrs.items():
                    found.append(child)
                found += child.all(tag, cls, **attrs)
        return found

    def __getitem__(self, id):
        [element] = self.all(id=id)
        return element

    def chart(self, metric):
        [figure] = self.all(**{"data-metric": metric})
        return figure

    def path(self, cls):
        return "".join(path.attrs["d"] for path in self.all("path", cls))

    def points(self, cls):
        return [(int(x), int(y)) for x, y in re.findall(r"[ML](-?\d+) (-?\d+)", self.path(cls))]


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document")]

    def handle_starttag(self, tag, attrs):
        element = Element(tag, attrs)
        self.open[-1].children.append(element)
        if tag not in ("meta", "img"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def parse(html):
    parser = _Parser()
    parser.feed(html)
    return parser.open[0]


def report(folder):
    return parse(write_report(folder).read_text(encoding="utf-8"))


def counts(page):
    return {tile.all("dt")[0].text: tile.all("dd")[0].text for tile in page["counts"].all("div")}
