"""Merging layers of settings into one checked, frozen yacs node."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from unite.building.datasets import DATASETS, labelled_tasks
from unite.building.named_tasks import complete_tasks, make_task
from unite.modules.backbones import BACKBONES
from unite.modules.fusion.table import FUSIONS
from unite.settings.schema import (
    FOLDER,
    MOMENTUM_SWING,
    PER_TASK,
    SCHEMA,
    TASK_OPTIONS,
    as_stored,
    has,
    setting_of,
)
from unite.settings.values import parse
from unite.tasks.evaluator import metric_names
from unite.utils.errors import UserError, unknown

AUTO = ["auto"]  # as MTL.TASKS
PUBLISHED_WEIGHTS = ("DeepLab", "Seg", "Normal", "DeepLabV3", "DeepLabV3Plus")

_SECTIONS = {"TASKS", *(key.partition(".")[0] for key in SCHEMA if "." in key)}


def is_path(entry: str) -> bool:
    """Whether an entry of MTL.WEIGHT_PER_TASK is one."""
    return entry not in ("", "random", "imagenet", *PUBLISHED_WEIGHTS) and entry[:3] != "hf:"


@dataclass(frozen=True)
class Layer:
    values: Mapping[str, Any]  # nested, or with dotted keys
    source: str  # for error messages
    folder: Path | None = None  # what its relative paths start from
    stored: bool = False  # a run wrote it, with every setting, so no one chose to give each

    def parsed(self) -> dict[str, Any]:
        """Clean values under dotted keys, with absolute paths."""
        values = {}
        given = flatten(self.values)
        for key, value in (as_stored(given) if self.stored else given).items():
            if value is None and (key in _SECTIONS or key.rpartition(".")[0] == "TASKS"):
                continue
            if not (setting := setting_of(key)):
                raise UserError(f"{self.source}: {unknown('the setting', key, _candidates(key))}")
            values[key] = parse(setting.parser, value, key, self.source)
        if self.folder is not None:
            for key in values:
                if has(key, FOLDER) and values[key] and isinstance(values[key], str):
                    values[key] = _absolute(self.folder, values[key])
            for i, entry in enumerate(values.get("MTL.WEIGHT_PER_TASK", [])):
                if is_path(entry) and os.path.exists(path := _absolute(self.folder, entry)):
                    values["MTL.WEIGHT_PER_TASK"][i] = path  # else it is under MTL.WEIGHT_DIR
        return values


def resolve(layers: Iterable[Layer]) -> CfgNode:
    """The defaults, overridden by each layer in turn."""
    values = {key: setting.default for key, setting in SCHEMA.items()}
    usual, parsed = values["MTL.TASKS"], [layer.parsed() for layer in layers]
    given = {key: value for changes in parsed for key, value in changes.items()}
    for key, default in DATASETS[(values | given)["DATASET_NAME"]].defaults.items():
        if key not in given:
            values[key] = default(values | given)
    later: dict[str, Any] = {}  # what was given since the tasks were
    for changes in parsed:
        if changes.get("MTL.TASKS") == AUTO:
            changes["MTL.TASKS"] = usual
        if "MTL.TASKS" in changes:
            _follow_tasks(values, changes["MTL.TASKS"])
            later = {}
        values, later = values | changes, later | changes
    if given.get("MTL.TASKS") == AUTO:  # a list with two entries may be for the usual two
        tasks = labelled_tasks(values) or usual
        fitting = {k: v for k, v in later.items() if has(k, PER_TASK) and len(v) == len(tasks)}
        _follow_tasks(values, tasks)
        values |= fitting | {"MTL.TASKS": tasks}
    _complete_per_task_lists(values)
    if values["MODEL.N_PATCHES"] == SCHEMA["MODEL.N_PATCHES"].default:
        n_stages = BACKBONES[values["MTL.BACKBONE_TYPE"]].n_stages
        values["MODEL.N_PATCHES"] = values["MODEL.N_PATCHES"][:1] * n_stages
    cfg = CfgNode(nest(values))
    _check_together(cfg)
    _check_sharing(cfg)
    cfg.freeze()
    return cfg


def has_auto_tasks(layers: Iterable[Layer]) -> bool:
    given = [tasks for layer in layers if (tasks := layer.parsed().get("MTL.TASKS"))]
    return given[-1:] == [AUTO]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and not setting_of(f"{prefix}{key}"):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        reduce(lambda outer, section: outer.setdefault(section, {}), sections, nested)[name] = value
    return nested


def plain(cfg: CfgNode) -> dict[str, Any]:
    """The settings as nested dicts, for JSON, YAML and checkpoints."""
    return nest(flatten(cfg))


def _candidates(key: str) -> list[str]:
    """The settings of that name in another section, if any; else all of them."""
    if key.startswith("TASKS."):
        return [f"TASKS.{key.split('.')[1]}.{option}" for option in TASK_OPTIONS]
    name = key.rpartition(".")[2].upper()
    return [known for known in SCHEMA if known.rpartition(".")[2] == name] or list(SCHEMA)


def _absolute(folder: Path, path: str) -> str:
    return os.path.realpath(folder / os.path.expanduser(path))


def _follow_tasks(values: dict[str, Any], tasks: list[str]) -> None:
    """Keep an earlier layer's per-task entries with their tasks when the tasks change."""
    before = values["MTL.TASKS"]
    for key in (key for key in SCHEMA if has(key, PER_TASK)):
        for_all = key == "MTL.WEIGHT_PER_TASK" and len(values[key]) == 1
        if len(values[key]) == len(before) and not for_all:
            by_task = dict(zip(before, values[key], strict=True))
            values[key] = [by_task.get(task) for task in tasks]


