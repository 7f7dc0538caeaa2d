"""unite evaluate"""

import math
from functools import partial
from pathlib import Path

import click

from . import options
from .console import print_results
from .trial_folder import use_code


@click.command()
@options.run
@options.best
@click.option(
    "--batch-size",
    type=options.COUNT,
    default=4,
    metavar="N",
    help="The global batch size.",
)
@options.slots
@options.assignments
@options.as_json
@options.code
def evaluate(
    run: Path,
    best: bool,
    batch_size: int,
    slots: int,
    assignments: tuple[str, ...],
    as_json: bool,
    code: Path | None,
) -> None:
    """Score a checkpoint on the validation set. RUN is a run folder or one checkpoint."""
    use_code(code)
    from experiments.settings import command_line_layer
    from experiments.trained import evaluate_checkpoint
    from utils.run_folder import find_checkpoint
    from utils.slots import run_on_slots

    checkpoint, layers = find_checkpoint(run, best), [command_line_layer(assignments)]
    work = partial(evaluate_checkpoint, checkpoint, layers, math.ceil(batch_size / slots))
    print_results(run_on_slots(slots, work), as_json)
