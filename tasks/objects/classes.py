"""An object's class is the commonest countable class under it, in the model's segmentation."""

from collections.abc import Sequence

import numpy as np

from unite.data.formats.class_names import BACKGROUND, places_of_classes

OBJECT = "object"  # the class of an object that has no other


class ObjectClasses:
    """The classes that objects can have, and the rule that gives each object one.

    A tie goes to the earlier class. An object with no countable class under it has the last of
    `names`. That is the only countable class if there is just one, and otherwise `object`.

    Args:
        class_names: The segmentation's classes. They are empty if the model has none.
        countable: The names of those that have objects. If empty, all but the background do.
    """

    def __init__(self, class_names: Sequence[str] = (), countable: Sequence[str] = ()) -> None:
        places = sorted({p for p in places_of_classes(countable, class_names) if p is not None})
        places = places or [p for p, name in enumerate(class_names) if name.lower() != BACKGROUND]
        places.sort(key=lambda place: class_names[place] == OBJECT)
        self.places = places  # of the countable classes, among the segmentation's
        self.names = [class_names[place] for place in places]
        if len(places) != 1 and OBJECT not in self.names:
            self.names.append(OBJECT)
        self._by_place = np.full(len(class_names) + 1, -1)  # the last entry is for void
        self._by_place[places] = np.arange(len(places))

    def of(self, ids: np.ndarray, seg: np.ndarray | None) -> np.ndarray:
        """Return the index in `names` of each of the objects 1 to N, from H×W ids and classes."""
        count = int(ids.max(initial=0))
        if seg is None or len(self.names) == 1:
            return np.full(count, len(self.names) - 1)
        return self.elected(self.votes(ids, seg), count)

    def votes(self, ids: np.ndarray, seg: np.ndarray) -> np.ndarray:
        """Return 3×M numbers: an object's id, an index in `names`, and the pixels in both."""
        inside = ids > 0
        classes = self._by_place.take(seg[inside], mode="clip")
        keys = ids[inside].astype(np.int64) * len(self.names) + classes
        pairs, pixels = np.unique(keys[classes >= 0], return_counts=True)
        return np.stack([*np.divmod(pairs, len(self.names)), pixels])

    def elected(self, votes: np.ndarray, count: int) -> np.ndarray:
        """Return what `of` does, from the `votes` of an image's pieces, joined along axis 1."""
        pairs, members = np.unique(votes[0] * len(self.names) + votes[1], return_inverse=True)
        objects, classes = np.divmod(pairs, len(self.names))
        order = np.lexsort((-np.bincount(members, votes[2]), objects))
        winners = order[np.unique(objects[order], return_index=True)[1]]
        elected = np.full(count, len(self.names) - 1)
        elected[objects[winners] - 1] = classes[winners]
        return elected
