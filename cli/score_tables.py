"""Scores as a person reads them in a terminal: with their tasks and units, and class by class."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from unite.cli.tables import in_columns
from unite.tasks import KINDS
from unite.tasks.overall import OVERALL
from unite.utils.text import short


def as_table(results: Mapping[str, Any]) -> str:
    """Format one model's results. Each row has a metric's name, value, task and unit."""
    meanings = {"validation_loss": ("", "the tasks' losses, each times its factor")}
    meanings[OVERALL] = ("", "% of the baselines, for all tasks together")
    for name, kind in results["tasks"].items():
        prefix = "" if name == kind else f"{name}_"
        meanings |= {prefix + key: (name, unit) for key, unit in KINDS[kind].units.items()}
        meanings[f"{name}_loss"] = (name, "loss")
    flat = {name: value for name, value in results.items() if not isinstance(value, Mapping)}
    width = max(16, *map(len, flat))
    task_width = max(map(len, results["tasks"]))
    rows = [
        f"{name:<{width}} {short(value):<9} {task:<{task_width}}  {unit}".rstrip()
        for name, value in flat.items()
        for task, unit in [meanings.get(name, ("", ""))]
    ]
    return "\n".join([*rows, *_class_lines(results), *_frame_lines(results.get("frames", {}))])


def side_by_side(results: Mapping[str, Any]) -> str:
    """Format several runs' results, a column each, and then how each differs from the first."""
    runs = results["runs"]
    first_name, first_run = next(iter(runs.items()))
    rows = [["", *runs]]
    for key in (key for key, value in first_run.items() if not isinstance(value, Mapping)):
        if key != "validation_loss":  # runs may weight their losses differently
            rows.append([key, *(short(run.get(key, "-")) for run in runs.values())])
    for task, classes in first_run["class_iou"].items():
        rows += [[""], [f"IoU of {task}'s classes"]]
        rows += [[c, *(_iou(run["class_iou"][task][c]) for run in runs.values())] for c in classes]
    lines = [in_columns(rows)]
    for name, run in runs.items():
        if "frames" in run:
            lines += [f"\n{name}", *_frame_lines(run["frames"])]
    for name, gaps in results["differences"].items():
        lines += [
            f"\n{name} against {first_name}, with the 95% interval:",
            *_difference_lines(gaps),
        ]
    return "\n".join(lines)


def _iou(value: float | None) -> str:
    return "-" if value is None or value != value else f"{value:.1f}"


def _class_lines(results: Mapping[str, Any]) -> Iterator[str]:
    for task, scores in results["class_iou"].items():
        yield f"\nIoU of {task}'s classes, in percent"
        for name, iou in scores.items():
            yield f"{_iou(iou):>7}  {name}"
        if never := results["never_predicted"][task]:
            yield f"Never predicted: {', '.join(never)}"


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
