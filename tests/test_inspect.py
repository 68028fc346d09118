"""`safetrain inspect`, on checkpoints as other programs write them."""

import argparse
import collections
import json
import math
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn

import safetrain
from safetrain.__main__ import main
from safetrain.inspection import layouts, torch_files
from tests.helpers import classifier, cross_entropy, is_finite, labelled_batches, plain_step

TESTS = Path(__file__).parent


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*paths):
        capsys.readouterr()
        status = main(["inspect", *map(str, paths)])
        return status, "".join(capsys.readouterr())

    return run


def trained(dtype=torch.float32, kind=torch.optim.AdamW, lr=1e-3):
    model = classifier().to(dtype)
    optimizer = kind(model.parameters(), lr)
    for x, labels in labelled_batches(3):
        plain_step(model, optimizer, cross_entropy, (x.to(dtype), labels))
    return model, optimizer


def saved(model, optimizer, **more):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}


def scaler(scale, calm=0):
    return torch.amp.GradScaler("cpu").state_dict() | {"scale": scale, "_growth_tracker": calm}


@pytest.mark.parametrize("folder", ["format_1", "format_2", "format_hosts", "sharded"])
def test_every_stored_format_is_sound(folder, inspect):
    status, text = inspect(TESTS / folder / "stored")
    assert status == 0, text
    assert "optimizer states" in text


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_are_read_as_torch_reads_them(is_zip, tmp_path):
    whole = torch.randn(4, 6)
    tensors = {
        "odd": torch.ones(3, dtype=torch.int8),
        "view": whole[1:, 2::2].t(),
        "scalar": torch.tensor(2.0).double(),
    }
    tensors |= {"bf16": nn.Parameter(whole.bfloat16()), "expanded": whole[0].expand(2, 6), "complex": whole * 1j}
    torch.save(tensors, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    for name, stored in torch_files.load(tmp_path / "a.pt").items():
        assert torch.equal(stored.read(), tensors[name])


@pytest.mark.parametrize("is_zip", [True, False])
def test_nothing_in_a_pickle_is_run_or_imported(is_zip, inspect, tmp_path, monkeypatch):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (tmp_path / "users_module.py").write_text("class Config(list):\n    pass")
    monkeypatch.syspath_prepend(tmp_path)
    config = __import__("users_module").Config([1, 2])
    config.itself = config
    ordinary = [argparse.Namespace(lr=0.1), np.arange(3), Path("a"), collections.defaultdict(list), {1}, b"\xff"]
    contents = saved(*trained(), step=np.int64(7), config=config, rest=ordinary, payload=Payload())
    torch.save(contents, "a.pt", _use_new_zipfile_serialization=is_zip)
    del sys.modules["users_module"]
    status, text = inspect("a.pt")
    assert (status, "a.pt (step 7): sound" in text) == (0, True), text
    assert not Path("ran").exists() and "users_module" not in sys.modules
    torch.load("a.pt", weights_only=False)
    assert Path("ran").exists() and sys.modules.pop("users_module")


def test_what_only_looks_wrong_is_sound(inspect):
    model, optimizer = trained()
    mask = torch.ones(4, 4).triu(1).bool()
    weights = model.state_dict() | {
        "attention.bias": torch.zeros(4, 4).masked_fill(mask, -math.inf),
        "attention.causal": torch.zeros(4, 4).masked_fill(mask, torch.finfo().min),
        "attention.masked_bias": torch.tensor(-1e9),
        "observer.min_val": torch.tensor(math.inf),
        "observer.max_val": torch.tensor(-math.inf),
        "normaliser.count": torch.tensor(3e10),
        "raw.running_var": torch.full((3,), 1e6),
        "ids": torch.tensor([2**60]),
        "flags": mask,
        "empty": torch.empty(0, 3),
        "float8.weight": torch.randn(4, 4).to(torch.float8_e4m3fn),
        "sparse.weight": torch.eye(3).to_sparse(),
        "packed.weight": torch.full((8, 1), -1, dtype=torch.int16).view(torch.bfloat16),
        "packed.weight.absmax": torch.ones(1),
        "tied.weight": model[0].weight,
    }
    beside = {"best_loss": torch.tensor(math.inf), "losses": [torch.tensor(math.nan)], "scaler": scaler(0.5, calm=900)}
    torch.save(saved(model, optimizer, **beside) | {"model": weights}, "a.pt")
    torch.save(trained(torch.bfloat16)[0], "whole_module.pt")
    status, text = inspect("a.pt", "whole_module.pt")
    assert status == 0, text
    assert "'raw.running_var' reaches 1e+06" in text


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("0.weight", math.nan, "Not finite:\n    '0.weight' has 1 NaN in 128 values"),
        ("0.weight", -math.inf, "'0.weight' has 1 Inf"),
        ("1.running_var", math.inf, "'1.running_var' has 1 Inf"),
        ("4.bias", -3.3e20, "Huge:\n    '4.bias' reaches 3.3e+20"),
        ("4.weight", 7e4, "Beyond fp16's range:\n    '4.weight'"),
    ],
)
def test_a_bad_weight_is_named(name, value, said, inspect):
    weights = classifier().state_dict()
    weights[name].view(-1)[1] = value
    torch.save(weights, "bare.pt")
    torch.save({"run": {"model_state_dict": weights}}, "nested.pt")
    save_file(weights, "a.safetensors")
    for path in ("bare.pt", "a.safetensors"):
        status, text = inspect(path)
        assert (status, said in text, "Next:" in text) == (1, True, True), text
    assert f"'run.model_state_dict.{name}'" in inspect("nested.pt")[1]


