"""Arguments and options that several commands share."""

import os
from pathlib import Path
from typing import Any

import click


class UserPath(click.Path):
    """A path in which `~` works even where the shell left it alone, as in --out=~/run."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(path_type=Path, **kwargs)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)


class OutputFile(UserPath):
    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = super().convert(value, param, ctx)
        if path.suffix.lower() not in self._suffixes:
            self.fail(f"{path} must end in {' or '.join(self._suffixes)}.", param, ctx)
        return path


COUNT = click.IntRange(min=1)
experiment = click.argument("experiment", type=UserPath(exists=True, dir_okay=False))
run = click.argument("run", type=UserPath())
best = click.option("--best", is_flag=True, help="Use the run's best checkpoint, not its latest.")
slots = click.option(
    "--slots",
    type=COUNT,
    default=1,
    metavar="N",
    help="Share the work among N GPUs, or N CPU processes.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
assignments = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a setting, such as DATASET_DIR=../nyuv2 or 'MTL.TASKS=[seg]'. May be repeated.",
)
code = click.option(
    "--code",
    type=UserPath(exists=True, file_okay=False),
    metavar="DIR",
    help="Use this trial folder's code, for a model with parts that you added there.",
)
