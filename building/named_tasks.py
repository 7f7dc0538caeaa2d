"""Building tasks from the settings by dotted key: each task's kind, options and classes."""

import re
from collections import Counter
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torch import nn

from unite.building.datasets import DATASETS, Values, own_folder, root_of
from unite.building.parts import options_of
from unite.data.formats.class_names import as_unquoted, tidy_names
from unite.data.labels import MAX_CLASSES
from unite.data.layouts.folder import class_file
from unite.tasks import KINDS, LOSSES, Instances, Task
from unite.utils.errors import UserError, unknown
from unite.utils.parts import OPEN_NAMES, is_built_in

# Names that no task may have: a sample's keys, the folders beside a task's, and a metric's prefix.
_TAKEN: tuple[str, ...] = ("image", "images", "index", "skipped", "camera", "preview", "validation")
_TAKEN += ("auto", "coco", "labelme", "ply", "overlay", "confidence")
_TAKEN += tuple(dir(nn.ModuleDict()))  # which holds the branches by their tasks' names


def kind_of(values: Values, name: str) -> type[Task]:
    """Return the Task class for the task `name`, after checking its name and its KIND."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in _TAKEN:
        raise UserError(
            f"MTL.TASKS: {name!r} cannot name a task. Choose another, of a-z, 0-9 and underscores."
        )
    default_kind = (DATASETS[values["DATASET_NAME"]].labels or {}).get(name, name)
    kind = values.get(f"TASKS.{name}.KIND", default_kind)
    if kind not in KINDS:
        raise UserError(
            f"MTL.TASKS: {unknown('the task', name, KINDS)} For one of your own, "
            f"set TASKS.{name}.KIND."
        )
    if default_kind in KINDS and kind != default_kind and name not in OPEN_NAMES:
        raise UserError(
            f"TASKS.{name}.KIND is {kind}, but {name} is a {default_kind}. Rename the task."
        )
    return KINDS[kind]


def is_of_objects(values: Values, name: str) -> bool:
    """Return whether the task `name` tells objects apart. Its name alone does not say so."""
    return issubclass(kind_of(values, name), Instances)


def option_keys(values: Values, name: str) -> dict[str, str]:
    """Return the key to read for each option of a task: under TASKS, or a general setting."""
    keys, kind = {}, kind_of(values, name)
    for option in kind.options:
        task_key = f"TASKS.{name}.{option.name}"
        applies = option.overrides and (option.for_all or name == kind.kind)
        inherits = applies and task_key not in values
        keys[option.name] = option.overrides if inherits else task_key
    return keys


def value_in_use(values: Values, key: str) -> Any:
    """Return the value that applies to a key under TASKS or OPTIONS that `values` lacks."""
    section, name, option = key.split(".")
    if section == "OPTIONS":  # the option belongs to a part that the model does not have
        return None
    if option == "KIND":
        return kind_of(values, name).kind
    return values.get(option_keys(values, name).get(option, key))


def involved(values: Values) -> list[str]:
    """Return the names of the tasks, and then of the tasks that their labels are derived from."""
    sources = (_source(values, name) for name in values["MTL.TASKS"])
    return list(dict.fromkeys([*values["MTL.TASKS"], *filter(None, sources)]))


def _source(values: Values, name: str) -> str:
    """Return the name of the task that this task's labels are derived from, or "" for none."""
    default = DATASETS[values["DATASET_NAME"]].derived.get(kind_of(values, name).kind, "")
    return values.get(option_keys(values, name).get("SOURCE", ""), default)


def make_task(values: Values, name: str, as_source: bool = False) -> Task:
    """Build the task `name`. With `as_source`, it only supplies labels for another task."""
    kind = kind_of(values, name)
    arguments = {option.name: option.default for option in kind.options if not option.overrides}
    arguments |= {
        option_name: values[key]
        for option_name, key in option_keys(values, name).items()
        if key in values
    }
    arguments |= {key: values[key] for key in kind.run_settings}
    arguments.pop("SOURCE", None)
    loss = arguments.pop("LOSS", "") or values.get(f"TASKS.{name}.LOSS")
    if not as_source and (source := _source(values, name)):
        arguments["SOURCE"] = make_task(values, source, as_source=True)
    if kind.takes_classes and "seg" in values["MTL.TASKS"]:
        arguments["SEGMENTATION"] = make_task(values, "seg", as_source=True)
    task = kind(name, **{option_name.lower(): value for option_name, value in arguments.items()})
    task.baseline = values.get(f"TASKS.{name}.BASELINE", task.baseline)
    if loss:
        if (kinds := LOSSES[loss].kinds) and kind.kind not in kinds:
            raise UserError(
                f"The loss {loss} is for tasks of the kind {' or '.join(kinds)}, and {name} is a "
                f"{kind.kind}. Change TASKS.{name}.LOSS."
            )
        task.loss = LOSSES[loss](**options_of(values, loss))
    return task


