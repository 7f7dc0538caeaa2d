"""A study's two tables as rounded text, which Markdown, LaTeX and the page all show alike."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from unite.studies.comparison import GAIN
from unite.studies.estimates import POWER

Comparison = Mapping[str, Any]  # the content of comparison.json

_LACKING = "n/a"
_MOST_DECIMALS = 12
_MOST_SEEDS = 999


class Cell(NamedTuple):
    text: str
    detail: str = ""  # the spread or the interval
    bold: bool = False


class Table(NamedTuple):
    name: str
    caption: str
    headings: list[tuple[str, str]]  # each column's task, which may be "", and its heading
    lines: list[list[Cell]]  # each starts with the row's name

    def groups(self) -> list[tuple[str, int]]:
        """Return each task, with the number of neighbouring columns that it spans."""
        return [(task, len([*span])) for task, span in groupby(task for task, _ in self.headings)]


def tables(comparison: Comparison) -> list[Table]:
    """Return the table of scores, and that of paired differences if any row has some."""
    decimals = {key: _decimals(comparison, key) for key in comparison["columns"]}
    scores, differences = _scores(comparison, decimals), _differences(comparison, decimals)
    return [scores, differences] if differences.lines else [scores]


def _decimals(comparison: Comparison, key: str) -> int:
    """Return a column's decimals: the usual ones, and more while they hide a clear difference."""
    rows = comparison["rows"]
    means = {
        name: row["metrics"][key]["mean"] for name, row in rows.items() if key in row["metrics"]
    }
    apart = []  # the pairs of numbers that must not look equal
    for name, row in rows.items():
        if (difference := row["paired"].get(key)) and difference["significant"]:
            apart += [(difference["low"], 0), (difference["high"], 0)]
            apart.append((means[name], means[comparison["against"]]))
    decimals = 2 if key == GAIN else _usual_decimals(means.values())
    while decimals < _MOST_DECIMALS and any(
        a != b and round(a, decimals) == round(b, decimals) for a, b in apart
    ):
        decimals += 1
    return decimals


def _usual_decimals(values: Iterable[float]) -> int:
    """Return two, or as many more as give the largest value three significant digits."""
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0) or 1
    return max(2, 2 - math.floor(math.log10(largest)))


def _number(value: float, decimals: int, signed: bool = False) -> str:
    if not math.isfinite(value):
        return "NaN"
    if not round(value, _MOST_DECIMALS):  # such as the baseline's own Δm
        return f"{0:.{decimals}f}"
    return f"{value:{'+' * signed}.{decimals}f}".replace("-", "−")


def _metric_headings(comparison: Comparison) -> list[tuple[str, str]]:
    return [
        (column["task"], f"{column['heading']} {'↑' if column['larger_is_better'] else '↓'}")
        for column in comparison["columns"].values()
    ]


def _scores(comparison: Comparison, decimals: Mapping[str, int]) -> Table:
    rows = comparison["rows"]
    costs = {"parameters": ("Params (M)", 1e6), "flops": ("GFLOPs", 1e9)}
    if any(row["trained_parameters"] < row["parameters"] for row in rows.values()):
        costs = {
            "parameters": costs["parameters"],
            "trained_parameters": ("Trained (M)", 1e6),
        } | costs
    lines = []
    for name, row in rows.items():
        line = [Cell(name + " ‡" * bool(row["mismatch"])), _seeds(row, len(comparison["seeds"]))]
        for key, (_, unit) in costs.items():
            places = _usual_decimals(other[key] / unit for other in rows.values())
            line.append(Cell(_number(row[key] / unit, places) if row[key] >= 0 else _LACKING))
        lines.append(line + [_score(row, key, places) for key, places in decimals.items()])
    headings = [("", title) for title in ("Row", "Seeds", *(title for title, _ in costs.values()))]
    caption = " ".join(_scores_caption(comparison))
    return Table("scores", caption, headings + _metric_headings(comparison), lines)


