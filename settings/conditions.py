"""The conditions without which a setting has no effect.

Each condition tests a mapping of the settings by dotted key. `building/unused.py` adds these facts
about the model to it: `n_stages`, `head`, `is_transformer`, `has_fixed_stride` and
`has_fusion_layers`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from unite.utils.parts import PARTS, WEIGHTING, plugged_in

Values = Mapping[str, Any]


class Condition(NamedTuple):
    """A test that the settings must pass for one setting to have an effect."""

    otherwise: str  # completes "it has no effect ..."
    holds: Callable[[Values], Any]


def value(key: str, wanted: object) -> Condition:
    """Return the condition that the setting `key` equals `wanted`."""
    return Condition(f"unless {key} is {wanted}", lambda v: v[key] == wanted)


def other_than(key: str, unwanted: object) -> Condition:
    """Return the condition that the setting `key` differs from `unwanted`."""
    return Condition(f"when {key} is {unwanted}", lambda v: v[key] != unwanted)


def _left(v: Values, key: str) -> int:
    """Return the number of stages after the frozen or the shared ones, as `key` chooses."""
    count = v[f"MODEL.{key}_STAGES"]
    return 0 if count < 0 else v["n_stages"] - count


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
        e not in ("random", "imagenet") and not e.startswith(("hf:", "trial:", "checkpoint:"))
        for e in v["MTL.WEIGHT_PER_TASK"]
    ),
)
TASKS = Condition("with one task", lambda v: len(v["MTL.TASKS"]) > 1)
FUSION = Condition("with no fusion layers", lambda v: TASKS.holds(v) and v["has_fusion_layers"])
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
SHARED_PARAMETERS = Condition(
    "when the tasks share no parameter that trains",
    lambda v: (
        TASKS.holds(v) and (v["MODEL.FUSION"] != "none" or _left(v, "SHARED") < _left(v, "FROZEN"))
    ),
)
SOMETHING_TO_BALANCE = Condition(
    SHARED_PARAMETERS.otherwise,
    lambda v: (
        SHARED_PARAMETERS.holds(v) or not PARTS[WEIGHTING][v["MTL.WEIGHTING"]].acts_only_on_shared
    ),
)
LEARNED_WEIGHTING = Condition(
    "unless MTL.WEIGHTING is uncertainty",
    lambda v: v["MTL.WEIGHTING"] in ("uncertainty", *plugged_in([WEIGHTING])),
)
TRAINED_TRUNK = Condition("with every stage frozen", lambda v: _left(v, "FROZEN"))
LARGE_FOV = Condition("without a V1 head", lambda v: v["head"] == "large-fov")
OTHER_HEAD = Condition("with a V1 head", lambda v: v["head"] != "large-fov")
DROPOUT = Condition("with the pyramid head", lambda v: v["head"] != "pyramid")
TRANSFORMER = Condition("with a convolutional trunk", lambda v: v["is_transformer"])
DILATED = Condition("with a trunk that cuts patches", lambda v: not v["has_fixed_stride"])
FITTED_TIMM = Condition(
    "without a timm trunk and MODEL.FIT_INPUT",
    lambda v: v["MTL.BACKBONE_TYPE"].startswith("timm:") and v["MODEL.FIT_INPUT"],
)
OWN_CONVS = Condition(
    "without adapters, the pyramid head or the detail head",
    lambda v: ADAPTERS.holds(v) or v["head"] in ("pyramid", "detail"),
)
