"""A trial's history, as a run folder holds it, from the reports that a master has stored."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from determined.experimental import client

from unite.utils.text import with_protocol

Entry = dict[str, Any]
_KINDS = ("training", "validation")  # in the order in which a step reports them
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def read_history(trial: client.Trial, record: Mapping[str, Any] | None) -> list[Entry]:
    """Return the trial's reports in order, each step once even if a restart repeated it.

    Args:
        trial: The trial on the master.
        record: What its newest checkpoint records, if one is at hand. That knows three things which
            the master does not: an epoch's exact length, the protocol of the angles, and which
            validations were on data that has changed since.
    """
    reports = {
        (report.steps_completed, kind): report.metrics
        for kind in _KINDS
        for report in sorted(trial.iter_metrics(kind), key=lambda report: report.trial_run_id)
    }
    recorded = {(e["step"], e["kind"]): e for e in record["history"]} if record else {}
    # A report counts only whole epochs. The bound is exact if any report came at an epoch's end.
    bounds = [step // int(m["epochs"]) for (step, _), m in reports.items() if m.get("epochs")]
    per_epoch = steps_per_epoch(list(recorded.values())) or min(bounds, default=math.inf)
    history = {}
    for (step, kind), metrics in reports.items():
        values: Entry = {
            name: _NOT_FINITE.get(value, value) if isinstance(value, str) else value
            for name, value in metrics.items()
            if name not in ("batches", "epochs")
        }
        if kind == "validation" and record:
            values = with_protocol(values, record["settings"]["NORMAL_PROTOCOL"])
        history[step, kind] = {"kind": kind, "step": step, "epoch": step / per_epoch, **values}
    return [entry for _, entry in sorted((history | recorded).items())]


def steps_per_epoch(history: Sequence[Mapping[str, Any]]) -> int:
    """Return the length of an epoch in `history`, or 0 if it does not tell."""
    return next((round(e["step"] / e["epoch"]) for e in history if e["epoch"]), 0)
