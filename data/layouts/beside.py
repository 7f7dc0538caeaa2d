"""Finding the labels that lie in a task's folder, beside the images, by their stems."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from unite.data.files import files_under
from unite.data.formats.base import by_stem, joined
from unite.data.index import FileIndex


def labels_beside(
    index: FileIndex, split: str, task: str, keys: Sequence[str], suffixes: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """By key, the files in SPLIT/TASK, TASK/SPLIT or TASK. And those that are for no image."""
    for folder in (joined(split, task), joined(task, split), task):
        if files := by_stem(index, folder, files_under(index.root / folder, suffixes)):
            break
    found = _matched(keys, files)
    of_all_splits, used = bool(split) and folder == task, set(found.values())
    return found, [] if found and of_all_splits else [n for n in files.values() if n not in used]


def _matched(keys: Sequence[str], files: Mapping[str, str]) -> dict[str, str]:
    """Where no stems agree, one ending that all labels share is dropped, and one of the images."""
    if (same := {key: files[key] for key in keys if key in files}) or not files:
        return same
    last = {key.rpartition("/")[2]: key for key in keys}
    best: dict[str, str] = {}
    for stems in (dict(zip(keys, keys, strict=True)), last if len(last) == len(keys) else {}):
        for ours in _shared_endings(list(stems)):
            for theirs in _shared_endings(list(files)):
                wanted = {key: stem.removesuffix(ours) + theirs for stem, key in stems.items()}
                own = {key: files[stem] for key, stem in wanted.items() if stem in files}
                best = max(best, own, key=len)
    return best


def _shared_endings(stems: Sequence[str]) -> list[str]:
    """The empty one, and those that start at a separator."""
    common = os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071
    return ["", *(common[mark.start() :] for mark in re.finditer(r"[-_. ][^\W\d]", common))]
