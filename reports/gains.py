"""Checking that runs are comparable, and computing their gain over single-task baselines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from unite.data.splits.seen import scored_alike
from unite.settings.migrations import counts_the_same_images
from unite.settings.schema import SCHEMA, SCORING, has
from unite.storage.checkpoint import STATE
from unite.tasks import Task
from unite.utils.errors import UserError
from unite.utils.logs import log


@dataclass(frozen=True)
class Run:
    """A run's settings, scores and parameter counts, as reports use them."""

    name: str
    checkpoint: Path
    settings: Mapping[str, Any]  # with dotted keys
    tasks: Mapping[str, Task]
    record: Mapping[str, Any]  # the checkpoint's record
    n_parameters: int
    n_trained: int  # the parameters that are not frozen
    n_scored: int = 0  # the images that the scores are of
    scored_on: str = ""  # names the data, if the run was scored again after training

    @property
    def metrics(self) -> Mapping[str, Any]:
        return self.record["metrics"]

    @property
    def details(self) -> Mapping[str, Any]:
        return self.record["details"]

    @property
    def scored_step(self) -> int:
        """The step of the model that the scores are of. Stored ones are the last validation's."""
        return self.record["step"] if self.scored_on else self.reports("validation")[-1]["step"]

    @property
    def saved_at(self) -> datetime:
        file = self.checkpoint if self.checkpoint.is_file() else self.checkpoint / STATE
        return datetime.fromtimestamp(file.stat().st_mtime).astimezone()

    def reports(self, kind: str) -> list[dict[str, Any]]:
        """Return the history's entries of one kind: "training" or "validation"."""
        return [entry for entry in self.record["history"] if entry["kind"] == kind]


def all_tasks(runs: Sequence[Run]) -> dict[str, Task]:
    return {name: task for run in runs for name, task in run.tasks.items()}


def first_difference(runs: Sequence[Run]) -> str:
    """Describe the first difference in how the runs were scored, or return "" if there is none."""
    for a, b in combinations(runs, 2):
        if difference := _difference(a, b):
            return f"{a.name} and {b.name} were not scored alike: {difference}."
    return ""


def _difference(a: Run, b: Run) -> str | None:
    common = [name for name in a.tasks if name in b.tasks]
    pairs = {key: (a.settings[key], b.settings[key]) for key in SCHEMA if has(key, SCORING)}
    for name in common:
        task_a, task_b = a.tasks[name], b.tasks[name]
        pairs[f"TASKS.{name}.KIND"] = (task_a.kind, task_b.kind)
        pairs |= {key: (value, task_b.protocol.get(key)) for key, value in task_a.protocol.items()}
    for key, (first, second) in pairs.items():
        if first != second:
            return f"{key} is {first} and {second}"
    images, other_images = (run.record["validation_set"] for run in (a, b))
    # Two releases' digests may be of different things. The sums below then have to tell.
    is_earlier = [counts_the_same_images(r.record, n) for r, n in ((a, other_images), (b, images))]
    is_mixed = sum(is_earlier) == 1
    if images != other_images and not is_mixed:
        return f"the validation sets are ({images}) and ({other_images})"
    # Decoders of JPEG differ a little among machines.
    first, second = (next(iter(run.details.values()))["image_sum"] for run in (a, b))
    if not math.isclose(first, second, rel_tol=1e-4):
        return "the validation images have the same names but other pixels"
    for name in common:
        for key in ("valid_pixels", "label_sum"):
            if not math.isclose(a.details[name][key], b.details[name][key], rel_tol=1e-6):
                return f"the {name} labels differ"
    # The sums miss labels that were swapped or moved, but earlier releases stored only those.
    return None if is_mixed or scored_alike(a.record, b.record) else "the label files differ"


def multi_task_gains(runs: Sequence[Run], baselines: Sequence[Run]) -> dict[str, dict[str, float]]:
    """Return, by run, the percent gained in each task's headline metric, and their mean `Δm`."""
    alone: dict[str, Run] = {}
    for baseline in baselines:
        name, *extra_tasks = baseline.tasks
        if extra_tasks or alone.setdefault(name, baseline) is not baseline:
            raise UserError(
                f"--baseline {baseline.name} has the tasks {list(baseline.tasks)}. "
                "Give one single-task run for each task."
            )
    if not baselines:
        return {}
    gains = {}
    for run in runs:
        for name in (name for name in run.tasks if name not in alone):
            lack = (
                f"{run.name} has the task {name}, and no baseline does. "
                f"Train one with MTL.TASKS=[{name}], and add it with --baseline."
            )
            if len(run.tasks.keys() & alone.keys()) < 2:
                raise UserError(lack)
            log.warning("%s Until then, Δm leaves it out.", lack)
        gains[run.name] = gains_over(run, headline_scores(*baselines))
    return gains


def headline_scores(*runs: Run) -> dict[str, float]:
    """Return the headline metric of each task of the runs, by that metric's name."""
    return {t.headline: run.metrics[t.headline] for run in runs for t in run.tasks.values()}


def gains_over(run: Run, baselines: Mapping[str, float]) -> dict[str, float]:
    """Return the percent gained in each headline metric that has a baseline, and the mean `Δm`."""
    gains = {}
    for task in run.tasks.values():
        if (base := baselines.get(key := task.headline)) is not None:
            gains[key] = percent_gained(task, run.metrics[key], base)
    return gains | {"Δm": fmean(gains.values())}


def percent_gained(task: Task, score: float, base: float) -> float:
    """Return by how many percent a task's headline `score` is better than `base`."""
    sign = 1 if task.headline in task.larger_is_better else -1
    return 100 * sign * (score - base) / abs(base) if base else math.nan
