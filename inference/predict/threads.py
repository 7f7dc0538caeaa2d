"""The threads that read and write while the network runs."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(items: Iterator[T], count: int = 1) -> Iterator[T]:
    """Yield `items`, while a thread fetches the next `count` of them."""
    with ThreadPoolExecutor(1) as thread:
        coming = deque(thread.submit(next, items, None) for _ in range(count))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item


class Threads:
    """Runs each writer's calls in a thread of its own, and raises their errors in the caller's."""

    def __init__(self, most_waiting: int = 1) -> None:
        self._threads: dict[object, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._waiting: deque[list[Future[None]]] = deque()
        self._most_waiting = most_waiting

    def submit(self, calls: Mapping[object, Callable[[], None]]) -> None:
        """Start one image's calls, by writer. Wait while the writers are too far behind."""
        self._waiting.append([self._threads[writer].submit(call) for writer, call in calls.items()])
        self._wait_until(self._most_waiting)

    def _wait_until(self, n_left: int) -> None:
        while len(self._waiting) > n_left:
            for future in self._waiting.popleft():
                if error := future.exception():
                    self._waiting.clear()  # so that `close` does not raise a later one in its place
                    raise error

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
        self._wait_until(0)
