"""Start from an earlier run, which may have different tasks and classes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from unite.building import build
from unite.building.experiment import Experiment
from unite.building.named_tasks import is_of_objects
from unite.data.formats.class_names import places_of_classes
from unite.inference.trained import stored_settings
from unite.modules import UNITENet, weights
from unite.modules.fusion.mixing import FusionLayer
from unite.settings.layers import flatten
from unite.settings.schema import FIXED, PER_TASK, SCHEMA, has
from unite.storage.checkpoint import read_checkpoint, read_without_weights
from unite.storage.selection import find_checkpoint
from unite.training.starting_weights import StartingWeights, run_path
from unite.utils.errors import TemporaryError, UserError
from unite.utils.logs import log

KEY = "TRAIN.START_FROM"
_SHAPING = [k for k in SCHEMA if has(k, FIXED) and not has(k, PER_TASK) and k != "MTL.TASKS"]
_SHAPING.remove("MODEL.INIT_WEIGHTS")  # it may have one entry for each task
_RESOLUTION = (
    "INPUT_SHORT_SIDE",
    "TRAIN.OUTPUT_SIZE",
    "TRAIN.TILES",
    "TRAIN.HEAD_CROP",
    "INFERENCE.WINDOW",
)
# For objects, a plan may state the resolution as a factor in these.
_ZOOM = ("INFERENCE.SCALES", "TRAIN.RANDOM_SCALE", "TRAIN.SCALE_RANGE")
_BLOCKS = ("BLOCKS.SIDE", "BLOCKS.PIXEL_SIZE")
_OF_THE_LABELS = [key for key in SCHEMA if key.startswith("LABELS.") or key == "IGNORE_LABEL"]
_OF_THE_LABELS.remove("LABELS.FORMAT")  # which is told from the new folder
_OF_THE_LABELS.remove("LABELS.JOIN")  # so that corrections count, whichever release made that run


def inherited_settings(experiment: Experiment, stated: Collection[str]) -> dict[str, Any]:
    """Return the earlier run's settings that replace the experiment's, but for the `stated` keys.

    Those are its model and its resolution, so that a gain is the new data's. On the same kind of
    data set, its way of reading labels applies too, unless the experiment has a way of its own.
    """
    current, earlier = flatten(experiment.cfg), earlier_settings(experiment.cfg)
    inherited = earlier_shape(experiment.cfg) | earlier_resolution(experiment.cfg, stated)
    if earlier["DATASET_NAME"] == current["DATASET_NAME"]:
        written = {key for layer in experiment.layers for key in layer.parsed()}
        inherited |= {key: earlier[key] for key in _OF_THE_LABELS if key not in written}
    # With the same blocks, none that was trained on is held out later.
    inherited |= {key: earlier[key] for key in _BLOCKS if earlier[key] and current[key]}
    return {k: v for k, v in inherited.items() if k not in stated and v != current.get(k)}


def earlier_resolution(cfg: CfgNode, stated: Collection[str]) -> dict[str, Any]:
    """Return the earlier run's resolution, or nothing if any part of another is `stated`."""
    earlier = earlier_settings(cfg)
    has_objects = any(is_of_objects(earlier, name) for name in earlier["MTL.TASKS"])
    keys = (*_RESOLUTION, *_ZOOM) if has_objects else _RESOLUTION  # which only fit together
    return {} if any(key in stated for key in keys) else {key: earlier[key] for key in keys}


def record_of(cfg: CfgNode) -> dict[str, Any]:
    """Return the record of the checkpoint that the run starts from."""
    return read_without_weights(_checkpoint(cfg)).record


def earlier_settings(cfg: CfgNode) -> dict[str, Any]:
    """Return the settings of the run that this one starts from, by dotted key."""
    return flatten(stored_settings(read_without_weights(_checkpoint(cfg))))


def refuse_other_models(cfg: CfgNode, ranged: Collection[str], stated: Collection[str]) -> None:
    """Refuse a search that varies the model's shape, since all trials take the earlier run's."""
    current = flatten(cfg)
    for key, earlier in earlier_shape(cfg).items():
        if key in ranged or (key in stated and current.get(key) != earlier):
            raise UserError(
                f"With {KEY}, every trial has that run's model, so {key} cannot differ. "
                f"Add --set '{key}={earlier}'."
            )


def earlier_shape(cfg: CfgNode) -> dict[str, Any]:
    """Return the earlier run's settings that shape its model."""
    earlier = earlier_settings(cfg)
    options = [key for key in earlier if key.startswith("OPTIONS.") and has(key, FIXED)]
    return {key: earlier[key] for key in (*_SHAPING, *options)}


def _checkpoint(cfg: CfgNode) -> Path:
    try:
        return find_checkpoint(run_path(cfg.TRAIN.START_FROM))
    except UserError as error:
        kind = TemporaryError if isinstance(error, TemporaryError) else UserError
        raise kind(f"{KEY} (--from): {error}") from None


