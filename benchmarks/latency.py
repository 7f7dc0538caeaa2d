"""python -m benchmarks.latency FILE.onnx...: exported files beside DeepLabV3-MobileNetV3.

Each takes one 480×640 photo to full-size outputs on two threads, in ONNX Runtime and in OpenVINO.
The gain sets each side's faster runtime against the other's.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

from benchmarks.runtimes import openvino_runner
from benchmarks.timing import Work, machine, race
from unite.data.sources.inputs import read_input
from unite.data.synthetic.rooms import Rooms
from unite.inference.export.deployable import Form
from unite.inference.export.exported import Runner, onnx_runner, open_exported

_FRAME = (480, 640)
_RUNTIMES: dict[str, Callable[[Path], Runner]] = {
    "ONNX Runtime": onnx_runner,
    "OpenVINO": partial(openvino_runner, exact=False),
}


def _photo() -> torch.Tensor:
    return read_input(Rooms("val", 1, _FRAME).source(0))[None]


def write_mobilenet(path: Path) -> None:
    """For 40 classes, with random weights."""
    model = deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=40).eval()
    options: dict[str, Any] = {"input_names": ["image"], "external_data": False, "verbose": False}
    torch.onnx.export(model, (_photo() / 255,), path, **options)


def work(runtime: str, path: Path, image: torch.Tensor) -> Work:
    return partial(_RUNTIMES[runtime](path), image)


def input_of(path: Path) -> torch.Tensor:
    return Form.described_by(open_exported(path)[1]["input"], False).encoded(_photo())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.latency", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=30)
    given = parser.parse_args()
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        write_mobilenet(baseline := Path(folder, "DeepLabV3-MobileNetV3"))
        inputs = {baseline: _photo() / 255} | {path: input_of(path) for path in given.files}
        rivals = {
            f"{path} {runtime}": partial(work, runtime, path, image)
            for path, image in inputs.items()
            for runtime in _RUNTIMES
        }
        rows = {row.variant: row for row in race("", rivals, given.rounds)}
    print(f"{machine()}\n\n| Model | {' | '.join(f'{name}, ms' for name in _RUNTIMES)} | Gain |")
    fastest = {
        path: max(rows[f"{path} {name}"].ratio or 0 for name in _RUNTIMES) for path in inputs
    }
    for path in inputs:
        times = " | ".join(f"{rows[f'{path} {name}'].value:.0f}" for name in _RUNTIMES)
        print(f"| {path.name} | {times} | {fastest[path] / fastest[baseline]:.2f}× |")


if __name__ == "__main__":
    main()
