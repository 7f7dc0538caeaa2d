"""The folder of predictions. Only this file decides what is done and what may be replaced."""

import inspect
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from os.path import splitext
from pathlib import Path
from typing import Any

from unite.data.sources import FileSource, Source
from unite.inference.predict.inputs import is_video
from unite.inference.predict.journal import Journal, Origin, digest_of, file_digest
from unite.inference.predict.names import name_beside_earlier
from unite.inference.writers.base import PredictedImage, Writer
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES
from unite.utils.logs import log
from unite.utils.parts import is_built_in, source_of

_RECORDS = ".unite-records"  # what writers keep of each image, for their files of all images


class OutputFolder:
    """A folder that may hold earlier predictions, and files of the user's.

    Args:
        path: The folder.
        writers: The writers of each image's files. The first writes the tasks' own files.
        overwrite: Whether to replace files of the same names, except inputs and corrections.
        frames: Whether each frame of a video gets the files of an image.
    """

    def __init__(
        self, path: Path, writers: Sequence[Writer], overwrite: bool, frames: bool
    ) -> None:
        self.path, self.journal, self._writers = path, Journal(path), writers
        self._overwrite, self._frames = overwrite, frames
        self._kept: dict[str, None] = {}  # the files that the user corrected
        self._have_written: set[Writer] = set()
        self._versions = {writer: _version(writer) for writer in writers}
        self._inputs: set[tuple[int, int]] = set()
        summaries = (file for writer in writers for file in writer.summary_files)
        self._users_summaries = set(filter(self.journal.is_users, summaries))

    def admit(self, origins: Mapping[FileSource, Origin], model: Path) -> dict[FileSource, Origin]:
        """Name the inputs, and raise a UserError if predicting them would lose any file."""
        named = name_beside_earlier(
            origins, self.journal.names, self._overwrite, self._has_corrections
        )
        files = (model, *(source.file for source in named))
        self._inputs = {_identity(file) for file in files if file.exists()}
        planned = list(self._files_to_write(named))
        for file, count in Counter(file for file, _ in planned).items():
            if count > 1 or file.startswith("/") or ".." in file.split("/"):
                raise UserError(
                    f"An output format wants to write {file}. Its `files` must be inside the "
                    "folder, and differ for each image and format."
                )
        present = [(file, origin) for file, origin in planned if (self.path / file).exists()]
        for file, _ in present:
            if _identity(path := self.path / file) in self._inputs:
                raise UserError(
                    f"{path} is an input, and would be written over. Give --out another folder."
                )
        # Labels are named just as predictions are, so only this very prediction is safe to replace.
        for file, origin in present:
            if not (self._overwrite or self.journal.key(file) == origin.key):
                why = "is yours, or was changed after unite wrote it"
                if self.journal.wrote(file):
                    why = "is from another model, other settings, another image or other code"
                raise UserError(
                    f"{self.path / file} exists, and {why}. Give --out a new folder, or add "
                    "--overwrite, which discards it."
                )
        return named

    def _files_to_write(self, origins: Mapping[FileSource, Origin]) -> Iterator[tuple[str, Origin]]:
        for source, origin in origins.items():
            if is_video(source):
                yield from ((file, origin) for file in self.video_files(origin).values())
            for name in self._names(origin.name, source):
                for writer in self._writers:
                    if not self._correction(writer, name, source, must_add=True):
                        files = writer.files(name, source).values()
                        yield from ((file, self._made_by(writer, origin)) for file in files)
        for writer in self._writers:
            if not writer.file_to_correct:
                yield from ((file, Origin()) for file in writer.summary_files)

    def _made_by(self, writer: Writer, origin: Origin) -> Origin:
        """Return the origin of a writer's files, which may depend on more than the model."""
        if (version := self._versions[writer]) is None:
            return origin
        return origin._replace(model=digest_of(origin.model, version))

    def _names(self, name: str, source: FileSource) -> list[str]:
        """Return an image's name, or the names of those frames of a video that have any file."""
        if not is_video(source):
            return [name]
        if not self._frames:
            return []
        first = frame_name(name, 0)
        files = (file for writer in self._writers for file in writer.files(first, source).values())
        folders = {self.path / file.rpartition("000000")[0].rpartition("/")[0] for file in files}
        paths = (path for folder in folders for path in folder.glob("[0-9]" * 6 + "*"))
        return sorted({first, *(name + path.name[:6] for path in paths)})

    def _has_corrections(self, name: str, source: FileSource) -> bool:
        names = self._names(name, source)
        return any(self._correction(w, image, source) for w in self._writers for image in names)

    def _correction(self, writer: Writer, name: str, source: Source, must_add: bool = False) -> str:
        """Return the file in which the user has corrected this image, or "" if there is none.

        With `must_add`, refuse an image that would have to be added to the user's file.
        """
        file = writer.file_to_correct.format(name=name)
        if file not in writer.summary_files:
            return file if file and self.journal.is_users(file) else ""
        if file not in self._users_summaries:
            return ""
        copies = self._namesakes(writer, name, source)
        if any(self.journal.wrote_before(copy, file) for copy in copies):  # so it has this image
            return file
        if must_add:
            raise self._cannot_add(file)
        return ""

    def _cannot_add(self, file: str) -> UserError:
        return UserError(
            f"{self.path / file} may hold your corrections, so no images are added to it. Give "
            "--out another folder, or move that file away."
        )

    def _namesakes(self, writer: Writer, name: str, source: Source) -> set[str]:
        """Return the pictures that unite has written under the stems of an image's files."""
        stems = {splitext(file)[0] for file in writer.files(name, source).values()}
        return {
            stem + suffix for stem in stems for suffix in IMAGE_SUFFIXES
        } & self.journal.files.keys()

    def writers_due(self, name: str, source: Source, origin: Origin) -> list[Writer]:
        """Return the writers whose files of this image are neither done nor corrected."""
        due = []
        for writer in self._writers if self._frames or name == origin.name else []:
            files = list(writer.files(name, source).values())
            if writer.summary_files:
                files.append(_record_file(writer, name))
            if corrected := self._correction(writer, name, source):
                self._kept[corrected] = None
            elif self._overwrite or not all(
                self.journal.key(file) == self._made_by(writer, origin).key for file in files
            ):
                due.append(writer)
        return due

    def video_files(self, origin: Origin) -> dict[str, str]:
        """Return each task's overlay video."""
        return {task: f"{task}/{origin.name[:-1]}.mp4" for task in self._writers[0].tasks}

    def has_video(self, source: FileSource, origin: Origin) -> bool:
        """Return whether a video was predicted to its end, and has all its frames' files."""
        videos = [self.journal.origin(file) for file in self.video_files(origin).values()]
        lengths = [video.frames if video and video.key == origin.key else 0 for video in videos]
        if self._overwrite or not all(lengths):
            return False
        names = (frame_name(origin.name, number) for number in range(lengths[0]))
        return not any(self.writers_due(name, source, origin) for name in names)

    def write(self, writer: Writer, image: PredictedImage, origin: Origin) -> None:
        """Let a writer write one image's files, and then make them appear."""
        if corrected := self._correction(writer, image.name, image.source):  # since it was due
            self._kept[corrected] = None
            return
        files = writer.files(image.name, image.source)
        with ExitStack() as stack:
            paths = {
                key: stack.enter_context(self.journal.writing(file, self._made_by(writer, origin)))
                for key, file in reversed(list(files.items()))  # so that the first appears first
            }
            record = writer.write(image, paths)
            if unwritten := [files[key] for key, path in paths.items() if not path.exists()]:
                raise UserError(f"{type(writer).__name__}.write must write {unwritten[0]} too.")
        self._have_written.add(writer)
        if writer.summary_files:
            self._write_record(writer, image, origin, record)
        if writer.file_to_correct:
            for copy in self._namesakes(writer, image.name, image.source) - {*files.values()}:
                if self.journal.origin(copy) and _identity(self.path / copy) not in self._inputs:
                    (self.path / copy).unlink()  # it is of an image that had this name

    def _write_record(
        self, writer: Writer, image: PredictedImage, origin: Origin, record: object
    ) -> None:
        """Keep a record, with one of its image's files. It holds for as long as that file does."""
        owner = writer if writer.files(image.name, image.source) else self._writers[0]
        file, *_ = owner.files(image.name, image.source).values()
        key, version = self._made_by(owner, origin).key, digest_of(self._versions[writer])
        text = json.dumps([image.name, file, key, version, record], default=_as_list)
        self.journal.write_text(
            _record_file(writer, image.name), text, self._made_by(writer, origin)
        )

    def _records(self, writer: Writer) -> dict[str, Any]:
        """Return the records of the images whose predictions were not deleted or replaced."""
        records, start = {}, _record_file(writer, "").removesuffix(".json")
        n_outdated = 0
        for listed in self.journal.files:
            if listed.startswith(start) and self.journal.wrote(listed):
                name, file, key, version, record = json.loads((self.path / listed).read_bytes())
                if version != digest_of(self._versions[writer]):
                    n_outdated += 1
                elif self.journal.key(file) == key or self.journal.is_users(file):
                    records[name] = record
        if n_outdated:
            log.warning(
                "%s leaves out %d images that another version of its format wrote. To have them "
                "in it, predict them again.",
                *(self.path / writer.summary_files[0], n_outdated),
            )
        return records

    def close(self) -> None:
        """Write the files that are about all images."""
        if self._kept:
            log.warning(
                "Kept %d files that may hold your corrections, such as %s. To have one predicted "
                "again, delete it.",
                *(len(self._kept), self.path / next(iter(self._kept))),
            )
        self.journal = Journal(self.path)  # since another command may have added to the folder
        for writer in (writer for writer in self._writers if writer.summary_files):
            corrected = writer.file_to_correct
            if corrected in writer.summary_files and self.journal.is_users(corrected):
                if writer in self._have_written:
                    raise self._cannot_add(corrected)
            elif records := self._records(writer):
                texts = writer.summarise(records, self.path)
                for file, text in zip(writer.summary_files, texts, strict=True):
                    self._write_summary(file, text, self._overwrite and not corrected)

    def _write_summary(self, file: str, text: str, replaces_users: bool) -> None:
        if replaces_users or not self.journal.is_users(file):
            return self.journal.write_text(file, text, Origin())
        lines = (self.path / file).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        if lacking := ", ".join(line for line in text.splitlines() if line not in lines):
            log.warning("%s is yours, so it stays. Add %s to it.", self.path / file, lacking)


def frame_name(video: str, number: int) -> str:
    return f"{video}{number:06d}"


def _record_file(writer: Writer, name: str) -> str:
    return f"{_RECORDS}/{writer.summary_files[0]}/{name}.json"


def _version(writer: Writer) -> object:
    """Return what changes a writer's files besides the image and the model, such as its code."""
    if is_built_in(cls := type(writer)) or not source_of(cls):
        return writer.depends_on
    return writer.depends_on, file_digest(Path(inspect.getfile(cls)))


def _as_list(value: Any) -> Any:
    """Convert a number or an array of NumPy or torch, for JSON."""
    if not hasattr(value, "tolist"):
        raise UserError(f"An output format's record holds {value!r}, which JSON cannot hold.")
    return value.tolist()


def _identity(path: Path) -> tuple[int, int]:
    """Return the file's device and inode, which links and letter case do not change."""
    return (status := path.stat()).st_dev, status.st_ino
