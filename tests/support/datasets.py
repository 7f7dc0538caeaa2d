"""Small data sets on disk."""

import numpy as np
from PIL import Image

from data.rooms import Rooms, render


def write_list_layout(root, sizes=((40, 48),) * 3):
    """Rooms in nyud's list layout, as 0.png, 1.png... for training and 100.png... for testing."""
    for folder in ("img", "seg", "normal_mask", "list"):
        (root / folder).mkdir(parents=True)
    for split, first in (("training", 0), ("testing", 100)):
        for index, size in enumerate(sizes, first):
            maps = render(Rooms("train", 0, size).scene(index), size)
            seg, normal = maps["seg"], np.round((maps["normal"] + 1) * 127.5).astype(np.uint8)
            seg[:3], normal[:, :2] = 255, 255
            for folder, pixels in (("img", maps["image"]), ("seg", seg), ("normal_mask", normal)):
                Image.fromarray(pixels).save(root / folder / f"{index}.png")
        for task in ("seg", "normal_mask"):
            lines = [f"/img/{i}.png /{task}/{i}.png\n" for i in range(first, first + len(sizes))]
            (root / "list" / f"{split}_{task}.txt").write_text("".join(lines))
    return root
