"""Writing a command's files whole or not at all."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from utils.errors import RunError, UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path of the same name to write to, which takes `path`'s place if all goes well."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unite-", dir=path.parent) as folder:
            yield Path(folder, path.name)
            Path(folder, path.name).replace(path)
    except OSError as error:
        kind = RunError if error.errno in (errno.ENOSPC, errno.EDQUOT, None) else UserError
        raise kind(
            f"Cannot write {path}: {error.strerror or error}. Choose another place, or make room."
        ) from None
