import re
from pathlib import Path
from typing import get_args

from safetrain.incidents.incident import Action, Kind

DOCS = Path(__file__).parents[2] / "docs"


def test_the_docs_describe_every_kind():
    page = (DOCS / "incidents.md").read_text("utf-8")
    headings = " ".join(re.findall(r"^### (.+)", page, re.MULTILINE))
    assert set(get_args(Kind)) - set(re.findall(r"\w+", headings)) == set()


def test_the_docs_describe_every_action():
    page = (DOCS / "how-it-works.md").read_text("utf-8")
    assert set(get_args(Action)) - set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == set()
