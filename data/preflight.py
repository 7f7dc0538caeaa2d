"""The cheap checks that come before a run's first step."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from unite.data.frames import Frames, spread
from unite.data.labels import VOID, ClassMap, LabelKind
from unite.utils.errors import UserError

_N_FRAMES = 8


def refuse_problems(frames: Frames, skip_bad: bool = False) -> None:
    if problems := [*frames.problems, *(() if skip_bad and len(frames) else frames.missing)]:
        more = f" `unite check` lists this and {len(problems) - 1} more." if problems[1:] else ""
        raise UserError(problems[0] + more)


def skipped_as_incomplete(frames: Frames, split: str) -> list[str]:
    """A warning, if any were."""
    count = f"Skipped {frames.n_incomplete} {split} frames that lack a file."
    return [f"{count} The first: {first}" for first in frames.missing[:1]]


def try_some(frames: Frames, kinds: Mapping[str, LabelKind], skip_bad: bool = False) -> list[str]:
    """Read a few frames, which shows a wrong encoding. Returns warnings."""
    doubts: dict[str, str] = {}
    for index in spread(frames, _N_FRAMES):
        with suppress(*[UserError] * skip_bad):
            image, own = frames.examine(index)
            for doubt in own:
                doubts.setdefault(doubt, f"In {frames.name(index)}, {doubt}.")
            for task, name in frames.labelled(index).items():
                label = frames.label(index, task, kinds[task], (image.height, image.width))
                if found := kinds[task].doubt(label):
                    doubts.setdefault(found, f"In {name}, {found}.")
    return list(doubts.values())


def check_hold_out(parts: Mapping[str, Frames], tasks: Collection[str]) -> None:
    """Where only some images are labelled, a hold-out may take all of a task's labels, or none."""
    for part, frames in parts.items():
        for task in tasks:
            if not any(task in frames.labelled(index) for index in range(len(frames))):
                raise UserError(
                    f"TRAIN.HOLDOUT leaves no {task} label for {part}. "
                    f"Change the share, label more images, or drop {task} from MTL.TASKS."
                )


def refuse_ignored_foreground(frames: Frames, kinds: Mapping[str, LabelKind]) -> None:
    """Two classes saved as black and white would train with the white one void.

    In a sound set this reads only as far as the first mask with the second class.
    """
    for task, kind in kinds.items():
        if not isinstance(kind, ClassMap) or (kind.n_classes, kind.ignore_label) != (2, VOID):
            continue
        white = None
        for index in range(len(frames)):
            name = frames.labelled(index).get(task)
            if name and not name.endswith((".csv", ".json")):  # which name their classes
                try:
                    label = frames.label(index, task, kind, None)
                except UserError:  # which is told, or skipped, when the frame is read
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
