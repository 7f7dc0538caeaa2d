"""Merging layers of settings into one checked, frozen yacs node."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from yacs.config import CfgNode

from unite.building.datasets import DATASETS, labelled_tasks
from unite.building.named_tasks import complete_tasks, labels_of, make_task
from unite.building.parts import check_options, parts_in_use
from unite.data.labels import NORMAL_PROTOCOLS
from unite.modules.backbones import BACKBONES, HEADS, TIMM_PREFIX, backbone_named
from unite.modules.fusion.mixing import INIT_METHODS
from unite.modules.fusion.similarity import SIMILARITIES
from unite.modules.fusion.table import FUSIONS, ONE_TRUNK
from unite.modules.fusion.unite_layer import CONTEXT_SOURCES, RECONSTRUCTIONS
from unite.modules.precision import CPU_PRECISIONS
from unite.modules.speed import MEMORY_FORMATS, PRECISIONS
from unite.settings.layers import AUTO, Layer, flatten, is_path, nest
from unite.settings.schema import MOMENTUM_SWING, PER_TASK, SCHEMA, has
from unite.tasks import KINDS, LOSSES, WEIGHTINGS
from unite.tasks.evaluator import metric_names
from unite.tasks.shared_parameters import NOT_WHEN_COMPILED
from unite.utils import parts
from unite.utils.errors import UserError, unknown

# The table that each of these settings names an entry of.
_TABLES: dict[str, Collection[str]] = {
    "DATASET_NAME": DATASETS,
    "NORMAL_PROTOCOL": NORMAL_PROTOCOLS,
    "MODEL.SIMILARITY": SIMILARITIES,
    "MODEL.RECONSTRUCT_SRC": RECONSTRUCTIONS,
    "MODEL.CONTEXT_FROM": CONTEXT_SOURCES,
    "MODEL.INIT_METHOD": INIT_METHODS,
    "SPEED.PRECISION": PRECISIONS,
    "SPEED.CPU": CPU_PRECISIONS,
    "SPEED.MEMORY_FORMAT": MEMORY_FORMATS,
}
# The tables that plug-ins add entries to. An empty head or loss stands for the usual one.
_OPEN_TABLES: dict[str, Collection[str]] = {
    "MTL.BACKBONE_TYPE": BACKBONES,
    "MODEL.HEAD": HEADS,
    "MODEL.FUSION": FUSIONS,
    "MTL.WEIGHTING": WEIGHTINGS,
    "LOSS.NORMAL": LOSSES,
    "TASKS.KIND": KINDS,
    "TASKS.LOSS": LOSSES,
}


def resolve(layers: Iterable[Layer]) -> CfgNode:
    """Return the defaults, overridden by each layer in turn, and completed from the data set.

    This imports the plug-ins that the layers name.

    Raises:
        UserError: If a setting is unknown or has a wrong value, or if some do not fit together.
    """
    layers = list(layers)
    plugins = list(dict.fromkeys(p for layer in layers for p in layer.parsed().get("PLUGINS", [])))
    parts.load_plugins(plugins)
    check_options()
    parsed = [_with_known_names(layer) for layer in layers]
    chosen = {key: value for changes in parsed for key, value in changes.items()}

    values = {key: setting.default for key, setting in SCHEMA.items()}
    for key, default in DATASETS[(values | chosen)["DATASET_NAME"]].defaults.items():
        if key not in chosen:
            values[key] = default(values | chosen)
    backbone = backbone_named((values | chosen)["MTL.BACKBONE_TYPE"])
    values["MODEL.RESIDUAL"] = backbone.fuses_residually
    if chosen.get("INPUT_BANDS"):
        values["MODEL.HEAD"] = "detail"
    is_auto = chosen.get("MTL.TASKS") == AUTO
    for changes in parsed:
        if changes.get("MTL.TASKS") == AUTO:
            labelled = labelled_tasks(values | chosen) if is_auto else []
            changes["MTL.TASKS"] = labelled or SCHEMA["MTL.TASKS"].default
        if "MTL.TASKS" in changes:
            _follow_tasks(values, changes["MTL.TASKS"])
        values |= changes
    values["PLUGINS"] = plugins
    _complete_per_task_lists(values)
    if values["MODEL.N_PATCHES"] == SCHEMA["MODEL.N_PATCHES"].default:
        values["MODEL.N_PATCHES"] = values["MODEL.N_PATCHES"][:1] * backbone.n_stages
    for name, part in parts_in_use(values).items():
        if part.role != parts.KIND:  # a kind's options are under TASKS, for each task
            values = {f"OPTIONS.{name}.{o.name}": o.default for o in part.options} | values
    cfg = CfgNode(nest(values))
    _check_together(cfg)
    _check_sharing(cfg)
    _check_bands(cfg)
    _check_objective(cfg)
    cfg.freeze()
    return cfg


def _with_known_names(layer: Layer) -> dict[str, Any]:
    """Return the layer's values, once each name among them has been found in its table."""
    for key, name in layer.parsed().items():
        setting = f"TASKS.{key.rpartition('.')[2]}" if key.startswith("TASKS.") else key
        table = _TABLES.get(setting, _OPEN_TABLES.get(setting))
        if table is None or name in table or (not name and (table is HEADS or table is LOSSES)):
            continue
        if table is BACKBONES and name.startswith(TIMM_PREFIX):
            continue
        message = f"{layer.source}: {key}: {unknown('the value', name, table)}"
        if table is BACKBONES:
            message += f" A timm model is written as {TIMM_PREFIX}{name.removeprefix('timm/')}."
        if setting in _OPEN_TABLES:
            message += " For a part of your own, name its file in PLUGINS."
        raise UserError(message)
    return layer.parsed(strict=True)


