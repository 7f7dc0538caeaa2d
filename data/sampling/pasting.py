"""Paste copies of a view's objects into it, so that more objects touch and hide each other."""

from collections.abc import Mapping

import numpy as np

from unite.data.labels import LabelKind, ObjectMap


def with_pasted_objects(
    sample: dict[str, np.ndarray], kinds: Mapping[str, LabelKind], parity: int
) -> dict[str, np.ndarray]:
    """Return `sample` with its mirror image's objects on top, as far as their ids have `parity`.

    A copy is a new object, and brings its pixels and all its labels. Void is never covered. With
    several tasks of objects, the first one's are copied.
    """
    of_objects = [task for task, kind in kinds.items() if isinstance(kind, ObjectMap)]
    if not of_objects:
        return sample
    mirrored = {task: kind.mirrored(sample[task]) for task, kind in kinds.items()}
    mirrored["image"] = sample["image"][:, ::-1]
    ids, copies = sample[of_objects[0]], mirrored[of_objects[0]]
    covered = np.nonzero((copies > 0) & (copies & 1 == parity) & (ids >= 0))
    pasted = {key: np.copy(values) for key, values in sample.items()}
    for key, values in mirrored.items():
        values = values[covered]
        if key in of_objects:
            values = np.where(values > 0, values + sample[key].max(), values)
        pasted[key][covered] = values
    return pasted
