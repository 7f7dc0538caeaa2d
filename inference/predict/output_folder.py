"""The folder of predictions. Only this file decides what is done and what may be replaced."""

import inspect
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import compress, product
from pathlib import Path

from unite.data.sources import FileSource, Source
from unite.data.sources.video import VideoFrame
from unite.inference.predict.corrections import Corrections, cannot_add
from unite.inference.predict.inputs import is_video
from unite.inference.predict.journal import MEASURED, Journal, Origin, digest_of, file_digest
from unite.inference.predict.names import name_beside_earlier
from unite.inference.predict.summaries import Record, record_file, write_summaries
from unite.inference.writers.base import RECORDS, PredictedImage, Writer
from unite.inference.writers.geotiff import is_huge, without_sidecars
from unite.utils.atomic import delete_partials
from unite.utils.errors import UserError
from unite.utils.files import MAX_PIXELS
from unite.utils.parts import PARTS, is_built_in, source_of
from unite.utils.slots import Slot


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
        self.needs_confidence = any(writer.needs_confidence for writer in writers)
        self._corrections = Corrections(self.journal, writers)
        self._have_written: set[Writer] = set()
        self._versions = {writer: _version(writer) for writer in writers}
        self._inputs: set[tuple[int, int]] = set()

    # Before the work

    def admit(self, origins: Mapping[FileSource, Origin], model: Path) -> dict[FileSource, Origin]:
        """Name the inputs, and raise a UserError if one cannot be written without a loss."""
        for source in filter(is_huge, origins):
            self._check_streams(source)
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
        self._check_replacing([entry for entry in planned if (self.path / entry[0]).exists()])
        return named

    def _check_streams(self, source: Source) -> None:
        """Raise a UserError if any writer needs the whole of this huge image."""
        classes = {type(writer) for writer in self._writers if writer.needs_whole(source)}
        if formats := [name for name, cls in PARTS[Writer.role].items() if cls in classes]:
            raise UserError(
                f"{source} has over {MAX_PIXELS // 10**6} megapixels, which is too many for "
                f"--format {' and '.join(formats)}. Leave that out, or cut the raster into tiles."
            )

    def _check_replacing(self, present: Sequence[tuple[str, Origin]]) -> None:
        """Raise a UserError unless each of these files may be replaced by one of that origin."""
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
                if self.journal.key(file).endswith(MEASURED):
                    raise UserError(
                        f"{self.path / file} is from `unite measure`, and may count your "
                        "corrections. Leave out --format csv and measure again, or move it away."
                    )
                raise UserError(
                    f"{self.path / file} exists, and {why}. Give --out a new folder, or add "
                    "--overwrite, which discards it."
                )

    def _files_to_write(self, origins: Mapping[FileSource, Origin]) -> Iterator[tuple[str, Origin]]:
        for source, origin in origins.items():
            if is_video(source):
                yield from ((file, origin) for file in self.video_files(origin).values())
            for name, writer in product(self._names(origin.name, source), self._writers):
                if not (writer.only_summarises or self._corrections.has(writer, name, source)):
                    self._corrections.check_can_add(writer)
                    files = without_sidecars(writer.files(name, source))
                    made_by = self._made_by(writer, source, origin)
                    yield from ((file, made_by) for file in files)
        for writer in self._writers:
            if not writer.file_to_correct:
                yield from ((file, Origin()) for file in writer.summary_files)

    def _made_by(self, writer: Writer, source: Source, origin: Origin) -> Origin:
        """Return the origin of a writer's files, which may depend on more than the model."""
        return origin.written_with(self._versions[writer], writer.other_inputs(source))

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
        pairs = product(self._writers, self._names(name, source))
        return any(self._corrections.has(writer, image, source) for writer, image in pairs)

    # What is left to do

    def writers_due(self, name: str, source: Source, origin: Origin) -> list[Writer]:
        """Return the writers whose files of this image are neither done nor corrected."""
        has_files = name == origin.name or self._frames
        return [
            writer
            for writer in self._writers
            if (has_files or writer.only_summarises)
            and not self._corrections.keep(writer, name, source)
            and (self._overwrite or not self._is_done(writer, name, source, origin))
        ]

    def _is_done(self, writer: Writer, name: str, source: Source, origin: Origin) -> bool:
        files = without_sidecars(writer.files(name, source))
        if writer.summary_files:
            files.append(record_file(writer, name))
        key = self._made_by(writer, source, origin).key
        return all(self.journal.key(file) == key for file in files)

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

    # Writing

    def parts_folder(self, name: str) -> Path:
        """Return the folder for the finished parts of a raster that is not yet written."""
        return self.path / RECORDS / "parts" / digest_of(name)

    def delete_parts(self, name: str) -> None:
        """Delete a raster's parts, with any that other models have left."""
        shutil.rmtree(self.parts_folder(name), ignore_errors=True)

    def write(self, writer: Writer, image: PredictedImage, origin: Origin) -> None:
        """Let a writer write one image's files, and then make them appear."""
        if self._corrections.keep(writer, image.name, image.source):  # since it was due
            return
        files = writer.files(image.name, image.source)
        if self.parts_folder(image.name).exists():  # a large raster's half files may be gigabytes
            for file in files.values():
                delete_partials(self.path / file)
        made_by = self._made_by(writer, image.source, origin)
        with ExitStack() as stack:
            paths = {
                key: stack.enter_context(self.journal.writing(file, made_by))
                for key, file in reversed(list(files.items()))  # so that the first appears first
            }
            content = writer.write(image, paths)
            if unwritten := [files[key] for key, path in paths.items() if not path.exists()]:
                raise UserError(f"{type(writer).__name__}.write must write {unwritten[0]} too.")
        self._have_written.add(writer)
        if writer.summary_files:
            self._write_record(writer, image, origin, content)
        if writer.file_to_correct:
            copies = self._corrections.copies(writer, image.name, image.source)
            for copy in copies - {*files.values()}:
                if self.journal.origin(copy) and _identity(self.path / copy) not in self._inputs:
                    (self.path / copy).unlink()  # it is of an image that had this name

    def _write_record(
        self, writer: Writer, image: PredictedImage, origin: Origin, content: object
    ) -> None:
        has_files = writer.files(image.name, image.source) and not writer.only_summarises
        owner = writer if has_files else self._writers[0]
        file, *_ = without_sidecars(owner.files(image.name, image.source))
        if isinstance(image.source, VideoFrame) and not self._frames:
            file, *_ = self.video_files(origin).values()
        key, version = (
            self._made_by(owner, image.source, origin).key,
            digest_of(self._versions[writer]),
        )
        text = Record(image.name, file, key, version, content).as_json()
        self.journal.write_text(
            record_file(writer, image.name), text, self._made_by(writer, image.source, origin)
        )

    def merge(self, slot: Slot) -> None:
        """Wait for the other slots, and learn what `close` must know of their work."""
        self._corrections.merge(slot)
        by_slot = slot.allgather([writer in self._have_written for writer in self._writers])
        self._have_written = set(compress(self._writers, map(any, zip(*by_slot, strict=True))))

    def close(self) -> None:
        """Write the files that are about all images. Of several slots, only the chief does."""
        with suppress(OSError):  # unless they hold more
            self.parts_folder("").parent.rmdir()
            (self.path / RECORDS).rmdir()
        self._corrections.warn()
        self.journal = Journal(self.path)  # since another command may have added to the folder
        for writer in (writer for writer in self._writers if writer.summary_files):
            corrected = writer.file_to_correct
            if not (corrected in writer.summary_files and self.journal.is_users(corrected)):
                version = digest_of(self._versions[writer])
                write_summaries(self.journal, writer, version, self._overwrite and not corrected)
            elif writer in self._have_written:
                raise cannot_add(self.path / corrected)


def frame_name(video: str, number: int) -> str:
    return f"{video}{number:06d}"


def _version(writer: Writer) -> object:
    """Return what changes a writer's files besides the image and the model, such as its code."""
    if is_built_in(cls := type(writer)) or not source_of(cls):
        return writer.depends_on
    return writer.depends_on, file_digest(Path(inspect.getfile(cls)))


def _identity(path: Path) -> tuple[int, int]:
    """Return the file's device and inode, which links and letter case do not change."""
    return (status := path.stat()).st_dev, status.st_ino
