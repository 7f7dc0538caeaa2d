"""Turning SIGTERM and Ctrl-C into a request to save and stop."""

import multiprocessing
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class StopSignal:
    """A flag that is set once SIGTERM or Ctrl-C has arrived."""

    received: bool = False


@contextmanager
def catching_signals() -> Iterator[StopSignal]:
    """Yield a flag that SIGTERM and Ctrl-C set, in place of ending the process.

    A second Ctrl-C interrupts at once. No loader worker outlives the block.
    """
    stop = StopSignal()
    children = set(multiprocessing.active_children())

    def note(number: int, frame: object) -> None:
        if stop.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.received = True

    main = threading.current_thread() is threading.main_thread()  # only it gets signals
    before = {number: signal.signal(number, note) for number in _SIGNALS if main}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if main and (workers := set(multiprocessing.active_children()) - children):
            watch = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise
            for worker in workers:
                worker.kill()
                worker.join()
            signal.signal(signal.SIGCHLD, watch)


def ignore_signals(worker: int) -> None:
    """Make a loader worker ignore SIGTERM and Ctrl-C.

    A terminal or a scheduler signals the workers too, but the run needs them until it has saved.
    """
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
