"""Handing a command to the trial folder whose code is meant to run, as a cluster would."""

import os
import sys
from pathlib import Path

import click

from unite.utils.errors import UserError
from unite.utils.trial_folders import INSTALLED, own_command

ARGUMENTS = "unite.arguments"  # the key of the whole command line in click's `meta`


def use_code(folder: Path | None) -> None:
    """The folder may be of another version, and only its own command fits its private names."""
    if folder is None or (folder := folder.resolve()) == INSTALLED or sys.path[0] == str(folder):
        return
    if not (folder / "model_def.py").is_file():
        raise UserError(f"{folder} holds no model_def.py. Give a trial folder.")
    if (folder / "utils/harness.py").is_file() and not (folder / "cli/trial_folder.py").is_file():
        raise UserError(
            f"{folder} holds unite 0.1's code without its command. Copy the folder `cli` into it "
            "from the trial folder or clone that it came from."
        )
    signs = ("unite.py", "utils/harness.py")
    if (folder / "utils").exists() and not any((folder / name).is_file() for name in signs):
        raise UserError(
            f"{folder} holds another project's model_def.py, whose code would run. "
            "Copy the experiment and its config into a folder from `unite init`."
        )
    os.execv(sys.executable, [*own_command(folder), *click.get_current_context().meta[ARGUMENTS]])
