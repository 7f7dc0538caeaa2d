"""unite init"""

import shlex
import shutil
from pathlib import Path

import click

from . import options
from .trial_folder import INSTALLED

_FILES = (
    "model_def.py",
    "const.yaml",
    "distributed.yaml",
    "startup-hook.sh",
    ".detignore",
    "Dockerfile",
)
_PACKAGES = ("cli", "data", "experiments", "modules", "utils")


@click.command()
@click.argument("folder", type=options.UserPath(file_okay=False), metavar="DIR")
def init(folder: Path) -> None:
    """Write a trial folder, with the code and the recipes, for `det experiment create`."""
    if taken := [name for name in (*_FILES, *_PACKAGES) if (folder / name).exists()]:
        raise click.UsageError(f"{folder / taken[0]} exists. Give a new folder.")
    sources = [INSTALLED / name for name in _FILES] + [
        path
        for package in _PACKAGES
        for path in (INSTALLED / package).rglob("*")
        if path.suffix in (".py", ".yaml", ".html")
    ]
    try:
        for source in sources:
            target = folder / source.relative_to(INSTALLED)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    except OSError as error:
        raise click.UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    click.echo(
        f"Wrote {folder}. To try it:\n\n    cd {shlex.quote(str(folder))}\n"
        "    unite train const.yaml --out runs/demo\n"
        "    det experiment create --local --test const.yaml ."
    )
