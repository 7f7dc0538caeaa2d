"""unite predict"""

from pathlib import Path

import click

from . import options
from .console import log
from .trial_folder import use_code


@click.command()
@options.run
@click.argument(
    "inputs", nargs=-1, required=True, type=options.UserPath(), metavar="IMAGE_OR_FOLDER..."
)
@click.option(
    "--out",
    required=True,
    type=options.UserPath(file_okay=False),
    metavar="PREDICTIONS",
    help="The folder for the predictions.",
)
@options.best
@click.option("--overwrite", is_flag=True, help="Replace files of the same names in PREDICTIONS.")
@options.assignments
@options.code
def predict(
    run: Path,
    inputs: tuple[Path, ...],
    out: Path,
    best: bool,
    overwrite: bool,
    assignments: tuple[str, ...],
    code: Path | None,
) -> None:
    """Predict every task for images. RUN is a run folder or one checkpoint."""
    use_code(code)
    from experiments.settings import command_line_layer
    from experiments.trained import load_trained
    from utils.devices import default_device
    from utils.errors import UserError
    from utils.predicting import predict_files
    from utils.predictions import find_images
    from utils.run_folder import find_checkpoint

    device = default_device()
    trained = load_trained(find_checkpoint(run, best), device, [command_line_layer(assignments)])
    images = find_images(inputs, out, trained.tasks)
    if trained.cfg.NORMAL_PROTOCOL != "geometric":
        log.warning("This model's normals follow the nddr protocol: they are not true directions.")
    skipped = predict_files(trained.predictor, trained.tasks, images, out, device, overwrite)
    done = len(images) - len(skipped)
    click.echo(f"Predicted {done} {'image' if done == 1 else 'images'} into {out}")
    if skipped:
        raise UserError(
            f"{len(skipped)} of {len(images)} images could not be read, such as {skipped[0]}. "
            "Mend them, and predict them alone."
        )