def _follow_tasks(values: dict[str, Any], tasks: list[str]) -> None:
    """Keep an earlier layer's per-task entries with their tasks when the tasks change."""
    before = values["MTL.TASKS"]
    for key in (key for key in SCHEMA if has(key, PER_TASK)):
        for_all = key == "MTL.WEIGHT_PER_TASK" and len(values[key]) == 1
        if len(values[key]) == len(before) and not for_all:
            by_task = dict(zip(before, values[key], strict=True))
            values[key] = [by_task.get(task) for task in tasks]


def _complete_per_task_lists(values: dict[str, Any]) -> None:
    """Fill in the per-task lists that were left out, and check their entries."""
    tasks = values["MTL.TASKS"]
    if not tasks or len(set(tasks)) < len(tasks):
        raise UserError(f"MTL.TASKS must name one task or more, each once, not {tasks}.")
    if len(values["MTL.WEIGHT_PER_TASK"]) == 1:
        values["MTL.WEIGHT_PER_TASK"] = values["MTL.WEIGHT_PER_TASK"] * len(tasks)
    complete_tasks(values)
    tasks_by_name = {name: make_task(values, name) for name in tasks}
    if twice := [name for name, uses in Counter(metric_names(tasks_by_name)).items() if uses > 1]:
        raise UserError(f"Two of MTL.TASKS would report {twice[0]}. Rename one.")
    n_outputs = [task.n_outputs for task in tasks_by_name.values()]
    defaults: dict[str, list[Any]] = {
        "MTL.N_OUTPUT_PER_TASK": n_outputs,
        "MTL.LOSS_FACTORS": [task.default_loss_factor for task in tasks_by_name.values()],
        "MTL.WEIGHT_PER_TASK": [backbone_named(values["MTL.BACKBONE_TYPE"]).default_weights]
        * len(tasks),
    }
    for key, default in defaults.items():
        entries = values[key] or default
        if len(entries) != len(tasks):
            raise UserError(
                f"{key} is {entries}, but MTL.TASKS is {tasks}. "
                "Give one entry a task, or leave it out."
            )
        pairs = zip(entries, default, strict=True)
        values[key] = [fallback if entry is None else entry for entry, fallback in pairs]
    factors = zip(tasks, values["MTL.LOSS_FACTORS"], strict=True)
    values["MTL.LOSS_FACTORS"] = [values.get(f"TASKS.{t}.LOSS_FACTOR", f) for t, f in factors]
    if values["MTL.N_OUTPUT_PER_TASK"] != n_outputs:
        raise UserError(
            f"MTL.N_OUTPUT_PER_TASK is {values['MTL.N_OUTPUT_PER_TASK']}, but {tasks} on "
            f"{values['DATASET_NAME']} need {n_outputs}. Correct it, or leave it out."
        )


