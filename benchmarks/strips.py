"""python -m benchmarks.strips RUN...: depth and normals in the top rows, where NYUv2 has no labels.

Nothing is known there, so each column's top row of patches is set against its first label below.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from unite.building import splits
from unite.data.frames import spread
from unite.inference.predict.images import predict_image
from unite.inference.trained import load_trained
from unite.storage.selection import find_checkpoint

_STRIP_ROWS, _FACTOR = 34, 1.5
_N_FRAMES, _N_SHOWN, _SHRINK, _TITLE = 80, 4, 3, 22
_CPU = torch.device("cpu")


def first_labels(label: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    """Return each column's highest label, repeated over the strip's rows."""
    top = label[..., valid.byte().argmax(0), torch.arange(valid.shape[1])]
    return top[..., None, :].expand(*top.shape[:-1], _STRIP_ROWS, -1)


def measure(run: Path) -> tuple[str, Image.Image]:
    """Return a run's row of the table, and its column of the picture."""
    trained = load_trained(find_checkpoint(run), _CPU)
    samples, far_off, angles, rows = splits.validation_samples(trained.cfg), [], [], []
    depth, normal = trained.tasks["depth"], trained.tasks["normal"]
    for place, index in enumerate(spread(samples, _N_FRAMES)):
        sample = samples.load(index)
        predicted = predict_image(trained.predictor, trained.tasks, sample["image"], _CPU)
        below = {
            task.name: first_labels(sample[task.name], task.valid(sample[task.name][None])[0])[None]
            for task in (depth, normal)
        }
        ratios = predicted["depth"][None, :_STRIP_ROWS] / below["depth"]
        far_off.append(ratios[depth.valid(below["depth"])].log().abs() > np.log(_FACTOR))
        errors = normal.errors(predicted["normal"][None, :, :_STRIP_ROWS], below["normal"])
        angles.append(errors[normal.valid(below["normal"])])
        if place % (_N_FRAMES // _N_SHOWN) == 0:
            pair = [task.picture(predicted[task.name]) for task in (depth, normal)]
            rows.append(np.concatenate(pair, 1)[::_SHRINK, ::_SHRINK])
    pixels = np.concatenate(
        [np.pad(row, ((3, 0), (0, 6), (0, 0)), constant_values=255) for row in rows]
    )
    column = Image.new("RGB", (pixels.shape[1], _TITLE + len(pixels)), "white")
    column.paste(Image.fromarray(pixels), (0, _TITLE))
    title = f"LOSS.GAPS: {trained.cfg.LOSS.GAPS:g}"
    ImageDraw.Draw(column).text((2, 2), title, "black", ImageFont.load_default(16))
    share, angle = 100 * torch.cat(far_off).float().mean(), torch.cat(angles).mean()
    return f"| {title} | {share:.1f}% | {angle:.1f}° |", column


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.strips", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("runs/strips.jpg"))
    given = parser.parse_args()
    rows, columns = zip(*map(measure, given.runs), strict=True)
    print(f"| Run | Depths off by over {_FACTOR} times | Mean angle |", *rows, sep="\n")
    given.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.concatenate(columns, 1)).save(given.out, quality=88, subsampling=0)


if __name__ == "__main__":
    main()
