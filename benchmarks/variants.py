"""python -m benchmarks.variants NYUV2: what the detail head, depth and TRAIN.AUGMENT change.

Each variant is a short run of dinov2_quick.yaml at a smaller size. It is scored on every fifth
training frame, which it does not train on: as the frames are, and dim, blurred and noisy.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

import unite
from unite.utils.memory import own_the_process

_RECIPE, _EPOCHS = "experiments/nyud/dinov2_quick.yaml", 3
_SMALL = {"INPUT_SHORT_SIDE": 224, "TRAIN.OUTPUT_SIZE": [224, 294], "SPEED.CPU": "int8"}
_VARIANTS: dict[str, dict[str, Any]] = {
    "recipe": {},
    "detail": {"MODEL.HEAD": "detail"},
    "depth": {"MODEL.HEAD": "detail", "INPUT_BANDS": ["depth"]},
    "augment": {"TRAIN.AUGMENT": ["brightness", "contrast", "blur", "noise"], "TRAIN.VIEWS": 2},
}
_BRIGHTNESS, _BLUR, _NOISE = 0.5, 2, 12  # a factor, and deviations in pixels and in levels


def write_data(nyud: Path, root: Path, degrade: bool) -> None:
    """Write lists whose testing frames are every fifth training frame, and link to the files."""
    for folder in ("list", "img"):
        (root / folder).mkdir(parents=True)
    for name in ("seg", "normal_mask", "depth"):
        (root / name).symlink_to(nyud / name)
        lines = (nyud / f"list/training_{name}.txt").read_text().splitlines(keepends=True)
        (root / f"list/testing_{name}.txt").write_text("".join(held_out := lines[::5]))
        kept = (line for line in lines if line not in held_out)
        (root / f"list/training_{name}.txt").write_text("".join(kept))
    rng = np.random.default_rng(0)
    for line in lines:
        name = line.split()[0].lstrip("/")
        if degrade and line in held_out:
            blurred = np.array(Image.open(nyud / name).filter(ImageFilter.GaussianBlur(_BLUR)))
            pixels = rng.normal(_BRIGHTNESS * blurred, _NOISE).round().clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name, quality=95, subsampling=0)
        else:
            (root / name).symlink_to(nyud / name)


def row(name: str, out: Path) -> str:
    run, settings = out / name, _SMALL | _VARIANTS[name] | {"DATASET_DIR": str(out / "clean")}
    if not (result := out / f"{name}.json").exists():
        unite.train(_RECIPE, run, settings=settings, epochs=_EPOCHS, resume=run.exists())
        scores = [json.loads((run / "metrics.json").read_text())]
        if "MODEL.HEAD" not in settings:
            scores.append(unite.evaluate(run, settings={"DATASET_DIR": str(out / "degraded")}))
        result.write_text(json.dumps([(score["mIoU"], score["mean"]) for score in scores]))
    cells = (f"{miou:.1f}, {angle:.1f}°" for miou, angle in json.loads(result.read_text()))
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.variants", description=__doc__)
    parser.add_argument("nyud", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/variants"))
    parser.add_argument("--only", nargs="+", choices=_VARIANTS, default=list(_VARIANTS))
    given = parser.parse_args()
    own_the_process()
    out = given.out.resolve()
    for name in ("clean", "degraded"):
        if not (out / name).exists():
            write_data(given.nyud.resolve(), out / name, degrade=name == "degraded")
    print("| Variant | mIoU, mean angle | The same on degraded frames |")
    for name in given.only:
        print(row(name, out), flush=True)


if __name__ == "__main__":
    main()
