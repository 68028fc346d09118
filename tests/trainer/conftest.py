import os

import pytest


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(request, monkeypatch):
    """Only a loss of power would show the difference. Slow tests, and the processes that tests start, do wait."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(os, "fsync", os.fstat)