def start_from(cfg: CfgNode, net: UNITENet) -> None:
    """Load the earlier run into `net`, matching tasks and classes by name.

    A new task starts as in a run of its own.
    """
    earlier = read_checkpoint(_checkpoint(cfg))
    _check_model(cfg, before := stored_settings(earlier))
    old_tasks, tasks = build.tasks(before), build.tasks(cfg)
    kept = [
        name
        for name, task in tasks.items()
        if name in old_tasks and old_tasks[name].kind == task.kind
    ]
    if not kept:
        raise UserError(
            f"{cfg.TRAIN.START_FROM} has the tasks {list(old_tasks)}, and this run has none of "
            "them. Give --from another run, or leave it out."
        )
    log.info("Starting from step %d of %s.", earlier.record["step"], cfg.TRAIN.START_FROM)
    published = StartingWeights.of(cfg)
    new = {name: entry for name, entry in published.entries.items() if name not in kept}
    if any(net.branch(name).trunk is not net.branch(kept[0]).trunk for name in new):
        replace(published, entries=new).load_into(net)

    for name in kept:
        branch, state = net.branch(name), weights.under(earlier.weights, f"branches.{name}.")
        words = ""
        if names := tasks[name].class_names:
            places = places_of_classes(names, old_tasks[name].class_names)
            for key in (f"head.{branch.head.output_layer}.{part}" for part in ("weight", "bias")):
                if key in state:
                    state[key] = _rows(state[key], places)
                elif key.endswith("weight") and list(names) != list(old_tasks[name].class_names):
                    state = {k: v for k, v in state.items() if not k.startswith("head.")}
            words = _classes_in_words(names, old_tasks[name].class_names, places)
        taken = weights.load_branch(branch, state, str(earlier.path))
        total = len(branch.state_dict())
        share = "all" if taken >= total else f"{taken} of the {total}"
        log.info("%s keeps %s of its tensors%s.", name, share, words)
    for what, group in (("New", tasks), ("Dropped", old_tasks)):
        if listed := [name for name in group if name not in kept]:
            log.info("%s tasks: %s.", what, ", ".join(listed))
    same = before.MODEL.FUSION == cfg.MODEL.FUSION
    places = [list(old_tasks).index(name) if name in kept else None for name in tasks]
    _take_fusions(net, earlier.weights if same else {}, places, len(old_tasks), kept)


def _check_model(cfg: CfgNode, before: CfgNode) -> None:
    current, earlier = flatten(cfg), flatten(before)
    if current[key := "MTL.BACKBONE_TYPE"] != earlier[key]:
        raise UserError(
            f"{cfg.TRAIN.START_FROM} is a {earlier[key]}, and {key} is {current[key]}. "
            "Set it to that, or give --from another run."
        )
    for key in (key for key in _SHAPING if current[key] != earlier[key]):
        log.warning("%s was %s, so some of the earlier weights may not fit.", key, earlier[key])


def _rows(tensor: Tensor, places: Sequence[int | None]) -> Tensor:
    """Pick the rows at `places`. A new class gets the mean row, and so changes no prediction."""
    return torch.stack([tensor.mean(0) if place is None else tensor[place] for place in places])


def _classes_in_words(
    classes: Sequence[str], old_classes: Sequence[str], places: Sequence[Any]
) -> str:
    new = [name for name, place in zip(classes, places, strict=True) if place is None]
    dropped = [name for place, name in enumerate(old_classes) if place not in places]
    words = f", with {len(classes) - len(new)} classes"
    for what, names in (("new", new), ("dropped", dropped)):
        if names:
            words += f"; {what}: {', '.join(names)}"
    return words


def _take_fusions(
    net: UNITENet,
    state: Mapping[str, Tensor],
    places: Sequence[int | None],
    n_before: int,
    kept: Sequence[str],
) -> None:
    unchanged = list(places) == list(range(n_before))
    fresh = 0
    for stage, layer in enumerate(net.fusions):
        layer_state: Mapping[str, Tensor] = weights.under(state, f"fusions.{stage}.")
        if layer_state and not unchanged:
            layer_state = (
                layer.regrouped(layer_state, places) if isinstance(layer, FusionLayer) else {}
            )
        fresh += not _load_if_all_fits(layer, layer_state)
    for name in net.shortcuts.keys() & kept:
        _load_if_all_fits(net.shortcuts[name], weights.under(state, f"shortcuts.{name}."))
    if fresh:
        log.info("%d of the %d fusion layers start afresh.", fresh, len(net.fusions))
    elif net.fusions:
        log.info("The fusion layers keep what they had for %s.", ", ".join(kept))


def _load_if_all_fits(module: nn.Module, state: Mapping[str, Tensor]) -> bool:
    current = module.state_dict()
    if fits := bool(state) and all(
        k in current and v.shape == current[k].shape for k, v in state.items()
    ):
        module.load_state_dict(state, strict=False)
    return fits
