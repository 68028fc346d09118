"""Incidents reach the trackers that a Trainer already has."""

import sys
from unittest import mock

import pytest
import torch
from accelerate.tracking import GeneralTracker
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.data import DataLoader

import safetrain
from safetrain.incidents.trackers import IncidentTrackers
from tests.ways_in.faults import FAULTS

FAULT = FAULTS["a NaN in the batch"]


def trainer(folder, trackers="tensorboard"):
    class Fit(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return model(**batch)

    fit = Fit(*FAULT.build(), precision="fp32", progress=False, device="cpu", output_dir=folder, trackers=trackers)
    fit.fit(FAULT.batches())
    return fit


def transformers(folder):
    from transformers import Trainer, TrainingArguments

    from tests.hosts.huggingface.programs import forget_accelerates_state

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return DataLoader(FAULT.batches(), batch_size=None)

    forget_accelerates_state()
    quiet = {"disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(folder, num_train_epochs=1, use_cpu=True, report_to="tensorboard", **quiet)
    host = InOrder(FAULT.build()[0], arguments, train_dataset=FAULT.batches())
    protection = safetrain.protect(host)
    host.train()
    return protection


def lightning(folder, by_hand=False):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch, _):
            loss = self.model(**batch)["loss"]
            if not by_hand:
                return loss
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            return None

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Module()
    module.model = FAULT.build()[0]
    module.automatic_optimization = not by_hand
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    host = Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **quiet)
    protection = safetrain.protect(host)
    host.fit(module, DataLoader(FAULT.batches(), batch_size=None))
    return protection


def lightning_by_hand(folder):
    return lightning(folder, by_hand=True)


@pytest.mark.parametrize("way", [trainer, transformers, lightning, lightning_by_hand])
def test_tensorboard_shows_the_incident_at_its_step(way, tmp_path):
    (incident,) = way(tmp_path).incidents
    events = [event for file in tmp_path.rglob("events.out.*") for event in LegacyEventFileLoader(str(file)).Load()]
    values = [(event.step, value) for event in events for value in event.summary.value]
    ((step, value),) = [(step, value) for step, value in values if value.tag.startswith("incidents/")]
    assert step == incident.step
    assert incident.detail in value.tensor.string_val[0].decode()


def test_a_tracker_that_fails_costs_neither_the_run_nor_the_others(tmp_path, caplog):
    class Notebook(GeneralTracker):
        name, requires_logging_directory, tracker, lines = "notebook", False, None, ()

        def log(self, values, step):
            self.lines += ((step, values),)

    class Offline(Notebook):
        def log(self, values, step):
            raise ConnectionError

        def finish(self):
            raise ConnectionError

    fit = trainer(tmp_path, [Offline(), notebook := Notebook()])
    assert fit.step == FAULT.steps
    assert caplog.text.count("The tracker Offline did not") == 3  # Lines, the incident, and the end.
    assert [step for step, _ in notebook.lines] == sorted([*range(FAULT.steps), FAULT.at])
    assert (FAULT.at, {f"incidents/step-{FAULT.at}-bad_input": str(fit.incidents[0])}) in notebook.lines


@pytest.mark.parametrize("kind", ["WandBTracker", "WandbCallback", "WandbLogger"])
def test_wandb_gets_a_table_and_keeps_its_step(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock(Table=dict))
    send = IncidentTrackers(lambda: [type(kind, (), {"tracker": wandb.run, "experiment": wandb.run})()])
    send(safetrain.Incident(kind="bad_input", step=3))
    send(safetrain.Incident(kind="divergence", step=9))
    (logged,), options = wandb.run.log.call_args
    assert [row[-1] for row in logged["incidents"]["data"]] == ["step 3: bad input", "step 9: divergence"]
    assert options == {"commit": False}


@pytest.mark.parametrize("kind", ["MLflowTracker", "MLflowCallback", "MLFlowLogger"])
def test_mlflow_gets_a_file_for_each(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := mock.Mock())
    send = IncidentTrackers(lambda: [type(kind, (), {"experiment": mlflow, "run_id": "run"})()])
    for module in "ab":
        send(safetrain.Incident(kind="bad_input", step=3, module=module))
    files = [call.args[-1] for call in mlflow.log_text.call_args_list]
    assert files == ["incidents/step-3-bad_input.txt", "incidents/step-3-bad_input-2.txt"]
