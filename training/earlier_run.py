"""Starting from an earlier run, whose tasks and classes may be others."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from unite.building import build
from unite.data.formats.base import places_of_classes
from unite.inference.trained import stored_settings
from unite.modules import UNITENet, weights
from unite.modules.fusion.mixing import FusionLayer
from unite.settings.layers import flatten
from unite.settings.schema import FIXED, PER_TASK, SCHEMA, has
from unite.storage.checkpoint import read_checkpoint, read_without_weights
from unite.storage.selection import find_checkpoint
from unite.training import from_settings
from unite.utils.errors import UserError

log = logging.getLogger("unite")

KEY = "TRAIN.START_FROM"
_SHAPING = [k for k in SCHEMA if has(k, FIXED) and not has(k, PER_TASK) and k != "MTL.TASKS"]
_SHAPING.remove("MODEL.INIT_WEIGHTS")  # which may have an entry a task


def model_settings(cfg: CfgNode, given: Collection[str]) -> dict[str, Any]:
    """Those that make `cfg`'s model the earlier run's, unless they were `given`."""
    ours = flatten(cfg)
    return {
        k: theirs for k, theirs in _shape(cfg).items() if k not in given and theirs != ours.get(k)
    }


def refuse_other_models(cfg: CfgNode, ranged: Collection[str], given: Collection[str]) -> None:
    """In a search, whose trials would all take the earlier run's shape whatever its table says."""
    ours = flatten(cfg)
    for key, theirs in _shape(cfg).items():
        if key in ranged or (key in given and ours.get(key) != theirs):
            raise UserError(
                f"With {KEY}, every trial has that run's model, so {key} cannot differ. "
                f"Add --set '{key}={theirs}'."
            )


def _shape(cfg: CfgNode) -> dict[str, Any]:
    theirs = flatten(stored_settings(read_without_weights(_checkpoint(cfg))))
    options = [key for key in theirs if key.startswith("OPTIONS.") and has(key, FIXED)]
    return {key: theirs[key] for key in (*_SHAPING, *options)}


def _checkpoint(cfg: CfgNode) -> Path:
    try:
        return find_checkpoint(Path(cfg.TRAIN.START_FROM))
    except UserError as error:
        raise UserError(f"{KEY} (--from): {error}") from None


def start_from(cfg: CfgNode, net: UNITENet) -> None:
    """Tasks and classes go by their names. A new task starts as in a run of its own."""
    earlier = read_checkpoint(_checkpoint(cfg))
    _check_model(cfg, before := stored_settings(earlier))
    theirs, ours = build.tasks(before), build.tasks(cfg)
    kept = [
        name for name, task in ours.items() if name in theirs and theirs[name].kind == task.kind
    ]
    if not kept:
        raise UserError(
            f"{cfg.TRAIN.START_FROM} has the tasks {list(theirs)}, and this run has none of them. "
            "Give --from another run, or leave it out."
        )
    log.info("Starting from step %d of %s.", earlier.record["step"], cfg.TRAIN.START_FROM)
    published = from_settings.starting_weights(cfg)
    new = {name: entry for name, entry in published.entries.items() if name not in kept}
    if any(net.branch(name).trunk is not net.branch(kept[0]).trunk for name in new):
        replace(published, entries=new).load_into(net)

    for name in kept:
        branch, state = net.branch(name), weights.under(earlier.weights, f"branches.{name}.")
        words = ""
        if names := ours[name].class_names:
            places = places_of_classes(names, theirs[name].class_names)
            for key in (f"head.{branch.head.output_layer}.{part}" for part in ("weight", "bias")):
                if key in state:
                    state[key] = _rows(state[key], places)
                elif key.endswith("weight") and list(names) != list(theirs[name].class_names):
                    state = {k: v for k, v in state.items() if not k.startswith("head.")}
            words = _classes_in_words(names, theirs[name].class_names, places)
        taken, total = (
            weights.load_branch(branch, state, str(earlier.path)),
            len(branch.state_dict()),
        )
        share = "all" if taken >= total else f"{taken} of the {total}"
        log.info("%s keeps %s of its tensors%s.", name, share, words)
    for what, others in (("New", ours), ("Dropped", theirs)):
        if listed := [name for name in others if name not in kept]:
            log.info("%s tasks: %s.", what, ", ".join(listed))
    same = before.MODEL.FUSION == cfg.MODEL.FUSION
    places = [list(theirs).index(name) if name in kept else None for name in ours]
    _take_fusions(net, earlier.weights if same else {}, places, len(theirs), kept)


def _check_model(cfg: CfgNode, before: CfgNode) -> None:
    ours, theirs = flatten(cfg), flatten(before)
    if ours[key := "MTL.BACKBONE_TYPE"] != theirs[key]:
        raise UserError(
            f"{cfg.TRAIN.START_FROM} is a {theirs[key]}, and {key} is {ours[key]}. "
            "Set it to that, or give --from another run."
        )
    for key in (key for key in _SHAPING if ours[key] != theirs[key]):
        log.warning("%s was %s, so some of the earlier weights may not fit.", key, theirs[key])


def _rows(tensor: Tensor, places: Sequence[int | None]) -> Tensor:
    """A new class gets the mean of the others' logits, and so changes no prediction."""
    return torch.stack([tensor.mean(0) if place is None else tensor[place] for place in places])


def _classes_in_words(ours: Sequence[str], theirs: Sequence[str], places: Sequence[Any]) -> str:
    new = [name for name, place in zip(ours, places, strict=True) if place is None]
    dropped = [name for place, name in enumerate(theirs) if place not in places]
    words = f", with {len(ours) - len(new)} classes"
    for what, names in (("new", new), ("dropped", dropped)):
        words += f"; {what}: {', '.join(names)}" * bool(names)
    return words


def _take_fusions(
    net: UNITENet,
    state: Mapping[str, Tensor],
    places: Sequence[int | None],
    n_before: int,
    kept: Sequence[str],
) -> None:
    unchanged, fresh = list(places) == list(range(n_before)), 0
    for stage, layer in enumerate(net.fusions):
        own: Mapping[str, Tensor] = weights.under(state, f"fusions.{stage}.")
        if own and not unchanged:
            own = layer.regrouped(own, places) if isinstance(layer, FusionLayer) else {}
        fresh += not _load_if_all_fits(layer, own)
    for name in net.shortcuts.keys() & kept:
        _load_if_all_fits(net.shortcuts[name], weights.under(state, f"shortcuts.{name}."))
    if fresh:
        log.info("%d of the %d fusion layers start afresh.", fresh, len(net.fusions))
    elif net.fusions:
        log.info("The fusion layers keep what they had for %s.", ", ".join(kept))


def _load_if_all_fits(module: nn.Module, state: Mapping[str, Tensor]) -> bool:
    own = module.state_dict()
    if fits := bool(state) and all(k in own and v.shape == own[k].shape for k, v in state.items()):
        module.load_state_dict(state, strict=False)
    return fits
