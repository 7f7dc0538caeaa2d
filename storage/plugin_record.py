"""What a checkpoint records of its plug-ins, and reading its settings without importing them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from yacs.config import CfgNode

from unite.building.parts import parts_in_use
from unite.modules import BACKBONES, UNITENet
from unite.settings.layers import Layer, flatten
from unite.settings.schema import PER_TASK, SCHEMA, has
from unite.tasks import LOSSES, WEIGHTINGS
from unite.utils import parts
from unite.utils.errors import UserError

_OF_THE_NETWORK = (parts.TRUNK, parts.HEAD, parts.FUSION)
_NETWORK_SETTINGS = ("MTL.BACKBONE_TYPE", "MODEL.", "CACHE.", "OPTIONS.")
_PROBE_TOLERANCE = 0.02  # relative error; rounding on another device stays far below it


def describe_plugins(cfg: CfgNode, net: UNITENet) -> dict[str, Any]:
    """Return a checkpoint's `plugins` (the parts needed to open it) and perhaps its `probe`.

    The probe is the network's output for a fixed image. It is stored if the network uses code from
    outside unite.
    """
    plugins = {
        name: {"role": part.role, "source": Path(parts.source_of(part)).name}
        for name, part in parts_in_use(flatten(cfg)).items()
        if part.role in (*_OF_THE_NETWORK, parts.KIND)
    }
    is_foreign = any(plugin["role"] in _OF_THE_NETWORK for plugin in plugins.values())
    if is_foreign or cfg.MTL.BACKBONE_TYPE not in BACKBONES:
        return {"plugins": plugins, "probe": _probe(cfg, net)}
    return {"plugins": plugins}


def check_probe(record: Mapping[str, Any], cfg: CfgNode, net: UNITENet, source: object) -> None:
    """Refuse a reloaded network that does not compute what the trained one did."""
    if "probe" not in record:
        return
    for task, output in _probe(cfg, net).items():
        expected = record["probe"][task]
        if (gap := float((output - expected).norm() / expected.norm())) > _PROBE_TOLERANCE:
            culprit = " or ".join(record["plugins"]) or "timm"
            raise UserError(
                f"{source}: the reloaded model's {task} differs from the trained one's by "
                f"{gap:.0%}. Either the code of {culprit} has changed, so restore it, or it keeps "
                "state outside its parameters and buffers, which unite.plugins.check_part finds."
            )


@torch.no_grad()
def _probe(cfg: CfgNode, net: UNITENet) -> dict[str, Tensor]:
    device = next(net.parameters()).device
    values = torch.arange((3 + len(cfg.INPUT_BANDS)) * 64 * 80) ** 2 // 97 % 256
    image = values.view(1, -1, 64, 80).to(device).float()
    was_training = net.training
    with net.eval().in_float32(), torch.random.fork_rng([]):
        outputs = net.head_outputs(image)
    net.train(was_training)
    return {task: F.adaptive_avg_pool2d(output, 4).cpu() for task, output in outputs.items()}


def stored_layer(record: Mapping[str, Any], source: object, with_network: bool = True) -> Layer:
    """Return the settings of a checkpoint's record, or an exported file's, for inference.

    Args:
        record: It has `settings` and `plugins`.
        source: The file or folder, for messages.
        with_network: Whether the network will be built. If not, no plug-in is needed: the settings
            that describe it are left out, and so are tasks of a kind that has not been imported.

    Raises:
        UserError: If a part that is needed has not been imported.
    """
    parts.load_plugins([])
    values = flatten(record["settings"])
    values.pop("PIXEL_SIZE", None)  # it was of other images, and would give wrong sizes
    imported = parts.plugged_in()
    lacking = {name: entry for name, entry in record["plugins"].items() if name not in imported}
    kinds = {task: values.get(f"TASKS.{task}.KIND", task) for task in values["MTL.TASKS"]}
    for kind, part in parts.plugged_in([parts.KIND]).items():
        if kind in parts.OPEN_NAMES and kind in kinds.values() and kind not in record["plugins"]:
            raise UserError(
                f"{source} needs unite's own kind of task {kind!r}, whose name "
                f"{parts.source_of(part) or 'this script'} has taken. Open it without that plug-in."
            )
    kept = [task for task, kind in kinds.items() if kind not in lacking]
    if lacking and (with_network or not kept):
        needs = " and ".join(f"the {entry['role']} {name!r}" for name, entry in lacking.items())
        files = dict.fromkeys(entry["source"] or "FILE.py" for entry in lacking.values())
        raise UserError(
            f"{source} needs {needs}, from a plug-in. If you trust that code, give its path: "
            f"--set 'PLUGINS=[{', '.join(files)}]'."
        )
    for key in ("MTL.TASKS", *(key for key in SCHEMA if has(key, PER_TASK))):
        if len(values[key]) == len(kinds):
            values[key] = [v for task, v in zip(kinds, values[key], strict=True) if task in kept]
    dropped = [f"TASKS.{task}." for task in kinds if task not in kept]
    if not with_network and (lacking or values["MTL.BACKBONE_TYPE"] not in BACKBONES):
        dropped += _NETWORK_SETTINGS
    values = {key: value for key, value in values.items() if not key.startswith(tuple(dropped))}
    return Layer(_without_training_parts(values), str(source), stored=True)


def _without_training_parts(values: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the parts for training that have not been imported. Inference needs none."""
    return {
        key: value
        for key, value in values.items()
        if not (key.startswith("OPTIONS.") and key.split(".")[1] not in parts.plugged_in())
        if not ((key == "LOSS.NORMAL" or key.endswith(".LOSS")) and value not in LOSSES)
        if not (key == "MTL.WEIGHTING" and value not in WEIGHTINGS)
        if not (key == "LOSS.ACROSS_TASKS" and not parts.plugged_in().keys() >= set(value))
    }
