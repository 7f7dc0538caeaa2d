"""unite score"""

from pathlib import Path

import click

from . import options
from .console import log, print_results
from .trial_folder import settings_of


@click.command()
@options.experiment
@click.argument("predictions", type=options.UserPath())
@options.assignments
@options.as_json
def score(experiment: Path, predictions: Path, assignments: tuple[str, ...], as_json: bool) -> None:
    """Score saved predictions, from any model, on EXPERIMENT's validation set.

    PREDICTIONS holds seg/STEM.png, normal/STEM.npy and depth/STEM.npy, as `predict` writes them.
    """
    cfg = settings_of(experiment, assignments)
    from data.augment import Augmentation
    from experiments import build, sets
    from utils.errors import UserError
    from utils.results import with_protocol
    from utils.scoring import score_files

    samples = sets.validation_samples(cfg)
    if samples.augmentation != Augmentation():
        raise UserError(
            "Saved predictions are of whole, unchanged images. "
            "Set TEST.OUTPUT_SIZE to [-1, -1], and the TEST.RANDOM_* switches to false."
        )
    scores = score_files(predictions, samples, build.evaluator(cfg))
    log.info("Scored %d images.", len(samples))
    print_results(with_protocol(scores.metrics, cfg.NORMAL_PROTOCOL), as_json)
