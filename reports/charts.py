"""The report's charts, as SVG. They hold no text from the user: the page has their legend."""

import base64
import io
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from unite.data.formats.class_names import BACKGROUND
from unite.data.frames import spread
from unite.reports.fusion import Fusion, Percents
from unite.reports.gains import Run, all_tasks
from unite.tasks.cosines import ALL_STAGES, cosine_prefix
from unite.tasks.measures import SHARE, HeldOut, Pairs

Lines = Mapping[int, tuple[Sequence[float], Sequence[float]]]  # x and y, by the run's position

_MOST_MEASURED, _MOST_DOTS = 6, 200  # the classes that get a chart, and the images in each


def colour(position: int) -> str:
    """Return the colour of the run or task at this position."""
    is_light = position // 10 % 2  # the second ten get the first ten's lighter shades
    return to_hex(colormaps["tab20"](2 * (position % 10) + is_light))


def curves(runs: Sequence[Run], validated_alike: bool) -> dict[str, str]:
    """Return the training and validation curves as data URLs, by title."""
    tasks = all_tasks(runs)
    logged = (key for run in runs for entry in run.reports("training")[:1] for key in entry)
    losses = [f"{name}_loss" for name in tasks] + [key for key in logged if key.endswith("_loss")]
    wanted = [("training", key) for key in dict.fromkeys(losses)]  # with those across tasks
    wanted += [("validation", task.headline) for task in tasks.values()]
    wanted += [("validation", f"{name}_loss") for name in tasks]
    wanted += [("training", f"{name}_weight") for name in tasks]
    wanted += [("training", "lr_trunk"), ("training", "lr_adapter")]
    units = {task.headline: f" ({task.unit_of(task.headline)})" for task in tasks.values()}
    charts = {}
    for kind, key in wanted:
        lines = {}
        for position, run in enumerate(runs):
            if entries := [entry for entry in run.reports(kind) if key in entry]:
                lines[position] = ([e["epoch"] for e in entries], [e[key] for e in entries])
        for whose, part in _together(runs, lines, validated_alike or kind == "training").items():
            charts[f"{key}, {kind}{whose}{units.get(key, '')}"] = _chart(part, "epoch")
    return charts


def _together(runs: Sequence[Run], lines: Lines, alike: bool) -> dict[str, Lines]:
    """Return the lines of each chart, by an addition to its title. Unlike scores share none."""
    if alike and lines:
        return {"": lines}
    return {f" of {runs[position].name}": {position: line} for position, line in lines.items()}


def distributions(runs: Sequence[Run], scored_alike: bool) -> dict[str, str]:
    """Return the charts of each normal task's angular errors as data URLs, by title."""
    charts = {}
    degrees = list(range(1, 181))
    for name, task in all_tasks(runs).items():
        shares = {
            position: 100 * np.array(details["pixels_per_degree"]) / details["valid_pixels"]
            for position, run in enumerate(runs)
            if "pixels_per_degree" in (details := run.details.get(name, {}))
            and details["valid_pixels"]
        }
        for title, count in (("a degree", np.array), ("within", np.cumsum)):
            lines = {position: (degrees, count(row).tolist()) for position, row in shares.items()}
            pixels = f"{name} pixels" if task.prefix else "pixels"
            for whose, part in _together(runs, lines, scored_alike).items():
                charts[f"% of {pixels}{whose} {title}"] = _chart(part, "degrees")
    return charts


def predicted_against_true(amounts: Mapping[int, HeldOut]) -> dict[str, str]:
    """Return the charts of the commonest classes' shares and counts as data URLs, by title.

    `amounts` are one task's, by the run's position.
    """
    by_class: dict[str, dict[str, dict[int, Pairs]]] = {}
    totals: dict[str, float] = {}
    for position, held_out in amounts.items():
        for name, by_measure in held_out.by_class():
            for measure, pairs in by_measure.items():
                by_class.setdefault(name, {}).setdefault(measure, {})[position] = pairs
                totals.setdefault(name, pairs.true.sum())
    names = sorted((n for n in totals if n.lower() != BACKGROUND), key=lambda name: -totals[name])
    return {
        f"{name}: {'share in %' if measure == SHARE else measure}": _dots(by_run, measure == SHARE)
        for name in names[:_MOST_MEASURED]
        for measure, by_run in by_class[name].items()
    }


