"""Read masks that have a number for each object."""

from dataclasses import dataclass

import numpy as np

from unite.data.labels.kind import LabelKind, stored_values, without_no_data
from unite.data.sources import FileSource


@dataclass(frozen=True)
class ObjectMap(LabelKind):
    """Read H×W ids: 0 for the background, the objects from 1 with no gap, and −1 for void.

    Args:
        classes: The names of the classes whose objects count. If empty, all do.
    """

    classes: tuple[str, ...] = ()
    invalid = np.array(-1, np.int32)

    def read(self, source: FileSource) -> np.ndarray:
        values = stored_values(source)
        numbers, ids = np.unique(values, return_inverse=True)
        ids = ids.reshape(values.shape).astype(np.int32) + (numbers[0] != 0)
        return without_no_data(self, ids, source)
