"""Writing given masks as if a model had predicted them."""

from contextlib import closing
from types import SimpleNamespace

import torch

from tests.support.datasets import save
from unite.data.sources import source_at
from unite.inference.predict.journal import Origin
from unite.inference.predict.output_folder import OutputFolder
from unite.inference.writers import writers_for
from unite.inference.writers.base import PredictedImage
from unite.tasks.seg import Seg


def write_masks(out, form, class_names, images):
    """`images` has a picture and a mask for each name."""
    tasks = {"seg": Seg("seg", class_names)}
    model = SimpleNamespace(tasks=tasks, task_class_names={"seg": class_names})
    *_, writer = writers_for(model, [form])
    with closing(OutputFolder(out, [writer], overwrite=False, frames=False)) as folder:
        for name, (picture, mask) in images.items():
            source = source_at(save(out / f"{name}.png", picture))
            image = PredictedImage(name, source, None, {"seg": torch.from_numpy(mask)})
            folder.write(writer, image, Origin(name))
