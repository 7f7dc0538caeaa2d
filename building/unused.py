"""Finding the settings that can have no effect, and warning of those that were given."""

from collections.abc import Collection, Iterable

from yacs.config import CfgNode

from unite.building.named_tasks import involved, kind_of, option_keys
from unite.building.parts import parts_in_use
from unite.modules.backbones import backbone_named
from unite.modules.fusion.table import FUSIONS, NoFusion
from unite.settings.layers import AUTO, Layer, flatten
from unite.settings.schema import SCHEMA, TASK_SETTINGS, TRAINING, has
from unite.tasks import KINDS
from unite.utils.logs import log


def warn_of_unused(cfg: CfgNode, layers: Iterable[Layer], trained: bool = False) -> None:
    """Warn of the settings in `layers` that have no effect, with one line for each reason.

    If the model is already `trained`, the settings that only training reads have none.
    """
    given = _given(layers)
    reasons = without_effect(cfg, given, [key for key in given if given[key]])
    if cfg.PIXEL_SIZE and not trained:
        reasons["PIXEL_SIZE"] = "on training. Give it to predict or measure, for true sizes"
    if trained:  # measuring reads a sensor's depth, whatever the tasks
        reasons = {key: why for key, why in reasons.items() if not key.startswith("LABELS.DEPTH_")}
    by_reason: dict[str, list[str]] = {}
    for key in given:
        if reason := "after training" if trained and has(key, TRAINING) else reasons.get(key):
            by_reason.setdefault(reason, []).append(key)
    for reason, keys in by_reason.items():
        log.warning("%s %s no effect %s.", ", ".join(keys), "have" if keys[1:] else "has", reason)


def without_effect(
    cfg: CfgNode, keys: Iterable[str], for_other_tasks: Collection[str] = ()
) -> dict[str, str]:
    """Return those of `keys` that have no effect, each with words that complete "no effect ...".

    The keys `for_other_tasks` are left out if they could have an effect on other tasks.
    """
    values = flatten(cfg)
    backbone = backbone_named(cfg.MTL.BACKBONE_TYPE)
    in_use = parts_in_use(values)
    values |= {
        "n_stages": backbone.n_stages,
        "head": cfg.MODEL.HEAD or backbone.head,
        "is_transformer": backbone.is_transformer,
        "has_fixed_stride": backbone.has_fixed_stride,
        "has_fusion_layers": FUSIONS[cfg.MODEL.FUSION] is not NoFusion,
    }
    of_tasks = {key for kind in KINDS.values() for key in kind.run_settings}
    of_tasks |= {option.overrides for kind in KINDS.values() for option in kind.options}
    read = {f"TASKS.{t}.{option}" for t in values["MTL.TASKS"] for option in TASK_SETTINGS}
    for name in involved(values):
        read |= {f"TASKS.{name}.KIND", *option_keys(values, name).values()}
        read |= set(kind_of(values, name).run_settings)
    may_derive_normals = values["DATASET_NAME"] == "folder" and "NORMAL_PROTOCOL" in read
    if may_derive_normals or "depth" in cfg.INPUT_BANDS:
        read |= {option.overrides for option in KINDS["depth"].options}
        read |= {f"TASKS.depth.{option.name}" for option in KINDS["depth"].options}
    unused = {}
    for key in keys:
        if key.startswith("OPTIONS."):
            part = key.split(".")[1]
            reasons = [] if part in in_use else [f"unless a setting chooses {part}"]
        elif key in of_tasks or key not in SCHEMA:
            idle = key not in read and key not in for_other_tasks
            reasons = [f"on the tasks {', '.join(values['MTL.TASKS'])}"] if idle else []
        else:
            tested = values
            if key in for_other_tasks:
                tested = values | {"MTL.TASKS": SCHEMA["MTL.TASKS"].default}
            reasons = [need.otherwise for need in SCHEMA[key].needs if not need.holds(tested)]
        if reasons:
            unused[key] = reasons[0]
    return unused


def _given(layers: Iterable[Layer]) -> dict[str, bool]:
    """Return each key that the user set, with whether MTL.TASKS was chosen after it.

    A recipe serves any choice of tasks, so its settings for other tasks are no mistake.
    """
    for_other_tasks: dict[str, bool] = {}
    for values in (layer.parsed() for layer in layers if not layer.stored):
        if "MTL.TASKS" in values:
            for_other_tasks = dict.fromkeys(for_other_tasks, True)
        for_other_tasks |= dict.fromkeys(values, values.get("MTL.TASKS") == AUTO)
    return for_other_tasks
