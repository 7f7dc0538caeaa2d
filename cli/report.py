"""unite report"""

from pathlib import Path

import click

from . import options
from .trial_folder import use_code


@click.command()
@click.argument("runs", nargs=-1, required=True, type=options.UserPath(), metavar="RUN...")
@click.option(
    "--out",
    required=True,
    type=options.OutputFile(".html", ".htm"),
    metavar="FILE.html",
    help="The page.",
)
@click.option(
    "--baseline",
    "baselines",
    multiple=True,
    type=options.UserPath(),
    metavar="RUN",
    help="A single-task run to measure Δm against. Give one for each task.",
)
@options.best
@options.assignments
@options.code
def report(
    runs: tuple[Path, ...],
    out: Path,
    baselines: tuple[Path, ...],
    best: bool,
    assignments: tuple[str, ...],
    code: Path | None,
) -> None:
    """Write one self-contained page on a run, or on several side by side."""
    use_code(code)
    from experiments.reporting import write_report
    from experiments.settings import command_line_layer

    gains = write_report(runs, baselines, best, [command_line_layer(assignments)], out)
    for name, gain in gains.items():
        click.echo(f"Δm of {name}: {gain:+.2f}%")
    click.echo(f"Report: {out}")
