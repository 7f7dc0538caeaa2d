"""Tell a prediction that nobody has touched from a label.

`predict` marks each file with a checksum of what it shows. The mark lies inside the file, so it
survives copying, and where the usual editors keep it, so it survives saving. Any correction makes
the checksum wrong.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from unite.data.marks import pixels, polygons
from unite.utils.errors import UserError
from unite.utils.files import TIFF_SUFFIXES, files_under, reading
from unite.utils.isolation import cached_for_the_call

UNTOUCHED = "predictions that nobody has corrected or accepted"

# Each returns whether a file still fits its mark, or None if it has no mark.
_CHECKS: Mapping[str, Callable[[Path], bool | None]] = {
    ".json": polygons.check_labelme,
    ".npy": pixels.check_array,
    ".png": pixels.check_png,
} | dict.fromkeys(TIFF_SUFFIXES, pixels.check_tiff)


def fits_its_mark(path: Path) -> bool | None:
    """Return whether a mask, an array or a LabelMe file is as predicted, or None with no mark."""
    if check := _CHECKS.get(path.suffix.lower()):
        with suppress(UserError), reading(path, "a label"):  # reported when the frame is read
            return check(path)
    return None


@cached_for_the_call  # since a command opens a folder many times
def marked_in(folder: Path, suffix: str) -> dict[str, bool]:
    """Return whether each marked file of a folder is untouched, by its name."""
    names = files_under(folder, {suffix}, depth=1) if suffix in _CHECKS else ()
    return {name: fits for name in names if (fits := fits_its_mark(folder / name)) is not None}


def is_untouched(path: Path) -> bool:
    return marked_in(path.parent, path.suffix.lower()).get(path.name, False)


def is_prediction(path: Path) -> bool:
    """Return whether a file began as a prediction, even if it has been corrected since."""
    return path.name in marked_in(path.parent, path.suffix.lower())


def untouched_message(root: Path, files: Collection[str], outcome: str = "") -> str:
    """Say that some labels are left out. `files` has the file of each of them."""
    return (
        f"Left out {UNTOUCHED}: {len(files)}, as in {root / min(files)}. {outcome}Correct each "
        "one, or if it is right, run `unite accept FOLDER IMAGE`."
    )
