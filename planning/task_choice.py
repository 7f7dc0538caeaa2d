"""Decide whether a plan learns objects, and of which classes. docs/plan.md states the rules."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import own_folder
from unite.building.resolve import resolve
from unite.data.labels import ObjectMap
from unite.planning.measure import sample_objects
from unite.planning.objects import ObjectSample, ObjectSizes
from unite.settings.layers import Layer, flatten
from unite.settings.schema import PER_TASK, has
from unite.training.earlier_run import earlier_settings
from unite.utils.errors import UserError

_TASK = "instances"
_MOST_NAMED = 4  # classes in one list of a reason


class TaskChoice(NamedTuple):
    """What a plan does about objects."""

    settings: dict[str, Any]  # the tasks and the countable classes, where the plan chooses them
    reason: str = ""
    sizes: ObjectSizes | None = None  # if objects are learned


def choose_tasks(cfg: CfgNode, layers: Sequence[Layer], stated: Mapping[str, Any]) -> TaskChoice:
    """Return whether objects join the tasks of `cfg`, and which classes are countable.

    `layers` are what `cfg` was resolved from, and `stated` are the user's own settings.
    """
    tasks = list(cfg.MTL.TASKS)
    of_objects = [n for n, t in build.tasks(cfg).items() if isinstance(t.label_kind, ObjectMap)]
    name = of_objects[0] if of_objects else _TASK
    key, with_objects = f"TASKS.{name}.CLASSES", tasks if of_objects else [*tasks, _TASK]
    earlier = earlier_settings(cfg) if cfg.TRAIN.START_FROM else {}
    to_learn = f"To learn them, add --set 'MTL.TASKS=[{', '.join(with_objects)}]'."
    if not of_objects:
        if _fixes_the_tasks(stated) or not _has_objects(cfg):
            return TaskChoice({})
        if earlier and _TASK not in earlier["MTL.TASKS"] and not stated.get(key):
            return TaskChoice({}, f"Not learned, since the earlier run has none. {to_learn}")

    try:
        every_class = Layer({"MTL.TASKS": with_objects, key: []}, "the plan")
        sample = sample_objects(resolve([*layers, every_class]), name)
    except UserError as error:
        if of_objects:
            raise
        without = f"--set 'MTL.TASKS=[{', '.join(tasks)}]'"
        raise UserError(f"{error} To train without objects, add {without}.") from None
    if "seg" not in tasks:
        sizes = sample.sizes(sample.class_names)
        return TaskChoice({}, "Told apart by flows, all as one class.", sizes)

    countable, words = _countable(sample, stated.get(key), key, earlier)
    touching = sample.touching(countable)
    if touching:
        most = max(touching, key=touching.__getitem__)
        why = f", since {touching[most]:.0%} of those of {most!r} touch another"
    elif of_objects or earlier or stated.get(key):
        why = ""
    elif sample.sizes(countable):
        return TaskChoice({}, f"Not learned, since hardly any of one class touch. {to_learn}")
    else:
        return TaskChoice({}, f"Not learned, since no class is countable. {words}")
    settings = {"MTL.TASKS": with_objects, key: countable}
    return TaskChoice(settings, f"Told apart by flows{why}. {words}", sample.sizes(countable))


def _fixes_the_tasks(stated: Mapping[str, Any]) -> bool:
    """Return whether the user has named the tasks, or given a list with an entry for each."""
    lists = {key: value for key, value in stated.items() if has(key, PER_TASK)}
    if len(lists.get("MTL.WEIGHT_PER_TASK", ())) == 1:  # which is for all tasks
        del lists["MTL.WEIGHT_PER_TASK"]
    return "MTL.TASKS" in stated or any(lists.values())


def _has_objects(cfg: CfgNode) -> bool:
    return cfg.DATASET_NAME == "folder" and own_folder(flatten(cfg)).has_labels(_TASK)


def _countable(
    sample: ObjectSample, stated: Sequence[str] | None, key: str, earlier: Mapping[str, Any]
) -> tuple[list[str], str]:
    """Return the countable classes, and a sentence about them."""
    if stated is not None:
        return list(stated) or sample.class_names, f"You set {key}={stated}."
    left_out = sample.uncountable()
    if counted := earlier.get(key):
        known = earlier.get("TASKS.seg.CLASS_NAMES", earlier["CLASS_NAMES"])
        left_out = dict.fromkeys(known, "as in the earlier run") | left_out
        left_out = {name: why for name, why in left_out.items() if name not in counted}
    countable = [name for name in sample.class_names if name not in left_out]
    words = [f"Countable: {_listed(countable)}."] if countable else []
    groups: dict[str, list[str]] = {}
    for name in (name for name in sample.class_names if name in left_out):
        groups.setdefault(left_out[name], []).append(name)
    if groups:
        lists = "; ".join(f"{_listed(names)}, {why}" for why, names in groups.items())
        words.append(f"Not countable: {lists}. {key} changes that.")
    return countable, " ".join(words)


def _listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + rest
