"""Recording which files `predict` wrote, and from what, so that a later call can tell."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from unite.utils.atomic import replacing

PREVIEWS = "preview"

_JOURNAL = ".unite-predictions.jsonl"
_SIZES = ".unite-predictions.json"  # what release 0.2 kept: each file's size, by its path


class Origin(NamedTuple):
    """An origin says which input and which model a file was predicted from."""

    name: str = ""  # of the input's predictions. A video's ends in a slash
    place: str = ""  # a digest of the input's path
    content: str = ""  # a digest of the input's file name and bytes
    model: str = ""  # a digest of the model's file and settings
    frames: int = 0  # of a video that was read to its end

    @property
    def key(self) -> str:
        """Return a text that is equal for equal predictions, wherever their input has moved."""
        return f"{self.content} {self.model}"


def digest_of(*facts: object) -> str:
    """Return a short hash of some plain values."""
    return sha256(ascii(facts).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """Return a short hash of a file's bytes, or "" if it cannot be read."""
    digest = sha256()
    with suppress(OSError), path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
        return digest.hexdigest()[:16]
    return ""


class Journal:
    """The journal lists each file that `predict` wrote into one folder, with its origin.

    A line is added just before its file appears, so a kill never leaves a file that is not listed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: dict[str, Origin] = {}  # the input that last had each name
        self._versions: dict[str, dict[str, Origin]] = defaultdict(dict)  # by path, then by digest
        self._sizes: dict[str, int] = {}
        with suppress(OSError, ValueError, TypeError):
            self._sizes = dict(json.loads((folder / _SIZES).read_bytes()))
        with suppress(OSError), (folder / _JOURNAL).open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # a kill may cut a line short
                    path, digest, *origin = json.loads(line)
                    self._remember(path, digest, Origin(*origin))

    def _remember(self, path: str, digest: str, origin: Origin) -> None:
        self._versions[path][digest] = origin
        if origin.name:
            self.names[origin.name] = origin

    def origin(self, path: Path) -> Origin | None:
        """Return a file's origin, or None unless `predict` wrote it and no one has changed it."""
        versions = self._versions.get(path.relative_to(self.folder).as_posix())
        return versions.get(file_digest(path)) if versions else None

    def is_users(self, path: Path) -> bool:
        """Return whether a file exists that someone else has written or changed."""
        return path.exists() and self.origin(path) is None

    def wrote(self, path: Path) -> bool:
        """Return whether `predict` of any release wrote this file as it is now."""
        size = self._sizes.get(path.relative_to(self.folder).as_posix())
        return self.origin(path) is not None or (path.exists() and size == path.stat().st_size)

    @contextmanager
    def writing(self, path: Path, origin: Origin) -> Iterator[Path]:
        """Yield a temporary path, which is listed and replaces `path` if the block succeeds."""
        with replacing(path) as partial:
            yield partial
            self.note(path, partial, origin)

    def note(self, path: Path, partial: Path, origin: Origin) -> None:
        """List the finished file `partial`, which is about to become `path`."""
        relative, digest = path.relative_to(self.folder).as_posix(), file_digest(partial)
        with (self.folder / _JOURNAL).open("a", encoding="ascii") as file:
            file.write(f"\n{json.dumps([relative, digest, *origin])}")
        self._remember(relative, digest, origin)

    def write_text(self, path: Path, text: str, origin: Origin) -> None:
        """Write and list a UTF-8 text file."""
        with self.writing(path, origin) as partial:
            partial.write_text(text, encoding="utf-8", errors="replace")


class WrittenFiles:
    """Tells whether `predict` wrote a file into any folder, and no one has changed it since."""

    def __init__(self) -> None:
        self._journal = cache(_journal_in)

    def __contains__(self, path: Path) -> bool:
        return any(
            journal.wrote(path) for journal in filter(None, map(self._journal, path.parents))
        )


def _journal_in(folder: Path) -> Journal | None:
    with suppress(OSError):
        if (folder / _JOURNAL).exists() or (folder / _SIZES).exists():
            return Journal(folder)
    return None
