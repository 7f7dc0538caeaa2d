"""Reading what a study's folder holds: each row's finished runs, and why any seed is left out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from unite.data.splits.seen import training_difference
from unite.reports.assemble import describe_run
from unite.reports.gains import Run, all_tasks, first_difference
from unite.settings.schema import RUN_SECTION
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.studies.folder import FINISHED
from unite.tasks import Task
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call
from unite.utils.logs import log

STUDY_FILE = "study.json"
UNKNOWN = "unknown"  # the version of a package that a run did not record


class LeftOut(NamedTuple):
    """Why one seed of a row has no scores."""

    state: str
    reason: str


@dataclass(frozen=True)
class RowResults:
    """One row of a study. A seed counts only if all its runs have finished."""

    name: str
    runs: dict[int, list[Run]] = field(default_factory=dict)  # by seed
    left_out: dict[int, LeftOut] = field(default_factory=dict)  # by seed

    @property
    def first_runs(self) -> list[Run]:
        """The runs of the first seed that counts, which stand for the row's networks and data."""
        return next(iter(self.runs.values()), [])

    @property
    def tasks(self) -> dict[str, Task]:
        return all_tasks(self.first_runs)

    def scores(self, key: str) -> dict[int, float]:
        """Return one metric's value by seed. It is empty if no task of this row has the metric."""
        return {
            seed: run.metrics[key]
            for seed, runs in self.runs.items()
            for run in runs
            if any(key in task.reported for task in run.tasks.values())
        }


@dataclass(frozen=True)
class Results:
    """A study's rows, in the table's order."""

    folder: Path
    seeds: list[int]
    rows: list[RowResults]
    against: RowResults
    single: RowResults | None  # the row in which each task has a network to itself

    @property
    def reference(self) -> RowResults:
        """The row that the others must be scored like: `against`, unless it has no scores."""
        return next((row for row in (self.against, *self.rows) if row.runs), self.against)

    def mismatch(self, row: RowResults) -> str:
        """Say how a row was not scored like the `reference`, or return "" if it was."""
        return _scoring_difference(self.reference.first_runs, row.first_runs)

    def versions(self, row: RowResults, package: str) -> list[str]:
        """Return the versions of a package that a row's runs had."""
        runs = (run for of_seed in row.runs.values() for run in of_seed)
        known = (run.record.get("versions") or _versions(self.folder / run.name) for run in runs)
        return sorted({versions.get(package, UNKNOWN) for versions in known})


def read_results(folder: Path) -> Results:
    """Read study.json, and the last checkpoint of each finished run that a row names."""
    try:
        study = json.loads((folder / STUDY_FILE).read_bytes())
        seeds, states = study["seeds"], study["runs"]
        names = {
            row: {seed: {name: states[name] for name in runs.get(str(seed), [])} for seed in seeds}
            for row, runs in study["rows"].items()
        }
        place = list(names).index(study["against"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise UserError(
            f"{folder / STUDY_FILE} is damaged. Run unite compare again, which writes it anew."
        ) from None
    rows = [_read_row(folder, row, by_seed) for row, by_seed in names.items()]
    single = next((row for row in rows if row.name == study.get("single")), None)
    return Results(folder, seeds, rows, rows[place], single)


def _read_row(folder: Path, name: str, by_seed: Mapping[int, Mapping[str, Any]]) -> RowResults:
    row = RowResults(name)
    for seed, states in by_seed.items():
        runs = [_read_run(folder / run, entry) for run, entry in states.items()]
        finished = [run for run in runs if isinstance(run, Run)]
        if faults := [run for run in runs if isinstance(run, LeftOut)]:
            row.left_out[seed] = faults[0]
        elif not finished:
            row.left_out[seed] = LeftOut("missing", "The study has no such run.")
        elif other := (
            _scoring_difference(row.first_runs, finished)
            or other_training(row.first_runs, finished)
        ):
            log.warning("The row %s leaves out the seed %d. %s", name, seed, other)
            row.left_out[seed] = LeftOut("on other data", other)
        else:
            row.runs[seed] = finished
    return row


def _read_run(path: Path, entry: Mapping[str, str]) -> Run | LeftOut:
    if entry["state"] != FINISHED:
        return LeftOut(entry["state"], f"{path.name}: {entry['reason'] or entry['state']}")
    try:
        checkpoint = find_checkpoint(path)
    except UserError as error:
        log.warning("%s is left out. %s", path.name, error)
        return LeftOut("unreadable", str(error))
    run = describe_run(path.name, checkpoint)
    if not run.metrics or run.scored_step != run.record["run"]["steps"]:
        return LeftOut("unfinished", f"{path.name} has no checkpoint with its last step's scores.")
    return run


def _sharing_a_task(first: Iterable[Run], second: Iterable[Run]) -> list[tuple[Run, Run]]:
    return [(a, b) for a, b in product(first, second) if a.tasks.keys() & b.tasks.keys()]


def _scoring_difference(first: Sequence[Run], second: Sequence[Run]) -> str:
    """Describe a difference in the data or the protocol. How a model predicts is up to its row."""
    for a, b in _sharing_a_task(first, second):
        as_in_a = {key: a.settings[key] for key in other_inference([a], [b])}
        if difference := first_difference([a, replace(b, settings={**b.settings, **as_in_a})]):
            return difference
    return ""


def other_inference(first: Sequence[Run], second: Sequence[Run]) -> list[str]:
    """Return the INFERENCE settings, such as mirroring, in which two rows' runs differ."""
    pairs = _sharing_a_task(first, second)
    keys = {key for a, b in pairs for key in a.settings if a.settings[key] != b.settings.get(key)}
    return sorted(key for key in keys if key.startswith("INFERENCE."))


def other_training(first: Sequence[Run], second: Sequence[Run]) -> str:
    """Name two runs of one task that were trained on different files, or return ""."""
    for a, b in _sharing_a_task(first, second):
        if training_difference(a.record, b.record).differs:
            return f"{a.name} and {b.name} were trained on different files."
    return ""


@cached_for_the_call
def _versions(run: Path) -> dict[str, str]:
    """Return the versions in a run's config.yaml, for a checkpoint that has none."""
    with suppress(UserError):
        return RunFolder(run).read_config()[RUN_SECTION]["versions"]
    return {}
