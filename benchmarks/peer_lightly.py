"""The peer's side of benchmarks.peer. It runs in a Python that has lightly-train, and no unite.

Its one argument is a job, as JSON. It prints the seconds that training took, last.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any


def main(job: dict[str, Any]) -> None:
    os.environ["LIGHTLY_TRAIN_EVENTS_DISABLED"] = "1"  # it would send usage reports
    os.environ["LIGHTLY_TRAIN_MODEL_CACHE_DIR"] = job["weights"]
    import lightly_train
    import torch
    from PIL import Image

    data, out, began = Path(job["data"]), Path(job["out"]), time.monotonic()
    # It always validates at the end. On one frame, that takes none of its time.
    splits = {"train": "train", "val": "one"}
    lightly_train.train_semantic_segmentation(
        out=out,
        model=job["model"],
        data={
            k: {"images": data / v / "images", "masks": data / v / "seg"} for k, v in splits.items()
        }
        | {"classes": dict(enumerate(job["classes"])) | {255: "void"}, "ignore_classes": [255]},
        steps=job["steps"],
        num_workers=0,
        precision=job["precision"],
        transform_args=job["transform_args"],
        overwrite=True,
    )
    seconds = time.monotonic() - began
    if job["predict"]:
        model = lightly_train.load_model(out / "exported_models/exported_last.pt")
        (out / "seg").mkdir(exist_ok=True)
        for path in sorted((data / "val/images").iterdir()):
            with torch.no_grad():
                classes = model.predict(path).byte().clamp(max=len(job["classes"]) - 1)
            Image.fromarray(classes.cpu().numpy()).save(out / "seg" / f"{path.stem}.png")
    print(seconds)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
