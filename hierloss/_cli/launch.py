"""`hierloss train` and `hierloss compare` as a Hydra application.

It drives Hydra's own object and not `@hydra.main`, which reads `sys.argv`, ends the process on an error and
fails on Python 3.14.
"""

import logging
import math
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from hydra import initialize_config_dir
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hierloss._cli.config import (
    escaped,
    key_of,
    literal,
    primary_config,
    quoted,
    register,
    to_settings,
    typed,
)
from hierloss._settings import ComparisonSettings, RunSettings, Settings, flattened
from hierloss._tables.output import Origin, Output

_PACKAGE = Path(__file__).resolve().parents[1]
_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_GROUPS = (
    "data",
    "encoder",
    "method",
    "optimizer",
    "scheduler",
    "trainer",
    "logger",
    "callbacks",
    "experiment",
    "hydra",
)


def launch(arguments: Namespace) -> None:
    """Show the settings, or make a run, a sweep or a comparison."""
    overrides = [quoted(override, sweep=arguments.multirun) for override in arguments.overrides]
    keys = set(map(key_of, overrides))
    if keys & {"data.train", "data.taxonomy"} and not (keys & {"data", "experiment"} or arguments.config_dir):
        overrides.insert(0, "data=text")  # the demo has no files
    with application(primary_config(arguments), arguments.config_dir) as app:
        if arguments.cfg:
            app.compose(overrides)  # for its hints on a wrong key
            app.hydra.show_cfg(app.name, overrides, arguments.cfg, arguments.package, arguments.resolve)
        elif arguments.info:
            app.hydra.show_info(arguments.info, app.name, overrides)
        else:
            _run(app, overrides, arguments)


def _run(app: "Application", overrides: list[str], arguments: Namespace) -> None:
    config = app.compose(overrides, sweep=arguments.multirun)
    sweep = arguments.multirun or config.hydra.mode == RunMode.MULTIRUN
    place = "hydra.sweep.dir" if sweep else "hydra.run.dir"
    with _output_folder(config, place, overrides) as folder:
        found = [name for name in ("multirun.yaml", "results.csv") if sweep and (folder / name).exists()]
        named = {x for override in overrides for x in re.split(r"""[=,'"\[\]]""", override)}  # of all jobs
        for name in found:
            Output(folder / name, Origin().including(*filter(os.path.isfile, named))).check(overwrite=True)
        if found and not (config.overwrite or (config.resume and "multirun.yaml" in found)):
            raise FileExistsError(
                f"{folder} already holds a sweep ({found[0]}); name another output_dir, or add resume=true"
            )
        overrides = [*overrides, f"{place}={literal(str(folder))}"]
        if arguments.command == "compare":
            _compare(app, overrides, sweep)
        elif sweep:
            _sweep(app, overrides, folder)
        else:
            try:
                app.hydra.run(app.name, _train_alone, overrides, with_log_configuration=False)
            except _Refusal as refusal:
                raise refusal.args[0] from None


def _sweep(app: "Application", overrides: list[str], folder: Path) -> None:
    """A launcher may run the jobs anywhere, so they are known by the figures that they write."""
    before = {file: file.stat().st_mtime_ns for file in folder.rglob("metrics.json")}
    try:
        app.hydra.multirun(app.name, _train, [*overrides, "hydra.mode=MULTIRUN"])
    finally:  # one job's error leaves the others' results
        written = (
            file for file in folder.rglob("metrics.json") if file.stat().st_mtime_ns != before.get(file)
        )
        if jobs := [file.parent for file in written if (file.parent / "model").is_dir()]:
            from hierloss.training._compare import tabulate_sweep

            tabulate_sweep(folder, sorted(jobs, key=lambda job: (len(job.name), job)))


def compose_settings(overrides: list[str]) -> Settings:
    """The settings that `hierloss train` would run with."""
    with application("config") as app:
        return to_settings(
            _without_hydra(app.compose([quoted(override, sweep=False) for override in overrides]))
        )


class Application:
    """Hydra with hierloss's configs, and the name of the primary one."""

    def __init__(self, hydra: Any, name: str) -> None:
        self.hydra, self.name = hydra, name

    def compose(self, overrides: list[str], *, sweep: bool = False) -> DictConfig:
        """The config with Hydra's own part. An override that would have no effect is refused."""
        try:
            config = self.hydra.compose_config(
                self.name, overrides, RunMode.MULTIRUN if sweep else RunMode.RUN
            )
        except HydraException as error:
            if unknown := re.search(r"Could not override '([\w.]+)'\.\s+To append", str(error)):
                raise self._no_such(unknown[1], overrides) from error
            raise
        HydraConfig.instance().set_config(config)  # for `${hydra:…}`
        written = OmegaConf.to_yaml(_without_hydra(config))
        for key in (key_of(override) for override in overrides if override.startswith("+")):
            top = key.partition(".")[0]
            is_setting = top in _GROUPS or hasattr(RunSettings, top)
            if top in config and not is_setting and not re.search(rf"\$\{{{re.escape(top)}\b", written):
                raise self._no_such(key, overrides)
        return config

    def _no_such(self, key: str, overrides: list[str]) -> ValueError:
        choices = [override for override in overrides if key_of(override) in (*_GROUPS, "hydra.searchpath")]
        config = _without_hydra(self.hydra.compose_config(self.name, choices, RunMode.MULTIRUN))
        known = list(flattened(OmegaConf.to_container(config)))  # type: ignore[arg-type]
        if key.startswith("data.") and config.data.kind == "demo":
            hint = "for your own files, add data=text or data=features"
        elif key == "method._target_":
            hint = "add method=own"
        elif key in ("optimizer.lr", "optimizer.weight_decay"):
            hint = f"set method.{key.partition('.')[2]}, or encoder.{key.partition('.')[2]}"
        elif key.startswith(("optimizer.", "scheduler.")) or OmegaConf.select(
            config, f"{key.partition('.')[0]}._target_"
        ):
            hint = f"write +{key}=… to add it"
        elif near := get_close_matches(key, known, 1, 0.8) or [k for k in known if k.endswith(f".{key}")]:
            hint = f"did you mean {' or '.join(near)}?"
        elif key.startswith(("trainer.", "logger.", "callbacks.")):
            hint = f"write +{key}=… to add it"
        elif key.startswith("method."):
            hint = f"method={config.method.name} has {', '.join(list(config.method)[1:])}"
        else:
            hint = "--cfg job lists those of this choice of data, encoder and method"
        return ValueError(f"there is no setting {key}; {hint}")


