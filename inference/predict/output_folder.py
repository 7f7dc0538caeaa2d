"""The folder of predictions: how its files are named, and how they are found again."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path, PurePosixPath

from unite.data.sources.tiff import file_of
from unite.inference.predict.inputs import is_video
from unite.inference.predict.written_files import PREVIEWS, Origin
from unite.utils.errors import UserError

log = logging.getLogger("unite")


def name_beside_earlier(
    origins: Mapping[Path, Origin],
    earlier: Mapping[str, Origin],
    overwrite: bool,
    has_corrections: Callable[[str], bool],
) -> dict[Path, Origin]:
    """Return the inputs' origins with their names, in a folder that may hold other predictions.

    An input keeps the name that it had there. It takes another input's name only with `overwrite`,
    and never one whose polygons the user corrected. Otherwise its folder's name goes first.
    """
    usual = _usual_names(list(origins))
    taken = set(map(_folded, earlier))
    by_content, by_place = defaultdict(list), defaultdict(list)
    for name, origin in earlier.items():
        by_content[origin.content].append(name)
        by_place[origin.place].append(name)
    names: dict[Path, str] = {}
    claimed: set[str] = set()

    def claim(source: Path, name: str) -> None:
        if source not in names and _folded(name) not in claimed:
            names[source] = name
            claimed.add(_folded(name))

    for source, origin in origins.items():
        for name in by_place[origin.place]:
            if earlier[name].content == origin.content:
                claim(source, name)
    for source, origin in origins.items():  # inputs that were moved
        if usual[source] in by_content[origin.content]:
            claim(source, usual[source])
    for source, origin in origins.items():
        for name in by_content[origin.content]:
            if PurePosixPath(name).name == PurePosixPath(usual[source]).name:
                claim(source, name)
    for source, origin in origins.items():  # inputs that were edited
        for name in by_place[origin.place]:
            if not has_corrections(name):
                claim(source, name)
    renamed = []
    for source in sorted(origins, key=is_video):
        choices = _choices(source, usual[source])
        while source not in names:
            key = _folded(name := next(choices))
            hides_an_image = f"{key}000000" in claimed and is_video(source)
            is_free = key not in taken or (overwrite and not has_corrections(name))
            if is_free and not hides_an_image:
                claim(source, name)
            if source in names and name != usual[source]:
                renamed.append(source)
    if renamed:
        log.warning(
            "%d inputs have the name of another input. So %s is predicted as %s, for example.",
            *(len(renamed), renamed[0], names[renamed[0]]),
        )
    return {source: origin._replace(name=names[source]) for source, origin in origins.items()}


def _usual_names(sources: Sequence[Path]) -> dict[Path, str]:
    """Name the inputs as in an empty folder. A video's name ends in a slash, like a folder's."""
    names: dict[Path, str] = {}
    for videos, ending in ((False, ""), (True, "/")):
        if files := list(dict.fromkeys(file_of(s) for s in sources if is_video(s) == videos)):
            names |= {f: n + ending for f, n in zip(files, name_predictions(files), strict=True)}
    return {s: names.get(s) or f"{names[file_of(s)]}/{s.stem}" for s in sources}


def _choices(source: Path, usual: str) -> Iterator[str]:
    yield usual
    folder = file_of(source).parent.name.lstrip(".") or "more"
    yield f"{folder}/{usual}"
    yield from (f"{folder}-{number}/{usual}" for number in count(2))


def _folded(name: str) -> str:
    """Return a name as the file systems see it that ignore case, and how an accent is spelt."""
    return unicodedata.normalize("NFC", name).casefold()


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
        keys = list(map(_folded, names))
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
