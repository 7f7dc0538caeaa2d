"""The account of a data set's folder: every file in it is either used, or listed with the reason.

It is the difference between what is on the disk and what the frames read. So it does not depend on
a reader noticing what it leaves out, and holds for a format that is added later.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from unite.data import marks
from unite.data.formats.matching import UNLABELLED
from unite.data.formats.plain import BUILT_IN_TASKS
from unite.data.frames import Frames
from unite.data.sources.sidecars import is_sidecar, sidecar_names
from unite.utils.files import IMAGE_SUFFIXES, LABEL_SUFFIXES, VIDEO_SUFFIXES, files_under

_REASONS = {
    LABEL_SUFFIXES: "images or masks that no label file names, or the layout has no place for",
    (".json", ".xml", ".txt", ".csv", ".yaml", ".yml"): "text that the layout does not read",
    VIDEO_SUFFIXES: "videos, which train only once saved as images",
    (".7z", ".gz", ".rar", ".tar", ".zip"): "archives, which are read only once unpacked",
}


@dataclass(frozen=True)
class Account:
    """The number of files in use, and by reason the others' paths under the folder."""

    n_used: int
    unused: dict[str, list[str]]

    def as_line(self) -> str:
        """Return the account as one sentence or two."""
        total = self.n_used + sum(map(len, self.unused.values()))
        if not self.unused:
            return f"All {total} files of the data set are used."
        kinds = "; ".join(f"{reason} ({len(names)})" for reason, names in self.unused.items())
        return f"{self.n_used} of {total} files are used. Not used, as `check` lists: {kinds}."


def account_for(
    folder: Path,
    in_use: Iterable[Frames],
    set_aside: Mapping[str, Iterable[Frames]],
    only_images: bool,
) -> Account:
    """Sort the files under `folder`.

    Args:
        folder: The data set's folder.
        in_use: The frames that a run trains or validates on.
        set_aside: Other frames, under the reason why a run does not use them.
        only_images: Whether to count only images and arrays, for a layout whose lists are fixed.
    """
    used, reasons = set[str](), dict[str, str]()
    for frames in in_use:
        used |= _files(frames)
        reasons |= {os.path.normpath(frames.root / n): why for n, why in frames.left_out.items()}
    for reason, parts in set_aside.items():
        for frames in parts:
            reasons |= dict.fromkeys(_files(frames), reason)
    n_used, unused, prefix = 0, dict[str, list[str]](), os.path.normpath(folder)
    names = list(files_under(folder, LABEL_SUFFIXES if only_images else None))
    if any(map(is_sidecar, names)):
        used |= {name for path in used for name in sidecar_names(path)}
    for name in names:
        if (path := os.path.join(prefix, name)) in used:
            n_used += 1
        else:
            is_untouched = path not in reasons and marks.is_untouched(Path(path))
            reason = marks.UNTOUCHED if is_untouched else reasons.get(path, "")
            unused.setdefault(reason or _likely_reason(name), []).append(name)
    return Account(n_used, unused)


def _files(frames: Frames) -> set[str]:
    paths = (path for index in range(len(frames)) for path in frames.files(index))
    described = (frames.root / name for name in frames.description_files)
    return {os.path.normpath(path) for path in (*paths, *described)}


def _likely_reason(name: str) -> str:
    suffix = os.path.splitext(name)[1].lower()
    if suffix in IMAGE_SUFFIXES and UNLABELLED in name.split("/"):
        return "images that wait to be labelled"
    if suffix in LABEL_SUFFIXES and (
        task := next((p for p in name.split("/") if p in BUILT_IN_TASKS), "")
    ):
        return f"{task} labels that are for no image in use, or for no task in MTL.TASKS"
    known = (reason for suffixes, reason in _REASONS.items() if suffix in suffixes)
    return next(known, "files that are no images or labels")


def what_it_holds(folder: Path, most: int = 8) -> str:
    """Describe a folder of no known format: its most common kinds of file, each with an example."""
    counts, examples = Counter[tuple[str, str]](), dict[tuple[str, str], str]()
    for name in files_under(folder, None):
        kind = name.partition("/")[0] if "/" in name else "", os.path.splitext(name)[1].lower()
        counts[kind] += 1
        examples.setdefault(kind, name)
    is_image = {kind: kind[1] in IMAGE_SUFFIXES for kind in counts}
    kinds = sorted(counts, key=lambda kind: (is_image[kind] and counts[kind] == 1, -counts[kind]))
    listed = [
        examples[kind] if counts[kind] == 1 else f"{counts[kind]} files like {examples[kind]}"
        for kind in kinds[:most]
    ]
    return ", ".join(listed) + (", and more" if kinds[most:] else "") or "no files"
