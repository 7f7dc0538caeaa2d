"""Exporting a run, in the format that the file's suffix chooses."""

from pathlib import Path
from typing import Any

import torch

from unite.inference.export.deployable import INPUTS, Form
from unite.inference.export.writer import export_trained
from unite.inference.model_paths import checkpoint_path
from unite.inference.trained import load_trained
from unite.settings.arguments import Place, check_counts
from unite.settings.layers import Layer
from unite.storage.checkpoint import read_checkpoint
from unite.utils.errors import UserError


def export_run(
    run: Place, best: bool, layer: Layer, tasks: list[str], form: Form, path: Path
) -> dict[str, Any]:
    """Check the options, write the file, and return what `unite.export` describes."""
    if form.input not in INPUTS or (form.size and len(form.size) != 2):
        raise UserError(f"input must be one of {', '.join(INPUTS)}, and size a height and a width.")
    check_counts(opset=form.opset)
    if form.size:
        check_counts(least=32, height=form.size[0], width=form.size[1])
    if path.suffix.lower() == ".pth":
        if form != Form() or tasks or layer.parsed().keys() - {"PLUGINS"}:
            raise UserError("A .pth file is the model as it was trained. Leave out the options.")
        checkpoint = read_checkpoint(checkpoint_path(run, best))
        if path.resolve().is_relative_to(checkpoint.path.resolve()):
            raise UserError(f"{path} is in the checkpoint itself. Give --out another place.")
        checkpoint.save_model(path)
        return {"checked_on": "", "differences": {}, "units": {}}
    layers = [layer, Layer({"MTL.TASKS": tasks} if tasks else {}, "--task")]
    trained = load_trained(checkpoint_path(run, best), torch.device("cpu"), layers, fast=False)
    return export_trained(trained, form, path)
