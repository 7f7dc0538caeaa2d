"""unite export"""

from pathlib import Path

import click

from . import options
from .console import log
from .trial_folder import use_code


@click.command()
@options.run
@click.option(
    "--out",
    required=True,
    type=options.OutputFile(".onnx", ".pt2"),
    metavar="FILE.onnx|FILE.pt2",
    help="The model's file. Its suffix chooses the format.",
)
@options.best
@options.assignments
@options.code
def export(
    run: Path, out: Path, best: bool, assignments: tuple[str, ...], code: Path | None
) -> None:
    """Write a model that runs without unite. RUN is a run folder or one checkpoint."""
    use_code(code)
    import torch

    from experiments import build
    from experiments.settings import command_line_layer
    from experiments.trained import load_trained
    from utils.exporting import export_model
    from utils.run_folder import find_checkpoint

    layers = [command_line_layer(assignments)]
    trained = load_trained(find_checkpoint(run, best), torch.device("cpu"), layers, fast=False)
    cfg = trained.cfg
    metadata = {
        "tasks": cfg.MTL.TASKS,
        "class_names": cfg.CLASS_NAMES,
        "normal_protocol": cfg.NORMAL_PROTOCOL,
    }
    log.info("Tracing the model for every size. This takes a minute or more.")
    predictor = build.predictor(cfg, trained.predictor.net, windows=False)
    difference = export_model(predictor, trained.tasks, metadata, out)
    click.echo(f"Wrote {out}, which matches the model to {difference:.1g} at two image sizes.")
