"""The folder of predictions: how its files are named, and how they are found again."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from unite.data.files import IMAGE_SUFFIXES, files_under
from unite.inference.video import VIDEO_SUFFIXES
from unite.utils.errors import UserError

PREVIEWS = "preview"


def find_images(inputs: Iterable[Path], out: Path, tasks: Iterable[str]) -> list[Path]:
    """The given files, and the images under the given folders less our own in `out`."""
    found: list[Path] = []
    skip = {Path(os.path.abspath(out / name)) for name in (*tasks, PREVIEWS)}
    for path in (Path(os.path.abspath(given)) for given in inputs):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give images, or folders of them.")
        images = [path] if path.is_file() else _images_under(path, skip)
        if not images:
            raise UserError(
                f"{path} holds no image. These count: {' '.join(sorted(IMAGE_SUFFIXES))}."
            )
        found += images
    return list(dict.fromkeys(found))


def _images_under(folder: Path, skip: Collection[Path]) -> list[Path]:
    """Arrays count only where there are no pictures, since labels are arrays too. Videos last."""
    for suffixes in (IMAGE_SUFFIXES, {".npy"}, VIDEO_SUFFIXES):
        paths = (folder / name for name in files_under(folder, suffixes))
        ours = [path for path in skip if folder in path.parents]
        if found := [path for path in paths if not any(map(path.is_relative_to, ours))]:
            return found
    return []


def name_predictions(images: Sequence[Path]) -> list[str]:
    """Each image's stem; if stems collide, its relative path; if those do, with its suffix."""
    root = os.path.commonpath([image.parent for image in images])
    names = [image.stem for image in images]
    for longer in (
        [image.relative_to(root).with_suffix("").as_posix() for image in images],
        [image.relative_to(root).as_posix() for image in images],
    ):
        uses = Counter(name.casefold() for name in names)  # some file systems ignore case
        names = [n if uses[n.casefold()] == 1 else m for n, m in zip(names, longer, strict=True)]
    return names


def locate_predictions(folder: Path, suffix: str, images: Sequence[str]) -> list[Path]:
    """For each of a data set's images, the file in `folder` that has most of its path."""
    owners: dict[Path, str] = {}
    for image in images:
        path = PurePosixPath(image)
        tails = [PurePosixPath(*path.parts[start:]) for start in range(len(path.parts))]
        names = [name for tail in tails for name in (tail, tail.with_suffix(""))]
        found = next((p for name in names if (p := folder / f"{name}{suffix}").is_file()), None)
        if found is None:
            raise UserError(
                f"{folder / (path.stem + suffix)} does not exist. Predict every validation image, "
                "or narrow MTL.TASKS or TEST.LIMIT."
            )
        if owners.setdefault(found, image) != image:
            raise UserError(
                f"{found} could be for {owners[found]} or for {image}. "
                "Name the predictions by their images' relative paths."
            )
    return list(owners)


def prediction_files(out: Path, name: str, suffixes: Mapping[str, str]) -> dict[str, Path]:
    """Where an image's files go, by task, and under PREVIEWS its picture."""
    return {key: out / key / f"{name}{end}" for key, end in {**suffixes, PREVIEWS: ".png"}.items()}
