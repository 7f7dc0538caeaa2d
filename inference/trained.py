"""A trained model, rebuilt from a checkpoint alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from unite.inference.checkpoint import Checkpoint, read_checkpoint
from unite.modules import Predictor
from unite.modules.folding import fold_batch_norms
from unite.settings import build
from unite.settings.datasets import normal_axes
from unite.settings.layers import Layer, flatten, resolve
from unite.settings.named_tasks import value_in_use
from unite.settings.schema import FIXED, has
from unite.settings.unused import warn_of_unused
from unite.tasks import Task
from unite.utils.errors import UserError


@dataclass(frozen=True)
class Trained:
    cfg: CfgNode
    tasks: dict[str, Task]
    predictor: Predictor
    record: dict[str, Any]  # the checkpoint's
    device: torch.device

    @property
    def normal_axes(self) -> str:
        return self.record.get("normal_axes") or normal_axes(flatten(self.cfg))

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


def stored_settings(checkpoint: Checkpoint) -> CfgNode:
    try:
        return resolve([Layer(checkpoint.settings, str(checkpoint.path), stored=True)])
    except UserError as error:
        raise UserError(
            f"{error}\nIf other code trained this model, give its trial folder with --code, "
            "or upgrade unite."
        ) from None


def load_trained(
    place: Path, device: torch.device, layers: Iterable[Layer] = (), fast: bool = True
) -> Trained:
    """`place` is a checkpoint's. This reads no data set, starting weights or code.

    Unless `fast`, the network is left as it was saved, in float32.
    """
    checkpoint, layers = read_checkpoint(place), list(layers)
    stored = Layer(checkpoint.settings, str(place), stored=True)
    before, given = flatten(whole := stored_settings(checkpoint)), dict[str, Any]()
    for layer in layers:
        given |= (own := layer.parsed())
        for key, value in own.items():
            some_tasks = key == "MTL.TASKS" and set(value) <= set(before[key])
            if some_tasks or not has(key, FIXED):
                continue
            if value != (was := before[key] if key in before else value_in_use(before, key)):
                raise UserError(
                    f"{layer.source}: {key} cannot change, since the model was trained with "
                    f"{was}. Leave it out, or train another run."
                )
    fewer = {"MODEL.INIT_WEIGHTS": whole.MODEL.INIT_WEIGHTS[:2]} if "MTL.TASKS" in given else {}
    cfg = resolve([stored, *layers, Layer(fewer, "")])
    warn_of_unused(cfg, layers, trained=True)
    net = build.network(whole)
    net.load_state_dict(checkpoint.weights)
    net.tasks_in_use = list(cfg.MTL.TASKS)
    if fast:
        fold_batch_norms(net)
        build.speed(cfg).prepare(net, device, training=False)
    predictor = build.predictor(cfg, net).to(device).eval()
    return Trained(cfg, build.tasks(cfg), predictor, checkpoint.record, device)
