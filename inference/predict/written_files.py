"""Recording which files `predict` wrote, so that they are not taken as inputs later."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from unite.utils.atomic import write_text

PREVIEWS = "preview"

_LIST = ".unite-predictions.json"  # in the folder of predictions: each file's size, by its path


def note_written(out: Path, files: Iterable[Path]) -> None:
    """Add `files` to the list, kept in `out`, of the files that `predict` wrote."""
    sizes = {path.relative_to(out).as_posix(): path.stat().st_size for path in files}
    if sizes:
        write_text(out / _LIST, json.dumps(_listed(out) | sizes))


def _listed(folder: Path) -> dict[str, int]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _LIST).read_bytes()))
    return {}


class WrittenFiles:
    """Tells whether `predict` wrote a file, and no one has changed it since."""

    def __init__(self) -> None:
        self._listed = cache(_listed)

    def __contains__(self, path: Path) -> bool:
        for folder in path.parents:
            if (size := self._listed(folder).get(path.relative_to(folder).as_posix())) is not None:
                return path.exists() and size == path.stat().st_size
        return False
