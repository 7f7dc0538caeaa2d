"""An experiment file with the command line's changes, as a local run needs it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from experiments.determined_keys import check_keys
from experiments.hyperparameters import read_hyperparameters
from experiments.plan import Plan, read_plan
from experiments.settings import Layer, plain, resolve
from experiments.yaml_files import read_yaml
from utils.errors import UserError
from utils.evaluator import metric_names
from utils.tasks import TASKS


@dataclass(frozen=True)
class Overrides:
    """The command line's changes. A run remembers them, so `--resume` need not repeat them."""

    settings: dict[str, Any] = field(default_factory=dict)
    length: dict[str, int] | None = None
    batch_size: int | None = None
    seed: int | None = None

    def on_top_of(self, earlier: "Overrides") -> "Overrides":
        given = {name: value for name, value in vars(self).items() if value is not None}
        given["settings"] = earlier.settings | self.settings
        return replace(earlier, **given)


@dataclass(frozen=True)
class Experiment:
    cfg: CfgNode
    plan: Plan
    config: dict[str, Any]  # for Determined; its hyperparameters hold every setting, resolved
    lacking_metric: str | None  # the searcher's, if no task has it; validation_loss stands in


def load_experiment(path: Path, folder: Path, overrides: Overrides) -> Experiment:
    """`folder` is where the file's relative paths start from."""
    config = json.loads(json.dumps(read_yaml(path), default=str))  # a date would fail a save
    if not all(isinstance(config.get(key), Mapping) for key in ("hyperparameters", "searcher")):
        raise UserError(
            f"{path} is not a Determined experiment: it needs `hyperparameters` and `searcher`. "
            "Start from const.yaml, whose hyperparameter `config` names a file of settings."
        )
    check_keys(config, str(path))
    if overrides.length:
        config["searcher"]["max_length"] = overrides.length
    if overrides.batch_size:
        config["hyperparameters"]["global_batch_size"] = overrides.batch_size
    if overrides.seed is not None:
        config["reproducibility"] = {"experiment_seed": overrides.seed}

    hparams = read_hyperparameters(config["hyperparameters"], folder, str(path))
    cfg = resolve([*hparams.layers, Layer(overrides.settings, "--set")])
    config["hyperparameters"] = {
        "global_batch_size": hparams.global_batch_size,
        "n_workers": hparams.n_workers,
        "debug": hparams.debug,
        **plain(cfg),
    }
    metric = read_plan(config, str(path)).metric
    lacking = metric not in metric_names({task: TASKS[task] for task in cfg.MTL.TASKS})
    if lacking:
        config["searcher"] |= {"metric": "validation_loss", "smaller_is_better": True}
    return Experiment(cfg, read_plan(config, str(path)), config, metric if lacking else None)
