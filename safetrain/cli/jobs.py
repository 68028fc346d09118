"""Runs composed configs: train, predict or benchmark."""

from __future__ import annotations

import datetime
import logging
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from ..compare.comparing import compare_updates
from ..compare.rehearsal import ComparedStep
from ..errors import ConfigurationError, TrainingHalted, missing_folder
from ..parallel.shutdown import SHUTDOWN
from ..precision import exported
from ..precision.autocasting import default_device, resolve_precision
from ..session.endings import DATA_LEFT_OUT, DIVERGED, FINISHED
from ..session.run_folder import earlier_run_error, holds_a_run, read_summary
from ..state.files import write_atomically
from ..state.modules import sharded_units
from ..state.snapshots.random_state import seed_all
from ..trainer import Callback
from ..trainer.distributed.placement import to_device
from ..trainer.distributed.processes import Processes
from ..trainer.trainer import Trainer, first_updates
from .multirun import JobTable
from .schema import escaped, unresolved
from .targets import call, options_of

logger = logging.getLogger("safetrain")

_PASSED_ON = "precision max_steps validate_every checkpoint_every keep_checkpoints seed rollback compile channels_last"
# Passed on only when set, since a recipe may give these to its Trainer itself.
_PASSED_ON_IF_SET = ("max_epochs", "accumulate", "best")
_EXIT_STATUS = {FINISHED: 0, DATA_LEFT_OUT: 0, DIVERGED: 1, "halted": 1}


def run_job(config: DictConfig) -> int:
    """Run one job, and return the exit status."""
    _assign_folders([config], multirun=False)
    return _EXIT_STATUS[_run(config)]


def run_jobs(configs: list[DictConfig], arguments: list[list[str]]) -> int:
    """Run a multirun's jobs, show their table, and return the highest exit status."""
    processes = Processes(_device(configs[0]))
    _assign_folders(configs, multirun=True)
    table = JobTable(arguments, [Path(config.output_dir) for config in configs])
    worst = 0
    try:
        for number, config in enumerate(configs):
            logger.info("Job %d of %d: %s", number + 1, len(configs), " ".join(arguments[number]))
            status = "interrupted"
            try:
                status = _run(config)
                worst = max(worst, _EXIT_STATUS[status])
            except Exception as error:
                status = "failed"
                is_a_mistake = isinstance(error, ConfigurationError)
                if processes.size > 1:  # The other ranks may be waiting for this one inside the job.
                    raise
                logger.error("Error: %s", error, exc_info=not is_a_mistake)
                worst = max(worst, 2 if is_a_mistake else 1)
            finally:
                if processes.is_main:
                    table.record(number, status, config.mode)
    finally:
        if processes.is_main:
            table.show()
    return worst


def _assign_folders(configs: list[DictConfig], *, multirun: bool) -> None:
    """Give each job a folder of its own, and refuse now any that holds an earlier run."""
    processes = Processes(_device(configs[0]))
    # Rank 0 chooses, since the ranks' clocks differ. The suffix parts runs that start in the same second.
    stamp = processes.gather(f"{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}")[0]
    are_distinct = len({config.output_dir for config in configs} - {None}) == len(configs)
    for number, config in enumerate(configs):
        name = "sweep" if multirun else config.recipe._target_.split(".")[-2:][0]
        folder = Path(config.output_dir or Path("runs", name, stamp)).expanduser()
        folder = folder if not multirun or (are_distinct and len(configs) > 1) else folder / str(number)
        folder = processes.gather(folder)[0]  # It may be named after the time too.
        config.output_dir = escaped(str(folder))
        holds_a_run_already = holds_a_run(folder) or (folder / "config.yaml").exists()
        if processes.gather(config.mode == "train" and not config.resume and holds_a_run_already)[0]:
            raise earlier_run_error(folder)
        starts_from = config.init_from if config.mode == "train" and not config.resume else None
        if starts_from is not None and not Path(starts_from).expanduser().exists():
            raise missing_folder("init_from", Path(starts_from).expanduser())
        if config.mode == "benchmark" and (folder / "benchmark.json").exists():
            raise ConfigurationError(f"{folder} has an earlier benchmark.json. Move it, or choose another output_dir.")


def _run(config: DictConfig) -> str:
    seed_all(config.seed)
    folder = Path(config.output_dir)
    try:
        with SHUTDOWN.work():
            if config.mode == "train":
                return _train(config, folder)
            {"predict": _predict, "benchmark": _benchmark}[config.mode](config, folder)
    except TrainingHalted:  # Its incident has been logged.
        return "halted"
    return FINISHED


def _device(config: DictConfig) -> torch.device | None:
    try:
        return None if config.device is None else torch.empty(0, device=config.device).device
    except (RuntimeError, AssertionError):
        raise ConfigurationError(f"The device {config.device!r} is not available. Use cpu, cuda or null.") from None


def _offered(config: DictConfig, **more: Any) -> dict[str, Any]:
    values = {key: config[key] for key in ("hazard", "seed", "max_steps", "precision")} | more
    lazy = {key: lambda value=value: value for key, value in values.items()}
    return lazy | {"data": lambda: _data(config)}


def _data(config: DictConfig) -> Any:
    """The source that the `data` node builds. A project's own node may be plain settings."""
    if config.data is None:
        return None
    return call("data", config, {}) if "_target_" in config.data else options_of(config.data)


