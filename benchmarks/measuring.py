"""python -m benchmarks.measuring [RUN PHOTOS]: the time that measuring takes.

With a RUN, it sets `predict --format csv` against plain `predict`, on a folder of PHOTOS. With no
arguments, it measures rasters of more and more things. Times are CPU time, on one thread.
"""

import argparse
import math
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import machine
from unite.inference.predict.files import predict_files
from unite.inference.trained import load_trained
from unite.measuring.rows import Measurement, Strip
from unite.storage.selection import find_checkpoint
from unite.utils.memory import own_the_process, reuse_freed_memory

_WIDTH, _PITCH = 10_000, 20  # of the rasters, and between their discs


def added_time(run: Path, folder: Path, n_photos: int, rounds: int) -> Iterator[str]:
    """Let the two commands take turns. The share is the median of the rounds' shares."""
    model = load_trained(checkpoint := find_checkpoint(run), torch.device("cpu"))
    photos = sorted(folder.iterdir())
    photos = photos[:: math.ceil(len(photos) / n_photos)]

    def timed(inputs: list[Path], *formats: str) -> tuple[float, int]:
        with tempfile.TemporaryDirectory() as out:
            start = time.process_time()
            predict_files(model, checkpoint, inputs, Path(out), formats=formats)
            seconds = time.process_time() - start
            n_rows = sum(t.read_bytes().count(b"\n") - 1 for t in Path(out).glob("objects.csv"))
        return seconds / len(inputs), n_rows // len(inputs)

    timed(photos[:1], "csv")  # which warms up
    results = np.array([[*timed(photos), *timed(photos, "csv")] for _ in range(rounds)])
    plain, _, with_tables, n_rows = results.T
    shares = with_tables / plain - 1
    yield "| Photos | Rows a photo | predict | With csv | Added | In each round |"
    yield "|---|---|---|---|---|---|"
    yield (
        f"| {len(photos)} | {n_rows[0]:.0f} | {1000 * np.median(plain):.0f} ms "
        f"| {1000 * np.median(with_tables):.0f} ms | {np.median(shares):.1%} "
        f"| {', '.join(f'{share:.1%}' for share in shares)} |"
    )


def growth() -> Iterator[str]:
    """Measure discs of 15 pixels, and the soil that surrounds them all."""
    rows, columns = np.ogrid[: 5 * _PITCH, :_WIDTH]
    strip = Strip((np.hypot(rows % _PITCH - 10, columns % _PITCH - 10) < 7.5).astype(np.uint8))
    yield "| Discs | Megapixels | Seconds | The process's peak memory (MB) |\n|---|---|---|---|"
    for n_strips in (4, 40, 400):
        start = time.process_time()
        measurement = Measurement([strip] * n_strips, ["soil", "disc"])
        count = sum(row["class"] == "disc" for row, _ in measurement.objects())
        seconds, usage = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF)
        megapixels = n_strips * strip.classes.size / 1e6
        yield f"| {count:,} | {megapixels:.0f} | {seconds:.1f} | {usage.ru_maxrss / 1024:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.measuring", description=__doc__)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--images", type=int, default=8, help="how many of the PHOTOS to time")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.run and not arguments.photos:
        parser.error("RUN needs PHOTOS.")
    own_the_process()
    reuse_freed_memory("cpu")  # as `predict` does
    torch.set_num_threads(1)
    print(machine(), end="\n\n")
    run, photos = arguments.run, arguments.photos
    for line in added_time(run, photos, arguments.images, arguments.rounds) if run else growth():
        print(line, flush=True)


if __name__ == "__main__":
    main()
