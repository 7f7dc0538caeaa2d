"""Predicting for image files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from data.files import read_rgb
from data.samples import channels_first
from modules import Predictor
from utils.errors import UserError
from utils.predictions import PREVIEWS, name_predictions, prediction_files
from utils.progress import track
from utils.sheet import draw_sheet
from utils.tasks import Task


@torch.no_grad()
def predict_files(
    predictor: Predictor,
    tasks: Mapping[str, Task],
    images: Sequence[Path],
    out: Path,
    device: torch.device,
    overwrite: bool = False,
) -> None:
    suffixes = {name: task.suffix for name, task in tasks.items()}
    targets = [prediction_files(out, name, suffixes) for name in name_predictions(images)]
    # A data set's own labels are named just as predictions are.
    taken = next((path for files in targets for path in files.values() if path.exists()), None)
    if taken and not overwrite:
        raise UserError(f"{taken} exists. Give --out a new folder, or add --overwrite.")
    for source, files in track(list(zip(images, targets, strict=True)), "predicting", "image"):
        image = channels_first(np.asarray(read_rgb(source)))
        outputs = predictor(image[None].to(device))
        predictions = {name: task.predict(outputs.pop(name))[0] for name, task in tasks.items()}
        preview = draw_sheet(tasks, [image], [predictions], height=360)
        try:
            for path in files.values():
                path.parent.mkdir(parents=True, exist_ok=True)
            for name, task in tasks.items():
                task.write(predictions[name], files[name])
            preview.save(files[PREVIEWS])
        except OSError as error:
            raise UserError(f"Cannot write to {out}: {error}. Change --out.") from None
