"""What a run is known by: all that decides its result, and nothing about where it lies."""

import ast
import json
import sys
from collections.abc import Mapping, Sequence
from hashlib import sha256
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from unite.building import build, splits
from unite.building.experiment import Experiment
from unite.building.named_tasks import involved, kind_of
from unite.building.parts import parts_in_use
from unite.building.unused import without_effect
from unite.data.formats.base import LABEL_FORMAT
from unite.data.splits.inventory import Inventory
from unite.data.splits.seen import Seen
from unite.modules.backbones import BACKBONES
from unite.settings.layers import flatten, is_on_master, is_path, nest
from unite.settings.migrations import upgrade_settings
from unite.settings.mounts import in_a_container
from unite.settings.schema import FREE, RESULT, RUN_SECTION, SCHEMA, SECTIONS, has
from unite.storage.checkpoint import STATE
from unite.storage.selection import find_checkpoint
from unite.training import earlier_run
from unite.utils import parts
from unite.utils.errors import UserError
from unite.utils.files import sha256_of
from unite.utils.isolation import cached_for_the_call, memo
from unite.utils.logs import quiet_log
from unite.utils.trial_folders import is_built_in_trial

# A resume may change these, but they do change the numbers, if only a little.
_ROUNDING = ("CACHE.ENABLED", "TRAIN.SYNC_BN")
# The schema's conditions for these hold for unite's own layers, and perhaps not for other code.
_OF_THE_LAYERS = {"TRAIN.DROPOUT", "MODEL.PADDING", "MODEL.FIT_INPUT", "MODEL.OUTPUT_STRIDE"}
_OF_THE_LAYERS |= {"HEAD_FACTOR", "FC8_W_FACTOR", "FC8_B_FACTOR", "CLASSIFIER_FACTOR"}
_OF_THE_WEIGHTS = ("MTL.WEIGHT_PER_TASK", "MTL.WEIGHT_DIR", "TRAIN.START_FROM")


def key_of(experiment: Experiment, folder: Path, starts: Sequence[str], with_data: bool) -> str:
    """Return the digest that a run is known by, which is the same on every machine.

    Args:
        experiment: The run's experiment, with its seed.
        folder: The folder of the experiment's code.
        starts: The keys of the runs that its tasks start from, if any.
        with_data: Whether the files of the data and the weights count. If not, their paths do, as a
            container sees them, and they are not read.
    """
    cfg, loop = experiment.cfg, experiment.loop
    values, before = flatten(cfg), upgrade_settings({})
    counted = _deciding_settings(cfg) | {key: values[key] for key in _ROUNDING}
    if with_data:
        weights = list(starts) or _weights(cfg)
        camera = _contents(Path(cfg.CAMERA)) if _is_file(cfg.CAMERA) else cfg.CAMERA
        data = _digest(data_of(cfg)["digests"])
    else:
        paths = in_a_container(values, experiment.config.get("bind_mounts") or [])[0]
        weights = list(starts) or [paths[key] for key in _OF_THE_WEIGHTS]
        camera, data = paths["CAMERA"], paths["DATASET_DIR"]
        # The names are read from the data where it is at hand.
        counted = {key: value for key, value in counted.items() if not key.endswith("CLASS_NAMES")}
    facts = {
        # With the values of older runs left out, a release that adds a setting changes no key.
        "settings": {key: value for key, value in counted.items() if value != before.get(key)},
        "run": _run_facts(experiment),
        "patience": [loop.metric, repr(loop.validation_period)] if cfg.TRAIN.PATIENCE else None,
        "weights": weights,
        "camera": camera,
        "data": data,
        "code": code_of(experiment, folder),
    }
    return _digest(facts)


def is_described_by(experiment: Experiment, config: Mapping[str, Any]) -> bool:
    """Return whether a run's config.yaml agrees with the experiment in all that decides a result.

    The starting weights are not compared, since their paths may have moved.
    """
    facts = _run_facts(experiment)
    if any(config[RUN_SECTION].get(name) != fact for name, fact in facts.items()):
        return False
    stored = upgrade_settings(flatten({k: v for k, v in config.items() if k != RUN_SECTION}))
    if len(stored["MTL.TASKS"]) == 1:  # its fusion may be a plug-in's that is not imported now
        stored["MODEL.FUSION"] = experiment.cfg.MODEL.FUSION
    wanted = _digest(_deciding_settings(experiment.cfg))
    try:
        return _digest(_deciding_settings(CfgNode(nest(stored)))) == wanted
    except (UserError, LookupError):  # it uses a part that this study does not have
        return False


def _run_facts(experiment: Experiment) -> dict[str, Any]:
    """Return what decides a run besides its settings, named as in config.yaml's RUN section."""
    loop = experiment.loop
    return {
        "seed": experiment.seed,
        "global_batch_size": experiment.config["hyperparameters"]["global_batch_size"],
        "length": f"{loop.length.count} {loop.length.unit}",
        "accumulation": loop.accumulation,
    }