def _complete_per_task_lists(values: dict[str, Any]) -> None:
    tasks = values["MTL.TASKS"]
    if not tasks or len(set(tasks)) < len(tasks):
        raise UserError(f"MTL.TASKS must name one task or more, each once, not {tasks}.")
    if len(values["MTL.WEIGHT_PER_TASK"]) == 1:
        values["MTL.WEIGHT_PER_TASK"] = values["MTL.WEIGHT_PER_TASK"] * len(tasks)
    complete_tasks(values)
    made = {name: make_task(values, name) for name in tasks}
    if twice := [name for name, uses in Counter(metric_names(made)).items() if uses > 1]:
        raise UserError(f"Two of MTL.TASKS would report {twice[0]}. Rename one.")
    n_outputs = [task.n_outputs for task in made.values()]
    defaults: dict[str, list[Any]] = {
        "MTL.N_OUTPUT_PER_TASK": n_outputs,
        "MTL.LOSS_FACTORS": [task.default_loss_factor for task in made.values()],
        "MTL.WEIGHT_PER_TASK": [BACKBONES[values["MTL.BACKBONE_TYPE"]].default_weights]
        * len(tasks),
    }
    for key, default in defaults.items():
        given = values[key] or default
        if len(given) != len(tasks):
            raise UserError(
                f"{key} is {given}, but MTL.TASKS is {tasks}. "
                "Give one entry a task, or leave it out."
            )
        values[key] = [d if g is None else g for g, d in zip(given, default, strict=True)]
    factors = zip(tasks, values["MTL.LOSS_FACTORS"], strict=True)
    values["MTL.LOSS_FACTORS"] = [values.get(f"TASKS.{t}.LOSS_FACTOR", f) for t, f in factors]
    if values["MTL.N_OUTPUT_PER_TASK"] != n_outputs:
        raise UserError(
            f"MTL.N_OUTPUT_PER_TASK is {values['MTL.N_OUTPUT_PER_TASK']}, but {tasks} on "
            f"{values['DATASET_NAME']} need {n_outputs}. Correct it, or leave it out."
        )


