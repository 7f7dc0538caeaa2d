"""Warning of settings that were given and can have no effect."""

import logging
from collections.abc import Iterable

from yacs.config import CfgNode

from unite.building.named_tasks import involved, kind_of, option_keys
from unite.building.parts import parts_in_use
from unite.modules.backbones import backbone_named
from unite.modules.fusion.table import FUSIONS
from unite.settings.layers import AUTO, Layer, flatten
from unite.settings.schema import SCHEMA, TASK_SETTINGS, TRAINING, has
from unite.tasks import KINDS

log = logging.getLogger("unite")


def warn_of_unused(cfg: CfgNode, layers: Iterable[Layer], trained: bool = False) -> None:
    """One line for each reason."""
    values, by_reason = flatten(cfg), dict[str, list[str]]()
    backbone, in_use = backbone_named(cfg.MTL.BACKBONE_TYPE), parts_in_use(values)
    values |= {
        "n_stages": backbone.n_stages,
        "head": cfg.MODEL.HEAD or backbone.head,
        "is_transformer": backbone.is_transformer,
        "has_fixed_stride": backbone.has_fixed_stride,
        "has_fusion_layers": FUSIONS[cfg.MODEL.FUSION].layer is not None,
    }
    of_tasks = {key for kind in KINDS.values() for key in kind.run_settings}
    of_tasks |= {option.overrides for kind in KINDS.values() for option in kind.options}
    read = {f"TASKS.{t}.{own}" for t in values["MTL.TASKS"] for own in TASK_SETTINGS}
    for name in involved(values):
        read |= {f"TASKS.{name}.KIND", *option_keys(values, name).values()}
        read |= set(kind_of(values, name).run_settings)
    if values["DATASET_NAME"] == "folder" and "NORMAL_PROTOCOL" in read:  # perhaps from depth
        read |= {option.overrides for option in KINDS["depth"].options}
    for key, for_other_tasks in _given(layers).items():
        if trained and has(key, TRAINING):
            reasons = ["after training"]
        elif key.startswith("OPTIONS."):
            part = key.split(".")[1]
            reasons = [] if part in in_use else [f"unless a setting chooses {part}"]
        elif key in of_tasks or key not in SCHEMA:
            idle = key not in read and not for_other_tasks
            reasons = [f"on the tasks {', '.join(values['MTL.TASKS'])}"] * idle
        else:
            own = values | {"MTL.TASKS": SCHEMA["MTL.TASKS"].default} if for_other_tasks else values
            reasons = [need.otherwise for need in SCHEMA[key].needs if not need.holds(own)]
        for reason in reasons[:1]:
            by_reason.setdefault(reason, []).append(key)
    for reason, keys in by_reason.items():
        log.warning("%s %s no effect %s.", ", ".join(keys), "have" if keys[1:] else "has", reason)


def _given(layers: Iterable[Layer]) -> dict[str, bool]:
    """By key, whether the tasks were chosen after it. A recipe serves any choice of them."""
    given: dict[str, bool] = {}
    for values in (layer.parsed() for layer in layers if not layer.stored):
        given = dict.fromkeys(given, True) if "MTL.TASKS" in values else given
        given |= dict.fromkeys(values, values.get("MTL.TASKS") == AUTO)
    return given
