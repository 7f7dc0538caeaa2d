"""Turn an experiment that ranges over nothing, such as a plan, into a search around it."""

import math
from typing import Any

from yacs.config import CfgNode

from unite.building import build

_N_TRIALS = 8
_FACTORS = {
    "BASE_LR": 3,
    "WEIGHT_DECAY": 10,
}  # each is tried from its value over this to times this
_DICE_WEIGHTS = (0.5, 1.0, 2.0)


def search_around(config: dict[str, Any], cfg: CfgNode) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the content of a search file, and the experiment's own value in each of its ranges.

    Every trial runs to its end, so that the first, which has those values, is a fair baseline.
    """
    ranges: dict[str, Any] = {}
    first = {key: cfg[key] for key in _FACTORS if cfg[key]}
    for key, value in first.items():
        least, most = (math.log10(value * _FACTORS[key] ** power) for power in (-1, 1))
        ranges[key] = {"type": "log", "base": 10, "minval": least, "maxval": most}
    if any(task.class_names for task in build.tasks(cfg).values()):
        first["LOSS.DICE"] = dice = float(cfg.LOSS.DICE)
        ranges["LOSS.DICE"] = {"type": "categorical", "vals": sorted({dice, *_DICE_WEIGHTS})}
    return config | {
        "hyperparameters": config["hyperparameters"] | ranges,
        "searcher": config["searcher"] | {"name": "random", "max_trials": _N_TRIALS},
    }, first
