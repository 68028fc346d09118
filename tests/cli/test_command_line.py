import json
import textwrap

import pytest
import yaml

from safetrain.cli import main
from tests.helpers import read_lines
from tests.launching import launch

RECIPE = """
import torch
import safetrain


class Regressor(safetrain.Trainer):
    def compute_loss(self, model, batch):
        return (model(batch) - batch.sum(1, keepdim=True)).square().mean()


def build(trainer_options, lr: float, width: int = 4, poison: bool = False):
    model = torch.nn.Linear(width, 1)
    batches = list(torch.randn(8, 16, width) * (torch.nan if poison else 1))
    return Regressor(model, torch.optim.SGD(model.parameters(), lr), **trainer_options), batches, batches
"""
CONFIG = """
    # @package _global_
    # A linear model.
    max_steps: 6
    recipe:
      _target_: own_project.build
      lr: 0.1
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "own_project.py").write_text(RECIPE)
    (tmp_path / "conf/recipe").mkdir(parents=True)
    (tmp_path / "conf/recipe/own.yaml").write_text(textwrap.dedent(CONFIG).lstrip())
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*arguments):
        status = main(["--config-dir", "conf", *arguments])
        return status, "".join(capsys.readouterr())

    return run


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_help_lists_the_recipes_and_main_options(run):
    status, text = run("--help")
    assert status == 0
    for word in [
        "wgan_gp",
        "yolo",
        "resnet_block",
        "diffusion_unet",
        "own",
        "precision",
        "output_dir",
        "resume",
        "hazard",
        "data.root",
    ]:
        assert word in text


def test_a_users_own_trainer_runs_into_a_new_folder_each_time(run, tmp_path):
    assert run("+recipe=own")[0] == run("recipe=own", "precision=bf16", "recipe.lr=1e-2")[0] == 0
    folders = list((tmp_path / "runs/own_project").iterdir())
    assert sorted(summary(folder)["precision"] for folder in folders) == ["bf16", "fp16"]
    files = "config.yaml metrics.jsonl incidents.jsonl checkpoints model.safetensors report.html summary.json"
    assert set(files.split()) <= {path.name for path in folders[0].iterdir()}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "No recipe"),
        ("wgan_gp", "+recipe=wgan_gp"),
        ("+recipe=wgan", "Did you mean 'wgan_gp'"),
        ("+recipe=own +lrr=1", "Did you mean 'recipe.lr'"),
        ("+recipe=own max_step=1", "Did you mean 'max_steps'"),
        ("+recipe=own recipe.lrr=1", "Did you mean 'recipe.lr'"),
        ("+recipe=own +recipe.widht=1", "Did you mean 'recipe.width'"),
        ("+recipe=own ~recipe.lr", "needs 'lr'"),
        ("+recipe=own recipe.lr=fast", "a number"),
        ("+recipe=own recipe._target_=own_project.biuld", "Cannot load"),
        ("+recipe=own precision=fp61", "Did you mean 'fp16'"),
        ("+recipe=own mode=predikt", "Did you mean 'predict'"),
        ("+recipe=own max_steps=ten", "a whole number"),
        ("+recipe=own max_steps=-1", "above 0"),
        ("+recipe=own seed=${nothing}", "nothing"),
        ("+recipe=own seed=0,1", "--multirun"),
        ("+recipe=own seed=[", "Cannot read"),
        ("+recipe=own device=gpu", "not available"),
        ("+recipe=own --multi", "Did you mean '--multirun'"),
        ("+recipe=own resume=true", "output_dir"),
        ("+recipe=own mode=predict output_dir=cnof", "Did you mean conf"),
        ("+recipe=own output_dir=own_project.py", "Choose another output_dir"),
        ("+recipe=wgan_gp data=digit", "Did you mean 'digits'"),
        ("+recipe=wgan_gp data=folder data.root=cnof", "conf"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing_behind(arguments, words, run, tmp_path):
    status, text = run(*arguments.split())
    assert status == 2
    assert words in text and len(text.splitlines()) == 1
    assert not (tmp_path / "runs").exists()


def test_an_earlier_run_is_never_overwritten_and_resumes_with_its_own_settings(run, tmp_path):
    name = "données [1], (a)"
    assert run("+recipe=own", f"output_dir={name}", "recipe.lr=0.03", "precision=bf16")[0] == 0
    before = {path: path.read_bytes() for path in (tmp_path / name).rglob("*") if path.is_file()}
    for refused in (["+recipe=own"], ["+recipe=yolo", "resume=true"]):
        assert run(*refused, f"output_dir={name}")[0] == 2
    assert {path: path.read_bytes() for path in before} == before
    assert run("resume=true", f"output_dir={name}", "max_steps=9")[0] == 0
    assert [row["lr"] for row in read_lines(tmp_path / name / "metrics.jsonl")] == [0.03] * 9
    assert summary(tmp_path / name)["precision"] == "bf16"


def test_a_resume_that_changes_settings_keeps_the_earlier_ones(run, tmp_path):
    assert run("+recipe=own", "output_dir=run", "max_steps=3")[0] == 0
    config = tmp_path / "run/config.yaml"  # As a user may leave it, in an editor that writes a byte order mark.
    config.write_text(config.read_text().replace("lr: 0.1", "lr: 1e-1"), encoding="utf-8-sig")
    assert run("resume=true", "output_dir=run")[0] == 0
    assert [path.name for path in (tmp_path / "run").glob("config*")] == ["config.yaml"]
    assert run("resume=true", "output_dir=run", "max_steps=5")[0] == 0
    configs = {path.name: yaml.safe_load(path.read_text())["max_steps"] for path in (tmp_path / "run").glob("config*")}
    assert configs == {"config-until-step-3.yaml": 3, "config.yaml": 5}


def test_multirun_runs_every_combination_in_its_own_folder(run, tmp_path):
    assert run("-m", "+recipe=own", "seed=range(2)", "precision=fp16,fp32", "output_dir=sweep")[0] == 0
    configs = [yaml.safe_load((tmp_path / f"sweep/{number}/config.yaml").read_text()) for number in range(4)]
    assert [(c["seed"], c["precision"]) for c in configs] == [(0, "fp16"), (0, "fp32"), (1, "fp16"), (1, "fp32")]
    assert [summary(tmp_path / f"sweep/{number}")["precision"] for number in range(4)] == ["fp16", "fp32"] * 2


def test_a_halt_exits_with_its_incident_and_no_traceback(run):
    status, text = run("+recipe=own", "+recipe.poison=true", "policy=raise")
    assert status == 1
    assert "bad input" in text and "Traceback" not in text


def test_benchmark_mode_measures_every_update_of_a_step(run, tmp_path):
    status, text = run("+recipe=wgan_gp", "mode=benchmark", "output_dir=bench")
    assert status == 0 and "samples/s" in text and "the optimizer of 2 updates" in text
    assert set(json.loads((tmp_path / "bench/benchmark.json").read_text())["results"]) == {"fp32", "bf16", "fp16"}


@pytest.mark.parametrize(
    ("launcher", "recipes"),
    [
        ("torchrun", "wgan_gp,yolo,resnet_block,diffusion_unet"),
        pytest.param("accelerate", "wgan_gp,yolo", marks=pytest.mark.long),
    ],
)
@pytest.mark.slow
def test_launchers_run_the_recipes_on_two_ranks(launcher, recipes, tmp_path):
    arguments = "-m", "safetrain", "--multirun", f"+recipe={recipes}", "max_steps=3", f"output_dir={tmp_path}"
    status, output = launch(*arguments, launcher=launcher)
    assert status == 0, output
    for number in range(len(recipes.split(","))):
        assert (summary(tmp_path / str(number))["world_size"], summary(tmp_path / str(number))["steps"]) == (2, 3)
