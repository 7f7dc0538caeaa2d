"""The conditions without which a setting has no effect. Each tests settings under dotted keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

from unite.building.datasets import Values
from unite.modules.backbones import BACKBONES
from unite.modules.fusion.table import FUSIONS
from unite.modules.heads.deeplab import LargeFOV
from unite.modules.heads.pyramid import PyramidHead


class Condition(NamedTuple):
    otherwise: str  # completes "it has no effect ..."
    holds: Callable[[Values], Any]


def value(key: str, wanted: object) -> Condition:
    return Condition(f"unless {key} is {wanted}", lambda v: v[key] == wanted)


def other_than(key: str, unwanted: object) -> Condition:
    return Condition(f"when {key} is {unwanted}", lambda v: v[key] != unwanted)


def _left(v: Values, key: str) -> int:
    """How many stages come after the frozen or the shared ones."""
    count = v[f"MODEL.{key}_STAGES"]
    return 0 if count < 0 else BACKBONES[v["MTL.BACKBONE_TYPE"]].n_stages - count


def _head(v: Values) -> object:
    return BACKBONES[v["MTL.BACKBONE_TYPE"]].head


FILES = other_than("DATASET_NAME", "rooms")
OWN_DATA = value("DATASET_NAME", "folder")
SCALING = Condition(
    "without TRAIN.RANDOM_SCALE", lambda v: v["TRAIN.RANDOM_SCALE"] or v["TEST.RANDOM_SCALE"]
)
TEST_CROP = Condition(
    "without TEST.OUTPUT_SIZE", lambda v: max(v["TEST.OUTPUT_SIZE"]) > 0 or v["TEST.RANDOM_SCALE"]
)
WINDOWS = other_than("INFERENCE.WINDOW", [-1, -1])
WEIGHT_FILES = Condition(
    "unless MTL.WEIGHT_PER_TASK names files",
    lambda v: any(
        e not in ("random", "imagenet") and e[:3] != "hf:" for e in v["MTL.WEIGHT_PER_TASK"]
    ),
)
TASKS = Condition("with one task", lambda v: len(v["MTL.TASKS"]) > 1)
FUSION = Condition(
    "with no fusion layers", lambda v: TASKS.holds(v) and FUSIONS[v["MODEL.FUSION"]].layer
)
ATTENTION = value("MODEL.FUSION", "unite")
ADAPTERS = Condition(
    "with no adapters, which need every stage shared or frozen",
    lambda v: not (_left(v, "SHARED") and _left(v, "FROZEN")),
)
SHARING = Condition(
    "on stages that are frozen, or one for all tasks anyway",
    lambda v: (
        _left(v, "SHARED") < _left(v, "FROZEN")
        and (FUSION.holds(v) or ADAPTERS.holds(v) or v["MODEL.FUSION"] == "none")
    ),
)
TRAINED_TRUNK = Condition("with every stage frozen", lambda v: _left(v, "FROZEN"))
LARGE_FOV = Condition("without a V1 head", lambda v: _head(v) is LargeFOV)
OTHER_HEAD = Condition("with a V1 head", lambda v: _head(v) is not LargeFOV)
DEEPLAB = Condition("with DINOv2", lambda v: _head(v) is not PyramidHead)
DINOV2 = Condition("without DINOv2", lambda v: not DEEPLAB.holds(v))
OWN_CONVS = Condition("without adapters or DINOv2", lambda v: ADAPTERS.holds(v) or DINOV2.holds(v))
