"""Choosing whose `model_def.py`, `data`, `modules`, `utils` and `experiments` run."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

INSTALLED = Path(__file__).resolve().parents[1]


def use_installed_code() -> None:
    _put_first(INSTALLED)


def use_trial_folder(experiment: Path) -> Path:
    """Prefer the code of the nearest trial folder at or above `experiment`, as a cluster would.

    Returns the folder that the experiment's relative paths start from.
    """
    use_installed_code()
    experiment = experiment.resolve()
    for folder in experiment.parents:
        if (folder / "model_def.py").is_file():
            if (folder / "utils").exists() and not (folder / "utils" / "harness.py").is_file():
                raise click.UsageError(
                    f"{folder} holds another project's model_def.py, whose code would run. "
                    f"Copy {experiment.name} and its config into unite's folder."
                )
            _put_first(folder)
            return folder
    return experiment.parent


def settings_of(experiment: Path, assignments: Iterable[str]) -> Any:
    """Choose the experiment's code, and resolve its settings with that."""
    folder = use_trial_folder(experiment)
    from experiments.experiment import Overrides, load_experiment
    from experiments.settings import command_line_layer

    overrides = Overrides(command_line_layer(assignments).parsed())
    return load_experiment(experiment, folder, overrides).cfg


def _put_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
