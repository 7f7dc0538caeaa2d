"""Which plug-in parts some settings use, and the options that the settings give them."""

import re
from collections.abc import Mapping
from typing import Any

from unite.settings.schema import TASK_SETTINGS
from unite.settings.values import of_option, parse
from unite.utils.errors import UserError
from unite.utils.parts import CALLBACK, KIND, OPEN_NAMES, PARTS, WEIGHTING, is_built_in, plugged_in

Values = Mapping[str, Any]


def parts_in_use(values: Values) -> dict[str, Any]:
    """Return the plug-in parts that the settings choose, and every callback, by name."""
    names = [values[key] for key in ("MTL.BACKBONE_TYPE", "MODEL.HEAD", "LOSS.NORMAL")]
    names += values["TRAIN.AUGMENT"]
    if len(values["MTL.TASKS"]) > 1:
        names += [values["MODEL.FUSION"], *values["LOSS.ACROSS_TASKS"]]
    weighting = plugged_in([WEIGHTING]).get(values["MTL.WEIGHTING"])
    if weighting and (len(values["MTL.TASKS"]) > 1 or not weighting.acts_only_on_shared):
        names.append(values["MTL.WEIGHTING"])
    for task in values["MTL.TASKS"]:
        names += [values.get(f"TASKS.{task}.KIND", task), values.get(f"TASKS.{task}.LOSS")]
    return {name: part for name, part in plugged_in().items() if name in names} | PARTS[CALLBACK]


def options_of(values: Values, name: str) -> dict[str, Any]:
    """Return the keyword arguments for the constructor of the part `name`."""
    if not (part := plugged_in().get(name)):
        return {}
    return {
        option.name.lower(): values.get(f"OPTIONS.{name}.{option.name}", option.default)
        for option in part.options
    }


def check_options() -> None:
    """Refuse a plug-in's option that cannot become a setting."""
    kinds = [k for k in PARTS[KIND].values() if not (is_built_in(k) and k.kind in OPEN_NAMES)]
    for name, part in plugged_in().items():
        of_other_kinds = {o.name: o for kind in kinds if kind != part for o in kind.options}
        for option in part.options:
            if not re.fullmatch(r"[A-Z][A-Z0-9_]*", option.name):
                raise UserError(f"Write the option {option.name!r} of {name} in capitals.")
            parse(of_option(option), option.default, option.name, f"The default in {name}")
            differs = of_other_kinds.get(option.name, option) != option
            if part.role == KIND and (differs or option.name in TASK_SETTINGS):
                raise UserError(
                    f"Another kind of task has an option {option.name}. Rename {name}'s."
                )
