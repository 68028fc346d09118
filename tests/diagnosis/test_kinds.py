import re
from pathlib import Path
from typing import get_args

from safetrain.incidents.incident import Action, Kind

PAGE = (Path(__file__).parents[2] / "docs" / "incidents.md").read_text("utf-8")


def test_the_docs_describe_every_kind():
    headings = " ".join(re.findall(r"^### (.+)", PAGE, re.MULTILINE))
    assert set(get_args(Kind)) - set(re.findall(r"\w+", headings)) == set()


def test_the_docs_describe_every_action():
    assert set(get_args(Action)) - set(re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE)) == set()