def _dots(by_run: Mapping[int, Pairs], is_share: bool) -> str:
    """Draw a dot for each image, and the line on which the predicted amount is the true one."""
    figure = Figure(figsize=(3.8, 3.0), layout="constrained")
    axes = figure.subplots()
    for position, pairs in by_run.items():
        x, y = np.array(pairs[:2])[:, spread(pairs.true, _MOST_DOTS)] * (100 if is_share else 1)
        axes.plot(x, y, "o", color=colour(position), markersize=4, alpha=0.6, clip_on=False)
    limits = 0, max(axes.get_xlim()[1], axes.get_ylim()[1])
    axes.plot(limits, limits, color="black", linewidth=0.8)
    axes.set(xlabel="true", ylabel="predicted", xlim=limits, ylim=limits)
    axes.locator_params(integer=not is_share, nbins=6)
    return svg_url(figure)


def mixing(fusion: Fusion) -> dict[str, str]:
    """Return the fusion charts as data URLs, by title. Each task is a line over the stages."""

    def lines(by_task: Percents) -> Lines:
        return {i: (list(row), list(row.values())) for i, row in enumerate(by_task.values())}

    charts = {}
    if fusion.shares:
        title = "% of the mix's weight on other tasks"
        if fusion.first_shares:
            title += "; dashed, at the start"
        charts[title] = _chart(lines(fusion.shares), "stage", lines(fusion.first_shares))
    if fusion.influence:
        title = "% by which a fused map moves when the other tasks' are turned upside down"
        charts[title] = _chart(lines(fusion.influence), "stage", {})
    return charts


def cosines(run: Run) -> dict[str, Any]:
    """Return the stages whose cosines a run has logged, and each pair of tasks' chart and means."""
    by_pair: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for pair in combinations(run.tasks, 2):
        for entry in run.reports("training"):
            for key in (key for key in entry if key.startswith(cosine_prefix(*pair))):
                stage = key.removeprefix(cosine_prefix(*pair))
                name = "All shared parameters" if stage == ALL_STAGES else f"Stage {stage}"
                points = by_pair.setdefault(" and ".join(pair), {}).setdefault(name, [])
                points.append((entry["epoch"], entry[key]))
    names = {name for points in by_pair.values() for name in points}
    stages = sorted(names, key=lambda name: (name.startswith("Stage"), len(name), name))
    charts, means = {}, {}
    for title, by_stage in by_pair.items():
        lines = {stages.index(name): np.transpose(points) for name, points in by_stage.items()}
        charts[title] = _chart({i: (x, y) for i, (x, y) in lines.items()}, "epoch", zero=True)
        means[title] = [lines[i][1].mean() if i in lines else None for i in range(len(stages))]
    return {"stages": stages, "charts": charts, "means": means}


def _chart(lines: Lines, x_label: str, dashed: Lines | None = None, zero: bool = False) -> str:
    """Draw a line chart. If `dashed` is not None, the x axis has a tick at each whole stage."""
    figure = Figure(figsize=(3.8, 2.4), layout="constrained")
    axes = figure.subplots()
    for position, (x, y) in lines.items():
        axes.plot(x, y, color=colour(position), marker="o" if len(x) <= 30 else "", markersize=3)
    if zero:
        axes.axhline(0, color="black", linewidth=0.8)
    axes.set_xlabel(x_label)
    if dashed is None:
        axes.set_xlim(left=0)
    else:
        for position, (x, y) in dashed.items():
            axes.plot(x, y, "--", color=colour(position), linewidth=1, clip_on=False)
        axes.set(xticks=lines[0][0], ylim=(0, 1.1 * axes.get_ylim()[1]))
    return svg_url(figure)


def svg_url(figure: Figure) -> str:
    """Style a figure that has one set of axes, and return it as an SVG data URL."""
    (axes,) = figure.axes
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