@contextmanager
def application(name: str, config_dir: Path | None = None) -> Iterator[Application]:
    """Within this, Hydra's errors become one line."""
    register()
    if config_dir and not config_dir.is_dir():
        raise NotADirectoryError(f"--config-dir {config_dir} is no folder")
    root = logging.getLogger()  # Hydra sets up logging for a process that ends with it
    config, level, handlers = HydraConfig.instance().cfg, root.level, list(root.handlers)
    try:
        with initialize_config_dir(str(_CONF), job_name="hierloss", version_base="1.3"):
            hydra: Any = GlobalHydra.instance().hydra
            if config_dir:
                search_path = hydra.config_loader.get_search_path()
                search_path.prepend(
                    "command-line", f"file://{config_dir.absolute()}", SearchPathQuery("schema")
                )
                hydra.config_loader.repository.initialize_sources(search_path)
            yield Application(hydra, name)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        message = (
            f"{error}: {cause}"
            if isinstance(cause := error.__cause__, OmegaConfBaseException)
            else str(error)
        )
        message = re.split(r"Config search path|See https|\n *(?:full_key|object_type)", message)[0]
        raise ValueError(" ".join(message.split())) from error
    finally:
        HydraConfig.instance().cfg, root.handlers = config, handlers
        root.setLevel(level)


def _train(config: DictConfig) -> float:
    """One job. It returns its validation distance, which is what a sweeper minimises."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    config.output_dir = escaped(str(folder))
    settings = to_settings(config)
    in_turn = hydra.mode == RunMode.MULTIRUN and hydra.runtime.choices["hydra/launcher"] == "basic"
    if in_turn and not settings.trainer.one_process:
        raise ValueError("a sweep's jobs share a process, so each takes one device; drop trainer.devices")
    from hierloss.training._run import train

    try:
        model = train(settings)
        return model.metrics.get(f"val/{model.task.distance}", math.nan)
    finally:
        if wandb := sys.modules.get("wandb"):
            wandb.finish()  # or a sweep's next job would log to the same run


class _Refusal(BaseException):
    """Carries an error past Hydra, which would put all the overrides before it, as suits a sweep."""


def _train_alone(config: DictConfig) -> float:
    try:
        return _train(config)
    except (ValueError, OSError, HydraException, OmegaConfBaseException) as error:
        raise _Refusal(error) from None


def _compare(app: Application, overrides: list[str], sweep: bool) -> None:
    config = app.compose(overrides)
    if sweep or config.get("logger") or any(key_of(override) == "method" for override in overrides):
        raise ValueError(
            "compare takes a list of methods, as in 'methods=[cascade,softmax]', and no sweep or logger"
        )
    config.output_dir = escaped(config.hydra.run.dir)
    settings = to_settings(_without_hydra(config), build=False)
    comparison = typed(ComparisonSettings(), settings.record, others=True)

    def settings_for(method: str, seed: int) -> Settings:
        run = _without_hydra(app.compose([*overrides, f"method={method}"]))
        return to_settings(OmegaConf.merge(run, {"seed": seed, "output_dir": config.output_dir}))  # type: ignore[arg-type]

    for method in comparison.methods or ["cascade"]:  # so that a mistake is found before Lightning is loaded
        settings_for(method, settings.seed)
    from hierloss.training._compare import compare

    compare(settings, settings_for, comparison.methods, comparison.seeds)


@contextmanager
def _output_folder(config: DictConfig, place: str, overrides: list[str]) -> Iterator[Path]:
    """`output_dir`, else Hydra's setting at `place`, else a new runs/N. It is removed if it stays empty."""
    ours, hydras = config.output_dir, OmegaConf.select(config, place)
    if ours and place in map(key_of, overrides) and "LOCAL_RANK" not in os.environ:  # Lightning adds it
        raise ValueError(f"output_dir and {place} are the same setting; give one")
    if config.resume and not (ours or hydras):
        raise ValueError("resume=true needs the run's folder, as in output_dir=runs/1")
    folder = Path(str(ours or hydras or "runs")).expanduser()
    if folder.is_file():
        raise NotADirectoryError(f"output_dir {folder} is a file")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    if not (ours or hydras):
        new.insert(0, folder := _numbered_folder(folder))
    try:
        yield folder
    finally:
        with suppress(OSError):
            for path in new:
                path.rmdir()


def _numbered_folder(parent: Path) -> Path:
    """Creating it is what claims it, so runs that start together get one each."""
    for number in count(1):
        with suppress(FileExistsError):
            (parent / str(number)).mkdir(parents=True)
            break
    return parent / str(number)


def _without_hydra(config: Any) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
