"""The folder of predictions: how its files are named, and how they are found again."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from unite.data.files import IMAGE_SUFFIXES, files_under
from unite.inference.predict.video import VIDEO_SUFFIXES
from unite.inference.predict.written_files import PREVIEWS, WrittenFiles
from unite.utils.errors import UserError

log = logging.getLogger("unite")


def find_images(inputs: Iterable[Path]) -> list[Path]:
    """Return the input files, and the images in the input folders that unite did not write."""
    images: list[Path] = []
    for path in (Path(os.path.abspath(entry)) for entry in inputs):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give images, or folders of them.")
        images += [path] if path.is_file() else _images_under(path)
    return list(dict.fromkeys(images))


def _images_under(folder: Path) -> list[Path]:
    """Return a folder's pictures; if it has none, its arrays; if none either, its videos.

    Pictures come before arrays because labels are arrays too.
    """
    written, skipped = WrittenFiles(), list[Path]()
    for suffixes in (IMAGE_SUFFIXES, {".npy"}, VIDEO_SUFFIXES):
        images: list[Path] = []
        for path in (folder / name for name in files_under(folder, suffixes)):
            (skipped if path in written else images).append(path)
        if images and skipped:
            log.info("Passed over %d files that unite wrote, such as %s.", len(skipped), skipped[0])
        if images:
            return images
    if skipped:
        raise UserError(
            f"{folder} holds only files that unite wrote. To predict them, name the files."
        )
    raise UserError(f"{folder} holds no image. These count: {' '.join(sorted(IMAGE_SUFFIXES))}.")


def name_predictions(images: Sequence[Path]) -> list[str]:
    """Return a unique output name for each image, normally its stem.

    Names that collide become the relative path, then get the suffix, and then a number.
    """
    root = os.path.commonpath([image.parent for image in images])
    paths = [image.relative_to(root) for image in images]
    levels = [0] * len(images)
    while True:
        names = [
            (path.stem, path.with_suffix("").as_posix(), path.as_posix(), f"{path.as_posix()}-{n}")[
                level
            ]
            for n, (path, level) in enumerate(zip(paths, levels, strict=True), start=1)
        ]
        # Some file systems ignore case, and how an accent is spelt.
        keys = [unicodedata.normalize("NFC", name).casefold() for name in names]
        if len(uses := Counter(keys)) == len(keys):
            return names
        least = min(level for key, level in zip(keys, levels, strict=True) if uses[key] > 1)
        levels = [
            level + 1 if uses[key] > 1 and level == least else level
            for key, level in zip(keys, levels, strict=True)
        ]


def locate_predictions(folder: Path, suffix: str, images: Sequence[str]) -> list[Path]:
    """Return each image's prediction: the file in `folder` that matches most of its path."""
    owners: dict[Path, str] = {}
    for image in images:
        path = PurePosixPath(image)
        tails = [PurePosixPath(*path.parts[start:]) for start in range(len(path.parts))]
        names = [name for tail in tails for name in (tail, tail.with_suffix(""))]
        files = (folder / f"{name}{end}" for end in (suffix, ".png") for name in names)
        file = next(filter(Path.is_file, files), None)
        if file is None:
            raise UserError(
                f"{folder / (path.stem + suffix)} does not exist. Predict every validation image, "
                "or narrow MTL.TASKS or TEST.LIMIT."
            )
        if owners.setdefault(file, image) != image:
            raise UserError(
                f"{file} could be for {owners[file]} or for {image}. "
                "Name the predictions by their images' relative paths."
            )
    return list(owners)


def prediction_files(out: Path, name: str, suffixes: Mapping[str, str]) -> dict[str, Path]:
    """Return the paths of an image's output files by task, and of its preview under PREVIEWS."""
    return {key: out / key / f"{name}{end}" for key, end in {**suffixes, PREVIEWS: ".png"}.items()}
