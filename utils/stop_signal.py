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
    received: bool = False


@contextmanager
def catching_signals() -> Iterator[StopSignal]:
    """A second Ctrl-C interrupts at once. No loader worker outlives the block."""
    stop, children = StopSignal(), set(multiprocessing.active_children())

    def note(number: int, frame: object) -> None:
        if stop.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.received = True

    main = threading.current_thread() is threading.main_thread()  # no other gets signals
    before = {number: signal.signal(number, note) for number in _SIGNALS if main}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if main and (workers := set(multiprocessing.active_children()) - children):
            watch = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's would raise
            for worker in workers:
                worker.kill()
                worker.join()
            signal.signal(signal.SIGCHLD, watch)


def ignore_signals(worker: int) -> None:
    """For loader workers: a terminal or a scheduler signals them too, and the save needs them."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
