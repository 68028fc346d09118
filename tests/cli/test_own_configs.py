"""A project laid out as Hydra's users lay it out, and what the command line does with whole runs."""

import csv
import json
import shlex
import sys

import pytest
import yaml

from safetrain.cli import main
from tests.helpers import read_lines
from tests.recipes.runs import train_quickly
from tests.test_docs import ROOT, blocks

FILES = {
    "project.py": """
import torch
import safetrain

seen = {}


class Regressor(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return (model(batch) - batch.sum(1, keepdim=True)).square().mean()


def build(
    trainer_options, lr: float, model=None, optimizer=torch.optim.SGD, fault: str = "", note: str = "", data=None
):
    if fault == "raise":
        raise RuntimeError("out of memory")
    model = model or torch.nn.Linear(4, 1)
    seen.update(model=model, lr=lr, note=note, data=data)
    batches = list(torch.randn(8, 16, 4) * (torch.nan if fault == "poison" else 1))
    return Regressor(model, optimizer(model.parameters(), lr=lr), **trainer_options), batches, batches
""",
    "conf/recipe/own.yaml": "# @package _global_\nmax_steps: 4\nrecipe: {_target_: project.build, lr: 0.1}",
    "conf/model/small.yaml": "{_target_: torch.nn.Linear, in_features: 4, out_features: 1, bias: false}",
    "conf/model/large.yaml": "{_target_: torch.nn.Linear, in_features: 4, out_features: 3}",
    "conf/optimizer/adam.yaml": "{_target_: torch.optim.Adam, _partial_: true}",
    "conf/rates/low.yaml": "{start: 0.003}",
    "conf/rates/high.yaml": "{start: 0.2}",
    "conf/experiment/quick.yaml": "# @package _global_\ndefaults:\n- override /recipe: own\nrecipe: {lr: 0.02}",
    "conf/experiment/slow.yaml": "# @package _global_\nmax_steps: 7",
    "conf/train.yaml": "defaults: [{recipe: own}, {model: small}, _self_]\nname: a\noutput_dir: out/${name}\nseed: 3",
    "conf/config.yaml": "max_steps: 2\nrecipe: {_target_: project.build, lr: 0.5}",
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    for name, text in FILES.items():
        write(tmp_path / name, text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "project", raising=False)

    def run(arguments, status=0):
        result = main(["--config-dir", "conf", *shlex.split(arguments)])
        run.out, run.err = capsys.readouterr()
        assert result == status, run.err
        return run.out

    return run


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def seen():
    return sys.modules["project"].seen


def settings(run, arguments):
    return yaml.safe_load(run(f"{arguments} --cfg job --resolve"))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_group_reaches_the_argument_of_its_name(run):
    run("+recipe=own +model=small +optimizer=adam model.out_features=2")
    assert (seen()["model"].out_features, seen()["model"].bias) == (2, None)
    assert "not used" not in run.err
    assert "model=NAME            large, small" in run("--help")


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        ("+recipe=own +rates=low 'recipe.lr=${rates.start}'", "recipe", {"_target_": "project.build", "lr": 0.003}),
        ("+experiment=quick", "recipe", {"_target_": "project.build", "lr": 0.02}),
        ("+recipe=own +experiment=slow", "max_steps", 7),
        ("+recipe=own +rates@model=low", "model", {"start": 0.003}),
        ("+recipe=own", "max_steps", 4),
        ("+recipe=wgan_gp", "max_steps", 2400),
        ("-cn config", "max_steps", 2),
        ("--config-name train.yaml name=b", "output_dir", "out/b"),
        ("-cn train '~model'", "model", None),
        ("-cn train model=large", "model", yaml.safe_load(FILES["conf/model/large.yaml"])),
        ("-cn train recipe=yolo '~model'", "seed", 3),
        ("-cn train", "keep_checkpoints", 3),
    ],
)
def test_composition_follows_hydra(run, arguments, key, value):
    assert settings(run, arguments).get(key) == value


@pytest.mark.parametrize(
    "defaults",
    [
        "[{data: folder}, {recipe: wgan_gp}]",
        "[{recipe: wgan_gp}, {data: folder}]",
        "[config_of_data, {recipe: wgan_gp}, {override data: folder}]",
    ],
)
def test_a_primary_configs_data_wins_over_the_recipes(run, tmp_path, defaults):
    write(tmp_path / "conf/config_of_data.yaml", "defaults: [{data: voc}]")
    write(tmp_path / "conf/faces.yaml", f"defaults: {defaults}\ndata: {{root: faces}}")
    data = settings(run, "-cn faces")["data"]
    assert (data["_target_"], data["root"]) == ("safetrain_recipes.data.ImageFolder", "faces")
    assert settings(run, "-cn faces data=yolo")["data"]["_target_"].endswith("Yolo")


