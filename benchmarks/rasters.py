"""python -m benchmarks.rasters RUN DATA: a mosaic of photos against those photos, one by one.

RUN is a segmentation that was trained on DATA, whose val/images/ and val/seg/ are of one size.
`cover` compares each class's share, and looks for seams. `time` sets the command against its bare
network. `memory` predicts a huge mosaic, so give it a RUN with a small trunk.
"""

import argparse
import math
import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
import torch
from PIL import Image

import unite
from benchmarks.timing import Rivals, machine, race
from unite.data.sources import source_at
from unite.data.sources.inputs import InputReader
from unite.data.sources.source import Window
from unite.inference.predict.files import predict_files
from unite.inference.predict.rasters import RasterPredictor
from unite.inference.scale import raster_scale
from unite.inference.trained import Trained, load_trained
from unite.storage.selection import find_checkpoint
from unite.utils.devices import default_device
from unite.utils.memory import own_the_process

_PLACE = {"crs": "EPSG:32632", "transform": rasterio.Affine(0.001, 0, 5e5, 0, -0.001, 54e5)}
_BORDER, _TILE = 300, 256  # pixels


def write_mosaic(path: Path, photos: Sequence[Path], border: int) -> Window:
    """Lay each photo down once, losslessly, inside a border with no data. Return where they lie."""
    n_rows = max(n for n in range(1, math.isqrt(len(photos)) + 1) if len(photos) % n == 0)
    pixels = np.stack([np.asarray(Image.open(photo).convert("RGB")) for photo in photos])
    rows = [np.concatenate(row, 1) for row in np.split(pixels, n_rows)]
    inner = np.concatenate(rows).transpose(2, 0, 1)
    bands = np.pad(inner, ((0, 0), (border, border), (border, border)))
    options = {"dtype": "uint8", "tiled": True, "compress": "deflate", **_PLACE}
    with rasterio.open(path, "w", "GTiff", *bands.shape[:0:-1], 3, **options) as file:
        file.write(bands)
        file.write_mask(np.pad(np.ones(inner.shape[1:], bool), border))
    return Window(border, border, *inner.shape[1:])


def write_huge(path: Path, mosaic: Path, side: int) -> None:
    """Repeat a mosaic over a square in which every pixel is valid, so that no window is skipped."""
    with rasterio.open(mosaic) as file:
        pixels = file.read()
    wide = pixels[:, :, np.arange(side) % pixels.shape[2]]
    options = {"dtype": "uint8", "tiled": True, "compress": "jpeg", "photometric": "ycbcr"}
    with rasterio.open(path, "w", "GTiff", side, side, 3, **options, **_PLACE) as file:
        for top in range(0, side, _TILE):
            rows = np.arange(top, min(top + _TILE, side))
            file.write(wide[:, rows % wide.shape[1]], window=((top, rows[-1] + 1), (0, side)))


def _grid(model: Trained, raster: Path) -> tuple[InputReader, RasterPredictor]:
    reader = InputReader(source := source_at(raster), model.cfg.INPUT_STRETCH, model.bands)
    scale = raster_scale(model, source)
    assert scale  # since it has a place on the map
    return reader, RasterPredictor(model, reader, scale)


