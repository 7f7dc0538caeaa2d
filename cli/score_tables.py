"""Scores as a person reads them in a terminal: with their tasks and units, and class by class."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from unite.cli.tables import in_columns
from unite.tasks import KINDS
from unite.tasks.overall import OVERALL
from unite.utils.text import short


def as_table(results: Mapping[str, Any]) -> str:
    """A row starts with a metric's name and its value."""
    meanings = {"validation_loss": ("", "the tasks' losses, each times its factor")}
    meanings[OVERALL] = ("", "% of the baselines, for all tasks together")
    for name, kind in results["tasks"].items():
        prefix = "" if name == kind else f"{name}_"
        meanings |= {prefix + key: (name, unit) for key, unit in KINDS[kind].units.items()}
        meanings[f"{name}_loss"] = (name, "loss")
    flat = {name: value for name, value in results.items() if not isinstance(value, Mapping)}
    width, task_width = max(16, *map(len, flat)), max(map(len, results["tasks"]))
    rows = [
        f"{name:<{width}} {short(value):<9} {task:<{task_width}}  {unit}".rstrip()
        for name, value in flat.items()
        for task, unit in [meanings.get(name, ("", ""))]
    ]
    return "\n".join([*rows, *_class_lines(results), *_frame_lines(results.get("frames", {}))])


def side_by_side(found: Mapping[str, Any]) -> str:
    """Several runs' results, a column each, and then how each differs from the first."""
    runs = found["runs"]
    first, lead = next(iter(runs.items()))
    rows = [["", *runs]]
    for key in (key for key, value in lead.items() if not isinstance(value, Mapping)):
        if key != "validation_loss":  # whose factors are each run's own
            rows.append([key, *(short(own.get(key, "-")) for own in runs.values())])
    for task, classes in lead["class_iou"].items():
        rows += [[""], [f"IoU of {task}'s classes"]]
        rows += [[c, *(_iou(own["class_iou"][task][c]) for own in runs.values())] for c in classes]
    lines = [in_columns(rows)]
    for name, own in runs.items():
        lines += [f"\n{name}", *_frame_lines(own["frames"])] if "frames" in own else []
    for name, own in found["differences"].items():
        lines += [f"\n{name} against {first}, with the 95% interval:", *_difference_lines(own)]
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


def _difference_lines(found: Mapping[str, Mapping[str, Any]]) -> list[str]:
    width = max(map(len, found))
    return [
        f"  {key:<{width}}  {own['difference']:+8.3g}  "
        + f"[{own['low']:+.3g}, {own['high']:+.3g}]".ljust(22) * math.isfinite(own["low"])
        + own["verdict"]
        for key, own in found.items()
    ]
