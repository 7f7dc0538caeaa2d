"""An object's class is the commonest countable class under it, in the model's segmentation."""

from collections.abc import Iterable, Sequence

import numpy as np

from unite.data.formats.class_names import BACKGROUND, places_of_classes

OBJECT = "object"  # the class of an object that has no other
_AT_A_TIME = 2**20  # pixels that vote, or objects whose classes are elected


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
        step = _AT_A_TIME // ids.shape[1] + 1
        strips = [slice(top, top + step) for top in range(0, len(ids), step)]
        pieces = [] if seg is None else [(ids[rows], seg[rows]) for rows in strips]
        return self.of_pieces(pieces, int(ids.max(initial=0)))

    def of_pieces(self, pieces: Iterable[tuple[np.ndarray, np.ndarray]], count: int) -> np.ndarray:
        """Return what `of` does for `count` objects, from the ids and classes of each piece."""
        classes = np.full(count, len(self.names) - 1, np.int32)
        if len(self.names) > 1 and (votes := [self.votes(*p).astype(np.int32) for p in pieces]):
            for start in range(0, count, _AT_A_TIME):
                stop = min(start + _AT_A_TIME, count)
                some = np.hstack([v[:, (start < v[0]) & (v[0] <= stop)] for v in votes])
                classes[start:stop] = self.elected(some - [[start], [0], [0]], stop - start)
        return classes

    def votes(self, ids: np.ndarray, seg: np.ndarray) -> np.ndarray:
        """Return 3×M numbers: an object's id, an index in `names`, and the pixels in both."""
        ids, seg = ids.ravel(), seg.ravel()
        starts = np.flatnonzero(np.append(True, (ids[1:] != ids[:-1]) | (seg[1:] != seg[:-1])))
        lengths, ids = np.diff(starts, append=len(ids)), ids[starts].astype(np.int64)
        classes = self._by_place.take(seg[starts], mode="clip")
        counts = (ids > 0) & (classes >= 0)
        pairs, runs = np.unique((ids * len(self.names) + classes)[counts], return_inverse=True)
        pixels = np.bincount(runs, lengths[counts]).astype(np.int64)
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
