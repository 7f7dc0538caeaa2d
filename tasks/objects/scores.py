"""The scores of objects. They follow from integers, whose sums are the same in any order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unite.tasks.objects.matching import MISTAKES, Matching

# Each figure's title in a table, and its format.
COLUMNS = {
    "PQ": ("PQ %", ".1f"),
    "F1": ("F1 %", ".1f"),
    "count_error": ("Count error %", ".1f"),
    **{key: (key.capitalize(), ",") for key in ("true", "predicted", "matched", *MISTAKES)},
}

_COUNTS = ("true", "predicted", "matched", *MISTAKES, "iou", "miscounted")
N_COUNTS = len(_COUNTS)
_WHOLE = 2**32  # what an IoU of 1 adds to `iou`


def counts_of(
    matching: Matching, classes: tuple[np.ndarray, np.ndarray] | None = None, n_classes: int = 1
) -> np.ndarray:
    """Return one image's counts, with a row for each class.

    `classes` are those of the predicted and of the true objects. A match counts only if the two
    agree. Without them, all objects are of one class.
    """
    predicted, true = classes or (0 * matching.areas, 0 * matching.true_areas)
    matches = matching.matches
    matches = matches.where(predicted[matches.predicted] == true[matches.true])
    predicted_mistakes, true_mistakes = matching.mistakes()
    members = [true, predicted[matching.counted(matches)], true[matches.true]]
    members += [true[true_mistakes == code] for code in range(1, len(MISTAKES))]
    members.append(predicted[predicted_mistakes == len(MISTAKES)])
    counts = [np.bincount(of_kind, minlength=n_classes) for of_kind in members]
    iou = np.zeros(n_classes, np.int64)
    np.add.at(iou, true[matches.true], matches.shared * _WHOLE // matches.union)
    return np.stack([*counts, iou, abs(counts[0] - counts[1])], axis=1)


def figures_of(row: Sequence[int]) -> dict[str, float]:
    """Return the figures of `COLUMNS` from a row of counts. One with nothing to count is NaN."""
    counts = dict(zip(_COUNTS, row, strict=True))
    both = counts["true"] + counts["predicted"]
    return {
        "PQ": _percent(2 * counts.pop("iou"), both * _WHOLE),
        "F1": _percent(2 * counts["matched"], both),
        "count_error": _percent(counts.pop("miscounted"), counts["true"]),
        **counts,
    }


def object_rows(by_run: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, str, dict[str, float]]]:
    """Return a table's rows from each run's `objects`: a title, the run, and its figures.

    All objects come first, and then each class, if there are several.
    """
    rows = [("All objects", run, {k: of[k] for k in COLUMNS}) for run, of in by_run.items()]
    with_classes = {run: of["classes"] for run, of in by_run.items() if len(of["classes"]) > 1}
    for name in dict.fromkeys(name for classes in with_classes.values() for name in classes):
        rows += [(name, run, of[name]) for run, of in with_classes.items() if name in of]
    return rows


def _percent(part: int, whole: int) -> float:
    return 100 * part / whole if whole else math.nan