def labels_of(values: Values, name: str) -> str:
    """Return which of the data set's labels a task reads: those of its name, or of its kind."""
    labels, kind = DATASETS[values["DATASET_NAME"]].labels, kind_of(values, name).kind
    if labels is None or labels.get(name) == kind:
        return name
    if kind not in labels:
        raise UserError(f"{values['DATASET_NAME']} has no {kind} labels. Change MTL.TASKS.")
    return kind


def complete_tasks(values: dict[str, Any]) -> None:
    """Store in `values` what the data set decides, so that a checkpoint opens without the data."""
    counts = dict(zip(values["MTL.TASKS"], values["MTL.N_OUTPUT_PER_TASK"], strict=False))
    for name in involved(values):
        if name not in KINDS:
            values[f"TASKS.{name}.KIND"] = kind_of(values, name).kind
        if source := _source(values, name):
            values[f"TASKS.{name}.SOURCE"] = source
        else:
            labels_of(values, name)
        if key := option_keys(values, name).get("CLASS_NAMES"):
            values[key] = _class_names(values, name, key, counts.get(name))
        if not is_built_in(kind_of(values, name)):  # so that editing a default changes no run
            for option in kind_of(values, name).options:
                values.setdefault(f"TASKS.{name}.{option.name}", option.default)
    if "seg" in values["MTL.TASKS"]:
        known = DATASETS[values["DATASET_NAME"]].countable
        countable = [name for name in values[class_name_keys(values)["seg"]] if name in known]
        for name in values["MTL.TASKS"]:
            if countable and is_of_objects(values, name):
                values.setdefault(f"TASKS.{name}.CLASSES", countable)


def _class_names(values: Values, name: str, key: str, count: int | None) -> list[str]:
    """Return a task's class names, from the settings or, failing that, from the data set."""
    file = class_file(name)
    if names := values.get(key):
        source = key
    elif names := list(stated_classes(values, name)):
        source = str(path if (path := Path(values["DATASET_DIR"], file)).exists() else path.parent)
    elif count:
        names = [f"class {i}" for i in range(min(count, MAX_CLASSES + 1))]
        source = "MTL.N_OUTPUT_PER_TASK"
    else:
        DATASETS[values["DATASET_NAME"]].open(values, "train", [])  # report a worse fault first
        hint = own_folder(values).objects_among_masks(name)
        raise UserError(
            f"{root_of(values) / file} does not exist, so the classes are unknown. Write one name "
            f"a line there, or set {key} or MTL.N_OUTPUT_PER_TASK. If a plug-in reads these "
            f"labels, name it in PLUGINS. {hint}".strip()
        )
    if not 2 <= len(names) <= MAX_CLASSES:
        raise UserError(
            f"{source} gives {'only one class' if len(names) < 2 else 'too many classes'}. "
            f"Give 2 to {MAX_CLASSES}, the background among them, and in a file one a line."
        )
    twice, uses = Counter(names).most_common(1)[0]
    if uses > 1:
        raise UserError(f"{source} has {twice!r} {uses} times. Give each class its own name.")
    return names


def class_name_keys(values: Values) -> dict[str, str]:
    """Return the key that holds each segmentation task's class names, by the task's name."""
    keys = {name: option_keys(values, name).get("CLASS_NAMES") for name in involved(values)}
    return {name: key for name, key in keys.items() if key}


def check_class_names(values: Values) -> None:
    """Refuse a data set whose classes differ from those in the settings or the checkpoint."""
    for name, key in class_name_keys(values).items():
        stated = stated_classes(values, name)
        expected = tidy_names(values[key])
        if not stated:
            continue
        if infers_classes(values, name):
            expected = expected[: len(stated)]
        for index, (in_data, in_settings) in enumerate(zip_longest(stated, expected)):
            if in_data != in_settings and not (in_data and as_unquoted(in_data) == in_settings):
                raise UserError(
                    f"Class {index} of this {values['DATASET_NAME']} data set is {in_data!r}, but "
                    f"{key} has {in_settings!r}. Use data with the model's classes; if only the "
                    f"names differ, add --set '{key}=[]'."
                )


def stated_classes(values: Values, name: str) -> tuple[str, ...]:
    """Return the class names that the data set itself states for the task `name`."""
    return tuple(DATASETS[values["DATASET_NAME"]].class_names(values, labels_of(values, name)))


def infers_classes(values: Values, name: str) -> bool:
    """Return whether the data set lists no classes, so that they are inferred from its labels."""
    return DATASETS[values["DATASET_NAME"]].infers_classes(values, labels_of(values, name))
