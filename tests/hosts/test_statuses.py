"""A protected run that diverged or left out much of its data says so."""

import json

import pytest
import torch
from torch import nn

import safetrain
from safetrain import TrainingHalted
from safetrain.hosts.script import summary_of_trainer
from safetrain.report import write_report
from tests.hosts.test_session import Host


def summary_in(folder):
    return json.loads((folder / "safetrain-logs/summary.json").read_text())


def run_away(host, steps):
    host.optimizer.param_groups[0]["lr"] = 3.0
    host.steps(*[1.0] * steps)


@pytest.mark.parametrize("status", ["finished", "diverged", "data_left_out"])
def test_a_hosts_summary_last_line_and_report_tell_how_it_ended(status, tmp_path, caplog):
    host = Host(tmp_path)
    host.steps(*[1.0, torch.nan if status == "data_left_out" else 1.0] * 4)
    if status == "diverged":
        run_away(host, 20)
    caplog.clear()
    host.run.close()
    host.run.close()
    assert summary_in(tmp_path)["status"] == status
    assert [repr(status) in each for each in caplog.messages] == [True] * (status != "finished")
    assert (repr(status) in summary_of_trainer(host.run.status()).splitlines()[-1]) == (status != "finished")
    assert ('data-verdict="healthy"' in write_report(tmp_path).read_text()) == (status == "finished")


def test_checkpoints_of_a_wreck_do_not_replace_the_last_sound_one(tmp_path):
    host = Host(tmp_path)
    host.steps(*[1.0] * 6)
    assert host.run.before_checkpoint(keeps=2)
    run_away(host, 20)
    assert host.run.before_checkpoint(keeps=2)
    run_away(host, 2)
    with pytest.raises(TrainingHalted, match="would replace the last one from before"):
        host.run.before_checkpoint(keeps=2)


def test_a_script_that_left_out_much_says_so_last(tmp_path, capsys):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = safetrain.protect(model, optimizer, output_dir=tmp_path)._run
    try:
        for value in [1.0, 1.0, torch.nan] * 4:
            optimizer.zero_grad()
            model(torch.full((4, 2), value)).square().mean().backward()
            optimizer.step()
    finally:
        safetrain.hosts.script.PATCHES.remove(run, quietly=False)
    assert summary_in(tmp_path)["status"] == "data_left_out"
    assert "33% of the training data" in capsys.readouterr().err.splitlines()[-1]


def test_a_script_whose_loss_blew_up_says_so_last(tmp_path, capsys):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    run = safetrain.protect(model, optimizer, output_dir=tmp_path)._run
    for step in range(30):
        optimizer.param_groups[0]["lr"] = 1e-3 if step < 8 else 3.0 * step
        optimizer.zero_grad()
        (model(torch.randn(16, 8)) - 1).square().mean().backward()
        optimizer.step()
    run.end(quietly=False)
    assert summary_in(tmp_path)["status"] == "diverged" and "diverged" in capsys.readouterr().err.splitlines()[-1]
