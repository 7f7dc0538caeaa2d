"""Where a planned run goes, and which stored plan may be taken up again."""

from itertools import count
from pathlib import Path

from unite.storage.run_folder import RunFolder
from unite.utils.errors import UserError
from unite.utils.yaml_files import read_yaml

_ENTRYPOINT = "model_def:UNITETrial"


def is_a_run(folder: Path) -> bool:
    """Return whether `folder` is a run's, and so not a data set's."""
    run = RunFolder(folder)
    return run.config.is_file() and run.checkpoints.is_dir()


def default_run_folder(source: Path, resume: bool) -> Path:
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


def stored_plan(run: RunFolder) -> Path:
    """Return a run's plan. It may be a stranger's, so it must start none but unite's own trial."""
    if not run.plan.is_file():
        raise UserError(
            f"{run.path} has no {run.plan.name}, so it was trained from an experiment file. Give "
            "that file."
        )
    if read_yaml(run.plan).get("entrypoint") != _ENTRYPOINT:
        raise UserError(
            f"{run.plan} has an entrypoint of its own, which can run any code. If you trust it, "
            "give that file as the experiment."
        )
    return run.plan
