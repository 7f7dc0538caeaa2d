"""The terminal's text for a check, an audit, picks, totals, the cache and a quantised file."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from unite.utils.cache_folder import as_size
from unite.utils.lengths import PIXELS
from unite.utils.text import interval_in_words, short

_NAMES_SHOWN = 5
_CLASSES_SHOWN = 20


def in_columns(rows: Sequence[Sequence[str]]) -> str:
    """Align rows of text, which stays as it is even where it looks like a number."""
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def survey_lines(findings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that show the result of `unite.check`."""
    shares: dict[str, dict[str, float]] = {}
    answers: dict[str, Mapping[str, int]] = {}  # by split
    if findings["format"]:
        yield f"Format: {findings['format']}"
    if files := findings["files"]:
        n_unused = sum(map(len, files["unused"].values()))
        yield f"Files: {files['n_used']} used, {n_unused} not used"
        for reason, names in files["unused"].items():
            yield f"  {len(names)} {reason}"
            yield from (f"    {name}" for name in names[:_NAMES_SHOWN])
            if len(names) > _NAMES_SHOWN:
                yield f"    and {len(names) - _NAMES_SHOWN} more, which --json lists"
    for split, summary in findings["splits"].items():
        yield f"{split}: {summary['images']} images"
        for task, coverage in summary["tasks"].items():
            amounts = [f"{coverage['labelled_images']} labelled"]
            if not (only_points := coverage.get("has_only_points")):
                amounts.append(f"{coverage['valid_pixel_percent']:.1f}% of all pixels valid")
            if "answers" in coverage:
                answers[split] = coverage["answers"]
                amounts.append(f"{sum(answers[split].values())} answers")
            yield f"  {task:<9} {', '.join(amounts)}"
            if "objects" in coverage:
                yield (
                    f"  {'':<9} {coverage['objects']} objects, up to {coverage['most_objects']} in "
                    f"an image, with a median diameter of {coverage['median_diameter']:.0f} pixels"
                )
            if coverage.get("absent_classes"):
                yield f"  {'':<9} absent: {', '.join(coverage['absent_classes'])}"
            if "class_percent" in coverage and not only_points:
                shares.setdefault(split, {}).update(coverage["class_percent"])
    yield from _by_class(shares, "%", ".2f")
    yield from _by_class(answers, "answers", "d")
    if answers or findings["skipped_points"]:
        yield f"Skipped points: {findings['skipped_points']}"
    yield ""
    yield from (f"Warning: {warning}" for warning in findings["warnings"])
    yield from (f"Problem: {problem}" for problem in findings["problems"])
    if not findings["problems"]:
        yield "No problems."


def pick_lines(picks: Sequence[Mapping[str, Any]], is_elsewhere: bool) -> Iterator[str]:
    """Yield the lines that show the photos which `unite.suggest` picked, and the next step."""
    lists = (folder / "labels.txt" for folder in Path(picks[0]["file"]).parents)
    folder = (labels := next(filter(Path.exists, lists))).parent
    rows = [[str(Path(pick["file"]).relative_to(folder)), pick["image"]] for pick in picks]
    yield in_columns([["prediction", "photo"], *rows])
    yield "\nCorrect each prediction, or tick the flag `accepted` if it is right, and save it:\n"
    yield f"    {shlex.join(['labelme', str(folder), '--labels', str(labels)])}\n"
    copying = "copy that folder into the data set, and " if is_elsewhere else ""
    yield f"Then {copying}train again, with --from and this run."


def _by_class(splits: Mapping[str, Mapping[str, float]], unit: str, form: str) -> Iterator[str]:
    """Yield a table with a column for each split, and a row for each class."""
    if splits:
        width = len(f" train {unit}")
        yield "\n" + "".join(f"{split} {unit}".rjust(width) for split in splits)
        for name in dict.fromkeys(name for figures in splits.values() for name in figures):
            cells = (format(figures.get(name, 0), f"{width}{form}") for figures in splits.values())
            yield f"{''.join(cells)}  {name}"


def audit_lines(suspects: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that show the result of `unite.audit`."""
    for task, frames in suspects.items():
        yield f"{task}, the most suspect first. A score of 1 is the average frame's."
        yield from (
            f"{frame['score']:7.2f}  {frame['image']}  {frame['finding']}" for frame in frames
        )
        yield ""


def totals_table(totals: Sequence[Mapping[str, Any]]) -> str:
    """Return the rows of totals.csv as a table. Of many classes, it has the largest."""
    shown = list(totals)
    if shown[_CLASSES_SHOWN:]:
        shown = sorted(shown, key=lambda row: -(row["share"] or 0))[:_CLASSES_SHOWN]
    names = [key for key in ("task", "class") if key in totals[0]]
    rows = [
        [
            *(row[key] for key in names),
            f"{row['images']:,}",
            _amount(row["area"], row["area_unit"]),
            "" if row["share"] is None else f"{row['share']:.2%}",
            "" if row["count"] is None else f"{row['count']:,}",
            _amount(row["length"], row["unit"]),
        ]
        for row in shown
    ]
    heads = [*names, "images", "area", "share", "count", "length"]
    if any(row.get("surface_m2") for row in shown):
        heads += ["surface", "depth"]
        for cells, row in zip(rows, shown, strict=True):
            cells += [_amount(row.get("surface_m2"), "m²"), row.get("depth", "")]
    for key, form in (("area", _figure), ("share", "{:.2%}".format), ("count", "{:,}".format)):
        ends: list[Any] = [(row.get(f"{key}_low"), row.get(f"{key}_high")) for row in shown]
        # An area in pixels says no more than the share does.
        is_wanted = key != "area" or any(row["unit"] != PIXELS for row in shown)
        if is_wanted and any(low is not None for low, _ in ends):
            heads.insert(place := heads.index(key) + 1, "true (95%)")
            for cells, pair in zip(rows, ends, strict=True):
                cells.insert(place, "" if None in pair else " to ".join(map(form, pair)))
    sides = ["left" if head in names else "right" for head in heads]
    table = tabulate(rows, heads, "plain", disable_numparse=True, colalign=sides)
    n_more = len(totals) - len(shown)
    table += f"\nand {n_more} smaller classes, which totals.csv has" if n_more else ""
    return "\n".join([table, *_notes(shown)])


def _notes(totals: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield each note on the intervals once, after its classes if it is not of all."""
    for note in dict.fromkeys(row["note"] for row in totals if row.get("note")):
        classes = [str(row["class"]) for row in totals if row["note"] == note]
        yield (
            note if len(classes) == len(totals) else f"{', '.join(dict.fromkeys(classes))}: {note}"
        )


def _amount(value: float | None, unit: str) -> str:
    return "" if value is None else f"{_figure(value)} {unit}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def cache_lines(contents: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that show the result of `unite.cache`."""
    for name, model in contents["models"].items():
        size = f"{model['views']:>8} views {as_size(model['bytes']):>10}"
        yield f"{name:<30}{size}   last used {model['last_used']}"
    size = as_size(contents["bytes"])
    yield (
        f"Removed {size} from {contents['folder']}."
        if contents["cleared"]
        else f"{contents['folder']} holds {size}."
    )


def quantised_lines(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that compare an int8 export with the float one."""
    files, intervals, rows = result["files"], result["intervals"], []
    for key in files["int8"]:
        rows.append([key, *(short(figures[key]) for figures in files.values())])
        if key in intervals["int8"]:
            rows.append(["", *(interval_in_words(intervals[name][key]) for name in files)])
    yield "\n" + in_columns([["", *files], *rows])
    yield f"Scored on {result['scored_on']} validation frames, and timed at {result['timed_on']}."
