"""unite train"""

import json
from pathlib import Path

import click

from . import options
from .console import file_log, print_results
from .trial_folder import use_trial_folder


@click.command()
@options.experiment
@click.option(
    "--out", required=True, type=options.UserPath(), metavar="RUN", help="The run folder."
)
@click.option("--epochs", type=options.COUNT, metavar="N", help="Train for this many epochs.")
@click.option("--batches", type=options.COUNT, metavar="N", help="Train for this many batches.")
@click.option("--batch-size", type=options.COUNT, metavar="N", help="The global batch size.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="The random seed.")
@options.slots
@click.option("--resume", is_flag=True, help="Go on from RUN's newest checkpoint.")
@options.assignments
def train(
    experiment: Path,
    out: Path,
    epochs: int | None,
    batches: int | None,
    batch_size: int | None,
    seed: int | None,
    slots: int,
    resume: bool,
    assignments: tuple[str, ...],
) -> None:
    """Train on this machine. EXPERIMENT is a Determined YAML file; no master is needed."""
    if epochs and batches:
        raise click.UsageError("Give --epochs or --batches, not both.")
    length = {"epochs": epochs} if epochs else {"batches": batches} if batches else None
    folder = use_trial_folder(experiment)
    from utils.run_folder import RunFolder

    run = RunFolder(out.resolve())
    with run.claim(resume), file_log(run.log):
        from utils.devices import usable_gpus

        usable_gpus()  # before Determined's import has torch warn of a GPU in its own words
        from experiments import local_run
        from experiments.experiment import Overrides
        from experiments.settings import command_line_layer

        settings = command_line_layer(assignments).parsed()
        local_run.train(
            experiment, folder, run, Overrides(settings, length, batch_size, seed), slots
        )
    print_results(json.loads(run.metrics.read_bytes()), as_json=False)
    click.echo(f"\nRun:     {out}\nPicture: {out / run.samples.name}")