def _build(config: DictConfig, **replaced: Any) -> tuple[Trainer, Iterable[Any], Any]:
    options = {key: config[key] for key in _PASSED_ON.split()} | {
        "output_dir": config.output_dir,
        "device": config.device,
        "trackers": list(config.trackers),
        "guard_options": {"policy": config.policy, "save_incidents": config.save_incidents},
    }
    options |= {key: config[key] for key in _PASSED_ON_IF_SET if config[key] is not None}
    if config.fsdp and config.mode == "train":
        options["fsdp"] = True
    built = call("recipe", config, _offered(config, trainer_options=options | replaced))
    if not isinstance(built, tuple) or len(built) not in (2, 3) or not isinstance(built[0], Trainer):
        raise ConfigurationError(f"{config.recipe._target_} must return (trainer, train_loader, val_loader).")
    return built[0], built[1], built[2] if len(built) == 3 else None


class _SaveConfig(Callback):
    """A callback, so that the file is written only once the run owns its folder."""

    def __init__(self, config: DictConfig) -> None:
        self._config = config.copy()
        root = None if config.data is None else config.data.get("root")
        if isinstance(root, str):
            self._config.data.root = escaped(os.path.abspath(root))
        if config.init_from is not None:  # A resume needs it again if frozen weights are not saved.
            self._config.init_from = escaped(os.path.abspath(os.path.expanduser(config.init_from)))

    def on_fit_start(self, trainer: Any) -> None:
        if trainer.is_main:
            path = trainer.output_dir / "config.yaml"
            if trainer.step and path.is_file():
                self._keep_if_changed(path, trainer.step)
            write_atomically(path, OmegaConf.to_yaml(self._config))
            logger.info("Training in %s on %s. Run folder: %s", trainer.precision, trainer.device, trainer.output_dir)

    def _keep_if_changed(self, path: Path, step: int) -> None:
        old = unresolved(OmegaConf.load(path))
        new = unresolved(self._config)
        changed = [key for key in new if key not in ("resume", "output_dir") and new[key] != old.get(key)]
        kept = path.with_name(f"config-until-step-{step}.yaml")
        # If it exists, an earlier resume from this step made it, and it has the settings that led here.
        if changed and not kept.exists():
            write_atomically(kept, path.read_bytes())
            logger.info("This run changes %s. The earlier settings are in %s.", ", ".join(changed), kept.name)


def _train(config: DictConfig, folder: Path) -> str:
    """Return the run's status."""
    trainer, train_loader, val_loader = _build(config)
    if trainer.output_dir is None:
        raise ConfigurationError(f"{config.recipe._target_} must take trainer_options, and pass them to its Trainer.")
    if config.fsdp and Processes(trainer.device).size > 1 and not sharded_units(trainer.model):
        raise ConfigurationError(f'{config.recipe._target_} must pass trainer_options["fsdp"] on to its Trainer.')
    trainer.callbacks.append(_SaveConfig(config))
    if config.max_steps and config.max_epochs:
        limits = f"max_steps={config.max_steps} or max_epochs={config.max_epochs}"
        logger.info("The run ends at %s, whichever comes first. Set one to null to lift it.", limits)
    summary = trainer.fit(train_loader, val_loader, resume=config.resume, init_from=config.init_from)
    counts = f"{summary['steps']} steps, {summary['skipped']} skipped, {summary['incidents']} incident(s)"
    endings = {
        DIVERGED: "Diverged",
        DATA_LEFT_OUT: f"Ended with {summary['share_left_out']:.0%} of the data left out",
        FINISHED: "Finished" if summary["reason"] is None else "Ended with a result in doubt",
    }
    logger.info("%s: %s. Report: %s", endings[summary["status"]], counts, folder / "report.html")
    return str(summary["status"])


def _predict(config: DictConfig, folder: Path) -> None:
    if config.predict is None:
        raise ConfigurationError("This recipe cannot predict. Give its config a `predict` node with a _target_.")
    # An export_model of the user's own may write no model.safetensors, and an older run folder has no promotions.
    if not any((folder / name).is_file() for name in ("model.safetensors", exported.FILE)):
        summary = read_summary(folder)
        if summary.get("diverged_at") is not None:
            raise ConfigurationError(f"{folder} holds no model, since its run diverged. {summary['reason']}")
        raise ConfigurationError(f"{folder} holds no finished run. Train it to the end first, with resume=true.")
    device = _device(config) or default_device()
    precision = resolve_precision(config.precision, device)
    known = {"run_dir": folder, "options": options_of(config.recipe), "precision": precision, "device": device}
    Processes(device).on_main(lambda: call("predict", config, _offered(config, **known)))


def _benchmark(config: DictConfig, folder: Path) -> None:
    if Processes(_device(config)).size > 1:
        raise ConfigurationError("mode=benchmark measures one device. Run it without torchrun.")
    trainer, train_loader, _ = _build(config, output_dir=None, checkpoint_every=None, trackers=[], guard_options={})
    batch = to_device(next(iter(train_loader), None), trainer.device)
    if batch is None:
        raise ConfigurationError("The training loader gave no batch. Check its data and batch size.")
    comparison = compare_updates([ComparedStep(*each) for each in first_updates(trainer, batch)])
    comparison.save(folder)
    print(comparison)
    logger.info("Wrote benchmark.json and benchmark.svg to %s", folder)
