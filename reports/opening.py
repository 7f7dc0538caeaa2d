"""The plain sentences that open a report: how good, what fails, and what to label next."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from unite.reports.examples import Rows
from unite.reports.gains import Run
from unite.tasks import Instances, Task
from unite.tasks.class_scores import class_scores
from unite.tasks.intervals import stored_intervals
from unite.tasks.objects.matching import MISTAKES
from unite.tasks.seg import confusion_cells
from unite.utils.text import interval_in_words, short

_FEW_IMAGES = 10  # below which the page asks for more validation images
# For each mistake with objects: what it is, with a place for its count, and what to label for it.
_OBJECT_MISTAKES = {
    "merged": ("merging neighbours ({} of {} true objects)", "in which objects touch"),
    "split": ("splitting one into several ({} of {} true objects)", "with large or long objects"),
    "missed": ("missing one ({} of {} true objects)", "with small or faint objects"),
    "false": (
        "marking a false one ({} of {} predicted objects)",
        "with things that look like objects",
    ),
}


class _Mistake(NamedTuple):
    pixels: int
    other: str  # the class that the weakest one is mixed up with
    words: str


def opening(run: Run, extremes: Rows) -> list[str]:
    """Return the sentences. `extremes` are the best and worst images, if there are pictures."""
    scores = "; ".join(_score(run, task) for task in run.tasks.values())
    findings = [*filter(None, (_commonest_mistake(run, extremes), _weakest_class(run, extremes)))]
    faults, remedies = zip(*(findings or [_worst_image(extremes)]), strict=True)
    fault, remedy = ". ".join(faults), "; then ".join(remedies)
    if run.n_scored < _FEW_IMAGES:
        remedy += ", and more validation images too, since so few give no firm score"
    images = f"{run.n_scored:,} image{'s' * (run.n_scored != 1)}"
    return [f"On {images}, {scores}.", f"{fault}.", f"Next, {remedy}."]


def _score(run: Run, task: Task) -> str:
    if np.isnan(value := run.metrics[task.headline]):
        return f"{task.name} has no labels to be scored on"
    interval = interval_in_words(stored_intervals(run.details).get(task.headline))
    if isinstance(task, Instances):
        off = run.details[task.name]["objects"]["count_error"]
        count = f", and its counts are off by {off:.1f}%" if np.isfinite(off) else ""
        return (
            f"the quality of the model's objects is {short(value)} out of 100 "
            f"({task.headline}, {interval}){count}"
        )
    if "class_iou" not in run.details[task.name]:
        unit = task.unit_of(task.headline) or task.headline
        return f"the model's {task.name} scores {short(value)} {unit} ({interval})"
    masks = f"{task.name} masks" if task.prefix else "masks"
    return (
        f"the overlap of the model's {masks} with the labelled ones is {short(value)} out of 100 "
        f"({task.headline}, {interval})"
    )


def _commonest_mistake(run: Run, extremes: Rows) -> tuple[str, str] | None:
    """Describe what most often goes wrong with objects, and what to label for it."""
    counts = [
        (details["objects"][mistake], task, mistake)
        for task, details in run.details.items()
        if isinstance(run.tasks.get(task), Instances)
        for mistake in MISTAKES
        if details["objects"][mistake]
    ]
    if not counts:
        return None
    count, task, mistake = max(counts)
    total = run.details[task]["objects"]["predicted" if mistake == "false" else "true"]
    fault, images = _OBJECT_MISTAKES[mistake]
    fault = "The commonest mistake with objects is " + fault.format(f"{count:,}", f"{total:,}")
    if rows := extremes.get(task):
        fault += f", and the worst image is {rows[-1]['name']}"
    return fault, f"label more training images {images}"


def _weakest_class(run: Run, extremes: Rows) -> tuple[str, str] | None:
    """Describe the labelled class with the lowest IoU, and what to label for it."""
    classes = [
        (scores["iou"], -scores["pixels"], task, number, name)
        for task, details in run.details.items()
        if "class_iou" in details
        for number, (name, scores) in enumerate(class_scores(details).items())
        if scores["pixels"]
    ]
    if not classes:
        return None
    iou, _, task, number, name = min(classes)
    if not (mistakes := _mistakes(run.details[task], number)):
        return "No class fails: every labelled pixel is right", "label images of other scenes"
    told = ", and ".join(mistake.words for mistake in mistakes)
    of_task = f" of {task}" if run.tasks[task].prefix else ""
    remedy = (
        f"label more training images that show “{name}”, ideally beside “{max(mistakes).other}”"
    )
    row = max(extremes.get(task, ()), key=lambda row: row["confused"][number], default=None)
    if row and row["confused"][number]:
        remedy += f", in scenes like {row['name']}"
    return f"The weakest class{of_task} is “{name}” (IoU {iou:.1f}%): {told}", remedy


def _mistakes(details: Mapping[str, Any], number: int) -> list[_Mistake]:
    """Return what a class is most often taken for, and what is most often taken for it."""
    (labels, predictions, pixels), names = confusion_cells(details), list(details["class_iou"])
    mistakes = []
    for side, other_side, words in (
        (labels, predictions, "{} of it is taken for “{}”"),
        (predictions, labels, "{} of what the model marks as this class is really “{}”"),
    ):
        if (wrong := pixels * (side == number) * (other_side != number)).any():
            other = names[other_side[wrong.argmax()]]
            share = wrong.max() / pixels[side == number].sum()
            percent = f"{share:.0%}" if share >= 0.01 else "under 1%"
            mistakes.append(_Mistake(int(wrong.max()), other, words.format(percent, other)))
    return mistakes


def _worst_image(extremes: Rows) -> tuple[str, str]:
    """Say where a model with no classes fails, and what to label for it."""
    if not (worst := [f"{task} on {rows[-1]['name']}" for task, rows in extremes.items() if rows]):
        return (
            "Where it fails cannot be told without pictures",
            "label scenes unlike those you have",
        )
    return f"It is furthest off for {', and for '.join(worst)}", "label more scenes of that kind"
