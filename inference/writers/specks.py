"""Which regions of a mask are too small to get a polygon, in every format."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from unite.inference.writers.tracing import components

LEAST_AREA = 6  # pixels
# A speck has under _SPECK pixels, and under _OF_TYPICAL of a typical region's, so that a mask of
# small things keeps them. Together, specks are at most a share of all but the commonest class.
_SPECK, _OF_TYPICAL, _ALL_SPECKS = 200, 0.1, 0.02


def are_specks(areas: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return which of a mask's regions are specks, given the area and the class of each."""
    rarer = np.sort(areas[classes != np.bincount(classes, areas, minlength=1).argmax()])
    if not (total := rarer.sum()):
        return np.zeros(len(areas), bool)
    # The typical region is that of the median pixel.
    typical = rarer[rarer.cumsum().searchsorted([(total - 1) // 2, total // 2], "right")].mean()
    rising = np.sort(areas)
    first_too_many = rising[rising.cumsum().searchsorted(_ALL_SPECKS * total, "right")]
    return areas < min(_SPECK, _OF_TYPICAL * typical, first_too_many)


class _Runs(NamedTuple):
    """A strip as runs, which are the stretches of one value within a row."""

    starts: np.ndarray  # in the flattened strip
    lengths: np.ndarray
    values: np.ndarray
    pieces: np.ndarray  # the number of each run's connected area within the strip


class Specks:
    """Finds the specks of a mask of any size, and then takes them out, a strip at a time.

    Attributes:
        count: How many specks there are.
        shares: By class id, the share of the class's pixels that are in specks.

    Args:
        strips: The mask from top to bottom.
        no_data: The value of the pixels that have no class.
    """

    def __init__(self, strips: Iterable[np.ndarray], no_data: int) -> None:
        piece_areas, piece_values, links = [], [], [np.empty((2, 0), int)]
        n_pieces, above = 0, None
        for strip in strips:
            runs, width = _runs(strip), strip.shape[1]
            piece_areas.append(np.bincount(runs.pieces, runs.lengths))
            piece_values.append(np.empty(len(piece_areas[-1]), strip.dtype))
            piece_values[-1][runs.pieces] = runs.values
            pixels = np.arange(width) + np.array([[0], [strip.size - width]])
            first, last = n_pieces + runs.pieces[runs.starts.searchsorted(pixels, "right") - 1]
            if above is not None:
                pairs = np.stack([above[0], first])[:, above[1] == strip[0]]
                links.append(pairs[:, np.diff(pairs, prepend=-1).any(0)])
            n_pieces, above = n_pieces + len(piece_areas[-1]), (last, strip[-1].copy())

        regions = components(n_pieces, *np.concatenate(links, axis=1))
        areas = np.bincount(regions, np.concatenate(piece_areas))
        classes = np.empty(len(areas), int)
        classes[regions] = np.concatenate(piece_values)
        is_speck = classes != no_data
        areas, classes = areas[is_speck], classes[is_speck]
        is_speck[is_speck.copy()] = are_small = are_specks(areas, classes) | (areas < LEAST_AREA)
        self._no_data, self._is_speck = no_data, is_speck[regions]
        self.count = int(are_small.sum())
        self.shares = np.bincount(classes, areas * are_small) / np.bincount(classes, areas).clip(1)

    def removed_from(self, strips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the same strips again, with each speck's pixels given to a neighbour in their row.

        Where the row has no such neighbour, they become no-data.
        """
        n_pieces = 0
        for strip in strips:
            runs = _runs(strip)
            is_speck = self._is_speck[n_pieces + runs.pieces]
            n_pieces += int(runs.pieces.max()) + 1
            specks, kept = np.flatnonzero(is_speck), np.flatnonzero(~is_speck)
            values, rows = (
                np.where(is_speck, self._no_data, runs.values),
                runs.starts // len(strip.T),
            )
            if len(kept):
                following = kept.searchsorted(specks)
                for side in (following, following - 1):
                    neighbours = kept[side.clip(0, len(kept) - 1)]
                    is_beside = rows[neighbours] == rows[specks]
                    is_beside &= values[neighbours] != self._no_data
                    values[specks[is_beside]] = values[neighbours[is_beside]]
            yield values.astype(strip.dtype).repeat(runs.lengths).reshape(strip.shape)


def regions_of(mask: np.ndarray) -> np.ndarray:
    """Number the connected areas of one value, from 1."""
    runs = _runs(mask)
    return (runs.pieces + 1).repeat(runs.lengths).reshape(mask.shape)


def _runs(strip: np.ndarray) -> _Runs:
    width, is_start = strip.shape[1], np.ones(strip.shape, bool)
    np.not_equal(strip[:, 1:], strip[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    values = strip.ravel()[starts]
    # Of two runs that touch, one starts just above or just below the other.
    these, those = [], []
    for step in (-width, width):
        runs = np.flatnonzero((starts + step >= 0) & (starts + step < strip.size))
        neighbours = starts.searchsorted(starts[runs] + step, "right") - 1
        is_joined = values[runs] == values[neighbours]
        these.append(runs[is_joined])
        those.append(neighbours[is_joined])
    pieces = components(len(starts), np.concatenate(these), np.concatenate(those))
    return _Runs(starts, np.diff(starts, append=strip.size), values, pieces)
