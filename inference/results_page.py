"""The page of results: the totals, the sizes, and the images with the most doubtful first."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from unite.inference.familiarity import FLAGS, NOT_CHECKED
from unite.measuring.surfaces import SURFACE
from unite.measuring.tables import Row
from unite.utils.pages import render_in

_BINS_A_DECADE = 48
_MOST_BARS, _MOST_TICKS = 24, 5
_MOST_ROWS = 6  # of one image's figures
_FIGURES = ("share", "area", "count", "length", SURFACE)

SizeBin = tuple[str, str, int]  # a class, the unit of its areas, and the number of a range of them


class Pictures(NamedTuple):
    """These are the files that show one image's prediction."""

    thumbnail: Path
    larger: Path
    colours: Mapping[str, Sequence[int]]  # of the classes in the thumbnail


class Listed(NamedTuple):
    """This is one image of the page."""

    rows: Sequence[Row]  # of images.csv
    pictures: Pictures | None
    sizes: Iterable[Sequence[Any]]  # each is a SizeBin, followed by its count of objects


def size_bin(row: Row) -> SizeBin:
    """Return the bin of the histograms in which a row of objects.csv lies."""
    number = math.floor(_BINS_A_DECADE * math.log10(row["area"]))
    return _label(row, ("task", "class")), row["area_unit"], number


def results_page(
    images: Iterable[Listed], totals: Sequence[Row], folder: Path, files: Sequence[str]
) -> str:
    """Return the HTML of a page that lies in `folder`, beside the tables' `files`."""
    ranked = sorted((image for image in images if image.rows), key=_rank)
    verdicts = Counter(image.rows[0].get("familiarity") for image in ranked)
    start, legends = folder.resolve(), (i.pictures.colours for i in ranked if i.pictures)
    return render_in(
        Path(__file__).parent,
        "results_page.html",
        n_images=len(ranked),
        flagged={flag: verdicts[flag] for flag in FLAGS if verdicts[flag]},
        n_unchecked=verdicts[NOT_CHECKED],
        has_doubts=any("doubt" in image.rows[0] for image in ranked),
        files=files,
        headings=list(map(_heading, _known_figures(totals))),
        totals=_totals(totals),
        histograms=_histograms(ranked),
        cards=[_card(image, start) for image in ranked],
        colours={name: colour for legend in legends for name, colour in legend.items()},
    )


def _rank(image: Listed) -> tuple[float, ...]:
    row = image.rows[0]
    return row.get("familiarity") not in FLAGS, -row.get("doubt", -1), -(row.get("novelty") or 0)


def _card(image: Listed, folder: Path) -> list[Any]:
    """Return what the page's script shows of one image."""
    first = image.rows[0]
    name = first.get("image", "The mask")
    name += "".join(f", {key} {first[key]}" for key in ("page", "frame") if key in first)
    flag = first["familiarity"].capitalize() + "." if first.get("familiarity") in FLAGS else ""
    if flag and 0 < (share := first["unfamiliar_share"] or 0) < 1:
        flag += f" The red frames cover {share:.0%}."
    facts = f"Doubt {first['doubt']:.3f}" if "doubt" in first else ""
    if corrected := next((row["corrected"] for row in image.rows if row.get("corrected")), ""):
        facts = f"Corrected in {corrected}"
    present = sorted((row for row in image.rows if row["area"]), key=lambda row: -row["area"])
    table = [["", *map(_heading, keys := _known_figures(present))]]
    for row in present[:_MOST_ROWS]:
        label = _label(row, ("task", "zone", "class"))
        table.append([row["class"], label, *(_figure(row, key) for key in keys)])
    if n_more := len(present[_MOST_ROWS:]):
        table.append(["", f"and {n_more} more"])
    addresses = [_address(f, folder) for f in image.pictures[:2]] if image.pictures else ["", ""]
    return [name, *addresses, flag, facts, table]


def _known_figures(rows: Sequence[Row]) -> list[str]:
    return [key for key in _FIGURES if any(row.get(key) is not None for row in rows)]


def _heading(key: str) -> str:
    return "surface" if key == SURFACE else key


def _address(file: Any, folder: Path) -> str:
    return quote(os.fsencode(Path(os.path.relpath(file, folder)).as_posix()))


def _label(row: Row, keys: Sequence[str]) -> str:
    return ", ".join(str(row[key]) for key in keys if row.get(key) is not None)


def _figure(row: Row, key: str) -> str:
    """Return one of a row's figures with its unit, or "" if it has none."""
    if (value := row.get(key)) is None:
        return ""
    unit = {"area": row["area_unit"], "length": row["unit"], SURFACE: "m²"}.get(key)
    return f"{_number(value, key)} {unit}" if unit else _number(value, key)


def _number(value: float, key: str = "") -> str:
    if key == "share":
        return f"{value:.2%}"
    return f"{value:,.0f}" if value >= 100 or key == "count" else f"{value:.3g}"


def _totals(totals: Sequence[Row]) -> list[dict[str, Any]]:
    """Return each total's label and note, and each of its figures with the interval."""
    lines, keys = [], _known_figures(totals)
    for row in totals:
        cells = []
        for key in keys:
            ends = [row.get(f"{key}_{end}") for end in ("low", "high")]
            known = [_number(end, key) for end in ends if end is not None]
            cells.append((_figure(row, key), " to ".join(known)))
        label, note = _label(row, ("task", "class")), row.get("note") or ""
        lines.append({"label": label, "images": row["images"], "cells": cells, "note": note})
    return lines


def _histograms(images: Iterable[Listed]) -> list[dict[str, Any]]:
    """Return a histogram of the areas of each class and unit."""
    by_class: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for image in images:
        for name, unit, number, count in image.sizes:
            by_class[name, unit][number] += count
    return [
        {"name": name, "unit": unit, **_bars(counts)}
        for (name, unit), counts in sorted(by_class.items())
    ]


def _bars(counts: Counter[int]) -> dict[str, Any]:
    """Join neighbouring bins into a few bars."""
    first, width = min(counts), (max(counts) - min(counts)) // _MOST_BARS + 1
    starts = range(first, max(counts) + 1, width)
    heights = [sum(counts[start + step] for step in range(width)) for start in starts]
    edges = [10 ** (start / _BINS_A_DECADE) for start in (*starts, starts[-1] + width)]
    ranges = [f"{_number(low)} to {_number(high)}" for low, high in pairwise(edges)]
    return {
        "bars": list(zip(ranges, heights, strict=True)),
        "count": sum(heights),
        "highest": max(heights),
        "ticks": list(_ticks(edges[0], edges[-1])),
    }


def _ticks(low: float, high: float) -> Iterator[tuple[float, str]]:
    """Yield the place from 0 to 1 and the text of a few round areas, or else of the two ends."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1,), (1, 2, 5), range(1, 10)):
        areas = [f * 10.0**d for d in decades for f in factors if low <= f * 10.0**d <= high]
        if len(areas) >= 3:
            break
    else:
        areas = [low, high]
    for area in areas[:: math.ceil(len(areas) / _MOST_TICKS)]:
        yield math.log(area / low) / math.log(high / low), _number(area)
