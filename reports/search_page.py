"""A search's page: its trials' curves, and each setting against the score."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from unite.reports.charts import svg_url
from unite.reports.templates import render

_COLOURS = {"best": "#d62728", "finished": "#1f77b4", "stopped": "#9aa3b2", "failed": "#1c2330"}
_RUNNING = "#2ca02c"
_LONGEST_LABEL = 16
Trial = Mapping[str, Any]


def render_search(
    summary: Mapping[str, Any], table: Sequence[Sequence[str]], scales: Mapping[str, bool | None]
) -> str:
    """Return the HTML page for a search's summary.

    `scales` says for each setting whether its axis is logarithmic. It is None for a choice.
    """
    first, *lower_ranked = summary["trials"]
    trials = [*lower_ranked[::-1], first | {"state": first["state"].replace("finished", "best")}]
    colours = dict(_COLOURS)
    if any(trial["state"] == "running" for trial in trials):
        colours["running"] = _RUNNING
    for place, trial in enumerate(trials):  # the best is drawn last
        state = trial["state"].replace("cancelled", "stopped")
        trials[place] = trial | {"colour": colours.get(state, colours["failed"])}
    keys = list(summary["importance"] or scales)
    return render(
        "search.html",
        summary=summary,
        table=table,
        colours=colours,
        curves=_curves(trials),
        scatters={key: _scatter(trials, key, summary["metric"], scales[key]) for key in keys},
    )


def _curves(trials: Sequence[Trial]) -> str:
    axes = (figure := Figure(figsize=(7.5, 3.6), layout="constrained")).subplots()
    for trial in (trial for trial in trials if trial["curve"]):
        x, y = zip(*trial["curve"], strict=True)
        axes.plot(x, y, "o-", color=trial["colour"], markersize=3, linewidth=1.2)
    axes.set_xlabel("epoch")
    axes.set_xlim(left=0)
    return svg_url(figure)


def _scatter(trials: Sequence[Trial], key: str, metric: str, log: bool | None) -> str:
    """Plot one setting against the metric. A trial with no score is a cross on the x axis."""
    axes = (figure := Figure(figsize=(3.8, 2.6), layout="constrained")).subplots()
    places = [trial["settings"][key] for trial in trials]
    if log is None:
        numbers = all(isinstance(value, int | float) for value in places)
        texts = [json.dumps(v) for v in (sorted(places) if numbers else sorted(places, key=str))]
        ticks = list(dict.fromkeys(texts))
        places = [ticks.index(json.dumps(value)) for value in places]
        labels = [_label(json.loads(text)) for text in ticks]
        slant: Any = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 28 else {}
        axes.set_xticks(range(len(ticks)), labels, parse_math=False, **slant)
        axes.set_xlim(-0.5, len(ticks) - 0.5)
    elif log:
        axes.set_xscale("log")
        axes.tick_params("x", which="minor", labelbottom=max(places) < 10 * min(places))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=isinstance(places[0], int)))
    for trial, x in zip(trials, places, strict=True):
        if trial["state"] in ("diverged", "failed") or trial["metrics"][metric] is None:
            on_the_axis = axes.get_xaxis_transform()
            axes.plot(x, 0, "x", color=trial["colour"], transform=on_the_axis, clip_on=False)
        else:
            axes.plot(x, trial["metrics"][metric], "o", color=trial["colour"], markersize=5)
    return svg_url(figure)


def _label(value: Any) -> str:
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_LABEL else f"…{text[1 - _LONGEST_LABEL :]}"
