"""python cellpose_from_scratch.py DATA OUT MINUTES: train Cellpose 3.1, and predict DATA/val.

benchmarks/objects.py runs this in Cellpose's own environment, so it imports nothing of unite. The
weights start at random, and no pretrained model is read. Cellpose keeps its defaults, except that
it sees all three colours, keeps images with few objects, and has short epochs, so that its
learning rate warms up and decays within the time.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cellpose import dynamics, models, train
from PIL import Image

_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_BATCH_SIZE = 8
_MOST_EPOCHS = 500
_MARGIN = 1.15  # by which the steps are more than the time seems to allow


def images_in(split: Path) -> dict[str, np.ndarray]:
    paths = sorted((split / "images").iterdir())
    return {path.stem: np.array(Image.open(path).convert("RGB"), np.float32) for path in paths}


def trained(images: list[Any], flows: list[Any], steps: int, out: Path) -> tuple[Any, float]:
    """Return a model that has trained for at least `steps`, and the seconds that this took."""
    torch.manual_seed(0)
    started, per_epoch = time.monotonic(), math.ceil(steps / _MOST_EPOCHS)
    model = models.CellposeModel(
        pretrained_model=False, model_type=None, mkldnn=False, device=_DEVICE, nchan=3
    )
    train.train_seg(
        model.net,
        [image.transpose(2, 0, 1).copy() for image in images],
        flows,
        batch_size=_BATCH_SIZE,
        n_epochs=math.ceil(steps / per_epoch),
        nimg_per_epoch=_BATCH_SIZE * per_epoch,
        min_train_masks=1,
        save_path=out,
        model_name="from-scratch",
    )
    return model, time.monotonic() - started


def main(data: Path, out: Path, minutes: float) -> None:
    images = images_in(data / "train")
    masks = [np.array(Image.open(data / f"train/instances/{stem}.png"), int) for stem in images]
    pixels, flows = list(images.values()), dynamics.labels_to_flows(masks, device=_DEVICE)
    # Cellpose trains for a number of epochs, so a step is timed first. The first run warms up.
    _, one, four = (trained(pixels, flows, steps, out)[1] for steps in (1, 1, 4))
    steps = math.ceil(_MARGIN * 60 * minutes / max((four - one) / 3, four / 40))
    model, seconds = trained(pixels, flows, steps, out)
    while seconds < 60 * minutes:
        steps = math.ceil(_MARGIN * steps * 60 * minutes / seconds)
        model, seconds = trained(pixels, flows, steps, out)

    (out / "instances").mkdir(exist_ok=True)
    diameter = model.net.diam_labels.item()  # the training images' mean
    for stem, image in images_in(data / "val").items():
        ids = model.eval(image, channel_axis=2, diameter=diameter)[0]
        Image.fromarray(ids.astype(np.uint16)).save(out / f"instances/{stem}.png")
    cost = {"minutes": seconds / 60, "threads": torch.get_num_threads(), "steps": steps}
    (out / "cost.json").write_text(json.dumps(cost))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
