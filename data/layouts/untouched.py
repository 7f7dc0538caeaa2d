"""Leave the predictions that nobody has touched out of a folder's labels, and say so."""

from collections.abc import Mapping
from pathlib import Path

from unite.data.index import FileIndex
from unite.data.marks import UNTOUCHED, is_untouched, untouched_message
from unite.utils.files import LABEL_SUFFIXES, files_under


def without_untouched(index: FileIndex, labels: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return each image's label files, unless they are untouched. Those are noted in `index`."""
    kept = {}
    for image, files in labels.items():
        if is_untouched(index.root / files[0]):
            index.untouched.add((image, files[0]))
        else:
            kept[image] = files
    return kept


def has_own_labels(folder: Path) -> bool:
    """Return whether a task's folder holds more than untouched predictions."""
    return not all(is_untouched(folder / name) for name in files_under(folder, LABEL_SUFFIXES))


def report_untouched(index: FileIndex, role: str) -> None:
    """Warn of a split's untouched predictions. They are a problem if it has no other labels."""
    if not (files := [file for _, file in index.untouched]):
        return
    index.left_out |= dict.fromkeys(files, UNTOUCHED)
    if len(index):
        index.warnings.append(untouched_message(index.root, files))
    else:
        outcome = f"No other {role} label is left. "
        index.problems.insert(0, untouched_message(index.root, files, outcome))
