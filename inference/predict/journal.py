"""Recording which files `predict` wrote, and from what, so that a later call can tell."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, TextIO

from unite.data.sources import FileSource
from unite.settings.migrations import predictions_without_origin
from unite.utils.atomic import replacing, writing_errors
from unite.utils.files import sha256_of
from unite.utils.locks import wait_for_lock

_JOURNAL = ".unite-predictions.jsonl"
MEASURED = "measured"  # stands for the model in the origin of the tables that `measure` writes
_APPENDING = Lock()  # since each writer has a thread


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

    def written_with(self, version: object, inputs: str = "") -> "Origin":
        """Return the origin of files that also depend on a writer's version and other inputs."""
        if version is None and not inputs:
            return self
        return self._replace(model=digest_of(self.model, version, *([inputs] if inputs else [])))


class Description(NamedTuple):
    """A description tells `measure` what an input's masks cannot."""

    path: str  # of the input, from the folder of predictions
    model: Mapping[str, Any]  # plain values, such as the names of the classes


def digest_of(*facts: object) -> str:
    """Return a short hash of some plain values."""
    return sha256(ascii(facts).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """Return a short hash of a file's bytes, or "" if it cannot be read."""
    with suppress(OSError):
        return sha256_of(path)[:16]
    return ""


def content_digest(source: FileSource, bytes_digest: Callable[[Path], str]) -> str:
    """Return the `content` of an input's origin. `bytes_digest` is a `file_digest` with a cache."""
    return digest_of(source.file.name, Path(source.name).name, bytes_digest(source.file))


def was_predicted(folder: Path, file: str) -> bool:
    """Return `Journal(folder).wrote(file)` as it is now, without parsing the whole journal."""
    with suppress(OSError):
        lines = (folder / _JOURNAL).read_bytes()
        if json.dumps([file, file_digest(folder / file)])[:-1].encode() in lines:
            return True
    return file in predictions_without_origin(folder)


class Journal:
    """The journal lists each file that `predict` wrote into one folder, with its origin.

    A line is added just before its file appears, so a kill never leaves a file that is not listed.
    A `file` is a path inside the folder, with forward slashes.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: dict[str, Origin] = {}  # the input that last had each name
        self.files: dict[str, dict[str, Origin]] = {}  # each version of a file, by its digest
        self.descriptions: dict[tuple[str, str], Description] = {}  # by an origin's name and key
        self._ranks: dict[str, int] = {}  # the order in which the names were first used
        self._turns: dict[str, int] = {}  # when each file was last written
        self._last_origins: dict[str, Origin] = {}
        self._clock = count()
        self._unlisted = predictions_without_origin(folder)
        with suppress(OSError), (folder / _JOURNAL).open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):  # a kill may cut a line short
                    if isinstance(entry := json.loads(line), dict):
                        self._remember_descriptions(**entry)
                    else:
                        file, digest, *origin = entry
                        self._remember(file, digest, Origin(*origin))

    def _remember_descriptions(self, model: Mapping[str, Any], inputs: Iterable[list[str]]) -> None:
        self.descriptions |= {(name, key): Description(path, model) for name, key, path in inputs}

    def _remember(self, file: str, digest: str, origin: Origin) -> None:
        self._ranks.setdefault(origin.name, len(self._ranks))
        if not file:
            return
        self.files.setdefault(file, {})[digest] = self._last_origins[file] = origin
        self._turns[file] = next(self._clock)
        if origin.name:
            self.names[origin.name] = origin

    def origin(self, file: str) -> Origin | None:
        """Return a file's origin, or None unless `predict` wrote it and no one has changed it."""
        return self.files[file].get(file_digest(self.folder / file)) if file in self.files else None

    def last_origin(self, file: str) -> Origin | None:
        """Return the origin that a file had before anyone changed it, if `predict` wrote it."""
        return self._last_origins.get(file)

    def key(self, file: str) -> str:
        """Return the `key` of a file's origin, or "" if it has none."""
        return origin.key if (origin := self.origin(file)) else ""

    def is_users(self, file: str) -> bool:
        """Return whether a file exists that someone else has written or changed."""
        return (self.folder / file).exists() and self.origin(file) is None

    def wrote(self, file: str) -> bool:
        """Return whether `predict` wrote this file as it is now, with or without an origin."""
        return file in self._unlisted or self.origin(file) is not None

    def wrote_before(self, file: str, other: str) -> bool:
        """Return whether `predict` has written both files, and `other` more recently."""
        return file in self._turns and self._turns[file] < self._turns.get(other, -1)

    @contextmanager
    def writing(self, file: str, origin: Origin) -> Iterator[Path]:
        """Yield a temporary path, which is listed and replaces `file` if the block succeeds."""
        with replacing(self.folder / file) as partial:
            yield partial
            self.note(file, partial, origin)

    def note(self, file: str, partial: Path, origin: Origin) -> None:
        """List the finished file `partial`, which is about to become `file`."""
        self._append([(file, file_digest(partial), origin)])

    def fix_order(self, names: Iterable[str]) -> None:
        """Note the order of some inputs, before several slots predict them in any order."""
        if new := [("", "", Origin(name)) for name in names if name not in self._ranks]:
            with writing_errors(self.folder / _JOURNAL):
                self._append(new)

    def describe(self, model: Mapping[str, Any], paths: Mapping[Origin, str]) -> None:
        """Note where some inputs lie, and what their model's masks mean."""
        model = json.loads(json.dumps(model))
        inputs = [
            [origin.name, origin.key, path]
            for origin, path in paths.items()
            if self.descriptions.get((origin.name, origin.key)) != (path, model)
        ]
        if inputs:
            with writing_errors(self.folder / _JOURNAL), self._appending() as lines:
                lines.write(f"\n{json.dumps({'model': model, 'inputs': inputs})}")
            self._remember_descriptions(model, inputs)

    def names_in_order(self) -> list[str]:
        """Return the inputs' names, in the order of their first use."""
        return list(self._ranks)

    def in_order(self, start: str) -> list[str]:
        """Return the files that begin with `start`, in the order of their inputs' first use."""
        files = (file for file in self.files if file.startswith(start))
        return sorted(files, key=lambda f: self._ranks[next(iter(self.files[f].values())).name])

    @contextmanager
    def _appending(self) -> Iterator[TextIO]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with _APPENDING, (self.folder / _JOURNAL).open("a", encoding="ascii") as lines:
            wait_for_lock(lines)  # since on a network's disk, two appends may overwrite each other
            yield lines

    def _append(self, entries: list[tuple[str, str, Origin]]) -> None:
        with self._appending() as lines:
            for file, digest, origin in entries:
                lines.write(f"\n{json.dumps([file, digest, *origin])}")
                self._remember(file, digest, origin)

    def write_text(self, file: str, text: str | Iterable[str], origin: Origin) -> None:
        """Write and list a UTF-8 text file. A long text may come in pieces."""
        with self.writing(file, origin) as partial, partial.open("wb") as written:
            for piece in [text] if isinstance(text, str) else text:
                written.write(piece.encode(errors="replace"))
