"""Photos to label, and `unite label` on them."""

import csv
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import unite
from tests.support.commands import SMALL_OWN_DATA
from tests.support.datasets import save
from unite.labelling.session import Session

COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}
SMALL = SMALL_OWN_DATA | {"INPUT_SHORT_SIDE": 97}


def truth(image, x):
    return list(COLOURS)[(int(re.match(r"\d+", image.rpartition("/")[2])[0]) + (x >= 64)) % 3]


def write_photos(root, count=8, folder="images"):
    """Each has two halves, of two of three colours."""
    for name in (f"{number} <i>&,.png" for number in range(count)):
        row = np.array([COLOURS[truth(name, x)] for x in range(129)], "B")
        save(root / folder / name, np.tile(row, (97, 1, 1)))
    return root


def rows(root, delimiter=","):
    """Without the column that marks the random points."""
    with (root / "points.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.reader(file, delimiter=delimiter))
    return [row[:-1] for row in table] if table[0][-1] == "drawn" else table


@contextmanager
def labelling(root, **more):
    """Yields the address that the browser is given. Leaving it is as Ctrl-C."""
    opened, sessions, ended, top_up = queue.Queue(), [], threading.Event(), Session._top_up

    def top_up_or_end(session):
        sessions.append(session)
        if ended.is_set():
            raise KeyboardInterrupt
        top_up(session)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr("webbrowser.open", opened.put)
        patch.setattr(Session, "_top_up", top_up_or_end)
        command = thread.submit(unite.label, root, settings=SMALL, **more)
        command.add_done_callback(lambda _: opened.put(None))
        try:
            yield opened.get() or command.result()
        finally:
            ended.set()
            for session in sessions:
                session._answered.set()
        command.result()
