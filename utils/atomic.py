"""Writing files whole or not at all."""

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from unite.utils.errors import DISK_FULL, RunError, UserError

PARTIAL = ".unite-"  # the prefix of temporary folders, which a killed process may leave behind


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds."""
    with writing_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as folder:
            yield Path(folder, path.name)
            sync(Path(folder, path.name))
            Path(folder, path.name).replace(path)


def delete_partials(path: Path) -> None:
    """Delete what killed processes have left of their attempts at `replacing` this path."""
    for folder in path.parent.glob(f"{PARTIAL}*"):
        if os.path.isfile(folder / path.name):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing_errors(path: Path) -> Iterator[None]:
    """Turn the system's errors in writing `path` into ones that give a remedy."""
    try:
        yield
    except OSError as error:
        reason = f"Cannot write {path}: {error.strerror or error}."
        # NumPy reports a short write with no errno.
        if error.errno in DISK_FULL or (error.errno is None and "requested and" in str(error)):
            raise RunError(f"{reason} Choose another place, or make room.") from error
        if error.errno in (None, errno.ENOMEM, errno.EMFILE):
            raise
        raise UserError(f"{reason} Choose another place.") from None


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8, completely or not at all."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


def sync(path: Path) -> None:
    """Flush a file's content to the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def save_whole(save: Callable[[BinaryIO], object], path: Path) -> None:
    """Save into memory and then to `path`, as torch's writers abort the process on a failure."""
    save(content := io.BytesIO())
    path.write_bytes(content.getbuffer())
