"""What all hosts share, driven by the smallest host there can be."""

import json

import pytest
import torch
from torch import nn

from safetrain import TrainingHalted
from safetrain.report import write_report
from tests.sessions import hosted_step, session_for


class Host:
    def __init__(self, folder, **settings):
        torch.manual_seed(0)
        self.model = nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.run = session_for(self.model, self.optimizer, precision="fp32", output_dir=folder, **settings)
        self.run.open_logs(0)

    def steps(self, *values):
        for value in values:
            batches = [torch.full((4, 2), value)]
            hosted_step(self.run, lambda batch: self.model(batch).square().mean(), batches, self.optimizer.step)


def test_the_report_draws_a_hosts_folder_and_leaves_its_files_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("the user's own")
    host = Host(tmp_path)
    host.steps(1.0, torch.nan, 1.0)
    host.run.close()
    page = write_report(tmp_path).read_text()
    assert "1 of 3 steps was skipped" in page and "bad_input" in page
    assert (tmp_path / "metrics.jsonl").read_text() == "the user's own"

    again = Host(tmp_path)
    again.steps(1.0, 1.0)
    again.run.close()
    assert "2 steps, none skipped, and no incident" in write_report(tmp_path).read_text()
    assert json.loads((tmp_path / "safetrain-logs/earlier-incidents.jsonl").read_text())["kind"] == "bad_input"


@pytest.mark.parametrize("max_skips", [50, None])
def test_skips_hold_the_rotation_back_and_a_run_of_them_halts(tmp_path, max_skips):
    host = Host(tmp_path, max_skips=max_skips)
    host.steps(1.0)
    assert host.run.before_checkpoint(keeps=2)
    host.steps(torch.nan)
    assert not host.run.before_checkpoint(keeps=2)
    host.steps(1.0, *[torch.nan] * 6)
    assert host.run.before_checkpoint(keeps=2) and host.run.before_checkpoint(keeps=None)
    if max_skips is None:
        assert host.run.before_checkpoint(keeps=2)
    else:
        with pytest.raises(TrainingHalted, match="the last 6 steps were skipped"):
            host.run.before_checkpoint(keeps=2)


def test_bad_weights_are_not_saved(tmp_path):
    host = Host(tmp_path)
    host.steps(1.0)
    host.model.weight.data[0, 0] = torch.nan
    with pytest.raises(TrainingHalted, match="before the checkpoint"):
        host.run.before_checkpoint(keeps=None)
