"""python -m benchmarks.latency FILE.onnx...: exported files beside DeepLabV3-MobileNetV3.

Each takes one 480×640 photo to full-size outputs, in ONNX Runtime on two threads.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

from benchmarks.timing import Work, machine, race
from unite.data.rooms import Rooms
from unite.inference.export.deployable import Form
from unite.inference.export.exported import onnx_runner, open_exported
from unite.inference.predict.images import read_input

_FRAME = (480, 640)


def _photo() -> torch.Tensor:
    return read_input(Rooms("val", 1, _FRAME).image(0))[None]


def mobilenet() -> Work:
    """For 40 classes, with random weights."""
    model = deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=40).eval()
    image = _photo() / 255
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            model, (image,), path, input_names=["image"], external_data=False, verbose=False
        )
        return partial(onnx_runner(path), image)


def exported(path: Path) -> Work:
    run, about = open_exported(path)
    return partial(run, Form.described_by(about["input"], False).encoded(_photo()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.latency", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=30)
    given = parser.parse_args()
    torch.set_num_threads(2)
    rivals = {str(path): partial(exported, path) for path in given.files}
    rows = race("", {"DeepLabV3-MobileNetV3": mobilenet, **rivals}, given.rounds)
    print(f"{machine()}\n\n| Model | Milliseconds | Gain |\n|---|---|---|")
    for row in rows:
        print(f"| {row.variant} | {row.value:.0f} | {row.ratio:.2f}× |")


if __name__ == "__main__":
    main()
