"""What all hosts share, driven by the smallest host there can be."""

import json

import pytest
import torch
from torch import nn

from safetrain import TrainingHalted
from safetrain.hosts.hosted_run import HostedRun
from safetrain.hosts.options import Options
from safetrain.report import write_report
from safetrain.session.guarded_step import GuardedStep
from safetrain.settings import Policy


class Host:
    def __init__(self, folder, **policy):
        torch.manual_seed(0)
        self.model, self.run = nn.Linear(2, 1), HostedRun(Options(policy=Policy(**policy)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.engine = self.run.start(self.model, self.optimizer, precision="fp32", output_dir=folder)
        self.run.open_logs(0)

    def compute(self, pass_, batch):
        with pass_.forward():
            loss = self.model(batch).square().mean()
        pass_.backward(loss)

    def steps(self, *values):
        for value in values:
            number, batch = self.engine.number, torch.full((4, 2), value)
            with GuardedStep(self.engine, hosted=True) as guarded:
                self.compute(guarded.record(batch, self.compute), batch)
                if (decision := guarded.decide()).applies:
                    guarded.update(self.optimizer.step)
            self.run.log_step(number, decision)


def test_the_report_draws_a_hosts_folder_and_leaves_its_files_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("the user's own")
    host = Host(tmp_path)
    host.steps(1.0, torch.nan, 1.0)
    host.run.end()
    page = write_report(tmp_path).read_text()
    assert "1 of 3 steps was skipped" in page and "bad_input" in page
    assert (tmp_path / "metrics.jsonl").read_text() == "the user's own"

    again = Host(tmp_path)
    again.steps(1.0, 1.0)
    again.run.end()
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
