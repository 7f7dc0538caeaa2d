"""Telling which of an annotation tool's files the user has corrected, so that they are kept."""

from collections.abc import Sequence
from os.path import splitext
from pathlib import Path

from unite.data.sources import Source
from unite.inference.predict.journal import Journal
from unite.inference.writers.base import Writer
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES
from unite.utils.logs import log
from unite.utils.slots import Slot


class Corrections:
    """A correction is a writer's `file_to_correct` that the user has changed.

    That file is either one image's, as LabelMe's is, or a summary of all images, as COCO's is.
    """

    def __init__(self, journal: Journal, writers: Sequence[Writer]) -> None:
        self._journal = journal
        summaries = (w.file_to_correct for w in writers if w.file_to_correct in w.summary_files)
        self._corrected_summaries = set(filter(journal.is_users, summaries))
        self._kept: dict[str, None] = {}

    def has(self, writer: Writer, name: str, source: Source) -> bool:
        """Return whether the user has corrected this image in this writer's format."""
        file = writer.file_to_correct.format(name=name)
        if file not in writer.summary_files:
            return bool(file) and self._journal.is_users(file)
        # A summary holds those images whose copies were written before it.
        return file in self._corrected_summaries and any(
            self._journal.wrote_before(copy, file) for copy in self.copies(writer, name, source)
        )

    def keep(self, writer: Writer, name: str, source: Source) -> bool:
        """Return what `has` does, and remember a corrected file for `warn`."""
        if is_corrected := self.has(writer, name, source):
            self._kept[writer.file_to_correct.format(name=name)] = None
        return is_corrected

    def check_can_add(self, writer: Writer) -> None:
        """Raise a UserError if a new image would have to be added to a corrected summary."""
        if writer.file_to_correct in self._corrected_summaries:
            raise cannot_add(self._journal.folder / writer.file_to_correct)

    def copies(self, writer: Writer, name: str, source: Source) -> set[str]:
        """Return the pictures that unite has written under the stems of an image's files."""
        stems = {splitext(file)[0] for file in writer.files(name, source).values()}
        pictures = {stem + suffix for stem in stems for suffix in IMAGE_SUFFIXES}
        return pictures & self._journal.files.keys()

    def merge(self, slot: Slot) -> None:
        """Learn of the files that the other slots have kept."""
        self._kept = {file: None for kept in slot.allgather(self._kept) for file in kept}

    def warn(self) -> None:
        """Say which files were kept in place of new predictions."""
        if self._kept:
            log.warning(
                "Kept %d files that may hold your corrections, such as %s. To have one predicted "
                "again, delete it.",
                *(len(self._kept), self._journal.folder / next(iter(self._kept))),
            )


def cannot_add(summary: Path) -> UserError:
    """Return the error for a corrected summary, which new images would have to join."""
    return UserError(
        f"{summary} may hold your corrections, so no images are added to it. Give "
        "--out another folder, or move that file away."
    )
