"""The time and memory to open an export of 100,000 images: python -m benchmarks.exports

Each has as many shapes as COCO's training set: seven an image, of 28 points. A new process opens
it as `unite train` does, as far as its first batch's keys, with nothing cached. That includes
importing torch, and finding the near-copies, which are a quarter of the images.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

_SHAPES, _POINTS, _CLASSES = 7, 28, 80
_OPEN = """
import sys, pathlib
from unite.data.sampling.batches import TrainingBatches
from unite.building import splits
from unite.building.experiment import Overrides, load_experiment
from unite.utils.isolation import isolated
from unite.utils.trial_folders import INSTALLED
recipe, own = INSTALLED / "experiments/folder/dinov2.yaml", Overrides({"DATASET_DIR": sys.argv[1]})
with isolated():
    cfg = load_experiment(recipe, INSTALLED, own).cfg
    train, val = splits.training_samples(cfg, 0), splits.validation_samples(cfg)
    next(iter(TrainingBatches(len(train), 8, 0, 1, train.sizes, train.labelled())))
sys.exit(len(train) + len(val) != int(sys.argv[2]))
"""


def write(root: Path, form: str, n_images: int) -> None:
    rng, annotations = np.random.default_rng(0), list[str]()
    outlines = rng.uniform(0, 240, (1000, _POINTS, 2)).round(2)
    flat = [json.dumps([outline.ravel().tolist()]) for outline in outlines]
    lines = [" ".join(f"{v:.6f}" for v in (outline / (320, 240)).ravel()) for outline in outlines]
    for folder in ("images", "labels" if form == "yolo" else "annotations"):
        (root / folder).mkdir()
    for image in range(n_images):
        if image % 4 != 3:  # and every fourth is the one before it, saved at another quality
            photo = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
            photo = photo.resize((320, 240), Image.Resampling.BILINEAR)
        photo.save(root / f"images/{image:07d}.jpg", quality=70 + 5 * (image % 4))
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
        images = [{"id": i, "file_name": f"{i:07d}.jpg"} for i in range(n_images)]
        categories = [{"id": i, "name": name} for i, name in enumerate(names)]
        with (root / "annotations/instances_default.json").open("w") as file:
            file.write(json.dumps({"images": images, "categories": categories})[:-1])
            file.write(f', "annotations": [{", ".join(annotations)}]}}')


def measure(form: str, n_images: int) -> tuple[float, float]:
    """Return the seconds and the peak GB that opening such an export takes."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        # In a process of its own, since a child's peak starts at its parent's size.
        writing = f"from benchmarks.exports import *; write(Path({folder!r}), {form!r}, {n_images})"
        subprocess.run([sys.executable, "-c", writing], check=True)
        started, command = time.perf_counter(), [sys.executable, "-c", _OPEN, folder, str(n_images)]
        opening = subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": cache})
        _, status, usage = os.wait4(opening.pid, 0)
        if status:
            raise RuntimeError(f"The {form} export did not give {n_images} images.")
        return time.perf_counter() - started, usage.ru_maxrss / 1e6


def main() -> None:
    print("| Export | Images | Seconds | Peak GB |")
    for form in sys.argv[1:] or ("coco", "yolo", "labelme"):
        for n_images in (10_000, 100_000):
            seconds, peak = measure(form, n_images)
            print(f"| {form} | {n_images:,} | {seconds:.0f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
