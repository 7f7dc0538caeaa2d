"""What `unite train` does before the first step: choose the run's folder, and plan it if needed."""

import math
from itertools import count
from pathlib import Path

from unite.building.experiment import Overrides
from unite.settings.arguments import Place, Settings, as_path
from unite.storage.experiment_file import find_experiment, stored_plan
from unite.storage.run_folder import RunFolder
from unite.utils.atomic import write_text
from unite.utils.errors import UserError
from unite.utils.logs import file_log


def plan_and_train(
    source: Path,
    out: Place | None,
    settings: Settings,
    options: Overrides,
    *,
    slots: int,
    resume: bool,
    minutes: float | None,
) -> RunFolder:
    """Train on a data set, a planned run or an experiment file, as `unite.train` describes."""
    is_run, is_planned = RunFolder(source).has_begun(), source.is_dir()
    if minutes is not None and (options.length or is_run or not is_planned):
        raise UserError("--minutes fits a new plan. Give it a data set, and no other length.")
    if minutes is not None and not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise UserError(f"minutes must be a number above 0, not {minutes!r}.")
    path, folder, stated = find_experiment(source, settings)
    overrides = options.on_top_of(Overrides(stated))
    if out is None:
        out = source if is_run and resume else _default_run_folder(source, resume)
    run = RunFolder(as_path(out).resolve())
    with run.claim(resume), file_log(run.log):
        from unite.training import local_run  # which imports Determined, and so takes seconds

        if is_planned and (run.config.exists() or run.has_saved()):
            path = stored_plan(run, settings).path
        elif is_run:
            write_text(run.plan, path.read_text(encoding="utf-8"))
        elif is_planned:
            from unite.planning.planner import plan_run

            write_text(path := run.plan, plan_run(source.resolve(), overrides, minutes, slots))
        local_run.train(path, folder, run, overrides, slots)
    return run


def _default_run_folder(source: Path, resume: bool) -> Path:
    """Return the first unused of runs/NAME, runs/NAME-2 and so on, or to resume, the last used.

    `source` is a data set or an experiment file. A data set must not come to hold its own runs.
    """
    source = source.resolve()
    runs = source.parent / "runs" if Path.cwd().is_relative_to(source) else Path("runs")
    name = source.name if source.is_dir() else source.stem
    last = candidate = runs / name
    for number in count(2):
        if not candidate.exists():
            break
        last, candidate = candidate, runs / f"{name}-{number}"
    return last if resume else candidate
