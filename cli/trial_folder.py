"""Choosing whose `model_def.py`, `data`, `modules`, `utils` and `experiments` run."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

INSTALLED = Path(__file__).resolve().parents[1]
ARGUMENTS = "unite.arguments"  # the key of the whole command line in click's `meta`

_RUN_FOLDERS_COMMAND = (
    "import sys; sys.path[0] = sys.argv.pop(1); from cli.main import main; main(prog_name='unite')"
)


def own_command(folder: Path = INSTALLED) -> list[str]:
    """What starts that folder's `unite`; by default, the one that is running."""
    return [sys.executable, "-c", _RUN_FOLDERS_COMMAND, str(folder)]


def use_code(folder: Path | None = None) -> None:
    """Run the trial folder's code from here on; without one, the installed code."""
    _put_first(INSTALLED)
    if folder is None or (folder := folder.resolve()) == INSTALLED:
        return
    if not (folder / "model_def.py").is_file():
        raise click.UsageError(f"{folder} holds no model_def.py. Give a trial folder.")
    if (folder / "utils").exists() and not (folder / "utils" / "harness.py").is_file():
        raise click.UsageError(
            f"{folder} holds another project's model_def.py, whose code would run. "
            "Copy the experiment and its config into a folder from `unite init`."
        )
    if (folder / "cli" / "trial_folder.py").is_file():
        # The folder may be of another version, and only its own command fits its private names.
        arguments = click.get_current_context().meta[ARGUMENTS]
        os.execv(sys.executable, [*own_command(folder), *arguments])
    _put_first(folder)


def use_trial_folder(experiment: Path) -> Path:
    """Prefer the code of the nearest trial folder at or above `experiment`, as a cluster would.

    Returns the folder that the experiment's relative paths start from.
    """
    parents = experiment.resolve().parents
    folder = next((parent for parent in parents if (parent / "model_def.py").is_file()), None)
    use_code(folder)
    return folder or parents[0]


def settings_of(experiment: Path, assignments: Iterable[str]) -> Any:
    """Choose the experiment's code, and resolve its settings with that."""
    folder = use_trial_folder(experiment)
    from experiments.experiment import Overrides, load_experiment
    from experiments.settings import command_line_layer

    overrides = Overrides(command_line_layer(assignments).parsed())
    return load_experiment(experiment, folder, overrides).cfg


def _put_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
