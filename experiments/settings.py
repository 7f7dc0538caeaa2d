"""Merging layers of settings into one checked, frozen yacs node."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from data.labels import VOID
from experiments.class_names import find_class_names
from experiments.datasets import DATASETS
from experiments.schema import FOLDERS, PER_TASK, SCHEMA
from experiments.values import parse
from modules.backbones import BACKBONES
from modules.fusions import FUSIONS
from utils.errors import UserError, unknown
from utils.schedules import MOMENTUM_SWING
from utils.starting_weights import is_path
from utils.tasks import TASKS
from utils.tasks.task import Conventions

_SECTIONS = {key.partition(".")[0] for key in SCHEMA if "." in key}


@dataclass(frozen=True)
class Layer:
    values: Mapping[str, Any]  # nested, or with dotted keys
    source: str  # for error messages
    folder: Path | None = None  # what its relative paths start from

    def parsed(self) -> dict[str, Any]:
        """Clean values under dotted keys, with absolute paths."""
        values = {}
        for key, value in flatten(self.values).items():
            if key in _SECTIONS and value is None:
                continue
            if key not in SCHEMA:
                raise UserError(f"{self.source}: {unknown('the setting', key, _candidates(key))}")
            values[key] = parse(SCHEMA[key].parser, value, key, self.source)
        if self.folder is not None:
            for key in FOLDERS:
                if values.get(key):
                    values[key] = _absolute(self.folder, values[key])
            for i, entry in enumerate(values.get("MTL.WEIGHT_PER_TASK", [])):
                if is_path(entry) and os.path.exists(path := _absolute(self.folder, entry)):
                    values["MTL.WEIGHT_PER_TASK"][i] = path  # else it is under MTL.WEIGHT_DIR
        return values


def command_line_layer(assignments: Iterable[str]) -> Layer:
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment}: expected KEY=VALUE, such as --set BASE_LR=0.01.")
        values[key.strip()] = value
    return Layer(values, "--set", Path.cwd())


def resolve(layers: Iterable[Layer]) -> CfgNode:
    """The defaults, overridden by each layer in turn."""
    values = {key: setting.default for key, setting in SCHEMA.items()}
    for layer in layers:
        changes = layer.parsed()
        if "MTL.TASKS" in changes:
            _follow_tasks(values, changes["MTL.TASKS"])
        values |= changes
    _complete_per_task_lists(values)
    if values["MODEL.N_PATCHES"] == SCHEMA["MODEL.N_PATCHES"].default:
        n_stages = BACKBONES[values["MTL.BACKBONE_TYPE"]].n_stages
        values["MODEL.N_PATCHES"] = values["MODEL.N_PATCHES"][:1] * n_stages
    cfg = CfgNode(nest(values))
    _check_together(cfg)
    _check_sharing(cfg)
    cfg.freeze()
    return cfg


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" not in SCHEMA:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, dot, name = key.rpartition(".")
        (nested.setdefault(section, {}) if dot else nested)[name] = value
    return nested


def plain(cfg: CfgNode) -> dict[str, Any]:
    """The settings as nested dicts, for JSON, YAML and checkpoints."""
    return nest(flatten(cfg))


def _candidates(key: str) -> list[str]:
    """The settings of that name in another section, if any; else all of them."""
    name = key.rpartition(".")[2].upper()
    return [known for known in SCHEMA if known.rpartition(".")[2] == name] or list(SCHEMA)


def _absolute(folder: Path, path: str) -> str:
    return os.path.realpath(folder / os.path.expanduser(path))


def _follow_tasks(values: dict[str, Any], tasks: list[str]) -> None:
    """Keep an earlier layer's per-task entries with their tasks when the tasks change."""
    before = values["MTL.TASKS"]
    for key in PER_TASK:
        for_all = key == "MTL.WEIGHT_PER_TASK" and len(values[key]) == 1
        if len(values[key]) == len(before) and not for_all:
            by_task = dict(zip(before, values[key], strict=True))
            values[key] = [by_task.get(task) for task in tasks]


def _complete_per_task_lists(values: dict[str, Any]) -> None:
    tasks, dataset = values["MTL.TASKS"], DATASETS[values["DATASET_NAME"]]
    if not tasks or len(set(tasks)) < len(tasks):
        raise UserError(f"MTL.TASKS must name one task or more, each once, not {tasks}.")
    if lacking := [task for task in tasks if task not in dataset.tasks]:
        raise UserError(f"{values['DATASET_NAME']} has no {lacking[0]} labels. Change MTL.TASKS.")
    if len(values["MTL.WEIGHT_PER_TASK"]) == 1:
        values["MTL.WEIGHT_PER_TASK"] = values["MTL.WEIGHT_PER_TASK"] * len(tasks)
    values["CLASS_NAMES"] = find_class_names(values)
    n_outputs = [TASKS[task](Conventions(tuple(values["CLASS_NAMES"]))).n_outputs for task in tasks]
    defaults: dict[str, list[Any]] = {
        "MTL.N_OUTPUT_PER_TASK": n_outputs,
        "MTL.LOSS_FACTORS": [TASKS[task].default_loss_factor for task in tasks],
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
    labels, n_classes = cfg.LABELS, len(cfg.CLASS_NAMES)
    for value, target in labels.VALUE_MAP if n_classes else ():
        if not -1 <= target < n_classes and target != cfg.IGNORE_LABEL:
            raise UserError(
                f"LABELS.VALUE_MAP turns {value} into {target}, but the classes are "
                f"0..{n_classes - 1}. Give one of those, or -1 for void."
            )
    if len(set(map(tuple, labels.COLORS))) < len(labels.COLORS):
        raise UserError("LABELS.COLORS has a colour twice. Give each class its own.")
    if labels.OFFSET <= cfg.IGNORE_LABEL < labels.OFFSET + n_classes and cfg.IGNORE_LABEL == VOID:
        raise UserError(f"With LABELS.OFFSET, {VOID} is a class. Set IGNORE_LABEL to 0.")
    if cfg.TRAIN.SCALE_RANGE[0] > cfg.TRAIN.SCALE_RANGE[1]:
        raise UserError(f"TRAIN.SCALE_RANGE is {cfg.TRAIN.SCALE_RANGE}. Put the smaller one first.")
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
    sharing = model.SHARED_STAGES or model.FROZEN_STAGES or FUSIONS[model.FUSION].one_trunk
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
