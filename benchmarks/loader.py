"""Loading training samples, beside a Pillow pipeline that resizes whole images and then crops."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.models import CROP, FRAME, OWN_TASKS
from benchmarks.timing import Row, Work, race
from unite.data.layouts.nyud import open_nyud
from unite.data.sampling.augment import Augmentation
from unite.data.sampling.samples import Samples
from unite.data.synthetic.rooms import Rooms, render

_N_SAMPLES = 100


def write_rooms(root: Path) -> None:
    """Files of the size and formats of NYUv2's, for a machine that lacks it."""
    (root / "list").mkdir()
    for index in range(8):
        maps = render(Rooms("train", 8, FRAME).scene(index), FRAME)
        Image.fromarray(maps["image"]).save(root / f"{index}.jpg", quality=95)
        normal = np.round((maps["normal"] + 1) * 127.5).astype(np.uint8)
        for name, values in (("seg", maps["seg"]), ("normal_mask", normal)):
            Image.fromarray(values).save(root / f"{index}_{name}.png")
            with (root / "list" / f"training_{name}.txt").open("a") as file:
                file.write(f"{index}.jpg {index}_{name}.png\n")


def training_samples(root: Path) -> Samples:
    kinds = {name: task.label_kind for name, task in OWN_TASKS.items()}
    augmentation = Augmentation(CROP, scale_range=(0.5, 1.5), mirror=True, random_crop=True)
    return Samples(open_nyud(root, "train", list(kinds)), kinds, augmentation)


def own_loading(root: Path) -> Work:
    samples = training_samples(root)
    return lambda: sum(len(samples.load(i % len(samples), i)) for i in range(_N_SAMPLES))


def pillow_loading(root: Path) -> Work:
    frames = training_samples(root).frames

    def load(number: int) -> tuple[Tensor, ...]:
        index, rng = number % len(frames), np.random.default_rng(number)
        size = np.round(np.array(FRAME[::-1]) * rng.uniform(0.5, 1.5)).astype(int)
        canvas, mirror = np.maximum(size, CROP), rng.random() < 0.5
        corner = rng.integers(canvas - CROP + 1)

        def view(name: str, resample: Image.Resampling, fill: tuple[int, ...]) -> Tensor:
            picture = Image.open(root / name).resize(tuple(size), resample)
            if (size < canvas).any():
                padded = Image.new(picture.mode, tuple(canvas), fill)
                padded.paste(picture)
                picture = padded
            picture = picture.crop((*corner, *(corner + CROP)))
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror else picture
            return torch.from_numpy(np.array(picture))

        labels, nearest = frames.labelled(index), Image.Resampling.NEAREST
        image = view(frames.name(index), Image.Resampling.BILINEAR, (124, 116, 104))
        stored = view(labels["normal"], nearest, (255,) * 3)
        valid = (stored != 255).any(2, keepdim=True) & (stored != 127).any(2, keepdim=True)
        normal = torch.nn.functional.normalize(stored / 127.5 - 1, dim=2) * valid
        normal[..., 0] *= -1 if mirror else 1
        first = (x.permute(2, 0, 1).contiguous() for x in (image.float(), normal))
        return *first, view(labels["seg"], nearest, (255,)).long()

    return lambda: sum(len(load(number)) for number in range(_N_SAMPLES))


@contextmanager
def files(nyud: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        if nyud is None:
            write_rooms(Path(folder))
        yield nyud or Path(folder)


def loader(rounds: int, nyud: Path | None) -> Iterator[Row]:
    threads = torch.get_num_threads()
    with files(nyud) as root:
        rivals = {"Pillow": partial(pillow_loading, root), "unite": partial(own_loading, root)}
        torch.set_num_threads(1)
        yield from race(
            f"Loader on one core, a sample of {'NYUv2' if nyud else 'rooms'}",
            rivals,
            rounds,
            _N_SAMPLES,
        )
        torch.set_num_threads(threads)