@pytest.mark.parametrize(("value", "said"), [(-1.0, "negative"), (math.nan, "non-finite"), (0.0, "impossibly small")])
def test_damaged_moments_are_named_and_the_advice_works(value, said, inspect):
    model, optimizer = trained()
    optimizer.state[model[1].bias]["exp_avg_sq"][0] = value
    torch.save(saved(model, optimizer), "a.pt")
    status, text = inspect("a.pt")
    assert (status, f"'1.bias' has 1 {said} second moments" in text) == (1, True), text
    assert "safetrain.optim.repair_moments(optimizer)" in text
    safetrain.optim.repair_moments(optimizer)
    plain_step(model, optimizer, cross_entropy, labelled_batches(1)[0])
    torch.save(saved(model, optimizer), "a.pt")
    assert inspect("a.pt")[0] == 0


def test_moments_are_named_across_the_groups_and_shards_of_transformers(inspect):
    def block():
        return nn.ModuleDict({"v": nn.Linear(4, 4), "k": nn.Linear(4, 4), "up": nn.Linear(4, 6)})

    model = nn.ModuleDict({"layers": nn.ModuleList(block() for _ in range(12))})
    groups = [{"params": [each for each in model.parameters() if each.dim() == dim]} for dim in (2, 1)]
    optimizer = torch.optim.AdamW(groups)
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    for weight in (model.layers[10].up.bias, model.layers[2].v.weight):
        optimizer.state[weight]["exp_avg"].view(-1)[0] = math.inf
    (folder := Path("checkpoint-5")).mkdir()
    files = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(model.state_dict())}
    for file in set(files.values()):
        save_file({name: each for name, each in model.state_dict().items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    text = inspect(folder)[1]
    assert "'layers.10.up.bias' has 1 non-finite first moments" in text
    assert "parameter 6 (one of 'layers.2.k.weight' and 'layers.2.v.weight')" in text
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors cannot be opened" in inspect(folder)[1]


@pytest.mark.parametrize(("scale", "status"), [(0.0, 1), (2**-20, 1), (0.25, 1), (1.0, 0), (2**30, 0)])
def test_a_collapsed_loss_scale(scale, status, inspect):
    torch.save(saved(*trained(), amp_scaler=scaler(scale)), "a.pt")
    found, text = inspect("a.pt")
    assert (found, "Collapsed loss scale" in text) == (status, bool(status))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9)])
def test_weights_too_coarse_for_the_rate(kind, inspect):
    model, optimizer = trained(torch.bfloat16, kind, lr=1e-5)
    assert (model[0].weight == classifier()[0].weight.bfloat16()).float().mean() > 0.9, "The updates are lost."
    torch.save(saved(model, optimizer), "a.pt")
    status, text = inspect("a.pt")
    assert (status, "Too coarse for the learning rate:\n    '0.weight'" in text) == (1, True), text
    guard = safetrain.Guard(model, optimizer, precision="bf16")
    guard.step(cross_entropy, labelled_batches(1)[0])
    torch.save(saved(model, optimizer, guard=guard.state_dict()), "masters.pt")
    assert "'0.weight'" not in inspect("masters.pt")[1]


