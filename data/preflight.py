"""The cheap checks that come before a run's first step."""

from collections.abc import Collection, Mapping

import numpy as np
from PIL import Image

from unite.data.frames import Frames, spread
from unite.data.labels import VOID, ClassMap, LabelKind
from unite.utils.errors import UserError

_N_FRAMES = 8


def refuse_problems(frames: Frames) -> None:
    if frames.problems:
        others = len(frames.problems) - 1
        more = f" `unite check` lists this and {others} more." if others else ""
        raise UserError(frames.problems[0] + more)


def try_some(frames: Frames, kinds: Mapping[str, LabelKind]) -> list[str]:
    """Read a few frames, which shows a wrong encoding. Returns warnings."""
    doubts: dict[str, str] = {}
    for index in spread(frames, _N_FRAMES):
        frame = frames.read(index, kinds)
        if doubt := image_doubt(frame.image):
            doubts.setdefault(doubt, f"In {frames.name(index)}, {doubt}.")
        for task, label in frame.labels.items():
            if doubt := kinds[task].doubt(label):
                doubts.setdefault(doubt, f"In {frames.labelled(index)[task]}, {doubt}.")
    return list(doubts.values())


def image_doubt(image: Image.Image) -> str | None:
    if np.max(image.getextrema()) <= 16:
        return "the image is almost black. If it holds 10 or 12 bits in 16, stretch it"
    return None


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
            if name := frames.labelled(index).get(task):
                label = frames.label(index, task, kind, None)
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