def cover(run: Path, data: Path, folder: Path, picture: Path) -> Iterator[str]:
    """Compare each class's share and IoU, and the steps in confidence at the windows' edges."""
    photos = sorted(data.glob("val/images/*"))
    inner = write_mosaic(mosaic := folder / "mosaic.tif", photos, _BORDER)
    unite.predict(run, photos, folder / "photos")
    unite.predict(run, mosaic, out := folder / "mosaic", formats=["confidence", "overlay"])
    picture.parent.mkdir(parents=True, exist_ok=True)
    picture.write_bytes((out / "overlay/seg/mosaic.jpg").read_bytes())
    labels, alone = (
        np.stack([np.asarray(Image.open(masks / f"{photo.stem}.png")) for photo in photos])
        for masks in (data / "val/seg", folder / "photos/seg")
    )
    classes, confidence = (
        source_at(out / name / "mosaic.tif").read(inner).values
        for name in ("seg", "confidence/seg")
    )
    height, width = labels.shape[1:]
    by_photo = classes.reshape(-1, height, inner.width // width, width).swapaxes(1, 2)
    together = by_photo.reshape(labels.shape)
    model = load_trained(find_checkpoint(run), default_device())
    yield "| Class | Labels | Photos | Mosaic | Difference | IoU of photos | IoU of mosaic |"
    yield "|---|---|---|---|---|---|---|"
    for number, name in enumerate(model.class_names):
        true, *predicted = (masks == number for masks in (labels, alone, together))
        shares = [f"{mask.mean():.2%}" for mask in (true, *predicted)]
        ious = [f"{100 * (mask & true).sum() / (mask | true).sum():.1f}" for mask in predicted]
        difference = f"{predicted[1].sum() / predicted[0].sum() - 1:+.1%}"
        yield f"| {' | '.join([name, *shares, difference, *ious])} |"
    grid, at_edges, elsewhere = _grid(model, mosaic)[1], [], []
    for axis, windows in enumerate((grid.rows, grid.columns)):
        steps = np.abs(np.diff(confidence.astype(np.int16), axis=axis)).mean(1 - axis)
        edges = [edge for window in windows for edge in (window.target.start, window.target.stop)]
        is_edge = np.isin(_BORDER + 1 + np.arange(len(steps)), edges)
        at_edges += list(steps[is_edge])
        elsewhere += list(steps[~is_edge])
    yield (
        f"From one pixel to the next, the confidence changes by {np.mean(at_edges):.2f} of 255 at "
        f"the windows' edges, and by {np.mean(elsewhere):.2f} elsewhere. See {picture}."
    )


def speed(run: Path, data: Path, folder: Path, rounds: int) -> Iterator[str]:
    """Time the command, without loading the model, and the network on windows that are ready.

    Both include the mirrored windows, if the model averages those in.
    """
    write_mosaic(mosaic := folder / "timed.tif", sorted(data.glob("val/images/*")), _BORDER)
    model = load_trained(checkpoint := find_checkpoint(run), default_device())
    reader, grid = _grid(model, mosaic)
    windows = [
        Window(row.target.start, column.target.start, len(row.target), len(column.target))
        for row, column in product(grid.rows, grid.columns)
    ]
    views = [reader.read(w, grid.view_size).tensor() for w in windows if reader.valid(w).any()]
    batches = torch.stack(views).float().to(model.device).split(grid.batch_size)
    predictor = model.raster_predictor(grid.view_size)

    @torch.no_grad()
    def network() -> None:
        for batch in batches:
            predictor.window_outputs(batch)

    def command() -> None:
        predict_files(model, checkpoint, [mosaic], Path(tempfile.mkdtemp(dir=folder)))

    rivals: Rivals = {"bare network": lambda: network, "unite predict": lambda: command}
    bare, whole = race("A mosaic", rivals, rounds)
    yield (
        f"{len(views)} windows of {grid.view_size[0]}×{grid.view_size[1]} take the bare network "
        f"{bare.value / 1000:.1f} s, and `unite predict` {whole.value / 1000:.1f} s: "
        f"{1 / (whole.ratio or math.nan) - 1:+.0%}."
    )


def memory(run: Path, data: Path, folder: Path, side: int) -> Iterator[str]:
    """Measure a whole process's peak memory, and all that it writes to any file."""
    write_mosaic(mosaic := folder / "repeated.tif", sorted(data.glob("val/images/*")), 0)
    write_huge(huge := folder / "huge.tif", mosaic, side)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak, written = pool.submit(_measured, run, huge, out := folder / "huge").result()
    kept = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    yield (
        f"{side:,}×{side:,} pixels, which are {3 * side**2 / 1e6:,.0f} MB, take {seconds:.0f} s "
        f"and at most {peak / 1e6:,.0f} MB of memory. {written / 1e6:.0f} MB are written in all, "
        f"of which the results are {kept / 1e6:.0f} MB."
    )


def _measured(run: Path, raster: Path, out: Path) -> tuple[float, int, int]:
    own_the_process()
    start = time.monotonic()
    unite.predict(run, raster, out)
    return time.monotonic() - start, 1024 * _counter("status", "VmHWM"), _counter("io", "wchar")


def _counter(file: str, name: str) -> int:
    return int(Path("/proc/self", file).read_text().partition(f"{name}:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rasters", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--only", nargs="+", choices=["cover", "time", "memory"], default=["cover", "time"]
    )
    parser.add_argument("--rounds", type=int, default=3, help="of the part `time`")
    parser.add_argument("--side", type=int, default=30_000, help="of the part `memory`'s raster")
    parser.add_argument("--picture", type=Path, default=Path("runs/mosaic.jpg"))
    given = parser.parse_args()
    own_the_process()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        places = given.run, given.data, Path(folder)
        parts = {
            "cover": cover(*places, given.picture),
            "time": speed(*places, given.rounds),
            "memory": memory(*places, given.side),
        }
        for part in given.only:
            print("", *parts[part], sep="\n", flush=True)


if __name__ == "__main__":
    main()
