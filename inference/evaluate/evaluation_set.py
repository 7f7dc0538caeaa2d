"""The data, tasks and classes on which several trained models can all be scored."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from unite.building import build, splits
from unite.building.datasets import DATASETS, own_folder
from unite.building.named_tasks import class_name_keys, infers_classes, labels_of, stated_classes
from unite.building.resolve import resolve
from unite.data.formats.class_names import places_of_classes
from unite.data.sampling.samples import Samples
from unite.data.splits.seen import Seen
from unite.inference.trained import Trained, load_trained, record_at, settings_at
from unite.settings.layers import Layer, flatten
from unite.settings.schema import FIXED, TRAINING, has
from unite.tasks import Task
from unite.utils.errors import UserError
from unite.utils.logs import log

_HOLDOUT = "TRAIN.HOLDOUT"
_OF_THE_DATA = (
    *("DATASET_", "LABELS.", "BLOCKS.", "TEST.", "ROOMS.", "TASKONOMY.", "TASKS."),
    *(_HOLDOUT, "SKIP_BAD_FRAMES", "CAMERA", "IGNORE_LABEL"),
)


@dataclass(frozen=True)
class EvaluationSet:
    """The frames, tasks and classes that every model in a comparison is scored on."""

    layer: Layer  # the settings that the user gave
    split: str | None
    data: Mapping[str, Any]  # the data set's settings, including its class names
    tasks: Sequence[str]
    unscored: Mapping[str, Sequence[int]]  # by task, the data's classes that some model lacks
    seen: Seen  # what any of the models has trained on, and what the last one held out

    def load(self, place: Path, device: torch.device) -> tuple[Trained, Samples]:
        """Load a model in this data's settings, tasks and class order, and its samples to score."""
        overrides = self.layer.parsed()
        tasks = {"MTL.TASKS": [name for name in settings_at(place).MTL.TASKS if name in self.tasks]}
        for_model = {
            k: v for k, v in overrides.items() if k != "DATASET_NAME" and not _names_classes(k)
        }
        trained = load_trained(place, device, [Layer(tasks | for_model, self.layer.source)])
        changes = {**self.data, "MTL.N_OUTPUT_PER_TASK": []}
        cfg = resolve([Layer(flatten(trained.cfg), str(place)), Layer(changes, self.layer.source)])
        keys = class_name_keys(flatten(cfg))
        for name, task in (scored := build.tasks(cfg)).items():
            task.unscored = self.unscored.get(name, ())
            model_classes = trained.tasks[name].class_names
            if task.class_names != model_classes and keys[name] not in overrides:
                trained.predictor.renumber(name, places_of_classes(task.class_names, model_classes))
        samples = splits.validation_samples(cfg, self.split, self.seen, self.unscored)
        return replace(trained, cfg=cfg, tasks=scored), samples


def find_evaluation_set(
    places: Mapping[str, Path], layer: Layer, split: str | None, same_tasks: bool = True
) -> EvaluationSet:
    """Choose the data, tasks and classes on which the models at `places` can all be scored.

    The data is the last model's, with the changes in `layer`. If `same_tasks` is false, each model
    keeps those of its tasks that the data has labels for.
    """
    models = {name: settings_at(place) for name, place in places.items()}
    overrides = layer.parsed()
    stored = {key: value for cfg in models.values() for key, value in flatten(cfg).items()}
    if "DATASET_DIR" in overrides:  # only an older run's own data is read as that run read it
        stored["LABELS.JOIN"] = True
    values = stored | overrides
    data = {key: value for key, value in values.items() if _is_of_the_data(key)}
    has_val = DATASETS[values["DATASET_NAME"]].has_split(values, "val")
    *rivals, last = (splits.seen_by(record_at(place)) for place in places.values())
    if _HOLDOUT in overrides:  # which replaces the hold-out that the last model stored
        seen = Seen(rivals=(*rivals, last))
    else:
        seen = replace(last, rivals=tuple(rivals))
        # A smaller hold-out is a subset of a larger one, so no model trained on the smallest.
        shares = [cfg.TRAIN.HOLDOUT for cfg in models.values()]
        if any(shares) and not has_val:
            shares = [share or splits.HELD_OUT for share in shares]
        data[_HOLDOUT] = min(shares)
    data["TRAIN.SPLIT_BY_CLASS"] = True  # for all models alike. A stored hold-out stays as it is
    if not all(cfg.TRAIN.SPLIT_BY_CONTENT for cfg in models.values()):
        data["TRAIN.SPLIT_BY_CONTENT"] = False  # only its names tell what that model trained on
    tasks = {name: build.tasks(cfg) for name, cfg in models.items()}
    kept = overrides.get("MTL.TASKS") or _tasks_to_score(tasks, values, same_tasks)
    _refuse_other_protocols(models, tasks, kept)

    unscored = {}
    known = [name for name in kept if any(name in by_name for by_name in tasks.values())]
    for task, key in class_name_keys(values | {"MTL.TASKS": known}).items():
        class_lists = [by_name[task].class_names for by_name in tasks.values() if task in by_name]
        data[key] = (
            overrides.get(key) or list(stated_classes(values | {key: []}, task)) or stored[key]
        )
        if key not in overrides:
            if infers_classes(values, task):  # a class may exist, yet not occur in these labels
                for names in class_lists:
                    matches = zip(names, places_of_classes(names, data[key]), strict=True)
                    data[key] = [*data[key], *(name for name, place in matches if place is None)]
            unscored[task] = _not_in_common(task, key, data[key], class_lists)
        elif wrong_counts := [len(names) for names in class_lists if len(names) != len(data[key])]:
            raise UserError(
                f"With {key}, classes go by position, but the data has {len(data[key])} and a "
                f"model {wrong_counts[0]}. Leave it out, to match them by name."
            )
    for key in (key for key in stored if key.startswith("INFERENCE.") and key not in overrides):
        if any(flatten(cfg)[key] != stored[key] for cfg in models.values()):
            log.warning("Each model keeps its own %s. To make them alike, give it in --set.", key)
    if data[_HOLDOUT] and has_val and not split:
        log.info("Scoring the hold-out of the training split. For the other, add --split val.")
    elif "DATASET_DIR" in overrides and not (split or has_val):
        log.info("If no model here trained on these images, score them all with --split all.")
    return EvaluationSet(layer, split, data, kept, unscored, seen)


