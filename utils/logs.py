"""Where unite's log goes: to standard error, and during training to the run's folder too."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import format_exc

from tqdm import tqdm

from unite.utils.errors import RunError, UserError

log = logging.getLogger("unite")


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write. The cause is a full disk, which the run reports itself."""


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    level = log.level
    log.setLevel(level or logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        with suppress(OSError):
            handler.close()


@contextmanager
def console_log(always: bool = False) -> Iterator[None]:
    """Log to standard error during the block, if `always` or if logging is not set up."""
    with _logging_to(_AboveTheBars() if always or not log.hasHandlers() else logging.NullHandler()):
        yield


@contextmanager
def file_log(path: Path) -> Iterator[None]:
    """Also log to `path` during the block, including an error that ends the block."""
    handler = _File(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with _logging_to(handler):
        try:
            yield
        except Exception as error:
            text = repr(error) if isinstance(error, UserError | RunError) else format_exc()
            handler.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": text}))
            raise


@contextmanager
def quiet_log() -> Iterator[None]:
    """Log only errors during the block."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
