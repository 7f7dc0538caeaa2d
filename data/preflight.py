"""Run the cheap checks that come before a run's first step."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress

from unite.data.frames import Frames, spread
from unite.data.labels import VOID, ClassMap, LabelKind
from unite.utils.errors import UserError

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


def refuse_ignored_foreground(frames: Frames, kinds: Mapping[str, LabelKind]) -> None:
    """Refuse two-class masks saved as black and white, since white would count as void.

    In a correct data set, this reads only as far as the first mask with the second class.
    """
    for task, kind in kinds.items():
        if not isinstance(kind, ClassMap) or (kind.n_classes, kind.ignore_label) != (2, VOID):
            continue
        white = None
        for index in range(len(frames)):
            name = frames.labelled(index).get(task)
            if name and not name.endswith((".csv", ".json")):  # these name their classes
                try:
                    label = frames.label(index, task, kind, None)
                except UserError:  # reported or skipped later, when the frame is read
                    continue
                if (label == 1).any():
                    break
                white = white or (name if (label == VOID).any() else None)
        else:
            if white:
                raise UserError(
                    f"The masks, such as {white}, hold only 0 and 255, and 255 is IGNORE_LABEL, so "
                    "the second class would be ignored. Set "
                    f"{'LABELS' if task == 'seg' else f'TASKS.{task}'}.VALUE_MAP to {{255: 1}}."
                )