def _deciding_settings(cfg: CfgNode) -> dict[str, Any]:
    """Return the settings that can change a run's result, but for the seed and the weights."""
    values = flatten(cfg := _without_idle_loss(cfg))
    idle = set(without_effect(cfg, values))
    roles = {part.role for part in parts_in_use(values).values()}
    if cfg.MTL.BACKBONE_TYPE not in BACKBONES or roles & {parts.TRUNK, parts.HEAD, parts.FUSION}:
        idle -= _OF_THE_LAYERS
    if not any(task.fills_gaps for task in build.tasks(cfg).values()):
        idle.add("LOSS.GAPS")
    idle |= {f"TASKS.{task}.LOSS_FACTOR" for task in cfg.MTL.TASKS}  # MTL.LOSS_FACTORS has them
    idle |= {"SEED", "MTL.WEIGHT_PER_TASK", "TRAIN.START_FROM"}
    return {
        key: value
        for key, value in values.items()
        if key not in idle and (has(key, RESULT) or not has(key, FREE))
    }


def _without_idle_loss(cfg: CfgNode) -> CfgNode:
    """Put LOSS.NORMAL back if no task reads it, so that its plug-in does not count as in use."""
    if not without_effect(cfg, [key := "LOSS.NORMAL"]):
        return cfg
    return CfgNode(nest(flatten(cfg) | {key: SCHEMA[key].default}))


def _weights(cfg: CfgNode) -> list[str]:
    """Return the names of the starting weights, with a digest in place of each path."""
    names = []
    for entry in (*cfg.MTL.WEIGHT_PER_TASK, cfg.TRAIN.START_FROM):
        path = Path(cfg.MTL.WEIGHT_DIR) / Path(entry).expanduser()
        if is_path(entry) and path.exists():
            entry = _contents(path if path.is_file() else find_checkpoint(path) / STATE)
        elif is_path(entry) and not (is_on_master(entry) or cfg.TRAIN.START_FROM):
            raise UserError(
                f"MTL.WEIGHT_PER_TASK: {path} does not exist. Give a run or a weights file, or "
                "random, imagenet or hf:OWNER/NAME."
            )
        names.append(entry)
    return names


def data_of(cfg: CfgNode) -> dict[str, Any]:
    """Check a run's data. Return it as a checkpoint's record would, and its files' `digests`."""
    values = flatten(cfg)
    starts = (*SECTIONS["Data"], "MTL.TASKS", "TASKS.", "LOSS.STRIDE", "TRAIN.START_FROM")
    reading = repr([(key, value) for key, value in values.items() if key.startswith(starts)])
    if reading not in (known := memo("the data of a study")):
        seen = Seen()
        if cfg.TRAIN.START_FROM:
            seen = splits.seen_by(earlier_run.record_of(cfg), may_grow=True)
        scored = splits.summary(cfg, splits.validation_samples(cfg, seen=seen).frames)
        with quiet_log():  # each run's log says what it trains on
            frames = splits.training_frames(cfg, seen)[0]
            splits.training_samples(cfg, 0, frames)
        images = Inventory.of(splits.listed(cfg, frames), with_labels=True)
        labels = images.as_record()["labels"]
        known[reading] = scored | {
            "images": Seen(images).as_record() | {"n_training": len(frames)},
            "digests": [scored, len(frames), images.rows["digest"].tolist(), labels],
        }
    return known[reading]


def code_of(experiment: Experiment, folder: Path) -> dict[str, list[str]]:
    """Return the digests of the user's files that a run trains with, by the name of each part."""
    used = parts_in_use(values := flatten(_without_idle_loss(experiment.cfg)))
    kinds = (kind_of(values, name) for name in involved(values))  # with those that give labels
    used |= {kind.kind: kind for kind in kinds if not parts.is_built_in(kind)}
    if experiment.cfg.DATASET_NAME == "folder":
        used |= parts.plugged_in([LABEL_FORMAT])
    files = {
        name: {*modules_of(part.__module__).values()}
        for name, part in used.items()
        if part.role != parts.CALLBACK  # which only watches
    }
    module = str(experiment.config.get("entrypoint")).partition(":")[0]
    trial = folder / f"{module.replace('.', '/')}.py"
    if trial.is_file() and not is_built_in_trial(module, folder):
        files[str(experiment.config["entrypoint"])] = {trial}
    return {
        name: sorted(_digest(path.read_text(errors="replace")) for path in paths)
        for name, paths in files.items()
    }


def modules_of(first: str) -> dict[str, Path]:
    """Return the files of a plug-in's module, and of those that it imports, but for libraries."""
    files, waiting = dict[str, Path](), [first]
    while waiting:
        module = sys.modules.get(name := waiting.pop())
        path, package = Path(getattr(module, "__file__", None) or ""), name.partition(".")[0]
        is_library = package in ("unite", *sys.stdlib_module_names) or any(
            folder in path.parts for folder in ("site-packages", "dist-packages")
        )
        if not module or path.suffix != ".py" or name in files:
            continue
        if is_library and package != first.partition(".")[0]:
            continue
        files[name] = path
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                waiting += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = resolve_name("." * node.level + (node.module or ""), module.__package__)
                waiting += [start, *(f"{start}.{alias.name}" for alias in node.names)]
    return files


def _is_file(value: object) -> bool:
    return isinstance(value, str) and Path(value).is_file()


_contents = cached_for_the_call(sha256_of)


def _digest(content: Any) -> str:
    """Return a digest of plain values, in which 1 and 1.0 are the same."""
    as_floats = json.loads(json.dumps(content), parse_int=lambda n: n if n[15:] else float(n))
    return sha256(json.dumps(as_floats, sort_keys=True).encode()).hexdigest()[:32]
