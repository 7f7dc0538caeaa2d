"""A trained model, rebuilt from a checkpoint alone."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from experiments import build, sets
from experiments.settings import Layer, flatten, resolve
from modules import Predictor
from modules.folding import fold_batch_norms
from utils.checkpoint import Checkpoint, read_checkpoint
from utils.devices import default_device, reuse_freed_memory
from utils.errors import UserError
from utils.results import with_protocol
from utils.scoring import score_model
from utils.slots import Slot
from utils.tasks import Task

log = logging.getLogger("unite")

# These describe the trained network, so they cannot change after training.
_FIXED = (
    "MODEL.",
    "MTL.TASKS",
    "MTL.N_OUTPUT_PER_TASK",
    "MTL.BACKBONE_TYPE",
    "NORMAL_PROTOCOL",
    "LABELS.NORMAL_X_CHANNEL",
)


@dataclass(frozen=True)
class Trained:
    cfg: CfgNode
    tasks: dict[str, Task]
    predictor: Predictor
    record: dict[str, Any]  # the checkpoint's


def stored_settings(checkpoint: Checkpoint) -> CfgNode:
    try:
        return resolve([Layer(checkpoint.settings, str(checkpoint.path))])
    except UserError as error:
        raise UserError(
            f"{error}\nIf other code trained this model, give its trial folder with --code, "
            "or upgrade unite."
        ) from None


def load_trained(
    folder: Path, device: torch.device, layers: Iterable[Layer] = (), fast: bool = True
) -> Trained:
    """`folder` is a checkpoint's. This reads no data set, starting weights or code.

    Unless `fast`, the network is left as it was saved, in float32.
    """
    checkpoint = read_checkpoint(folder)
    stored, before = Layer(checkpoint.settings, str(folder)), flatten(stored_settings(checkpoint))
    layers = list(layers)
    for layer in layers:
        for key, value in layer.parsed().items():
            if key.startswith(_FIXED) and value != before[key]:
                raise UserError(
                    f"{layer.source}: {key} cannot change, since the model was trained with "
                    f"{before[key]}. Leave it out, or train another run."
                )
    cfg = resolve([stored, *layers])
    net = build.network(cfg)
    net.load_state_dict(checkpoint.weights)
    if fast:
        fold_batch_norms(net)
        build.speed(cfg).prepare(net, device, training=False)
    predictor = build.predictor(cfg, net).to(device).eval()
    return Trained(cfg, build.tasks(cfg), predictor, checkpoint.record)


def evaluate_checkpoint(
    checkpoint: Path, layers: Iterable[Layer], per_slot: int, slot: Slot
) -> dict[str, Any]:
    reuse_freed_memory()
    device = default_device()
    trained = load_trained(checkpoint, device, layers)
    samples, evaluator = sets.validation_samples(trained.cfg), build.evaluator(trained.cfg)
    scores = score_model(trained.predictor, samples, evaluator, per_slot, device, slot)
    log.info("Scored step %d on %d images.", trained.record["step"], len(samples))
    return with_protocol(scores.metrics, trained.cfg.NORMAL_PROTOCOL)
