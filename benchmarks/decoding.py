"""python -m benchmarks.decoding [RUN DATA]: the time that turning flows into objects takes.

With no arguments, it shows how the time grows with the number of objects. With a RUN that has the
task `instances`, it sets the time against the network's, on DATA's val/images/ and on a photo of
12 megapixels. Times are the process's CPU time, on one thread.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.timing import machine
from unite.inference.predict.images import predict_image
from unite.inference.trained import Trained, load_trained
from unite.modules import Predictor
from unite.storage.selection import find_checkpoint
from unite.tasks.objects.decoding import field_of
from unite.tasks.objects.flows import flow_targets
from unite.tasks.objects.pieces import decode_in_pieces
from unite.utils.memory import own_the_process, reuse_freed_memory

_DIAMETER, _NOISE = 20, 0.1  # of the discs, and of their flows
_PHOTO = 4000, 3000


def _field_of_discs(across: int, down: int) -> np.ndarray:
    """Return the field of a grid of discs that touch. Both counts are multiples of 10."""
    rows, columns = np.indices((10 * _DIAMETER,) * 2)
    gaps = np.hypot(*(axis % _DIAMETER - (_DIAMETER - 1) / 2 for axis in (rows, columns)))
    ids = (1 + 10 * (rows // _DIAMETER) + columns // _DIAMETER) * (gaps <= _DIAMETER / 2)
    output = flow_targets(torch.from_numpy(ids)[None])[:, :3]
    output[:, 0] = 8 * output[:, 0] - 4
    output += _NOISE * torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return np.tile(field_of(output)[0].numpy(), (1, down // 10, across // 10))


def growth() -> Iterator[str]:
    """Decode more and more discs, and keep the least of three times."""
    yield "| Discs | Megapixels | Objects found | Seconds | µs for each object |"
    yield "|---|---|---|---|---|"
    for across, down in ((10, 10), (50, 20), (100, 100), (400, 250)):
        field, times = _field_of_discs(across, down), []
        for _ in range(3):
            start = time.process_time()
            count = len(decode_in_pieces(field).scores)
            times.append(time.process_time() - start)
        yield (
            f"| {across * down:,} | {field[0].size / 1e6:.2f} | {count:,} | {min(times):.3f} "
            f"| {1e6 * min(times) / count:.0f} |"
        )


@contextmanager
def _timed(owner: object, *methods: str) -> Iterator[list[float]]:
    """Give a list that gets the seconds of each call of an object's `methods`."""
    times = []

    def call(method: Callable[..., object], *arguments: object) -> object:
        start = time.process_time()
        result = method(*arguments)
        times.append(time.process_time() - start)
        return result

    vars(owner).update({name: partial(call, getattr(owner, name)) for name in methods})
    yield times
    for name in methods:
        del vars(owner)[name]


def _times(model: Trained, predictor: Predictor, photo: Image.Image) -> list[float]:
    """Return the seconds of the bare network, of decoding, and of the rest, which is resizing."""
    image, start = torch.from_numpy(np.array(photo)).permute(2, 0, 1), time.process_time()
    with (
        _timed(predictor.net, "head_outputs") as network,
        _timed(model.tasks["instances"], "kept_of", "predict_from_kept") as decoding,
    ):
        predict_image(predictor, model.tasks, image, model.device)
    return [sum(network), sum(decoding), time.process_time() - start - sum(network + decoding)]


def shares(run: Path, data: Path, n_images: int) -> Iterator[str]:
    """Time some of the images, and the first again as a large photo of the same framing."""
    model = load_trained(find_checkpoint(run), torch.device("cpu"))
    paths = sorted(data.glob("val/images/*"))
    photos = [Image.open(p).convert("RGB") for p in paths[:: math.ceil(len(paths) / n_images)]]
    zoom = (model.cfg.INPUT_SHORT_SIDE or min(photos[0].size)) / min(_PHOTO)
    cases: dict[str, tuple[Predictor, Sequence[Image.Image]]] = {
        f"{len(photos)} of {data.name}": (model.predictor, photos),
        "One of 12 megapixels": (
            model.predictor.zoomed((zoom, zoom), model.predictor.window),
            [photos[0].resize(_PHOTO)] * 3,
        ),
    }
    _times(model, model.predictor, photos[0])  # which warms up
    yield "| Images | Network (ms) | Decoding (ms) | Share | Resizing (ms) |\n|---|---|---|---|---|"
    for name, (predictor, images) in cases.items():
        network, decoding, rest = 1000 * np.mean([_times(model, predictor, x) for x in images], 0)
        yield f"| {name} | {network:.0f} | {decoding:.1f} | {decoding / network:.1%} | {rest:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--images", type=int, default=10, help="how many of DATA's to time")
    arguments = parser.parse_args()
    if arguments.run and not arguments.data:
        parser.error("RUN needs DATA.")
    own_the_process()
    reuse_freed_memory("cpu")  # as `predict` does
    torch.set_num_threads(1)
    print(machine(), end="\n\n")
    lines = shares(arguments.run, arguments.data, arguments.images) if arguments.run else growth()
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()
