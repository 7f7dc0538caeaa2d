"""Progress as a bar on a terminal, and as plain lines in a log."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger("unite")

_SECONDS_PER_LINE = 30
T = TypeVar("T")


class Progress:
    def __init__(self, label: str, total: int, unit: str, done: int = 0, show: bool = True) -> None:
        self._label, self._total, self._unit, self._show = label, total, unit, show
        self._first = self._done = done
        self._started = self._logged = time.monotonic()
        hidden = not (show and sys.stderr.isatty())
        self._bar = tqdm(
            desc=label,
            total=total,
            unit=unit,
            initial=done,
            leave=False,
            smoothing=0,
            disable=hidden,
        )

    def advance(self, count: int = 1) -> None:
        self._done += count
        self._bar.update(count)
        now = time.monotonic()
        if self._show and self._bar.disable and count and now - self._logged > _SECONDS_PER_LINE:
            self._logged = now
            left = (now - self._started) * (self._total - self._done) / (self._done - self._first)
            log.info(
                "%s: %d of %d %ss, %s left",
                *(self._label, self._done, self._total, self._unit, tqdm.format_interval(left)),
            )

    def close(self) -> None:
        self._bar.close()


def track(items: Sequence[T], label: str, unit: str) -> Iterator[T]:
    progress = Progress(label, len(items), unit)
    try:
        for item in items:
            yield item
            progress.advance()
    finally:
        progress.close()