def _names_classes(key: str) -> bool:
    return key.endswith("CLASS_NAMES")


def _is_of_the_data(key: str) -> bool:
    belongs_to_model = (
        has(key, FIXED | TRAINING) or _names_classes(key) or key.endswith("LOSS_FACTOR")
    )
    return key.startswith(_OF_THE_DATA) and not belongs_to_model


def _tasks_to_score(
    tasks: Mapping[str, Mapping[str, Task]], values: Mapping[str, Any], same: bool
) -> list[str]:
    kept, reasons = [], []
    for name, task in {n: t for by_name in tasks.values() for n, t in by_name.items()}.items():
        lacking = [model for model, by_name in tasks.items() if name not in by_name]
        if same and lacking:
            reasons.append(f"{name} is left out, since {lacking[0]} does not have it.")
        elif not _has_labels(values, task.reads):
            reasons.append(f"{name} is left out, since the data has no labels for it.")
        else:
            kept.append(name)
    for model, by_name in tasks.items():
        if not by_name.keys() & kept:
            raise UserError(
                f"No task is left to score {model} on. {' '.join(reasons)} Check DATASET_DIR, "
                "name the plug-in that reads its format in PLUGINS, or score the runs apart."
            )
    for reason in reasons:
        log.warning(reason)
    return kept


def _has_labels(values: Mapping[str, Any], task: str) -> bool:
    if DATASETS[values["DATASET_NAME"]].labels is None:
        return own_folder(values).has_labels(task)
    with suppress(UserError):
        return bool(labels_of(values, task))
    return False


def _refuse_other_protocols(
    models: Mapping[str, CfgNode], tasks: Mapping[str, Mapping[str, Task]], kept: Sequence[str]
) -> None:
    for name in kept:
        by_model = {model: by_name[name] for model, by_name in tasks.items() if name in by_name}
        fixed = {f"TASKS.{name}.KIND": [task.kind for task in by_model.values()]}
        for key in {key for task in by_model.values() for key in task.protocol if has(key, FIXED)}:
            fixed[key] = [flatten(models[model])[key] for model in by_model]
        for key, values in fixed.items():
            if len(set(values)) > 1:
                raise UserError(
                    f"The {name} of {' and '.join(by_model)} cannot be scored alike: {key} is "
                    f"{' and '.join(values)}. Score them apart, or leave it out of MTL.TASKS."
                )


def _not_in_common(
    task: str, key: str, names: Sequence[str], models: Sequence[Sequence[str]]
) -> list[int]:
    """Return the indices of the data's classes that at least one model lacks."""
    matched = [places_of_classes(names, classes) for classes in models]
    unscored = [i for i in range(len(names)) if any(places[i] is None for places in matched)]
    if len(names) - len(unscored) < 2:
        raise UserError(
            f"The {task} classes of the data ({', '.join(names[:4])}...) and of the model "
            f"({', '.join(models[0][:4])}...) have under two names in common. Check DATASET_DIR; "
            f"if only the names differ, add --set '{key}=[]'."
        )
    if unscored:
        log.warning(
            "%s is scored on %d of the data's %d classes. A model lacks the others, so their "
            "pixels do not count: %s.",
            *(task, len(names) - len(unscored), len(names), ", ".join(names[i] for i in unscored)),
        )
    pairs = zip(models, matched, strict=True)
    if unknown := {
        n: 0 for classes, places in pairs for i, n in enumerate(classes) if i not in places
    }:
        log.warning(
            "The data has no %s class %s, so a model's next choice counts in its place.",
            *(task, ", ".join(unknown)),
        )
    return unscored
