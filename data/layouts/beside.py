"""Find the labels in a task's folder, beside the images, by their stems."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from unite.data.formats.base import Entry, Format
from unite.data.formats.matching import UNLABELLED, match_labels, match_names
from unite.data.formats.paths import joined, role_of, split_suffix, stems_under
from unite.data.formats.plain import label_folders
from unite.data.index import FileIndex
from unite.data.labels import OBJECTS
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES


def labels_beside(
    index: FileIndex, split: str, task: str, keys: Sequence[str], suffixes: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the files in SPLIT/TASK, TASK/SPLIT or TASK by key, and those that match no image."""
    if not (folders := label_folders(index.root, split, task, suffixes)):
        return {}, []
    if folders[1:]:
        index.warnings.append(
            f"The masks are read from {index.root / folders[0]}, and not from {folders[1]}. "
            "To read other masks, name their folder seg."
        )
    files = stems_under(index, folders[0], suffixes)
    labels = _matched(keys, files)
    used = set(labels.values())
    if split and "/" not in folders[0]:  # its folders named like splits belong to those
        files = {
            s: path for s, path in files.items() if not role_of(s.rpartition("/")[0].split("/")[0])
        }
    return labels, [path for path in files.values() if path not in used]


def waiting_images(index: FileIndex, top: Path) -> dict[str, str]:
    """Return the images of unlabelled/ by key. It lies in the root, or above it in `top`."""
    outer = Path(os.path.relpath(top / UNLABELLED, index.root)).as_posix()
    folder = UNLABELLED if (index.root / UNLABELLED).is_dir() else outer
    return stems_under(index, folder, IMAGE_SUFFIXES)


def in_own_folders(
    folder: str, keys: Sequence[str], files: Sequence[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """Return those of `files` that lie in FOLDER/KEY/ by key, and then the others."""
    by_parent: dict[str, list[str]] = {}
    for path in files:
        by_parent.setdefault(path.removeprefix(f"{folder}/").rpartition("/")[0], []).append(path)
    parent_of = match_names(keys, filter(None, by_parent))
    matched = {key: by_parent.pop(parent) for key, parent in parent_of.items()}
    return matched, [path for paths in by_parent.values() for path in paths]


def orphans_of(
    reader: Format,
    index: FileIndex,
    split: str,
    task: str,
    entries: Sequence[Entry],
    left: list[str],
) -> list[str]:
    """Return those of a split's leftover label files that no image of the data set accounts for.

    A folder that all splits share is judged once, with the first training split. An image that a
    label file leaves out of its list still accounts for its label.
    """
    folder = label_folders(index.root, split, task)[0]
    files = {split_suffix(path.removeprefix(f"{folder}/"))[0]: path for path in left}
    groups = [entries]
    if split and "/" not in folder:
        if split not in reader.splits_for("train")[:1]:
            return []
        for name in reader.splits.keys() - {split}:
            with suppress(UserError):  # reported when that split is opened
                groups.append(list(reader.entries(name, FileIndex(index.root))))
    images = {entry.image for group in groups for entry in group}
    places = {UNLABELLED, *(image.rpartition("/")[0] for image in images)}
    unlisted = (
        split_suffix(name)
        for place in places
        for name in index.listing(place)
        if joined(place, name) not in images
    )
    keys = [[entry.key for entry in group] for group in groups[1:]]
    keys.append([stem for stem, suffix in unlisted if suffix in IMAGE_SUFFIXES])
    used = {path for group in keys for path in _matched(group, files).values()}
    left = [path for path in left if path not in used]
    if task == OBJECTS:
        return in_own_folders(folder, [key for group in keys for key in group], left)[1]
    return left


def _matched(keys: Sequence[str], files: Mapping[str, str]) -> dict[str, str]:
    """Match files to keys by stem. If none are equal, ignore an ending shared within each side."""
    best, orphans = match_labels(keys, files)
    if not orphans or any(key in files for key in keys):
        return best
    label_ends = _usual_endings(list(files))
    last = {key.rpartition("/")[2]: key for key in keys}
    for stems in (dict(zip(keys, keys, strict=True)), last if len(last) == len(keys) else {}):
        for image_end in _shared_endings(list(stems)):
            for label_end in label_ends:
                key_of = {stem.removesuffix(image_end): key for stem, key in stems.items()}
                bare = {
                    s.removesuffix(label_end): f for s, f in files.items() if s.endswith(label_end)
                }
                matches = {key_of[stem]: f for stem, f in match_labels(key_of, bare)[0].items()}
                best = max(best, matches, key=len)
    return best


def _usual_endings(stems: Sequence[str]) -> list[str]:
    """Return "", and the endings that half the stems or more share, so a stray file hides none."""
    tried = (stems[0], stems[len(stems) // 2], stems[-1])
    endings = dict.fromkeys(ending for stem in tried for ending in _shared_endings([stem]))
    return [end for end in endings if 2 * sum(stem.endswith(end) for stem in stems) >= len(stems)]


def _shared_endings(stems: Sequence[str]) -> list[str]:
    """Return "", and the endings that all stems share and that start at a separator."""
    common = os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071
    return ["", *(common[mark.start() :] for mark in re.finditer(r"[-_. ][^\W\d]", common))]
