"""The copy of the trial's code that goes into a local checkpoint."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def standing_in_code(trial_folder: Path) -> Iterator[None]:
    """Work in a copy of the trial's Python files and packages, and of nothing else.

    Determined copies the whole working directory into each checkpoint.
    """
    before = Path.cwd()
    with tempfile.TemporaryDirectory(prefix="unite-") as copy:
        _copy_code(trial_folder, Path(copy))
        os.chdir(copy)
        try:
            yield
        finally:
            os.chdir(before)


def _copy_code(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.suffix == ".py" and path.is_file():
            shutil.copyfile(path, target / path.name)
        elif (
            path.name != "tests" and os.path.isfile(path / "__init__.py") and not path.is_symlink()
        ):
            _copy_code(path, target / path.name)
