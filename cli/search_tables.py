"""The terminal's tables for a search and for a comparison."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from unite.cli.tables import in_columns
from unite.reports.summary import GAIN


def search_table(search: Mapping[str, Any]) -> str:
    """Format what search.json holds: the trials, their cost, and the settings that mattered."""
    from unite.searching.outcome import table_rows

    lines = [in_columns(table_rows(search))]
    lines += ["", *(f"Trial {r['trial']}: {r['reason']}" for r in search["trials"] if r["reason"])]
    lines.append(
        f"Scored on {search['scored_on']}. It took {search['steps']:,} steps, where every trial in "
        f"full would take {search['steps_in_full']:,}."
    )
    if shares := [f"{key} {share:.0%}" for key, share in search["importance"].items()]:
        lines.append(f"What mattered: {', '.join(shares)}.")
    return "\n".join(lines)


def comparison_table(summary: Mapping[str, Any]) -> str:
    """Format what comparison.json holds: each model's scores, then its paired differences."""
    keys = list(dict.fromkeys(key for row in summary["models"].values() for key in row["metrics"]))
    table = [["Model", "Trained parameters", *("Δm" if key == GAIN else key for key in keys)]]
    for name, row in summary["models"].items():
        cells = (_cell(row["metrics"][key], key) if key in row["metrics"] else "" for key in keys)
        table.append([name, f"{row['trained_parameters']:,}", *cells])
    paired = {name: row["paired"] for name, row in summary["models"].items() if row["paired"]}
    against = [["Against the single tasks of the same seed", *table[0][2:]]]
    against += [[name, *(_range(row[key], key) for key in keys)] for name, row in paired.items()]
    return f"{_aligned(table)}\n\n{_aligned(against)}\n\nIn brackets is the 95% interval."


def _aligned(table: Sequence[Sequence[str]]) -> str:
    return tabulate(table, "firstrow", "github", disable_numparse=True)


def _range(interval: Mapping[str, float], metric: str) -> str:
    digits = 3 if metric != GAIN and abs(interval["mean"]) < 0.1 else 2
    mean, low, high = (f"{interval[key]:+.{digits}f}" for key in ("mean", "low", "high"))
    if metric == GAIN:
        mean += "%"
    return f"{mean} [{low}, {high}]" if math.isfinite(interval["sd"]) else mean


def _cell(spread: Mapping[str, float], metric: str) -> str:
    digits = 3 if abs(spread["mean"]) < 10 and metric != GAIN else 2
    mean = f"{spread['mean']:+.2f}%" if metric == GAIN else f"{spread['mean']:.{digits}f}"
    return mean if math.isnan(spread["sd"]) else f"{mean} ± {spread['sd']:.{digits}f}"
