"""Holding the runs and the sums of things until their last rows have come, in bounded memory."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from unite.measuring.borders import border_sides
from unite.measuring.regions import Step
from unite.measuring.runs import Runs

_MOST_SIDES = 10**6  # of pixels, on one thing's border. A thing with more keeps only its sums
_MOST_RUNS = _MOST_SIDES // 2  # since each run has two such sides
_MOST_HELD = 2**22  # runs of all open things. Past that, the largest keep only their sums
_BATCH = 2**16  # runs of finished things that are measured together
_SIDES_OF_A_RUN = 4  # typically


class Things(NamedTuple):
    """These are finished objects or regions, in the order of their ids."""

    ids: np.ndarray
    values: np.ndarray  # as in `Step`
    sums: np.ndarray  # K×N
    has_runs: np.ndarray
    runs: Runs  # as `shapes_of` takes them, of only the things that have runs


class Gatherer:
    """Gathers each thing's runs and sums from the strips, and gives finished things in batches."""

    def __init__(self) -> None:
        # For each open thing: its sums, its count of runs, and those runs in pieces of 3×N.
        self._sums: np.ndarray = np.empty((0, 0))
        self._sizes: np.ndarray = np.empty(0)
        self._held: list[list[np.ndarray]] = []
        # For each strip whose finished things wait: their ids, values, sums and sizes, and runs.
        self._finished: list[tuple[np.ndarray, ...]] = []

    def add(
        self, runs: Runs, step: Step, sums: Sequence[np.ndarray], is_last: bool
    ) -> Iterator[Things]:
        """Take a strip's runs, their groups, and K arrays of what each run adds to its thing."""
        n_groups, inside = len(step.ids), np.flatnonzero(step.of_runs >= 0)
        groups = np.append(step.of_open, of_runs := step.of_runs[inside])
        earlier = self._sums if len(step.of_open) else np.empty((len(sums), 0))
        totals = np.array(
            [
                np.bincount(groups, np.append(before, added[inside]), n_groups)
                for before, added in zip(earlier, sums, strict=True)
            ]
        )
        sizes = np.bincount(groups, np.append(self._sizes, np.ones(len(inside))), n_groups)
        sizes = _within_limits(sizes, step.is_open)

        spans = np.array([column[inside] for column in runs[1:]], np.int32)
        is_kept = np.isfinite(sizes)
        ends = ((step.ids > 0) & is_kept)[of_runs]
        ended, owners = [spans[:, ends]], [step.ids[of_runs[ends]]]
        places = step.is_open.cumsum() - 1
        held: list[list[np.ndarray]] = [[] for _ in range(step.is_open.sum())]
        for group, pieces in zip(step.of_open.tolist(), self._held, strict=True):
            if is_kept[group] and step.is_open[group]:
                held[places[group]] += pieces
            elif is_kept[group] and step.ids[group]:
                ended.append(np.concatenate(pieces, axis=1))
                owners.append(np.full(ended[-1].shape[1], step.ids[group]))
        going_on = np.flatnonzero((step.is_open & is_kept)[of_runs])
        going_on = going_on[of_runs[going_on].argsort(kind="stable")]
        growing, firsts = np.unique(of_runs[going_on], return_index=True)
        for group, members in zip(growing, np.split(going_on, firsts[1:]), strict=False):
            held[places[group]].append(spans[:, members])
        self._sums, self._sizes, self._held = totals[:, step.is_open], sizes[step.is_open], held

        if (done := step.ids > 0).any():
            finished = step.ids[done], step.values[done], totals[:, done], sizes[done]
            self._finished.append((*finished, np.concatenate(owners), np.hstack(ended)))
        if self._finished and (is_last or sum(len(part[4]) for part in self._finished) > _BATCH):
            yield from self._batches()

    def _batches(self) -> Iterator[Things]:
        columns = (np.concatenate(column, axis=-1) for column in zip(*self._finished, strict=True))
        (ids, values, sums, sizes, owners, spans), self._finished = columns, []
        order = np.lexsort([spans[1], spans[0], owners])
        spans, order = spans[:, order], ids.argsort()
        sizes = np.nan_to_num(sizes[order], posinf=0).astype(np.int64)
        for batch, places in _cut(sizes, sizes, _BATCH):
            counts, chosen, own = sizes[batch], order[batch], spans[:, places].astype(np.int64)
            runs, sides = Runs(np.arange(len(counts)).repeat(counts), *own), np.zeros(len(counts))
            if counts.any():
                sides[: runs.values[-1] + 1] = border_sides(runs)
            # A few runs may have a long border, if they lie one above the other with gaps.
            has_runs = (counts > 0) & (sides <= _MOST_SIDES)
            own, counts = own[:, has_runs[runs.values]], counts * has_runs
            for part, places in _cut(counts, sides * has_runs, _SIDES_OF_A_RUN * _BATCH):
                kept, these = counts[part][has_runs[part]], chosen[part]
                runs = Runs(np.arange(len(kept)).repeat(kept), *own[:, places])
                yield Things(ids[these], values[these], sums[:, these], has_runs[part], runs)


def _cut(counts: np.ndarray, costs: np.ndarray, limit: int) -> Iterator[tuple[slice, slice]]:
    """Cut things into batches that cost about `limit`. Yield the things, and their runs."""
    cuts = np.flatnonzero(np.diff((costs.cumsum() - costs) // limit)) + 1
    firsts = np.append(0, counts.cumsum())
    for start, stop in pairwise([0, *cuts, len(counts)]):
        yield slice(start, stop), slice(firsts[start], firsts[stop])


def _within_limits(sizes: np.ndarray, is_open: np.ndarray) -> np.ndarray:
    """Return the things' counts of runs, with infinity for those whose runs are given up."""
    sizes = np.where(sizes > _MOST_RUNS, np.inf, sizes)
    held = np.flatnonzero(is_open & np.isfinite(sizes))
    held = held[sizes[held].argsort()]
    sizes[held[sizes[held].cumsum() > _MOST_HELD]] = np.inf
    return sizes
