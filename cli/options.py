"""The arguments and options that commands share. Each is named as in the public functions."""

from collections.abc import Iterable
from typing import Any

import click

from unite.settings.arguments import as_path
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


def path(name: str, metavar: str, help: str, **more: Any) -> Any:
    """Return an option that takes a path. `name` is its flag, optionally with a parameter name."""
    return click.option(*name.split(), type=as_path, metavar=metavar, help=help, **more)


def paths(name: str, metavar: str | None = None, nargs: int = 1) -> Any:
    """Return a required positional argument that takes `nargs` paths."""
    return click.argument(name, type=as_path, metavar=metavar, nargs=nargs, required=True)


def count(name: str, help: str) -> Any:
    """Return an option that takes a whole number. The public function checks its range."""
    return click.option(name, type=int, metavar="N", help=help)


experiment = paths("experiment")
run = paths("run")
best = click.option("--best", is_flag=True, help="Use the run's best checkpoint, not its latest.")
epochs = count("--epochs", "Train for this many epochs.")
slots = count("--slots", "Share the work among N GPUs, or N CPU processes.")
trust = click.option(
    "--trust", is_flag=True, help="Open a .pt2 file, which can run any code that its author put in."
)
zones = path(
    "--zones",
    "FILE",
    "Also measure inside each polygon of a GeoJSON, GeoPackage, shapefile or LabelMe file, into "
    "zones.csv.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _, __, assignments: Assignments(assignments),
    help="Change a setting, such as DATASET_DIR=../nyuv2 or 'MTL.TASKS=[seg]'. May be repeated.",
)
split = click.option(
    "--split",
    type=click.Choice(["train", "val", "test", "all"]),
    help="Score these images, in place of those that the run was validated on.",
)
