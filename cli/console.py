"""What the commands print: results on standard output, everything else on standard error."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

log = logging.getLogger("unite")


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):  # a full disk, which the command reports itself
            handler.close()


@contextmanager
def console_log() -> Iterator[None]:
    log.setLevel(logging.INFO)
    log.propagate = logging.raiseExceptions = False
    with _logging_to(_AboveTheBars()):
        yield


@contextmanager
def file_log(path: Path) -> Iterator[None]:
    """Also log to `path`, with the error that ends the work."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with _logging_to(handler):
        try:
            yield
        except Exception as error:
            handler.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": repr(error)}))
            raise


def print_results(results: Mapping[str, Any], as_json: bool) -> None:
    from utils.results import as_table, to_json

    click.echo(to_json(results) if as_json else as_table(results))
