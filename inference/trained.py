"""A trained model, rebuilt from a checkpoint or an exported file alone."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import normal_axes
from unite.building.named_tasks import value_in_use
from unite.building.resolve import resolve
from unite.building.unused import warn_of_unused
from unite.inference.export.deployable import Form
from unite.inference.export.exported import ExportedNet, Runner, open_exported
from unite.modules import Predictor, UNITENet
from unite.modules.folding import fold_batch_norms
from unite.modules.speed import described
from unite.modules.trunks.low_rank import merge_low_rank
from unite.settings.layers import Layer, flatten
from unite.settings.schema import FIXED, has
from unite.storage.checkpoint import Checkpoint, is_exported, read_checkpoint, read_without_weights
from unite.storage.plugin_record import check_probe, stored_layer
from unite.tasks import Task
from unite.utils import parts
from unite.utils.errors import UserError

log = logging.getLogger("unite")

_BUILT_IN = ("INPUT_SHORT_SIDE", "INPUT_STRETCH", "INFERENCE.MIRROR", "INFERENCE.SCALES")


@dataclass(frozen=True)
class Trained:
    cfg: CfgNode
    tasks: dict[str, Task]
    predictor: Predictor
    record: dict[str, Any]  # the checkpoint's
    device: torch.device
    has_losses: bool = True  # which a file that gives class ids cannot tell

    @property
    def normal_axes(self) -> str:
        return self.record["normal_axes"] or normal_axes(flatten(self.cfg))

    @property
    def task_class_names(self) -> dict[str, list[str]]:
        return {
            name: list(task.class_names) for name, task in self.tasks.items() if task.class_names
        }

    @property
    def class_names(self) -> list[str]:
        """Those of the task `seg`, or else of the first segmentation."""
        by_task = self.task_class_names
        return by_task.get("seg") or next(iter(by_task.values()), [])


def stored_settings(checkpoint: Checkpoint, with_network: bool = True) -> CfgNode:
    """Return the settings that a checkpoint was trained with. `stored_layer` has the details."""
    return _resolved(stored_layer(checkpoint.record, checkpoint.path, with_network))


def settings_at(place: Path) -> CfgNode:
    """Return the settings of a checkpoint or an exported file."""
    if is_exported(place):
        return _resolved(stored_layer(open_exported(place)[1], place, with_network=False))
    return stored_settings(read_without_weights(place))


def _resolved(stored: Layer) -> CfgNode:
    try:
        return resolve([stored])
    except UserError as error:
        raise UserError(f"{error}\nIf a later unite trained this model, upgrade unite.") from None


def load_trained(
    place: Path, device: torch.device, layers: Iterable[Layer] = (), fast: bool = True
) -> Trained:
    """`place` is a checkpoint's. This reads no data set, starting weights or code.

    If `fast`, it may be an exported file. Else the network keeps its batch norms, and float32.
    """
    if fast and is_exported(place):
        return _load_exported(place, list(layers))
    checkpoint = read_checkpoint(place)
    whole, cfg = _changed(stored_layer(checkpoint.record, place), list(layers))
    net = build.network(whole)
    net.load_state_dict(checkpoint.weights)
    check_probe(checkpoint.record, net, place)
    prepare_for_inference(net, cfg, device, fast)
    predictor = build.predictor(cfg, net).to(device).eval()
    return Trained(cfg, build.tasks(cfg), predictor, checkpoint.record, device)


def prepare_for_inference(net: UNITENet, cfg: CfgNode, device: torch.device, fast: bool) -> None:
    """Merge what only training keeps apart. If `fast`, also fold norms and set the precision."""
    merge_low_rank(net)
    net.tasks_in_use = list(cfg.MTL.TASKS)
    if fast:
        fold_batch_norms(net)
        replace(build.speed(cfg), compile=False).prepare(net, device, training=False)
        if net.autocast or net.frozen_products:
            log.info("The arithmetic is %s.", described(net))


def _load_exported(path: Path, layers: Sequence[Layer]) -> Trained:
    run, about = open_exported(path)
    _, cfg = _changed(stored_layer(about, path, with_network=False), layers, _BUILT_IN)
    for name, plugin in about["plugins"].items():
        if plugin["role"] == parts.KIND and name not in parts.PARTS:
            log.warning(
                "Tasks of the kind %s are left out, since only %s can read and score them. For "
                "those too, name that file in --set PLUGINS.",
                *(name, plugin["source"]),
            )
    as_ids = any(own.get("values") == "class ids" for own in about["outputs"].values())
    predictor = exported_predictor(cfg, run, Form.described_by(about["input"], as_ids))
    log.info("Using the exported step %d, on the CPU.", about["step"])
    return Trained(cfg, build.tasks(cfg), predictor, about, torch.device("cpu"), not as_ids)


def exported_predictor(cfg: CfgNode, run: Runner, form: Form) -> Predictor:
    """The file does its own resizing and averaging, but has no windows."""
    net: Any = ExportedNet(run, form, build.tasks(cfg), cfg.INPUT_SHORT_SIDE)
    window = (-1, -1) if cfg.INPUT_SHORT_SIDE else form.size or cfg.INFERENCE.WINDOW
    n_outputs = sum(cfg.MTL.N_OUTPUT_PER_TASK)
    return Predictor(net, window=window, overlap=cfg.INFERENCE.OVERLAP, n_outputs=n_outputs)


def _changed(
    stored: Layer, layers: Sequence[Layer], built_in: Collection[str] = ()
) -> tuple[CfgNode, CfgNode]:
    """The stored settings, and those with the user's changes."""
    before, given = flatten(whole := _resolved(stored)), dict[str, Any]()
    for layer in layers:
        given |= (own := layer.parsed())
        for key, value in own.items():
            some_tasks = key == "MTL.TASKS" and set(value) <= set(before[key])
            if some_tasks or not (has(key, FIXED) or key in built_in):
                continue
            if value != (was := before[key] if key in before else value_in_use(before, key)):
                made, remedy = ("trained", "train another run")
                if key in built_in:
                    made, remedy = ("exported", "export it again")
                raise UserError(
                    f"{layer.source}: {key} cannot change, since the model was {made} with "
                    f"{was}. Leave it out, or {remedy}."
                )
    fewer = {"MODEL.INIT_WEIGHTS": whole.MODEL.INIT_WEIGHTS[:2]} if "MTL.TASKS" in given else {}
    cfg = resolve([stored, *layers, Layer(fewer, "")])
    warn_of_unused(cfg, layers, trained=True)
    return whole, cfg
