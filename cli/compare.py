"""unite compare"""

from pathlib import Path

import click

from . import options
from .trial_folder import own_command, use_trial_folder


@click.command()
@options.experiment
@click.option(
    "--out",
    required=True,
    type=options.UserPath(file_okay=False),
    metavar="FOLDER",
    help="The folder for the runs. The same command goes on where it stopped.",
)
@click.option("--seeds", type=options.COUNT, default=3, metavar="N", help="Runs of each model.")
@click.option("--jobs", type=options.COUNT, default=1, metavar="N", help="Runs at a time.")
@click.option("--epochs", type=options.COUNT, metavar="N", help="Train for this many epochs.")
@options.assignments
@options.as_json
def compare(
    experiment: Path,
    out: Path,
    seeds: int,
    jobs: int,
    epochs: int | None,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    """Train each task alone, and all tasks with each fusion, and tabulate what sharing gains."""
    folder = use_trial_folder(experiment)
    from experiments.comparing import run_comparison
    from utils.report.summary import as_markdown
    from utils.results import to_json

    summary = run_comparison(
        own_command(), experiment, folder, out, assignments, epochs, seeds, jobs
    )
    click.echo(to_json(summary) if as_json else as_markdown(summary))
