"""The time and memory to open an export of 100,000 images: python -m benchmarks.exports

Each has as many shapes as COCO's training set: seven an image, of 28 points. A new process opens
it as `unite train` does, as far as its first batch's keys, and so includes importing torch.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

N_IMAGES, _SHAPES, _POINTS, _CLASSES = 100_000, 7, 28, 80
_OPEN = """
import sys, pathlib
from unite.data.batches import TrainingBatches
from unite.building import splits
from unite.building.experiment import Overrides, load_experiment
from unite.utils.trial_folders import INSTALLED
recipe, own = INSTALLED / "experiments/folder/dinov2.yaml", Overrides({"DATASET_DIR": sys.argv[1]})
cfg = load_experiment(recipe, INSTALLED, own).cfg
train, val = splits.training_samples(cfg, 0), splits.validation_samples(cfg)
next(iter(TrainingBatches(len(train), 8, 0, 1, train.sizes, train.labelled())))
sys.exit(len(train) + len(val) != int(sys.argv[2]))
"""


def write(root: Path, form: str) -> None:
    rng, photo, annotations = np.random.default_rng(0), io.BytesIO(), list[str]()
    Image.new("RGB", (320, 240), "grey").save(photo, "JPEG")
    outlines = rng.uniform(0, 240, (1000, _POINTS, 2)).round(2)
    flat = [json.dumps([outline.ravel().tolist()]) for outline in outlines]
    lines = [" ".join(f"{v:.6f}" for v in (outline / (320, 240)).ravel()) for outline in outlines]
    for folder in ("images", "labels" if form == "yolo" else "annotations"):
        (root / folder).mkdir()
    for image in range(N_IMAGES):
        (root / f"images/{image:07d}.jpg").write_bytes(photo.getvalue())
        own = [(n % _CLASSES, n % 1000) for n in range(image * _SHAPES, (image + 1) * _SHAPES)]
        if form == "yolo":
            text = "\n".join(f"{number} {lines[outline]}" for number, outline in own)
            (root / f"labels/{image:07d}.txt").write_text(text)
        elif form == "labelme":
            shapes = [{"label": f"c{n}", "points": outlines[k].tolist()} for n, k in own]
            (root / f"images/{image:07d}.json").write_text(json.dumps({"shapes": shapes}))
        for number, outline in own if form == "coco" else ():
            annotations.append(
                f'{{"id": {len(annotations)}, "image_id": {image}, "category_id": {number}, '
                f'"segmentation": {flat[outline]}, "bbox": [1.5, 2.5, 9.5, 9.5], "iscrowd": 0}}'
            )
    names = [f"c{number}" for number in range(_CLASSES)]
    if form == "yolo":
        (root / "data.yaml").write_text(f"names: {names}")
    if form == "coco":
        images = [{"id": i, "file_name": f"{i:07d}.jpg"} for i in range(N_IMAGES)]
        categories = [{"id": i, "name": name} for i, name in enumerate(names)]
        with (root / "annotations/instances_default.json").open("w") as file:
            file.write(json.dumps({"images": images, "categories": categories})[:-1])
            file.write(f', "annotations": [{", ".join(annotations)}]}}')


def main() -> None:
    print("| Export | Seconds | Peak GB |")
    for form in sys.argv[1:] or ("coco", "yolo", "labelme"):
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, since a child's peak starts at its parent's size.
            writing = f"from benchmarks.exports import *; write(Path({folder!r}), {form!r})"
            subprocess.run([sys.executable, "-c", writing], check=True)
            started = time.perf_counter()
            opening = subprocess.Popen([sys.executable, "-c", _OPEN, folder, str(N_IMAGES)])
            _, status, usage = os.wait4(opening.pid, 0)
            if status:
                raise RuntimeError(f"The {form} export did not give {N_IMAGES} images.")
            print(f"| {form} | {time.perf_counter() - started:.0f} | {usage.ru_maxrss / 1e6:.2f} |")


if __name__ == "__main__":
    main()
