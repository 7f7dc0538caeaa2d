"""python -m benchmarks.doubt RUN...: which images are flagged, and how well the doubt ranks errors.

Each RUN was trained on a folder with val/images/, and val/seg/ or val/instances/. Its model gets
its own validation images, some of every other RUN's, a black frame, and spoilt copies of its own.
No prediction is averaged with its mirror image, which halves the time.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from scipy.stats import spearmanr

import unite
from unite.data.frames import spread
from unite.inference.familiarity import FLAGS
from unite.utils.memory import own_the_process, reuse_freed_memory
from unite.utils.yaml_files import read_yaml

Arrays = Mapping[str, np.ndarray]


def _noisy(image: Image.Image, deviation: float) -> Image.Image:
    noise = np.random.default_rng(0).normal(0, deviation, (image.height, image.width, 3))
    return Image.fromarray((np.array(image) + noise).clip(0, 255).astype(np.uint8))


_SPOILT: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blur of 1 pixel": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "blur of 4 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
    "half the brightness": lambda image: image.point(lambda level: level // 2),
    "an eighth of the brightness": lambda image: image.point(lambda level: level // 8),
    "noise of 8 levels": lambda image: _noisy(image, 8),
    "noise of 32 levels": lambda image: _noisy(image, 32),
}


def _error(arrays: Arrays, photo: Path) -> float:
    """Return one minus an image's PQ, or its mIoU over the classes that are true or predicted."""
    task = "instances" if "instances" in arrays else "seg"
    true = np.array(Image.open(photo.parents[1] / task / f"{photo.stem}.png")).astype(int)
    counts = np.zeros((true.max() + 1, int(arrays[task].max()) + 1))
    np.add.at(counts, (true, arrays[task]), 1)
    if task == "seg":
        counts = np.pad(counts[:255], ((0, 255), (0, 255)))[:255, :255]
    unions = counts.sum(0) + counts.sum(1)[:, None] - counts
    ious = counts / unions.clip(min=1)
    if task == "seg":
        return 1 - ious.diagonal()[unions.diagonal() > 0].mean()
    n_objects = counts[1:].any(1).sum() + counts[:, 1:].any(0).sum()
    return 1 - 2 * ious[1:, 1:][ious[1:, 1:] > 0.5].sum() / n_objects


def _flagged(results: Iterable[Arrays]) -> str:
    flags = [str(arrays["familiarity"]) in FLAGS for arrays in results]
    return f"{sum(flags)} of {len(flags)}"


def _some(photos: Sequence[Path], count: int) -> list[Path]:
    return [photos[index] for index in spread(photos, count)]


def report(run: Path, photos: Mapping[Path, Sequence[Path]], count: int) -> Iterator[str]:
    """Yield the lines about one run. `photos` has every run's validation images."""
    model, own = unite.load(run, settings={"INFERENCE.MIRROR": False}), photos[run]

    def predicted(image: Path | Image.Image) -> Arrays:
        return model.predict(image, confidence=True, doubt=True)

    results = [predicted(photo) for photo in own]
    errors = np.array([_error(arrays, photo) for arrays, photo in zip(results, own, strict=True)])
    yield f"own images: {_flagged(results)} flagged, with a mean error of {errors.mean():.3f}"
    rankings = {"doubt": [arrays["doubt"] for arrays in results]}
    if "seg" in model.tasks:
        rankings["mean confidence"] = [-arrays["seg_confidence"].mean() for arrays in results]
    for name, values in rankings.items():
        first = errors[np.argsort(values)[-(len(own) // 5) :]].mean()
        correlation = spearmanr(values, errors)[0]
        yield f"by {name}: Spearman's rho is {correlation:.2f}; the first fifth errs by {first:.3f}"
    yield f"a black frame: {predicted(Image.new('RGB', Image.open(own[0]).size))['familiarity']}"
    for other in (other for other in photos if other != run):
        yield f"the images of {other}: {_flagged(map(predicted, _some(photos[other], 3 * count)))}"
    clean = errors[spread(own, count)].mean()
    for name, spoil in _SPOILT.items():
        pairs = [(predicted(spoil(Image.open(p).convert("RGB"))), p) for p in _some(own, count)]
        error, flagged = np.mean([_error(*pair) for pair in pairs]), _flagged(a for a, _ in pairs)
        yield f"{name}: {flagged} flagged, and the error goes from {clean:.2f} to {error:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument(
        "--count", type=int, default=4, help="of spoilt images, and a third of others"
    )
    arguments = parser.parse_args()
    own_the_process()
    reuse_freed_memory()
    folders = {run: Path(read_yaml(run / "config.yaml")["DATASET_DIR"]) for run in arguments.runs}
    photos = {run: sorted((data / "val/images").iterdir()) for run, data in folders.items()}
    for run in arguments.runs:
        for line in report(run, photos, arguments.count):
            print(f"{run}, {line}", flush=True)


if __name__ == "__main__":
    main()
