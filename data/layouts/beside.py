"""Find the labels in a task's folder, beside the images, by their stems."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from unite.data.files import files_under
from unite.data.formats.base import by_stem, joined
from unite.data.index import FileIndex


def labels_beside(
    index: FileIndex, split: str, task: str, keys: Sequence[str], suffixes: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the files in SPLIT/TASK, TASK/SPLIT or TASK by key, and those that match no image."""
    for folder in (joined(split, task), joined(task, split), task):
        if files := by_stem(index, folder, files_under(index.root / folder, suffixes)):
            break
    labels = _matched(keys, files)
    if labels and split and folder == task:  # the other files may belong to other splits
        return labels, []
    used = set(labels.values())
    return labels, [n for n in files.values() if n not in used]


def _matched(keys: Sequence[str], files: Mapping[str, str]) -> dict[str, str]:
    """Match files to keys by stem. If none match, ignore an ending shared within each side."""
    if (same := {key: files[key] for key in keys if key in files}) or not files:
        return same
    last = {key.rpartition("/")[2]: key for key in keys}
    best: dict[str, str] = {}
    for stems in (dict(zip(keys, keys, strict=True)), last if len(last) == len(keys) else {}):
        for image_end in _shared_endings(list(stems)):
            for label_end in _shared_endings(list(files)):
                wanted = {
                    key: stem.removesuffix(image_end) + label_end for stem, key in stems.items()
                }
                matches = {key: files[stem] for key, stem in wanted.items() if stem in files}
                best = max(best, matches, key=len)
    return best


def _shared_endings(stems: Sequence[str]) -> list[str]:
    """Return "", and the endings that all stems share and that start at a separator."""
    common = os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071
    return ["", *(common[mark.start() :] for mark in re.finditer(r"[-_. ][^\W\d]", common))]
