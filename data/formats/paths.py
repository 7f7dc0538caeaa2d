"""List a data set's folders, and tell splits and stems from names."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath

from unite.data.index import FileIndex
from unite.utils.files import IMAGE_SUFFIXES, files_under, refuse_unlistable

_MARKS_OF_OUTPUT = (".unite-predictions.jsonl", "history.jsonl")
_ROLES = {
    "train": "train(ing)?",
    "val": "val(id(ation)?)?",
    "test": "test(ing|-dev)?",
    "both": "trainval",
}


@lru_cache  # since each of many label files asks for the same few names
def role_of(name: str) -> str:
    """Return `train`, `val`, `test`, `both` or "" for a name such as `valid` or `train2017`."""
    number = r"[-_ ]?(\d*|\(\d+\))"
    fitting = (
        role for role, pattern in _ROLES.items() if re.fullmatch(f"(?i)({pattern}){number}", name)
    )
    return next(fitting, "")


def names_in(folder: Path, folders: bool = False) -> list[str]:
    """Return the sorted names of a folder's files or folders, except hidden ones and __MACOSX."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_dir() == folders]
    except OSError as error:
        refuse_unlistable(error)
        return []
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


def split_folders(root: Path) -> list[str]:
    """Return the folders that are named like splits, or else [""] for the root itself."""
    return [n for n in names_in(root, folders=True) if role_of(n) or n == "default"] or [""]


def output_folders(root: Path, names: Iterable[str]) -> Iterator[str]:
    """Yield the folders under `root` that `predict` or `train` wrote, with a final slash."""
    folders = {PurePosixPath(name) for name in set(map(posixpath.dirname, names))}
    for folder in {f for inner in folders for f in (inner, *inner.parents) if f.name}:
        if any((root / folder / mark).exists() for mark in _MARKS_OF_OUTPUT):
            yield f"{folder}/"


def images_in(folder: Path) -> Iterator[str]:
    suffixes = tuple(IMAGE_SUFFIXES)
    return (name for name in names_in(folder) if name.lower().endswith(suffixes))


def split_suffix(name: str) -> tuple[str, str]:
    """Return the stem in Unicode NFC (macOS writes accents apart), and the lower-case suffix."""
    stem, suffix = os.path.splitext(name)
    return unicodedata.normalize("NFC", stem), suffix.lower()


def by_stem(index: FileIndex, folder: str, names: Iterable[str]) -> dict[str, str]:
    """Map the stem of each file name in `folder` to its path under the root."""
    files: dict[str, str] = {}
    for name in names:
        path = joined(folder, name)
        if (first := files.setdefault(split_suffix(name)[0], path)) != path:
            index.problems.append(
                f"{index.root / first} and {name} have one stem. Rename or remove one."
            )
    return files


def stems_under(index: FileIndex, folder: str, suffixes: Collection[str]) -> dict[str, str]:
    """Return the files with these suffixes in `folder` and below, as `by_stem` does."""
    return by_stem(index, folder, files_under(index.root / folder, suffixes))


def joined(*parts: str) -> str:
    """Join the parts of a path with slashes, leaving out empty parts."""
    return "/".join(filter(None, parts))
