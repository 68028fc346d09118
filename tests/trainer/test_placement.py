import dataclasses
import json

import pytest
import torch
from torch import nn, optim
from torch.nn.utils.rnn import pack_sequence

import safetrain
from safetrain.trainer.distributed.placement import to_device
from tests.helpers import read_lines


class Squares(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return model(batch).square().mean()


def sgd(model):
    return optim.SGD(model.parameters(), 0.1)


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


@dataclasses.dataclass(frozen=True)
class Sample:
    parts: dict


@pytest.mark.gpu
def test_what_has_a_to_method_moves_itself():
    ids, packed = list(range(9)), pack_sequence([torch.ones(3, 2), torch.ones(2, 2)])
    batch = Sample({"graph": Graph(torch.ones(2)), "pair": (packed, torch.ones(1)), "ids": ids})
    moved = to_device(batch, torch.device("cuda")).parts
    assert moved["graph"].nodes.is_cuda and moved["pair"][1].is_cuda and moved["ids"] is ids
    assert moved["pair"][0].data.is_cuda and moved["pair"][0].batch_sizes.is_cpu
    assert batch.parts["graph"].nodes.is_cpu


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4).to("cuda:1"), nn.Linear(4, 4).to("cuda:0")

    def forward(self, x):
        return self.second(self.first(x).to("cuda:0"))


def test_a_split_model_stays_and_gets_its_batches_at_its_first_weight(simulator):
    model, teacher = Split(), nn.Linear(4, 4)
    trainer = Squares(model, sgd(model), precision="fp32", progress=False, guard_options={"also_restore": [teacher]})
    assert trainer.fit([torch.ones(3, 4)] * 2)["skipped"] == 0
    assert [layer.weight.device.index for layer in (model.first, model.second, teacher)] == [1, 0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "options"), [(optim.AdamW, {"fused": True}), (optim.Adam, {}), (optim.Adafactor, {}), (optim.NAdam, {})]
)
def test_optimizer_state_follows_its_weights(kind, options):
    model = nn.Sequential(nn.Linear(2, 2))
    model.register_parameter("gain", nn.Parameter(torch.tensor(1.0)))
    model.register_forward_hook(lambda module, inputs, output: output * module.gain)
    optimizer = kind(model.parameters(), **options)
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    Squares(model, optimizer, device="cuda", precision="fp32", progress=False).fit([torch.ones(3, 2)])
    for state in optimizer.state.values():
        assert state["step"] == 2 and state["step"].is_cuda == bool(options)


@pytest.mark.gpu
def test_one_trainers_device_does_not_decide_the_next_ones():
    models = {device: nn.Linear(2, 2) for device in ("cpu", None)}
    assert [Squares(model, sgd(model), device=device).device.type for device, model in models.items()] == [
        "cpu",
        "cuda",
    ]


def test_each_groups_rate_is_logged_as_it_was_used_even_from_the_device(device, tmp_path):
    model = nn.Linear(2, 2).to(device)
    groups = [{"params": [model.weight], "lr": torch.tensor(0.5, device=device)}, {"params": [model.bias]}]
    optimizer = optim.AdamW(groups, lr=0.25, fused=True)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    Squares(model, optimizer, scheduler=scheduler, device=device, output_dir=tmp_path).fit([torch.ones(3, 2)] * 2)
    rates = [(row["lr"], row["group_0/lr"], row["group_1/lr"]) for row in read_lines(tmp_path / "metrics.jsonl")]
    assert rates == [(0.5, 0.5, 0.25), (0.25, 0.25, 0.125)]


@pytest.mark.parametrize("where", ["training", "validation"])
def test_after_a_device_side_assert_the_first_error_is_kept_and_the_folder_resumes(where, simulator, tmp_path):
    first = torch.AcceleratorError("CUDA error: device-side assert triggered, here")

    class Asserting(Squares):
        def compute_loss(self, model, batch):
            if self.step == 3 and model.training == (where == "training"):
                simulator.asserted = True
                raise first
            return super().compute_loss(model, batch)

    class UsesTheDevice(safetrain.Callback):
        def on_fit_end(self, trainer, summary):
            trainer.model.weight.sum()

    def fit(kind):
        model = nn.Linear(2, 2)
        options = {"checkpoint_every": 2, "validate_every": 3, "ema_decay": 0.9, "callbacks": [UsesTheDevice()]}
        trainer = kind(model, sgd(model), output_dir=tmp_path, progress=False, **options)
        return trainer.fit([torch.ones(3, 2)] * 5, [torch.ones(3, 2)], resume=True)

    with pytest.raises(torch.AcceleratorError) as raised:
        fit(Asserting)
    assert raised.value is first
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["status"] == "failed" and "triggered, here" in summary["reason"]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]
    assert len(read_lines(tmp_path / "metrics.jsonl")) == 3 and (tmp_path / "report.html").is_file()
    simulator.asserted = False
    assert fit(Squares)["steps"] == 5
