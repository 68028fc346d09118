"""Checkpoints that release a58875c wrote inside transformers and Lightning resume whole, and go on as they did."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.format_hosts import program
from tests.hosts.huggingface.programs import forget_accelerates_state

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

STORED = Path(__file__).parent / "stored"
CHECKPOINTS = {"transformers": f"checkpoint-{program.STORED_STEPS}", "lightning": "lightning.ckpt"}
STATE_OF = {"transformers": program.transformers_state, "lightning": program.lightning_state}
RUN = {"transformers": program.run_transformers, "lightning": program.run_lightning}
LAST = {"transformers": f"checkpoint-{program.LATER_STEPS}", "lightning": "last.ckpt"}


@pytest.fixture(params=CHECKPOINTS)
def host(request):
    forget_accelerates_state()
    yield request.param
    forget_accelerates_state()


@pytest.fixture
def checkpoint(host, tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored") / CHECKPOINTS[host]


def assert_weights_as_released(model, host):
    """Bit for bit, since master weights that were lost would show only in the last bit."""
    torch.testing.assert_close(model.state_dict(), load_file(STORED / f"{host}.later.safetensors"), rtol=0, atol=0)


def test_a_run_goes_on_as_it_did(host, checkpoint, tmp_path, caplog):
    model, protection = RUN[host](tmp_path / "run", checkpoint)
    assert_weights_as_released(model, host)
    facts = program.facts_of(protection, STATE_OF[host](tmp_path / "run" / LAST[host]))
    assert facts == json.loads((STORED / "later.json").read_text())[host]
    # Nothing had to be found or mended again.
    assert [record.getMessage() for record in caplog.records if record.name == "safetrain"] == []


def test_its_incidents_come_back_and_count_on(host, checkpoint, tmp_path):
    stored = STATE_OF[host](checkpoint)["incidents"]
    assert [each["action"] for each in stored] == ["master_weights", "promoted", "skipped"]
    stored[-1] |= {"count": 2, "last_step": program.STORED_STEPS + program.BAD_STEP}
    _, protection = RUN[host](tmp_path / "run", checkpoint)
    resumed = [dataclasses.asdict(incident) for incident in protection.incidents]
    assert [{key: each[key] for key in stored[0]} for each in resumed] == stored


def test_the_weights_would_show_a_state_that_was_lost(host, checkpoint, tmp_path):
    if host == "transformers":
        (checkpoint / "safetrain.state").unlink()
    else:
        content = torch.load(checkpoint, weights_only=True)
        del content["safetrain"]
        torch.save(content, checkpoint)
    model, _ = RUN[host](tmp_path / "run", checkpoint)
    with pytest.raises(AssertionError, match="not equal"):
        assert_weights_as_released(model, host)
