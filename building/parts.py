"""Which plug-in parts some settings use, and the options that the settings give them."""

from collections.abc import Mapping
from typing import Any

from unite.utils.parts import CALLBACK, PARTS, Part

Values = Mapping[str, Any]


def parts_in_use(values: Values) -> dict[str, Part]:
    """Return the plug-in parts that the settings choose, and every callback, by name."""
    names = [values[key] for key in ("MTL.BACKBONE_TYPE", "MODEL.HEAD", "LOSS.NORMAL")]
    names += values["TRAIN.AUGMENT"]
    if len(values["MTL.TASKS"]) > 1:
        names.append(values["MODEL.FUSION"])
    for task in values["MTL.TASKS"]:
        names += [values.get(f"TASKS.{task}.KIND", task), values.get(f"TASKS.{task}.LOSS")]
    return {name: part for name, part in PARTS.items() if name in names or part.role == CALLBACK}


def options_of(values: Values, name: str) -> dict[str, Any]:
    """Return the keyword arguments for the constructor of the part `name`."""
    if name not in PARTS:
        return {}
    return {
        option.name.lower(): values.get(f"OPTIONS.{name}.{option.name}", option.default)
        for option in PARTS[name].options
    }
