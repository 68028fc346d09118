"""A run on many processes that has done its work also exits well."""

import sys

import pytest

from tests.launching import launch

pytestmark = pytest.mark.slow


def exiting(way):
    return launch("-m", "tests.trainer.exiting", way)


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info >= (3, 13), reason="needs Linux and Python below 3.13")
def test_plain_pytorch_aborts_if_a_gloo_thread_is_late():
    assert any("SIGABRT" in exiting("plain")[1] for _ in range(3))


@pytest.mark.parametrize(("way", "is_left_open"), [("trainer", False), ("own group", True), ("guard", True)])
def test_a_late_thread_does_no_harm_and_only_a_group_that_the_trainer_started_is_closed(way, is_left_open):
    status, output = exiting(way)
    assert status == 0, output
    assert output.count(f"open: {is_left_open}") == 2, output


@pytest.mark.parametrize(("way", "raises"), [("failed fit", False), ("failed script", True)])
def test_after_a_failure_no_rank_waits_for_the_others_to_close_the_group(way, raises):
    status, output = exiting(way)
    assert (status != 0) == raises == ("LookupError: after the run" in output), output
    assert "open: True" in output and "open: False" not in output, output