def test_a_data_group_may_hold_plain_settings(run, tmp_path):
    write(tmp_path / "conf/data/table.yaml", "{file: a.csv, batch_size: 8}")
    run("+recipe=own data=table data.batch_size=4")
    assert seen()["data"] == {"file": "a.csv", "batch_size": 4}


def test_a_primary_config_can_be_named_by_its_path(run, tmp_path):
    assert main(["--config-name", "conf/train.yaml"]) == 0
    assert summary(tmp_path / "out/a")["steps"] == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("+recipe=own +model=smal", "Did you mean 'small'"),
        ("+recipe=own model=small", "+model=small"),
        ("+recipe=own +modle=small", "Unknown key 'modle'"),
        ("+recipe=own +model=small model.bais=true", "Did you mean 'model.bias'"),
        ("+recipe=own +lr=0.5", "Did you mean 'recipe.lr'"),
        ("+recipe=own +note=3", "note is 3. Set it to text"),
        ("+recipe=own =3", "is no setting"),
        ("train.py --lr 3", "safetrain run SCRIPT"),
        ("+recipe=own max_epochs=0", "above 0"),
        ("+recipe=own accumulate=1.5", "a whole number"),
        ("+recipe=own best=loss", "'min:loss'"),
        ("+recipe=own resume=cnof", "Did you mean conf"),
        ("+recipe=own hydra/launcher=joblib", "has no effect"),
        ("-cn trian", "Did you mean 'train'"),
        ("-cn typo", "Did you mean 'max_steps'"),
        ("-cn list", "is no config"),
        ("-cn broken", "do not compose"),
    ],
)
def test_mistakes_are_named(run, tmp_path, arguments, words):
    write(tmp_path / "conf/typo.yaml", FILES["conf/config.yaml"] + "\nmax_step: 9")
    write(tmp_path / "conf/list.yaml", "[1, 2]")
    write(tmp_path / "conf/broken.yaml", "a: [1")
    run(arguments, status=2)
    assert words in run.err and not (tmp_path / "runs").exists()


def test_a_group_that_nothing_reads_is_told(run):
    run("+recipe=own +rates=low --cfg job")
    assert "'rates' is not used" in run.err


def test_a_resume_keeps_its_groups_until_one_is_chosen_anew(run, tmp_path):
    run("+recipe=own +rates=low 'recipe.lr=${rates.start}' +model=small output_dir=run")
    resumed = "resume=true output_dir=run"
    assert settings(run, resumed)["recipe"]["lr"] == 0.003
    assert settings(run, f"{resumed} +rates=high")["recipe"]["lr"] == 0.2
    assert "bias" not in settings(run, f"{resumed} +model=large")["model"]
    slow = settings(run, f"{resumed} +experiment=slow")
    assert (slow["max_steps"], slow["precision"], slow["recipe"]["lr"]) == (7, "fp16", 0.003)
    run(f"{resumed} max_steps=6")
    assert (summary(tmp_path / "run")["steps"], seen()["model"].bias) == (6, None)


def test_a_run_is_found_through_an_output_dir_that_refers_to_other_keys(run, tmp_path):
    run("-cn train recipe.lr=0.01")
    run("-cn train name=b recipe.lr=0.02")
    run("-cn train name=b resume=true max_steps=5")
    assert [row["lr"] for row in read_lines(tmp_path / "out/b/metrics.jsonl")] == [0.02] * 5


def test_epochs_accumulation_and_best_are_keys(run, tmp_path):
    run("+recipe=own max_steps=null max_epochs=3 accumulate=4 best=min:loss output_dir=run")
    assert (summary(tmp_path / "run")["steps"], summary(tmp_path / "run")["best_step"]) == (6, 6)
    run("+recipe=own max_epochs=3")
    assert "max_steps=4 or max_epochs=3, whichever comes first" in run.err


@pytest.mark.parametrize(
    ("recipe", "best"),
    [
        ("wgan_gp", "max:frechet_distance"),
        ("resnet_block", "min:accuracy"),
        pytest.param("yolo", "min:map50", marks=pytest.mark.long),
        pytest.param("diffusion_unet", "max:label_agreement", marks=pytest.mark.long),
    ],
)
def test_the_recipes_take_those_keys(tmp_path, recipe, best):
    result = train_quickly(recipe, tmp_path, "max_steps=2", "max_epochs=1", "accumulate=3", f"best={best}")
    assert (result["steps"], result["skipped"], result["best_step"]) == (2, 0, 2)


def test_a_multirun_ends_with_a_table_and_outlasts_a_failed_job(run, tmp_path):
    out = run("-m +recipe=own +recipe.fault=raise,poison,no seed=1 policy=raise output_dir=sweep", status=1)
    rows = table(tmp_path / "sweep/multirun.csv")
    assert list(rows[0])[:3] == ["job", "recipe.fault", "status"] and "out of memory" in run.err
    assert [(row["recipe.fault"], row["status"], row["incidents"]) for row in rows] == [
        ("raise", "failed", ""),
        ("poison", "halted", "1"),
        ("no", "finished", "0"),
    ]
    loss = summary(tmp_path / "sweep/2")["metrics"]["loss"]
    assert float(rows[2]["val/loss"]) == loss
    assert out.splitlines()[-1].split() == ["2", "no", "finished", "4", "0", "0", f"{loss:.4g}", "sweep/2"]


