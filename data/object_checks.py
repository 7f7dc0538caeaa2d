"""Judge a split's objects by a few of its labels, before a run's first step."""

from pathlib import Path

import numpy as np

from unite.data.frames import Frames
from unite.data.labels import ObjectMap
from unite.data.labels.object_map import Pieces, count_pieces
from unite.utils.errors import UserError
from unite.utils.files import LABEL_SUFFIXES

_N_MASKS, _N_NUMBERS = 12, 100  # either is enough to judge by

# These limits are in separate regions for each number. On the subjects of the benchmarks, that is
# under 1.1 in masks of objects, and from 1.1 to 3.3 in masks of classes.
_DOUBTED, _REFUSED = 1.15, 2.5
_REFUSED_IF_BINARY = 1.5
_FEW_EXTRA = 3  # regions beyond one for each number, which prove nothing


class NoObjectsError(UserError):
    """The training labels hold no object, as when all their shapes are points or crowds."""


def judge_objects(frames: Frames, task: str, kind: ObjectMap, trained_on: bool) -> list[str]:
    """Refuse masks that are clearly of classes, and training labels with no object.

    Returns:
        A warning if the masks may be of classes.
    """
    masks = _sampled_masks(frames, task, kind, trained_on)
    n_numbers, n_pieces = np.sum([(0, 0), *masks.values()], 0)
    if n_pieces < max(_DOUBTED * n_numbers, n_numbers + _FEW_EXTRA):
        return []
    name = max(masks, key=lambda name: masks[name].n_pieces - masks[name].n_numbers)
    count = masks[name].n_numbers
    finding = (
        f"The masks of {task} look like masks of classes: {frames.root / name} has "
        f"{masks[name].n_pieces} separate regions, and only "
        f"{'one number' if count == 1 else f'{count} numbers'} for them."
    )
    limit = _REFUSED_IF_BINARY if n_numbers == len(masks) else _REFUSED
    if n_pieces < max(limit * n_numbers, n_numbers + 2 * _FEW_EXTRA):
        return [f"{finding} Each number is learned as one object. If they are classes, use seg/."]
    raise UserError(
        f"{finding} Put masks of classes in seg/. To learn objects, give each its own number. If "
        f"they really are in so many pieces, give each its own file, in {task}/STEM/."
    )


def _sampled_masks(
    frames: Frames, task: str, kind: ObjectMap, trained_on: bool
) -> dict[str, Pieces]:
    """Count the pieces in some masks that have objects. Shapes and single objects give none."""
    masks, n_read, errors = dict[str, Pieces](), 0, []
    # In a shuffled order, since the images with nothing in them often come first.
    for index in np.random.default_rng(0).permutation(len(frames)).tolist():
        if not (name := frames.labelled(index).get(task)):
            continue
        try:
            ids = frames.label(index, task, kind, None)
        except UserError as error:  # reported or skipped later, when the frame is read
            errors.append(f"{error} ")
            continue
        n_read += 1
        if ids.max() > 0:
            files = frames.label_files(index).get(task, [])
            if len(files) != 1 or Path(name).suffix.lower() not in LABEL_SUFFIXES:
                return masks
            masks[name] = count_pieces(ids)
        is_enough = n_read >= _N_MASKS or sum(n for n, _ in masks.values()) >= _N_NUMBERS
        if is_enough and (masks or not trained_on):
            break
    if trained_on and n_read and not masks:
        classes = f" of the classes in TASKS.{task}.CLASSES" if kind.classes else ""
        raise NoObjectsError(
            f"{''.join(errors[:1])}The training labels of {task} hold no object{classes}, so there "
            "is nothing to learn. Outline some that are not marked as crowds, or drop the task "
            "from MTL.TASKS."
        )
    return masks
