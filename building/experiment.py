"""An experiment file with the command line's changes, as a local run needs it."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from os import fspath
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from unite.building import build
from unite.building.resolve import resolve
from unite.settings.arguments import Place, as_layer, check_counts
from unite.settings.determined_keys import check_keys
from unite.settings.hyperparameters import read_hyperparameters
from unite.settings.layers import Layer, plain
from unite.settings.loop import LoopConfig, read_loop_config
from unite.settings.mounts import found_here
from unite.tasks import KINDS, Task
from unite.tasks.evaluator import metric_names
from unite.tasks.overall import is_larger_better
from unite.utils.errors import UserError, unknown
from unite.utils.yaml_files import read_yaml


@dataclass(frozen=True)
class Overrides:
    """The command line's changes. A run remembers them, so `--resume` need not repeat them."""

    settings: dict[str, Any] = field(default_factory=dict)
    length: dict[str, int] | None = None
    batch_size: int | None = None
    seed: int | None = None

    @staticmethod
    def of_options(
        epochs: int | None,
        batches: int | None,
        batch_size: int | None,
        seed: int | None,
        start_from: Place | None,
    ) -> "Overrides":
        """Check the options of `unite train`, and return the changes that they stand for."""
        check_counts(epochs=epochs, batches=batches, batch_size=batch_size)
        check_counts(least=0, seed=seed)
        if epochs and batches:
            raise UserError("Give --epochs or --batches, not both.")
        length = {"epochs": epochs} if epochs else {"batches": batches} if batches else None
        start = as_layer({"TRAIN.START_FROM": fspath(start_from)}).parsed() if start_from else {}
        return Overrides(start, length, batch_size, seed)

    def on_top_of(self, earlier: "Overrides") -> "Overrides":
        """Return `earlier` with these overrides applied to it."""
        changes = {name: value for name, value in vars(self).items() if value is not None}
        changes["settings"] = earlier.settings | self.settings
        return replace(earlier, **changes)


@dataclass(frozen=True)
class Experiment:
    """An experiment with its overrides applied and its settings resolved."""

    cfg: CfgNode
    loop: LoopConfig
    config: dict[str, Any]  # for Determined; its hyperparameters hold every setting, resolved
    lacking_metric: str | None  # searcher.metric if no task has it; validation_loss is then used
    layers: list[Layer]  # the layers that `cfg` was made from

    @property
    def seed(self) -> int:
        """The seed of a local run."""
        return self.cfg.SEED if self.cfg.SEED >= 0 else self.loop.seed


def load_experiment(path: Path, folder: Path, overrides: Overrides) -> Experiment:
    """Read and resolve an experiment file. Its relative paths start from `folder`."""
    return experiment_from(read_experiment(path), str(path), folder, overrides)


def read_experiment(path: Path) -> dict[str, Any]:
    """Return the content of an experiment file, after checking its keys."""
    config = json.loads(json.dumps(read_yaml(path), default=str))  # a date would fail a save
    if not all(isinstance(config.get(key), Mapping) for key in ("hyperparameters", "searcher")):
        raise UserError(
            f"{path} is not a Determined experiment: it needs `hyperparameters` and `searcher`. "
            "Start from const.yaml, whose hyperparameter `config` names a file of settings."
        )
    check_keys(config, str(path))
    return config


def experiment_from(
    config: dict[str, Any], source: str, folder: Path, overrides: Overrides
) -> Experiment:
    """Apply `overrides` to the content of an experiment file, and resolve its settings."""
    config = deepcopy(config)
    if overrides.length:
        config["searcher"]["max_length"] = overrides.length
    if overrides.batch_size:
        config["hyperparameters"]["global_batch_size"] = overrides.batch_size
    if overrides.seed is not None:
        config["reproducibility"] = {"experiment_seed": overrides.seed}

    hparams = read_hyperparameters(config["hyperparameters"], folder, source)
    layers = [*hparams.layers, Layer(overrides.settings, "--set")]
    layers = [found_here(layer, config.get("bind_mounts") or []) for layer in layers]
    if overrides.seed is not None:
        layers += _in_place_of_the_seed_setting(overrides, hparams.layers)
    cfg = resolve(layers)
    config["hyperparameters"] = {
        "global_batch_size": hparams.global_batch_size,
        "n_workers": hparams.n_workers,
        "debug": hparams.debug,
        **plain(cfg),
    }
    loop = read_loop_config(config, source)
    tasks = build.tasks(cfg)
    known = tuple(name for kind in KINDS.values() for name in ("_loss", *kind.metric_names))
    if lacking := loop.metric not in metric_names(tasks) and loop.metric.endswith(known):
        config["searcher"] |= {"metric": "validation_loss", "smaller_is_better": True}
    check_metric(final := read_loop_config(config, source), tasks, source)
    return Experiment(cfg, final, config, loop.metric if lacking else None, layers)


def _in_place_of_the_seed_setting(overrides: Overrides, layers: list[Layer]) -> list[Layer]:
    """Return the layer by which `--seed` replaces the SEED of an experiment that has one."""
    if (stated := overrides.settings.get("SEED", -1)) not in (-1, overrides.seed):
        raise UserError(f"--seed is {overrides.seed}, and SEED is {stated}. Give only one of them.")
    has_seed = any(layer.parsed().get("SEED", -1) >= 0 for layer in layers)
    return [Layer({"SEED": overrides.seed}, "--seed")] if has_seed else []


def check_metric(
    loop: LoopConfig, tasks: Mapping[str, Task], source: str = "the experiment"
) -> None:
    """Refuse a `searcher.metric` that no task reports, or that has the wrong direction.

    The wrong direction would keep the worst checkpoints and trials, and delete the best.
    """
    if loop.metric not in metric_names(tasks):
        raise UserError(f"{source}: {unknown('searcher.metric', loop.metric, metric_names(tasks))}")
    smaller = not is_larger_better(loop.metric, tasks.values())
    if loop.smaller_is_better != smaller and not loop.is_test:  # test mode drops the direction
        raise UserError(
            f"{source}: a {'smaller' if smaller else 'larger'} {loop.metric} is better. "
            f"Set searcher.smaller_is_better to {str(smaller).lower()}."
        )
