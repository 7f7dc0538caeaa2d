"""Match one image's predicted objects to its true ones, and name the mistakes."""

from typing import NamedTuple

import numpy as np

# What can be wrong with an object. Its code is its place here plus 1, and 0 stands for nothing.
MISTAKES = ("merged", "split", "missed", "false")
_MERGED, _SPLIT, _MISSED, _FALSE = range(1, 5)


class Pairs(NamedTuple):
    """Pairs of a predicted and a true object that overlap. Each field has an entry a pair."""

    predicted: np.ndarray
    true: np.ndarray
    shared: np.ndarray  # pixels
    union: np.ndarray  # pixels, without those that are void

    def where(self, condition: np.ndarray) -> "Pairs":
        """Return the pairs for which `condition` holds."""
        return Pairs(*(values[condition] for values in self))


class Matching:
    """How the objects of two H×W maps overlap, in a time that is linear in their pixels.

    An object is known by its place in `predicted_ids` or `true_ids`, so ids may have gaps. Two
    objects *match* if their IoU is over 0.5, which leaves each at most one match.

    Args:
        predicted: The predicted ids. Values below 1 are the background.
        true: The true ids, with 0 for the background and −1 for void.
    """

    def __init__(self, predicted: np.ndarray, true: np.ndarray) -> None:
        # A run of pixels that are alike in both maps is handled as one.
        self._shape, predicted, true = true.shape, predicted.ravel(), true.ravel()
        is_start = np.r_[True, (predicted[1:] != predicted[:-1]) | (true[1:] != true[:-1])]
        starts = np.flatnonzero(is_start)
        self._lengths, self._is_void = np.diff(starts, append=len(true)), true[starts] < 0
        self.predicted_ids, self._predicted = _numbered(predicted[starts])
        self.true_ids, self._true = _numbered(true[starts])

        self.areas = _sums(self._predicted, self._lengths)
        self.void_areas = _sums(self._predicted, self._lengths * self._is_void)
        self.true_areas = _sums(self._true, self._lengths)
        self._in_both = (self._predicted >= 0) & (self._true >= 0)
        n_true = max(len(self.true_ids), 1)
        keys = (self._predicted * n_true + self._true)[self._in_both]
        keys, self._pair = np.unique(keys, return_inverse=True)
        of_predicted, of_true = np.divmod(keys, n_true)
        shared = _sums(self._pair, self._lengths[self._in_both])
        union = (self.areas - self.void_areas)[of_predicted] + self.true_areas[of_true] - shared
        self.pairs = Pairs(of_predicted, of_true, shared, union)
        self._is_match = 2 * shared > union
        self.matches = self.pairs.where(self._is_match)

    def counted(self, matches: Pairs) -> np.ndarray:
        """Return whether each predicted object counts: if it has a match, or is not mostly void."""
        is_counted = 2 * self.void_areas <= self.areas
        is_counted[matches.predicted] = True
        return is_counted

    def mistakes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the code of each predicted and each true object's mistake.

        An object *holds* another if it covers over half of it. True objects are merged if one
        predicted object holds several, and split if one holds several predicted objects. The
        other objects with no match are missed if they are true, and false if they are predicted.
        """
        pairs, is_counted = self.pairs, self.counted(self.matches)
        predicted, true = _FALSE * is_counted, np.full(len(self.true_ids), _MISSED)
        predicted[self.matches.predicted] = true[self.matches.true] = 0
        is_held = 2 * pairs.shared > (self.areas - self.void_areas)[pairs.predicted]
        pieces = pairs.where(is_held & is_counted[pairs.predicted])
        members = pairs.where(2 * pairs.shared > self.true_areas[pairs.true])
        for code, held, holders in (
            (_SPLIT, pieces, pieces.true),
            (_MERGED, members, members.predicted),
        ):
            several = held.where(np.bincount(holders)[holders] > 1)
            predicted[several.predicted] = true[several.true] = code
        return predicted, true

    def mistake_map(self) -> np.ndarray:
        """Return H×W codes: of the true object's mistake, or else of the predicted object's."""
        predicted, true = (np.append(codes, 0).astype(np.uint8) for codes in self.mistakes())
        of_true = true[self._true]
        return self._as_map(np.where(of_true, of_true, predicted[self._predicted]))

    def wrong_pixels(self) -> np.ndarray:
        """Return H×W booleans for the pixels of objects that lie outside the object's match."""
        is_counted = np.append(self.counted(self.matches), False)
        is_wrong = (is_counted[self._predicted] | (self._true >= 0)) & ~self._is_void
        is_wrong[self._in_both] = ~self._is_match[self._pair]
        return self._as_map(is_wrong)

    def _as_map(self, of_runs: np.ndarray) -> np.ndarray:
        return of_runs.repeat(self._lengths).reshape(self._shape)


def _numbered(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids above 0 in order, and each entry's place among them, or −1."""
    distinct, places = np.unique(np.append(ids.clip(min=0), 0), return_inverse=True)
    return distinct[1:], places[:-1] - 1


def _sums(places: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Add up the pixels of each place from 0. Those of −1 are left out."""
    return np.bincount(places + 1, pixels)[1:].astype(np.int64)