@pytest.mark.parametrize("group", [{"lr": 0.0}, {"lr": 1e-7, "initial_lr": 0.05}])
def test_the_ends_of_a_schedule_are_sound(group, inspect):
    model, optimizer = trained(torch.bfloat16)
    optimizer.param_groups[0].update(group)
    torch.save(saved(model, optimizer), "a.pt")
    assert inspect("a.pt")[0] == 0


def test_a_run_is_put_in_order_and_its_first_growth_is_named(inspect):
    model, optimizer = trained()
    for step, factor in [(8, 1), (9, 1.1), (10, 30), (11, math.nan), (12, 1)]:
        model[4].weight.data *= factor
        if step == 11:
            model[0].weight.data *= math.nan
        torch.save(saved(model, optimizer, iter_num=step), f"ckpt_{step}.pt")
    Path("ckpt_12.pt").write_bytes(Path("ckpt_12.pt").read_bytes()[:-300])
    Path("train.bin").write_bytes(bytes(range(256)))
    status, text = inspect(".")
    assert status == 1
    assert text.index("ckpt_9.pt") < text.index("ckpt_10.pt") < text.index("ckpt_11.pt (step 11): DAMAGED")
    assert "ckpt_12.pt is cut short" in text and "train.bin" not in text
    assert "The last sound checkpoint is ckpt_10.pt" in text
    assert "between ckpt_9.pt (step 9) and ckpt_10.pt (step 10):\n  '4.weight': from" in text
    assert "Next: load ckpt_9.pt" in text