def _seeds(row: Mapping[str, Any], n_planned: int) -> Cell:
    if not (states := Counter(why["state"] for why in row["left_out"].values())):
        return Cell(str(n_planned))
    reasons = ", ".join(f"{count} {state}" for state, count in states.items())
    return Cell(f"{len(row['seeds'])} of {n_planned}", f"({reasons})")


def _score(row: Mapping[str, Any], key: str, decimals: int) -> Cell:
    if not (score := row["metrics"].get(key)):
        return Cell(_LACKING)
    sd = f"± {_number(score['sd'], decimals)}" if math.isfinite(score["sd"]) else ""
    return Cell(_number(score["mean"], decimals, key == GAIN), sd, key in row["best"])


def _scores_caption(comparison: Comparison) -> Iterable[str]:
    rows, against = comparison["rows"], comparison["against"]
    if not comparison["scored_on"]:
        yield "No row has scores."
        return
    yield f"Scores at the last step, on {comparison['scored_on']}."
    yield "A cell is the mean ± the standard deviation over the row's seeds."
    if comparison["baseline"]:
        yield f"Δm is the mean relative gain over “{comparison['baseline']}”."
    yield (
        f"Bold is a best mean whose paired 95% interval against “{against}” excludes zero. That "
        "row itself is bold only if it beats every other in this way."
    )
    sizes = {name: "×".join(map(str, row["size"])) for name, row in rows.items() if row["size"]}
    (usual, _), *_ = Counter(sizes.values()).most_common()
    others = ", ".join(f"{size} for “{name}”" for name, size in sizes.items() if size != usual)
    yield (
        f"FLOPs are for one {usual} image{f' ({others})' if others else ''}, and a multiply-add "
        "counts as two."
    )
    if any(row["mismatch"] for row in rows.values()):
        yield "‡ marks a row that was scored otherwise."


def _differences(comparison: Comparison, decimals: Mapping[str, int]) -> Table:
    rows, against = comparison["rows"], comparison["against"]
    compared = {name: row for name, row in rows.items() if row["paired"]}
    shared = [key for key in decimals if any(key in row["paired"] for row in compared.values())]
    main = GAIN if GAIN in shared else next(iter(shared), "")
    lines = []
    for name, row in compared.items():
        n_pairs = len({*row["seeds"]} & {*rows[against]["seeds"]})
        cells = [_difference(row["paired"].get(key), places) for key, places in decimals.items()]
        lines.append([Cell(name), Cell(str(n_pairs)), *cells, _needed(row["paired"].get(main))])
    column = comparison["columns"].get(main, {"task": "", "heading": ""})
    title = f"{column['task']} {column['heading']}".strip()
    caption = (
        f"Each row minus “{against}”, paired by seed, with Student's 95% interval. † marks an "
        "interval that excludes zero, with no correction for the number of cells. With the seeds "
        f"needed, the interval of {title} would exclude zero "
        f"in {POWER:.0%} of studies, if the observed difference and spread were the true ones."
    )
    if comparison["baseline"] == against:
        caption += " Here, each seed's Δm is over the scores of the same seed."
    headings = [("", "Row"), ("", "Pairs"), *_metric_headings(comparison), ("", "Seeds needed")]
    return Table("differences", caption, headings, lines)


def _difference(difference: Mapping[str, Any] | None, decimals: int) -> Cell:
    if not difference:
        return Cell(_LACKING)
    mean, low, high = (_number(difference[key], decimals, True) for key in ("mean", "low", "high"))
    if math.isnan(difference["sd"]):
        return Cell(mean)
    if math.isnan(difference["seeds_needed"]):
        return Cell(mean, "[no spread]")
    return Cell(mean + "†" * difference["significant"], f"[{low}, {high}]")


def _needed(difference: Mapping[str, Any] | None) -> Cell:
    if not difference or math.isnan(n := difference["seeds_needed"]):
        return Cell(_LACKING)
    return Cell(str(n) if n <= _MOST_SEEDS else f"over {_MOST_SEEDS}")
