"""A tiny data set of stripes, and the settings that make its planned run quick."""

import numpy as np

from tests.support.datasets import add_line, save

SMALL = {"MTL.BACKBONE_TYPE": "Mini", "MTL.WEIGHT_PER_TASK": "random", "INPUT_SHORT_SIDE": 48}
SMALL |= {"TRAIN.HEAD_CROP": 32, "CACHE.DIR": "cache", "SPEED.CPU": "float32"}
LABELS = {"LABELS.VALUE_MAP": "{255: 1}"}


def write_stripes(root, rows=range(44), n_images=8):
    """Each image has one bright stripe, 4 pixels high. Its mask value is 255."""
    rng = np.random.default_rng(0)
    for index in range(n_images):
        mask = np.zeros((48, 64), "B")
        mask[rows[index * len(rows) // n_images] :][:4] = 255
        background = np.kron(rng.integers(120, size=(6, 8, 3), dtype="B"), np.ones((8, 8, 1), "B"))
        save(root / f"train/images/{index}.png", background | mask[..., None])
        save(root / f"train/seg/{index}.png", mask)
    add_line(root / "class_names.txt", "ground\nstripe")
    return root
