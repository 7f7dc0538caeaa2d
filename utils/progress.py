"""Progress as a bar on a terminal, and as plain lines in a log."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

from unite.utils.logs import log

_SECONDS_PER_LINE = 30
T = TypeVar("T")


# Returns the seconds spent on work that only some items need, and the seconds of it still to come.
OneOff = Callable[[], tuple[float, float]]


class Progress:
    """Shows progress and the time left: as a bar on a terminal, or else as lines in the log.

    Of a machine's slots, only the first shows it.
    """

    def __init__(
        self,
        label: str,
        total: int,
        unit: str,
        done: int = 0,
        show: bool = True,
        one_off: OneOff = lambda: (0, 0),
    ) -> None:
        show = show and os.environ.get("LOCAL_RANK", "0") == "0"
        self._label, self._total, self._unit, self._show = label, total, unit, show
        self._first = self.done = done
        self._started = self._logged = time.monotonic()
        self._one_off = one_off
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            leave=False,
            unit=unit,
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} {unit}s [{elapsed}{postfix}]",
            disable=not (show and sys.stderr.isatty()),
        )

    def seconds_left(self) -> float:
        spent, to_come = self._one_off()
        each = (time.monotonic() - self._started - spent) / (self.done - self._first)
        return max(each * (self._total - self.done), 0) + to_come

    def advance(self, count: int = 1) -> None:
        self.done += count
        if not (self._show and count):
            return
        left, now = f"{tqdm.format_interval(self.seconds_left())} left", time.monotonic()
        self._bar.set_postfix_str(left, refresh=False)
        self._bar.update(count)
        if self._bar.disable and now - self._logged > _SECONDS_PER_LINE:
            self._logged = now
            log.info("%s: %d of %d %ss, %s", self._label, self.done, self._total, self._unit, left)

    def close(self) -> None:
        self._bar.close()


def track(items: Sequence[T], label: str, unit: str) -> Iterator[T]:
    """Yield `items`, and show the progress through them."""
    progress = Progress(label, len(items), unit)
    try:
        for item in items:
            yield item
            progress.advance()
    finally:
        progress.close()