def test_a_trainer_resumes_from_the_checkpoint_that_is_named(inspect):
    class Fit(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return cross_entropy(model, batch)

    def fit(**options):
        trainer = Fit(*trained(), output_dir="run", max_steps=4, checkpoint_every=2, progress=False, device="cpu")
        trainer.fit(labelled_batches(4), **options)
        return trainer

    fit()
    Path("run/checkpoints/step-00000004/state.safetensors").write_bytes(b"cut")
    status, text = inspect("run")
    assert (status, "state.safetensors has 3 bytes" in text) == (1, True), text
    assert "resume='run/checkpoints/step-00000002'" in text
    assert is_finite(fit(resume="run/checkpoints/step-00000002").model)
    assert inspect("run")[0] == 0
    (checkpoint,) = layouts.find(Path("run/checkpoints/step-00000002"))
    assert [slot.name for slot in checkpoint.slots] == [name for name, _ in classifier().named_parameters()]


def regression(burst):
    """The rate is `burst` times higher from step 70. At 100 the loss diverges, and the weights stay within range."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 70 else burst)
    return model, optimizer, {"scheduler": scheduler, "max_grad_norm": 10.0}, list(torch.randn(90, 8, 8))


def sum_loss(model, batch):
    return (model(batch) - batch.sum(1, keepdim=True)).square().mean()


def test_a_trainer_that_diverged_is_sent_back_to_before_it(inspect):
    class Fit(safetrain.Trainer):
        def compute_loss(self, model, batch):
            return sum_loss(model, batch)

    def fit(burst, **start):
        model, optimizer, options, batches = regression(burst)
        options |= {"checkpoint_every": 18, "keep_checkpoints": 9, "progress": False, "device": "cpu"}
        return Fit(model, optimizer, output_dir="run", max_steps=90, **options).fit(batches, **start)["status"]

    assert fit(100) == "diverged"
    status, text = inspect("run")
    assert (status, "(step 72): DAMAGED" in text, "From after the loss diverged" in text) == (1, True, True), text
    assert "resume='run/checkpoints/step-00000054'" in text and "Lower the learning rate" in text
    assert "`safetrain report run`" in text
    assert fit(1, resume="run/checkpoints/step-00000054") == "finished"
    assert inspect("run")[0] == 0


@pytest.mark.parametrize("burst", [1, 100])
def test_a_guards_own_verdict_counts(burst, inspect):
    model, optimizer, options, batches = regression(burst)
    guard = safetrain.Guard(model, optimizer, precision="fp32", **options)
    for step, batch in enumerate(batches, start=1001):
        guard.step(sum_loss, batch)
        if step in (1060, 1090):
            torch.save(saved(model, optimizer, guard=guard.state_dict(), step=step), f"{step}.pt")
    status, text = inspect(".")
    assert (status, "load 1060.pt" in text) == (int(burst > 1), burst > 1), text
    assert "safetrain run" not in text, "It leaves a script that has a Guard alone."


def test_a_host_is_not_told_to_resume_with_the_rate_that_was_too_high(inspect):
    model, optimizer = trained()
    for step, factor in [(1, 1), (2, 1e6)]:
        model[4].weight.data *= factor
        contents = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}
        torch.save(contents | {"global_step": step, "pytorch-lightning_version": "2.6"}, f"{step}.ckpt")
    text = inspect(".")[1]
    assert "Next: load 1.ckpt" in text and "load only the weights" in text and "ckpt_path" not in text


def test_the_hosts_are_told_how_to_resume(inspect):
    for step in (6, 10):
        shutil.copytree(TESTS / "format_hosts/stored/checkpoint-6", f"out/checkpoint-{step}")
    Path("out/checkpoint-10/trainer_state.json").write_text('{"global_step": 10}')
    weights = load_file("out/checkpoint-6/model.safetensors")
    save_file({name: each * math.nan for name, each in weights.items()}, "out/checkpoint-10/model.safetensors")
    shutil.copytree("out/checkpoint-10", "out/checkpoint-12")
    Path("out/checkpoint-12/trainer_state.json").write_text('{"global_step": 12}')
    text = inspect("out")[1]
    assert "trainer.train(resume_from_checkpoint='out/checkpoint-6')" in text
    assert "Move the later checkpoints away" in text
    assert (text.count("DAMAGED"), text.count("Not finite:"), text.count("The same as in the one before")) == (2, 1, 1)
    assert "ckpt_path=" in inspect(TESTS / "format_hosts/stored/lightning.ckpt")[1]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_transformers_is_read_with_its_optimizer(inspect):
    model, optimizer = trained()
    name, weight = next(model.named_parameters())
    optimizer.state[weight]["exp_avg_sq"][0, 0] = -1.0
    dcp.save({"model": model.state_dict()}, checkpoint_id="checkpoint-3/pytorch_model_fsdp_0")
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id="checkpoint-3/optimizer_0")
    Path("checkpoint-3/trainer_state.json").write_text('{"global_step": 3}')
    status, text = inspect(".")
    assert status == 1 and "checkpoint-3 (step 3): DAMAGED" in text, text
    assert f"{name!r} has 1 negative second moments" in text


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_that_is_not_whole_gets_a_clear_error(inspect):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    dcp.save(saved(*trained(), step=7, payload=Payload()), checkpoint_id="a")
    (shard,) = Path("a").glob("*.distcp")
    assert "a (step 7): sound" in inspect(shard)[1]
    damages = [
        ("cut short", lambda: shard.write_bytes(shard.read_bytes()[:-9])),
        ("damaged", lambda: Path("a/.metadata").write_bytes(pickle.dumps(Payload()))),
        ("no .metadata", Path("a/.metadata").unlink),
    ]
    for words, damage in damages:
        damage()
        status, text = inspect("a")
        assert (status, words in text) == (2, True), text
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_may_be_named_like_its_files(inspect):
    dcp.save(saved(*trained(), step=7), checkpoint_id="run/a.distcp")
    for path in ("run", "run/a.distcp"):
        assert "a.distcp (step 7): sound" in inspect(path)[1]


def test_what_is_no_checkpoint_gets_a_clear_error(inspect):
    weights = classifier().state_dict()
    torch.save(weights, "zip.pt")
    torch.save(weights, "legacy.pt", _use_new_zipfile_serialization=False)
    save_file(weights, "a.safetensors")
    said = dict.fromkeys(["zip.pt", "legacy.pt", "a.safetensors"], "cut short")
    for name in said:
        Path(name).write_bytes(Path(name).read_bytes()[:-9])
    Path("notes.txt").write_text("last night's run")
    Path("empty.pt").touch()
    Path("folder").mkdir()
    torch.save({"lr": 0.1}, "config.pt")
    said |= {"notes.txt": "no checkpoint", "empty.pt": "is empty", "gone": "no such file"}
    for name, words in (said | dict.fromkeys(["folder", "config.pt"], "holds no weights")).items():
        status, text = inspect(name)
        assert (status, words in text) == (2, True), text


def test_names_stay_text(inspect):
    torch.save({"[red]\x1b[2J\n{0}.weight": torch.tensor([math.nan])}, "\x1b[1m{}.pt")
    text = inspect(".")[1]
    assert "\x1b" not in text and "[red]\\x1b[2J\\n{0}.weight" in text
