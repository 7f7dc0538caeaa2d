"""unite evaluate"""

from pathlib import Path

import click

from . import options
from .console import log, print_results
from .trial_folder import use_installed_code


@click.command()
@options.run
@options.best
@click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    default=4,
    metavar="N",
    help="The global batch size.",
)
@options.assignments
@options.as_json
def evaluate(
    run: Path, best: bool, batch_size: int, assignments: tuple[str, ...], as_json: bool
) -> None:
    """Score a checkpoint on the validation set. RUN is a run folder or one checkpoint."""
    use_installed_code()
    from experiments import build
    from experiments.settings import command_line_layer
    from experiments.trained import load_trained
    from utils.devices import default_device
    from utils.results import with_protocol
    from utils.scoring import score_model

    device = default_device()
    trained = load_trained(run, device, best, [command_line_layer(assignments)])
    cfg = trained.cfg
    samples = build.validation_samples(cfg)
    scores = score_model(trained.predictor, samples, build.evaluator(cfg), batch_size, device)
    log.info("Scored step %d on %d images.", trained.checkpoint.record["step"], scores.n_images)
    print_results(with_protocol(scores.metrics, cfg.NORMAL_PROTOCOL), as_json)
