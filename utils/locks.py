"""Keeping two commands out of one folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from unite.utils.errors import UserError


@contextmanager
def locked(path: Path, if_taken: str) -> Iterator[None]:
    """Lock the file `path` during the block, and create its folder if needed.

    If another process holds the lock, raise a UserError with the message `if_taken`.
    """
    import fcntl  # only Unix has it, and only training needs it

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("a")
    except OSError as error:
        raise UserError(f"Cannot write to {path.parent}: {error.strerror}. Change --out.") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # not inherited by loader workers
        except (BlockingIOError, PermissionError):
            raise UserError(if_taken) from None
        yield


def wait_for_lock(file: TextIO) -> None:
    """Lock an open file against other processes until it is closed, where the system has locks."""
    with suppress(ImportError, OSError):
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX)
