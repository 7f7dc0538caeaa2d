"""Finding what to predict, and giving a reason for every file that is left out."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from unite.data.sources import FileSource, source_at, sources_in
from unite.inference.predict.journal import Journal
from unite.utils.atomic import PARTIAL, write_text
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, refuse_unlistable
from unite.utils.logs import log

_MOST_NAMED = 10  # in the log, for each reason
_ALL_SKIPPED = ".unite-skipped.txt"

# Each reason completes "Passed over 3 files".
_WRITTEN = "that unite wrote"
_ARRAY = "of arrays beside pictures, which may be labels (to predict them, name them)"
_HIDDEN = "or folders whose name starts with a dot"
_LINK = "or folders that link to a folder which is searched anyway"
_OTHER = "of a type that is no image or video"

Skipped = dict[str, list[Path]]  # by reason


def is_video(source: FileSource) -> bool:
    return source.file.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(inputs: Iterable[Path]) -> tuple[list[FileSource], Skipped]:
    """Return the images, TIFF pages and videos to predict, and the files that are left out."""
    files: list[Path] = []
    skipped: Skipped = defaultdict(list)
    for path in (Path(os.path.abspath(entry)) for entry in inputs):
        if not source_at(path).file.exists():
            raise UserError(f"{path} does not exist. Give images, or folders of them.")
        files += _inputs_under(path, skipped) if path.is_dir() else [path]
    used = dict.fromkeys(files)
    unused = {why: [p for p in dict.fromkeys(ps) if p not in used] for why, ps in skipped.items()}
    sources = {source.name: source for path in used for source in _sources(path)}
    return list(sources.values()), {reason: paths for reason, paths in unused.items() if paths}


def tell_skipped(skipped: Skipped, out: Path) -> None:
    """Log the files that are left out. If they are too many for that, list them all in `out`."""
    for reason, paths in skipped.items():
        names = ", ".join(map(str, paths[:_MOST_NAMED]))
        if len(paths) > _MOST_NAMED:
            names += f", and the others in {out / _ALL_SKIPPED}"
        level = logging.WARNING if reason == _ARRAY else logging.INFO
        log.log(level, "Passed over %d files %s: %s.", len(paths), reason, names)
    if any(len(paths) > _MOST_NAMED for paths in skipped.values()):
        sections = ["\n".join([f"Files {why}:", *map(str, ps), ""]) for why, ps in skipped.items()]
        write_text(out / _ALL_SKIPPED, "\n".join(sections))


def _sources(path: Path) -> Sequence[FileSource]:
    try:
        return sources_in(path)
    except UserError:  # which is reported when the file is read
        return [source_at(path)]


def _inputs_under(folder: Path, skipped: Skipped) -> list[Path]:
    """Return a folder's pictures, or else its arrays, and its videos. Add the rest to `skipped`."""
    journal_of, has_predictions = cache(Journal), False
    pictures, arrays, videos = list[Path](), list[Path](), list[Path]()
    by_suffix = dict.fromkeys(IMAGE_SUFFIXES, pictures) | dict.fromkeys(VIDEO_SUFFIXES, videos)
    by_suffix[".npy"] = arrays
    for path in _visible_files(folder, skipped):
        if any(journal_of(up).wrote(path.relative_to(up).as_posix()) for up in path.parents):
            skipped[_WRITTEN].append(path)
            has_predictions = True
        elif path.exists() and not path.is_file():
            skipped[_OTHER].append(path)  # reading a pipe would wait for ever
        else:
            by_suffix.get(path.suffix.lower(), skipped[_OTHER]).append(path)
    if pictures:
        skipped[_ARRAY] += arrays
    if pictures or arrays or videos:
        return [*(pictures or arrays), *videos]
    if has_predictions:
        raise UserError(
            f"{folder} holds only files that unite wrote. To predict them, name the files."
        )
    raise UserError(f"{folder} holds no image. These count: {' '.join(sorted(by_suffix))}.")


def _visible_files(folder: Path, skipped: Skipped) -> Iterator[Path]:
    """Yield the files at any depth, through links. Add what is not searched to `skipped`."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse_unlistable, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            skipped[_LINK].append(Path(parent))
            folders.clear()
            continue
        seen.add(real)
        for name in sorted([*folders, *names]):
            if name.startswith(".") and not name.startswith(PARTIAL):
                skipped[_HIDDEN].append(Path(parent, name))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
