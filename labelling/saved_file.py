"""Write to a text file that other programs may edit too, so that a kill leaves it whole."""

import codecs
import os
import shutil
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from unite.utils.atomic import replacing, sync, writing_errors
from unite.utils.errors import UserError
from unite.utils.files import reading

_BLOCK = 512  # bytes. The system makes a write inside one block completely, or not at all


class SavedFile:
    """Remembers what the file holds, and refuses to write over anything else."""

    def __init__(self, path: Path) -> None:
        self.path, self._content = path, bytearray()
        self._stamp: Hashable = None

    def read(self) -> bytes:
        self._stamp = self._stamp_now()  # first, so that a write during the read is noticed later
        self._content = bytearray(content := self._on_disk())
        return content

    def has_changed(self) -> bool:
        """Return whether another program has written the file, without reading it."""
        return self._stamp_now() != self._stamp

    def holds(self, text: str) -> bool:
        """Return whether the file is exactly what `replace` would make of `text`."""
        return self._content == _encoded(text)

    def append(self, line: str) -> None:
        added, end = line.encode(), len(self._content)
        with self._open() as file:
            if end // _BLOCK != (end + len(added) - 1) // _BLOCK:
                file.truncate(end + len(added))  # so that half a line would end in zeros
            file.seek(end)
            try:
                while file.tell() < end + len(added):
                    file.write(added[file.tell() - end :])
            except OSError:
                file.truncate(end)
                raise
            self._content += added

    def remove_last(self, line: str) -> None:
        with self._open() as file:
            del self._content[file.truncate(len(self._content) - len(line.encode())) :]

    def replace(self, text: str) -> None:
        with replacing(self.path.resolve()) as partial:
            partial.write_bytes(content := _encoded(text))
            if self.path.exists():
                shutil.copymode(self.path, partial)
            sync(partial)  # which is slow, and so comes before the last look at the file
            stamp = _stamp_of(partial.stat())
            if self._on_disk() != self._content:
                raise self._overtaken()
        self._content, self._stamp = bytearray(content), stamp

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        with writing_errors(self.path), self.path.open("r+b", buffering=0) as file:
            if _stamp_of(os.fstat(file.fileno())) != self._stamp:
                raise self._overtaken()
            yield file
            self._stamp = _stamp_of(os.fstat(file.fileno()))
            os.fsync(file.fileno())

    def _overtaken(self) -> UserError:
        return UserError(f"Another program has just written {self.path}. Answer again.")

    def _on_disk(self) -> bytes:
        with reading(self.path, "UTF-8 text", "Save it as UTF-8"):
            return self.path.read_bytes() if self.path.exists() else b""

    def _stamp_now(self) -> Hashable:
        with suppress(OSError):
            return _stamp_of(self.path.stat())
        return None


def _stamp_of(status: os.stat_result) -> Hashable:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _encoded(text: str) -> bytes:
    return codecs.BOM_UTF8 + text.encode()  # Excel reads a file as UTF-8 only after this mark
