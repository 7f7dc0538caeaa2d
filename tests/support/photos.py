"""Small folders of unlike photos, and the sides that a run puts them on."""

import numpy as np
from PIL import Image

from tests.support.datasets import save
from unite.building import splits
from unite.building.resolve import resolve
from unite.data.splits.inventory import Inventory
from unite.data.splits.seen import Seen
from unite.settings.layers import Layer
from unite.utils.isolation import isolated


def photo(seed, size=(96, 64), cells=(5, 6)):
    colours = np.random.default_rng(seed).integers(256, size=(*cells, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def add(root, name, image, split="train", classes=None, names=("dark", "light"), **options):
    """Save an image, with a mask that has a row of each of `classes`, or else its light parts."""
    (path := root / split / "images" / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    mask = (np.asarray(image.convert("L")) > 128).astype(np.uint8)
    if classes is not None:
        mask[:] = np.resize(classes, (len(mask), 1))
    save((root / split / "seg" / name).with_suffix(".png"), mask)
    (root / "class_names.txt").write_text("\n".join(names))


def config(root, **changes):
    values = {"DATASET_NAME": "folder", "DATASET_DIR": str(root), "MTL.TASKS": ["seg"]}
    return resolve([Layer(values | changes, "test")])


def file_names(frames):
    return [frames.name(index).rpartition("/")[2] for index in range(len(frames))]


@isolated()
def sides(root, seen=Seen(), **changes):  # noqa: B008
    """Return the names of the images that are trained on, and of those that validate."""
    cfg = config(root, **changes)
    parts = splits.training_frames(cfg, seen)[0], splits.validation_samples(cfg, seen=seen).frames
    return list(map(file_names, parts))


@isolated()
def record_of(root, **changes):
    """Return what a checkpoint of a run on this folder records of its images."""
    cfg = config(root, **changes)
    parts = splits.training_frames(cfg)[0], splits.validation_samples(cfg).frames
    seen = Seen().followed_by(*(Inventory.of(frames, with_labels=True) for frames in parts))
    images = seen.as_record() | {"n_training": len(parts[0])}
    return {"images": images, **splits.summary(cfg, parts[1])}
