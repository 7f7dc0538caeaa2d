"""Run the cheap checks that come before a run's first step."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np

from unite.data.frames import Frames, spread
from unite.data.labels import VOID, ClassMap, LabelKind
from unite.utils.errors import UserError
from unite.utils.files import LABEL_SUFFIXES

_N_FRAMES = 8


def refuse_problems(frames: Frames, skip_bad: bool = False) -> None:
    """Raise the first problem of a split. With `skip_bad`, missing files are allowed."""
    if problems := [*frames.problems, *(() if skip_bad and len(frames) else frames.missing)]:
        more = f" `unite check` lists this and {len(problems) - 1} more." if problems[1:] else ""
        raise UserError(problems[0] + more)


def skipped_as_incomplete(frames: Frames, split: str) -> list[str]:
    """Return a warning if any frames were skipped because they lack a file."""
    count = f"Skipped {frames.n_incomplete} {split} frames that lack a file."
    return [f"{count} The first: {first}" for first in frames.missing[:1]]


def try_some(frames: Frames, kinds: Mapping[str, LabelKind], skip_bad: bool = False) -> list[str]:
    """Read a few frames to reveal a wrong encoding, and return warnings."""
    doubts: dict[str, str] = {}
    for index in spread(frames, _N_FRAMES):
        with suppress(UserError) if skip_bad else nullcontext():
            image, image_doubts = frames.examine(index)
            for doubt in image_doubts:
                doubts.setdefault(doubt, f"In {frames.name(index)}, {doubt}.")
            for task, name in frames.labelled(index).items():
                label = frames.label(index, task, kinds[task], (image.height, image.width))
                if label_doubt := kinds[task].doubt(label):
                    doubts.setdefault(label_doubt, f"In {name}, {label_doubt}.")
    return list(doubts.values())


def check_hold_out(parts: Mapping[str, Frames], tasks: Collection[str]) -> None:
    """Refuse a hold-out that leaves either part with no label for some task."""
    for part, frames in parts.items():
        for task in tasks:
            if not any(task in frames.labelled(index) for index in range(len(frames))):
                raise UserError(
                    f"TRAIN.HOLDOUT leaves no {task} label for {part}. "
                    f"Change the share, label more images, or drop {task} from MTL.TASKS."
                )


def refuse_one_class(
    frames: Frames,
    kinds: Mapping[str, LabelKind],
    names: Mapping[str, Sequence[str]],
    trained_on: bool,
) -> None:
    """Refuse masks saved as black and white, since white would count as void.

    Labels that are `trained_on` are refused whenever they hold under two classes. `names` are each
    task's classes. In a correct data set, this reads only as far as the second class.
    """
    for task, kind in kinds.items():
        if not isinstance(stored := kind.stored_as, ClassMap):
            continue
        classes, void_in, errors = set[int](), "", []
        # In a shuffled order, since the images with nothing in them often come first.
        for index in np.random.default_rng(0).permutation(len(frames)).tolist():
            if not (name := frames.labelled(index).get(task)):
                continue
            try:
                label = frames.label(index, task, stored, None)
            except UserError as error:  # reported or skipped later, when the frame is read
                errors.append(error)
                continue
            classes.update(np.flatnonzero(stored.count(label)).tolist())
            if len(classes) > 1 or (any(classes) and not trained_on):
                break
            void_in = void_in or (name if (label == stored.invalid).any() else "")
        else:
            is_white = (
                Path(void_in).suffix.lower() in LABEL_SUFFIXES
                and (stored.ignore_label, stored.offset, stored.value_map) == (VOID, 0, ())
                and not any(classes)
            )
            if is_white:
                raise UserError(_white_is_void(task, void_in, names[task]))
            if trained_on and (classes or void_in):
                message = _one_class(task, [names[task][c] for c in classes], void_in)
                raise UserError(f"{errors[0]} {message}" if errors else message)


def _white_is_void(task: str, example: str, names: Sequence[str]) -> str:
    remedy = f"Set {'LABELS' if task == 'seg' else f'TASKS.{task}'}.VALUE_MAP to {{255: 1}}"
    if names[2:]:
        remedy += (
            f" if white is {names[1]}, and name only the classes that the masks have. Or save the "
            f"masks with each class's index, from 0 to {len(names) - 1}"
        )
    return (
        f"The masks, such as {example}, hold only 0 and 255, and 255 is IGNORE_LABEL, so only "
        f"{names[0]} would count. {remedy}."
    )


def _one_class(task: str, present: Sequence[str], void_in: str) -> str:
    holds = f"only one class, {present[0]}" if present else "no class"
    remedy = "Label a second class, or export the labels again if you have"
    if void_in:
        remedy += (
            f". Other pixels are unlabelled, as in {void_in}: if those are a class, correct "
            "IGNORE_LABEL, LABELS.VALUE_MAP, LABELS.OFFSET or LABELS.UNCOVERED"
        )
    return f"The training labels of {task} hold {holds}, so there is nothing to learn. {remedy}."
