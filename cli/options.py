"""The arguments and options that commands share. Each is named as in the public functions."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from unite.utils.errors import UserError


class Assignments(dict[str, str]):
    """The values of `--set KEY=VALUE`, by key."""

    source = "--set"  # for error messages

    def __init__(self, assignments: Iterable[str]) -> None:
        for assignment in assignments:
            key, equals, value = assignment.partition("=")
            if not equals:
                raise UserError(f"--set {key}: expected KEY=VALUE, such as --set BASE_LR=0.01.")
            self[key.strip()] = value


def _path(text: str) -> Path:
    """Expand `~` even where the shell left it alone, as in --out=~/run."""
    return Path(os.path.expanduser(text))


def path(name: str, metavar: str, help: str, **more: Any) -> Any:
    """Return an option that takes a path. `name` is its flag, optionally with a parameter name."""
    return click.option(*name.split(), type=_path, metavar=metavar, help=help, **more)


def paths(name: str, metavar: str | None = None, nargs: int = 1) -> Any:
    """Return a required positional argument that takes `nargs` paths."""
    return click.argument(name, type=_path, metavar=metavar, nargs=nargs, required=True)


def count(name: str, help: str, default: int | None = None, least: int = 1) -> Any:
    """Return an option that takes a whole number of at least `least`."""
    return click.option(name, type=click.IntRange(least), default=default, metavar="N", help=help)


def _settings(examples: str) -> Any:
    return click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda _, __, assignments: Assignments(assignments),
        help=f"Change a setting, such as {examples}. May be repeated.",
    )


experiment = paths("experiment")
run = paths("run")
best = click.option("--best", is_flag=True, help="Use the run's best checkpoint, not its latest.")
epochs = count("--epochs", "Train for this many epochs.")
slots = count("--slots", "Share the work among N GPUs, or N CPU processes.", default=1)
trust = click.option(
    "--trust", is_flag=True, help="Open a .pt2 file, which can run any code that its author put in."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
settings = _settings("DATASET_DIR=../nyuv2 or 'MTL.TASKS=[seg]'")
split = click.option(
    "--split",
    type=click.Choice(["train", "val", "test", "all"]),
    help="Score these images, in place of those that the run was validated on.",
)
