"""How an image's predictions are named, and how they are found again by that name."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path, PurePosixPath

from unite.data.sources import FileSource
from unite.inference.predict.inputs import is_video
from unite.inference.predict.journal import Origin
from unite.utils.errors import UserError
from unite.utils.logs import log


def name_beside_earlier(
    origins: Mapping[FileSource, Origin],
    earlier: Mapping[str, Origin],
    overwrite: bool,
    has_corrections: Callable[[str, FileSource], bool],
) -> dict[FileSource, Origin]:
    """Return the inputs' origins with their names, in a folder that may hold other predictions.

    An input keeps the name that it had there. It takes another image's name only with `overwrite`,
    and never one whose polygons the user corrected. Otherwise its folder's name goes first.
    """
    names_at = defaultdict(list)
    for name, origin in earlier.items():
        names_at[origin.place].append(name)
    holders = {_folded(name): origin for name, origin in earlier.items()}
    usual = _usual_names(list(origins))
    names: dict[FileSource, str] = {}
    claimed: set[str] = set()

    def claim(source: FileSource, name: str, may_replace: bool) -> None:
        holder = holders.get(key := _folded(name))
        if source in names or key in claimed or (is_video(source) and f"{key}000000" in claimed):
            return
        is_same = holder is None or holder.content == origins[source].content
        if is_same or (may_replace and not has_corrections(name, source)):
            names[source] = name
            claimed.add(key)

    for source, origin in origins.items():
        for name in sorted(names_at[origin.place], key=lambda n: earlier[n].key != origin.key):
            claim(source, name, may_replace=True)  # since the image may have been edited
    renamed = []
    for source in sorted(origins, key=is_video):
        choices = _choices(source, usual[source])
        while source not in names:
            claim(source, name := next(choices), overwrite)
            if source in names and name != usual[source]:
                renamed.append(source)
    if renamed:
        log.warning(
            "%d inputs have the name of another input. So %s is predicted as %s, for example.",
            *(len(renamed), renamed[0], names[renamed[0]]),
        )
    return {source: origin._replace(name=names[source]) for source, origin in origins.items()}


def _usual_names(sources: Sequence[FileSource]) -> dict[FileSource, str]:
    """Name the inputs as in an empty folder. A video's name ends in a slash, like a folder's."""
    names: dict[Path, str] = {}
    for videos, ending in ((False, ""), (True, "/")):
        if files := list(dict.fromkeys(s.file for s in sources if is_video(s) == videos)):
            names |= {f: n + ending for f, n in zip(files, name_predictions(files), strict=True)}
    return {s: names[s.file] + ("" if s.page is None else f"/{s.page:04d}") for s in sources}


def _choices(source: FileSource, usual: str) -> Iterator[str]:
    yield usual
    folder = source.file.parent.name.lstrip(".") or "more"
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
        files = (folder / f"{name}{end}" for end in (suffix, ".png", ".tif") for name in names)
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