def _check_together(cfg: CfgNode) -> None:
    """Refuse settings that are each valid but contradict one another."""
    n_stages = backbone_named(cfg.MTL.BACKBONE_TYPE).n_stages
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
    highest = cfg.MOMENTUM + MOMENTUM_SWING  # AdamW and Muon divide by 1 minus that
    is_too_high = highest > 1 or (highest == 1 and cfg.OPTIMIZER != "SGD")
    if cycles and (is_too_high or cfg.MOMENTUM < MOMENTUM_SWING):
        raise UserError(
            f"OneCycle would move MOMENTUM ({cfg.MOMENTUM}) by ±{MOMENTUM_SWING}, but it has to "
            "stay from 0 to under 1. Change it, or set CYCLE_MOMENTUM to false."
        )


def _check_objective(cfg: CfgNode) -> None:
    """Refuse a loss across tasks that lacks a task, and tasks' gradients that cannot be had."""
    tasks = cfg.MTL.TASKS
    for name in cfg.LOSS.ACROSS_TASKS if len(tasks) > 1 else []:
        loss = parts.part_named(parts.CROSS_TASK_LOSS, name, "LOSS.ACROSS_TASKS")
        if not (needed := getattr(loss, "tasks", ())) or isinstance(needed, str):
            raise UserError(f'Name the tasks that {name} reads, as in tasks = ("depth", "normal").')
        if not set(needed) <= set(tasks):
            raise UserError(
                f"The loss {name} reads {' and '.join(needed)}, but MTL.TASKS is {tasks}. Add what "
                f"is missing, or take {name} out of LOSS.ACROSS_TASKS."
            )
        if name in tasks:
            raise UserError(f"A task and a loss would both report {name}_loss. Rename one.")
    by_gradients = WEIGHTINGS[cfg.MTL.WEIGHTING].acts_only_on_shared
    if cfg.SPEED.COMPILE and (by_gradients or (cfg.TRAIN.COSINES_EVERY and len(tasks) > 1)):
        raise UserError(NOT_WHEN_COMPILED)


def _check_bands(cfg: CfgNode) -> None:
    """Refuse extra inputs that the head would not read, or that a task is to predict."""
    if cfg.INPUT_BANDS and cfg.MODEL.HEAD != "detail":
        raise UserError("Only the detail head reads INPUT_BANDS. Set MODEL.HEAD to detail.")
    if "depth" not in cfg.INPUT_BANDS:
        return
    values = flatten(cfg)
    if "depth" not in (DATASETS[cfg.DATASET_NAME].labels or ["depth"]):
        raise UserError(f"{cfg.DATASET_NAME} has no depth. Take it out of INPUT_BANDS.")
    for name in cfg.MTL.TASKS:
        if labels_of(values, make_task(values, name).reads) == "depth":
            raise UserError(
                f"Depth is in INPUT_BANDS, so the task {name} would be given its own labels. Take "
                f"{name} out of MTL.TASKS."
            )


def _check_sharing(cfg: CfgNode) -> None:
    """Refuse settings for shared stages, frozen stages or the cache that cannot work."""
    model = cfg.MODEL
    name = cfg.MTL.BACKBONE_TYPE
    n_stages = backbone_named(name).n_stages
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
    if cfg.TRAIN.HEAD_CROP and model.FROZEN_STAGES not in (-1, n_stages):
        raise UserError(
            "TRAIN.HEAD_CROP crops the features of a trunk that does not train. Set "
            "MODEL.FROZEN_STAGES to -1, or TRAIN.HEAD_CROP to 0."
        )
    # Different runs may have the same frozen stages, so paths pass here. Loading them checks it.
    frozen = model.FROZEN_STAGES and not all(map(is_path, cfg.MTL.WEIGHT_PER_TASK))
    sharing = model.SHARED_STAGES or frozen or model.FUSION == ONE_TRUNK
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