def _check_together(cfg: CfgNode) -> None:
    n_stages = BACKBONES[cfg.MTL.BACKBONE_TYPE].n_stages
    if len(cfg.MODEL.N_PATCHES) != n_stages:
        raise UserError(
            f"MODEL.N_PATCHES is {cfg.MODEL.N_PATCHES}. "
            f"Give one entry for each of {cfg.MTL.BACKBONE_TYPE}'s {n_stages} stages."
        )
    if len(cfg.MODEL.INIT_WEIGHTS) not in (2, max(len(cfg.MTL.TASKS), 2)):
        raise UserError(
            f"MODEL.INIT_WEIGHTS is {cfg.MODEL.INIT_WEIGHTS}. Give [own, others], or one a task."
        )
    if not cfg.INFERENCE.SCALES:
        raise UserError("INFERENCE.SCALES is empty. Give one scale or more, such as [1].")
    if cfg.TRAIN.SCALE_RANGE[0] > cfg.TRAIN.SCALE_RANGE[1]:
        raise UserError(f"TRAIN.SCALE_RANGE is {cfg.TRAIN.SCALE_RANGE}. Put the smaller one first.")
    if 0 < cfg.LABELS.DEPTH_RANGE[1] <= cfg.LABELS.DEPTH_RANGE[0]:
        raise UserError(f"LABELS.DEPTH_RANGE is {cfg.LABELS.DEPTH_RANGE}. Put the nearer first.")
    if cfg.TRAIN.TILES and (cfg.INPUT_SHORT_SIDE or min(cfg.TRAIN.OUTPUT_SIZE) < 0):
        raise UserError(
            "TRAIN.TILES cuts images at their own resolution. Set INPUT_SHORT_SIDE to 0, and "
            "TRAIN.OUTPUT_SIZE to a tile's size."
        )
    cycles = cfg.SCHEDULER == "OneCycle" and cfg.CYCLE_MOMENTUM
    if cycles and not MOMENTUM_SWING <= cfg.MOMENTUM <= 1 - MOMENTUM_SWING:
        raise UserError(
            f"OneCycle would move MOMENTUM ({cfg.MOMENTUM}) by ±{MOMENTUM_SWING}, out of 0..1. "
            "Change it, or set CYCLE_MOMENTUM to false."
        )


def _check_sharing(cfg: CfgNode) -> None:
    model, name = cfg.MODEL, cfg.MTL.BACKBONE_TYPE
    n_stages = BACKBONES[name].n_stages
    for key in ("SHARED_STAGES", "FROZEN_STAGES"):
        if model[key] > n_stages:
            raise UserError(
                f"MODEL.{key} is {model[key]}, but {name} has {n_stages} stages. "
                f"Give 0 to {n_stages}, or -1 for all."
            )
    if model.N_ADAPTERS == 1 or n_stages < model.N_ADAPTERS:
        raise UserError(
            f"MODEL.N_ADAPTERS is {model.N_ADAPTERS}. Give 2 to {n_stages}, or 0 for one a stage."
        )
    # Runs may well agree in their frozen stages, which loading them checks.
    frozen = model.FROZEN_STAGES and not all(map(is_path, cfg.MTL.WEIGHT_PER_TASK))
    sharing = model.SHARED_STAGES or frozen or FUSIONS[model.FUSION].one_trunk
    if sharing and len(set(cfg.MTL.WEIGHT_PER_TASK)) > 1:
        raise UserError(
            f"The tasks share stages of the trunk, but MTL.WEIGHT_PER_TASK is "
            f"{cfg.MTL.WEIGHT_PER_TASK}. Give one entry for all tasks."
        )
    for key, value in (
        ("MODEL.FROZEN_STAGES", model.FROZEN_STAGES),
        ("TRAIN.VIEWS", cfg.TRAIN.VIEWS),
    ):
        if cfg.CACHE.ENABLED and not value:
            raise UserError(
                f"The cache holds frozen stages' features for fixed views, but {key} is 0. "
                "Raise it, or set CACHE.ENABLED to false."
            )
