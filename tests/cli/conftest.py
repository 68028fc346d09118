import functools

import pytest

from safetrain.cli import jobs


@pytest.fixture(autouse=True)
def short_benchmarks(monkeypatch):
    """The precisions take the fewest turns, and not three seconds of them."""
    monkeypatch.setattr(jobs, "compare_updates", functools.partial(jobs.compare_updates, seconds=0.01))
