"""Scores as a person reads them in a terminal: with their tasks and units, and class by class."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from unite.cli.tables import in_columns
from unite.tasks import KINDS
from unite.tasks.class_scores import COLUMNS, labelled_in_words
from unite.tasks.measures import measure_table
from unite.tasks.objects import scores as object_scores
from unite.tasks.overall import OVERALL, UNIT
from unite.utils.text import interval_in_words, short

_NONE = "-"


def as_table(results: Mapping[str, Any]) -> str:
    """Format one model's results. Each row has a metric's name, value, task and unit."""
    meanings = _meanings(results)
    flat = {name: value for name, value in results.items() if not isinstance(value, Mapping)}
    width = max(16, *map(len, flat))
    task_width = max(map(len, results["tasks"]))
    rows = []
    for name, value in flat.items():
        task, unit = meanings.get(name, ("", ""))
        if name in results["intervals"]:
            unit += f" ({interval_in_words(results['intervals'][name])})"
        rows.append(f"{name:<{width}} {short(value):<9} {task:<{task_width}}  {unit}".rstrip())
    if any(value != value for value in flat.values()):
        rows.append("A figure is nan if no pixel has a label for it.")
    rows += (f"\n{_class_table(task, {'': of})}" for task, of in results["classes"].items())
    rows += (f"\n{_object_table(task, {'': of})}" for task, of in results["objects"].items())
    rows += (f"\n{_measure_table(t, {'': of})}" for t, of in results["measures"].items() if of)
    return "\n".join([*rows, *_frame_lines(results.get("frames", {}))])


def side_by_side(results: Mapping[str, Any]) -> str:
    """Format several runs' results, a column each, and then how each differs from the first."""
    runs = results["runs"]
    first_name, first_run = next(iter(runs.items()))
    meanings, rows = _meanings(first_run), [["", *runs, ""]]
    for key in (key for key, value in first_run.items() if not isinstance(value, Mapping)):
        if key != "validation_loss":  # runs may weight their losses differently
            values = (short(run[key]) if key in run else _NONE for run in runs.values())
            unit = meanings.get(key, ("", ""))[1]
            lacking = "" if all(key in run for run in runs.values()) else ", if the file gives one"
            rows.append([key, *values, unit + lacking])
        if key in first_run["intervals"]:
            rows.append(["", *(interval_in_words(r["intervals"][key]) for r in runs.values()), ""])
    lines = [in_columns(rows)]
    for task in first_run["classes"]:
        by_run = {name: run["classes"][task] for name, run in runs.items()}
        lines.append(f"\n{_class_table(task, by_run)}")
    for task in first_run["objects"]:
        by_run = {name: run["objects"][task] for name, run in runs.items()}
        lines.append(f"\n{_object_table(task, by_run)}")
    for task in (task for task, classes in first_run["measures"].items() if classes):
        by_run = {name: run["measures"][task] for name, run in runs.items()}
        lines.append(f"\n{_measure_table(task, by_run)}")
    for name, run in runs.items():
        if "frames" in run:
            lines += [f"\n{name}", *_frame_lines(run["frames"])]
    for name, gaps in results["differences"].items():
        lines += [
            f"\n{name} against {first_name}, with the 95% interval:",
            *_difference_lines(gaps),
        ]
    return "\n".join(lines)


def _meanings(results: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Return each metric's task and unit."""
    meanings = {"validation_loss": ("", "the tasks' losses, each times its factor")}
    meanings[OVERALL] = ("", UNIT)
    for name, kind in results["tasks"].items():
        prefix = "" if name == kind else f"{name}_"
        meanings |= {prefix + key: (name, unit) for key, unit in KINDS[kind].units.items()}
        meanings[f"{name}_loss"] = (name, "loss")
    return meanings


def _class_table(task: str, by_run: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> str:
    """Format a row for each class, or for each class and run if there are several runs."""
    rows = [[f"Class of {task}", "", *(title for title, _ in COLUMNS.values()), "Labelled", ""]]
    for name in next(iter(by_run.values())):
        for place, (run, classes) in enumerate(by_run.items()):
            of = classes[name]
            figures = (_figure(of[key], form) for key, (_, form) in COLUMNS.items())
            rows.append(["" if place else name, run, *figures, labelled_in_words(of), of["note"]])
    return in_columns(rows if len(by_run) > 1 else [[row[0], *row[2:]] for row in rows])


def _object_table(task: str, by_run: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the scores and the mistakes of all objects, and then those of each class."""
    columns = object_scores.COLUMNS
    rows = [[task, "", *(title for title, _ in columns.values())]]
    for name, run, of in object_scores.object_rows(by_run):
        rows.append([name, run, *(_figure(of[key], form) for key, (_, form) in columns.items())])
    return in_columns(rows if len(by_run) > 1 else [[row[0], *row[2:]] for row in rows])


def _measure_table(task: str, by_run: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the errors of each class's share and count."""
    rows = measure_table(by_run)
    rows[0][0] = f"Measures of {task}"
    return in_columns(rows if len(by_run) > 1 else [[row[0], *row[2:]] for row in rows])


def _figure(value: float, form: str) -> str:
    return _NONE if math.isnan(value) else format(value, form)


def _frame_lines(frames: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for number, (name, scores) in enumerate(frames.items()):
        if not number:
            yield "\n" + "\t".join(["frame", *scores])
        yield "\t".join([name, *map(short, scores.values())])


def _difference_lines(gaps: Mapping[str, Mapping[str, Any]]) -> list[str]:
    width = max(map(len, gaps))
    lines = []
    for key, gap in gaps.items():
        interval = ""
        if math.isfinite(gap["low"]):
            interval = f"[{gap['low']:+.3g}, {gap['high']:+.3g}]".ljust(22)
        lines.append(f"  {key:<{width}}  {gap['difference']:+8.3g}  {interval}{gap['verdict']}")
    return lines
