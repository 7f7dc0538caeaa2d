"""Decide whether a plan learns objects, and of which classes. docs/plan.md states the rules."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import own_folder
from unite.building.experiment import Overrides, load_experiment
from unite.building.named_tasks import is_of_objects
from unite.building.resolve import resolve
from unite.data.formats.class_names import places_of_classes
from unite.data.labels import ObjectMap
from unite.data.object_checks import NoObjectsError
from unite.planning.measure import sample_objects
from unite.planning.objects import AS_LINES, ObjectSample, ObjectSizes
from unite.settings.arguments import Place, Settings, as_path
from unite.settings.layers import Layer, flatten
from unite.settings.schema import PER_TASK, has
from unite.storage.experiment_file import ExperimentFile, find_experiment
from unite.training.earlier_run import earlier_settings
from unite.utils.errors import UserError
from unite.utils.logs import log, quiet_log
from unite.utils.trial_folders import INSTALLED, OWN_DATA_RECIPE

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
        had_objects = any(is_of_objects(earlier, task) for task in earlier.get("MTL.TASKS", ()))
        if earlier and not had_objects and not stated.get(key):
            return TaskChoice({}, f"Not learned, since the earlier run has none. {to_learn}")

    # The classes say which objects count, even where they are not learned.
    needs_seg = "seg" not in tasks and _has_classes(cfg)
    read = {"MTL.TASKS": [*with_objects, "seg"] if needs_seg else with_objects, key: []}
    try:
        sample = sample_objects(resolve([*layers, Layer(read, "the plan")]), name)
    except UserError as error:
        if of_objects:
            raise
        if isinstance(error, NoObjectsError):
            return TaskChoice({}, "Not learned, since no object is outlined outside a crowd.")
        without = f"--set 'MTL.TASKS=[{', '.join(tasks)}]'"
        raise UserError(f"{error} To train without objects, add {without}.") from None
    settings: dict[str, Any] = {} if of_objects else {"MTL.TASKS": with_objects}
    if "seg" not in read["MTL.TASKS"]:
        sizes = sample.sizes(sample.class_names)
        return TaskChoice(settings, "Told apart by flows, all as one class.", sizes)

    countable, words = _countable(sample, stated.get(key), key, earlier)
    if touching := sample.touching(countable):
        most = max(touching, key=touching.__getitem__)
        words = f", since {touching[most]:.0%} of those of {most!r} touch another. {words}"
    elif of_objects or earlier or stated.get(key):
        if not sample.sizes(countable) and key not in stated:
            countable = [name for name in sample.class_names if sample.sizes([name])]
            words = f"No class looks countable, so all that have objects count. {key} changes that."
        words = f". {words}"
    elif sample.sizes(countable):
        return TaskChoice({}, f"Not learned, since hardly any of one class touch. {to_learn}")
    else:
        return TaskChoice({}, f"Not learned, since none that were measured are countable. {words}")
    if key not in stated:
        settings[key] = countable
    return TaskChoice(settings, f"Told apart by flows{words}", sample.sizes(countable))


def experiment_to_check(place: Place, settings: Settings) -> ExperimentFile:
    """Return the experiment at `place`. A data set's has the tasks that its plan would have."""
    file = find_experiment(place, settings)
    if not (tasks := _tasks_with_objects(place, file)):
        return file
    try:
        choice = _choice_for(file)
    except UserError:  # which checking these labels lists, with any others
        return file._replace(settings=file.settings | {"MTL.TASKS": tasks})
    log.info("Objects: %s", choice.reason)
    return file._replace(settings=file.settings | choice.settings)


def experiment_to_score(place: Place, settings: Settings, predictions: Path) -> ExperimentFile:
    """Return the experiment at `place`. A data set's has objects if `predictions` has them too."""
    file = find_experiment(place, settings)
    if not ((predictions / _TASK).is_dir() and (tasks := _tasks_with_objects(place, file))):
        return file
    file = file._replace(settings=file.settings | {"MTL.TASKS": tasks})
    return file._replace(settings=file.settings | _choice_for(file).settings)


def experiment_to_measure(place: Place, settings: Settings) -> ExperimentFile:
    """Return the experiment at `place`. A data set's has any objects but lines."""
    file = find_experiment(place, settings)
    if not (tasks := _tasks_with_objects(place, file)):
        return file
    key = f"TASKS.{_TASK}.CLASSES"
    with_objects = file._replace(settings=file.settings | {"MTL.TASKS": tasks})
    if key in file.settings or "seg" not in tasks:
        return with_objects
    try:
        with quiet_log():
            sample = sample_objects(with_objects.resolve(), _TASK)
    except NoObjectsError:
        return file
    except UserError:  # such as too few images to train on. Reading the labels tells of any other
        return with_objects
    # Unlike a plan, this keeps the large objects, which would merge as regions where they touch.
    reasons = sample.uncountable()
    countable = [name for name in sample.class_names if name not in reasons or sample.sizes([name])]
    if not sample.sizes([name for name in countable if reasons.get(name) != AS_LINES]):
        log.info("Lines that meet count as one, so the regions of the classes are measured.")
        return file
    log.info("The labels' objects are measured, of the classes %s.", _listed(countable))
    return file._replace(settings=with_objects.settings | {key: countable})


def _tasks_with_objects(place: Place, file: ExperimentFile) -> list[str]:
    """Return a data set's tasks with objects added, or nothing where a plan would not add them."""
    is_data_set = as_path(place).is_dir() and file.path == INSTALLED / OWN_DATA_RECIPE
    if not is_data_set or _fixes_the_tasks(file.settings):
        return []
    with quiet_log():
        cfg = file.resolve()
    return [*cfg.MTL.TASKS, _TASK] if _TASK not in cfg.MTL.TASKS and _has_objects(cfg) else []


def _choice_for(file: ExperimentFile) -> TaskChoice:
    with quiet_log():  # the command gives each warning about the data once
        experiment = load_experiment(file.path, file.folder, Overrides(file.settings))
        return choose_tasks(experiment.cfg, experiment.layers, file.settings)


def _fixes_the_tasks(stated: Mapping[str, Any]) -> bool:
    """Return whether the user has named the tasks, or given a list with an entry for each."""
    lists = {key: value for key, value in stated.items() if has(key, PER_TASK)}
    if len(lists.get("MTL.WEIGHT_PER_TASK", ())) == 1:  # which is for all tasks
        del lists["MTL.WEIGHT_PER_TASK"]
    return "MTL.TASKS" in stated or any(lists.values())


def _has_objects(cfg: CfgNode) -> bool:
    """Return whether the data set has objects, and the user has left their task's name free."""
    values = flatten(cfg)
    is_free = is_of_objects(values, _TASK)
    return is_free and cfg.DATASET_NAME == "folder" and own_folder(values).has_objects()


def _has_classes(cfg: CfgNode) -> bool:
    """Return whether the data set has labels for `seg`, and names their classes."""
    if cfg.DATASET_NAME != "folder":
        return False
    folder = own_folder(flatten(cfg))
    return folder.has_labels("seg") and bool(folder.classes or folder.class_names("seg"))


def _countable(
    sample: ObjectSample, stated: Sequence[str] | None, key: str, earlier: Mapping[str, Any]
) -> tuple[list[str], str]:
    """Return the countable classes, and a sentence about them."""
    if stated is not None:
        places = places_of_classes(stated or sample.class_names, sample.class_names)
        named = [sample.class_names[place] for place in places if place is not None]
        return named, f"You set {key}={stated}."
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