def test_a_multirun_over_groups_keeps_earlier_tables_and_shows_text_as_text(run, tmp_path):
    run("-m +recipe=own +model=small,large output_dir=sweep")
    assert [row["model"] for row in table(tmp_path / "sweep/multirun.csv")] == ["small", "large"]
    run("-m resume=true output_dir=sweep/0,sweep/1 max_steps=5")
    assert [row["steps"] for row in table(tmp_path / "sweep/multirun-2.csv")] == ["5", "5"]
    out = run("""-m +recipe=own "+note=@x,'[red]\x1b'" output_dir=text""")
    assert "[red]\\x1b" in out and table(tmp_path / "text/multirun.csv")[0]["note"] == "'@x"


def test_a_benchmark_of_a_run_uses_its_settings(run, tmp_path):
    run("+recipe=own +model=large recipe.lr=0.03 output_dir=run")
    seen().clear()
    before = (tmp_path / "run/config.yaml").read_text()
    assert "samples/s" in run("mode=benchmark output_dir=run")
    assert (seen()["lr"], seen()["model"].out_features) == (0.03, 3)
    assert (tmp_path / "run/benchmark.json").exists() and (tmp_path / "run/config.yaml").read_text() == before
    run("mode=benchmark output_dir=run", status=2)
    assert "earlier benchmark.json" in run.err


def test_the_primary_config_of_the_docs_runs(run, tmp_path):
    page = ROOT / "docs/command-line.md"
    write(tmp_path / "my_project.py", blocks(page, "python")[0])
    for name, text in zip(("recipe/regressor", "train"), blocks(page, "yaml"), strict=True):
        write(tmp_path / f"conf/{name}.yaml", text)
    run(blocks(page, "sh")[2].removeprefix("safetrain") + " output_dir=run")
    assert summary(tmp_path / "run")["best_step"] == 20


def test_a_checkpoint_is_resumed_into_another_folder_with_its_runs_settings(run, tmp_path):
    run("+recipe=own recipe.lr=0.05 checkpoint_every=2 output_dir=a")
    run("resume=a/checkpoints/step-00000002 output_dir=b")
    assert "Resumed at step 2 from a/checkpoints/step-00000002" in run.err
    assert (tmp_path / "b/model.safetensors").read_bytes() == (tmp_path / "a/model.safetensors").read_bytes()
    run("resume=a/checkpoints/step-00000002 recipe.lr=0.01 output_dir=c")
    assert [row["lr"] for row in read_lines(tmp_path / "c/metrics.jsonl")] == [0.05, 0.05, 0.01, 0.01]
    assert yaml.safe_load((tmp_path / "c/config.yaml").read_text())["recipe"]["lr"] == 0.01
    (tmp_path / "a/checkpoints/step-00000002").rename(tmp_path / "alone")
    run("resume=alone", status=2)
    assert "no config.yaml goes with alone" in run.err
    write(tmp_path / "c/config.yaml", "recipe:\n\tlr: 1")
    run("resume=true output_dir=c", status=2)
    assert "c/config.yaml cannot be read" in run.err and "line 2" in run.err


def test_init_from_starts_a_new_run_from_anothers_weights(run, tmp_path):
    run("+recipe=own output_dir=a")
    run("+recipe=own init_from=a recipe.lr=0 output_dir=b")
    assert "starts at step 0 from the weights of a/model.safetensors" in run.err
    assert (tmp_path / "b/model.safetensors").read_bytes() == (tmp_path / "a/model.safetensors").read_bytes()
    assert yaml.safe_load((tmp_path / "b/config.yaml").read_text())["init_from"] == str(tmp_path / "a")
    run("+recipe=own +model=small init_from=a output_dir=c")
    assert "Not in this model: 'bias'" in run.err
    run("+recipe=own +model=large init_from=a output_dir=d", status=2)
    assert "there and (3" in run.err
    run("+recipe=own init_from=nowhere output_dir=e", status=2)
    assert "nowhere does not exist" in run.err and not (tmp_path / "e").exists()


def test_a_run_with_an_export_of_its_own_can_predict(run, tmp_path):
    write(tmp_path / "project.py", FILES["project.py"] + "Regressor.export_model = lambda self, folder: None")
    write(tmp_path / "predicting.py", "def predict(run_dir): print('from', run_dir)")
    run("+recipe=own ++predict={_target_:predicting.predict} output_dir=a")
    assert run("mode=predict output_dir=a") == "from a\n"
