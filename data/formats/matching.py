"""Match labels to images by name, and report what is left over on either side."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from urllib.parse import unquote

from unite.data.formats.paths import by_stem, images_in, joined, split_suffix
from unite.data.index import FileIndex
from unite.utils.files import IMAGE_SUFFIXES

UNLABELLED = "unlabelled"  # the folder for images that nobody has labelled yet

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio adds to a name


def match_names(wanted: Iterable[str], present: Iterable[str]) -> dict[str, str]:
    """Pair two sets of names one to one.

    Equal names are paired first. The rest may differ in URL encoding and in image endings such as
    `.jpg`, and then in case too. A name that could have two partners gets none.

    Args:
        wanted: The names that need a partner, such as the stems of images.
        present: The names to choose from, such as the stems of label files.

    Returns:
        The partner of each wanted name that has one.
    """
    left, right = dict.fromkeys(wanted), dict.fromkeys(present)
    pairs = {name: name for name in left if name in right}
    for fold_case in (False, True):
        taken = set(pairs.values())
        unpaired = [name for name in left if name not in pairs]
        free = [name for name in right if name not in taken]
        if not (unpaired and free):
            break
        partners = _by_spelling(free, fold_case)
        for spelling, name in _by_spelling(unpaired, fold_case).items():
            if spelling in partners:
                pairs[name] = partners[spelling]
    return pairs


def match_labels(keys: Iterable[str], files: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return each image key's label file, and the files that match no image.

    Args:
        keys: The images' stems.
        files: The label files' paths, by stem.
    """
    pairs = match_names(keys, files)
    taken = set(pairs.values())
    orphans = [path for stem, path in files.items() if stem not in taken]
    return {key: files[stem] for key, stem in pairs.items()}, orphans


def pair_by_stem(
    index: FileIndex,
    files: Iterable[str],
    images_folder: Callable[[str], str],
    image_named_in: Callable[[Path], str],
) -> dict[str, str]:
    """Return the label file of each image in the labelled folders, or "" for one that has none.

    Args:
        index: Where the label files that have no image are recorded.
        files: The label files, each for the image that has its stem.
        images_folder: Gives the folder of images for a label file and those beside it.
        image_named_in: Gives the path that a label file states, for one whose stem fits no image.
    """
    label_of: dict[str, str] = {}
    for _, group in groupby(files, posixpath.dirname):
        labels = {split_suffix(posixpath.basename(file))[0]: file for file in group}
        folder = images_folder(next(iter(labels.values())))
        images = by_stem(index, folder, images_in(index.root / folder))
        matched, unmatched = match_labels(images, labels)
        for stem, image in images.items():
            label_of[image] = matched.get(stem, label_of.get(image, ""))
        for label in unmatched:
            stated = image_named_in(index.root / label).replace("\\", "/")
            path, root = ((index.root / label).parent / stated).resolve(), index.root.resolve()
            if path.is_file() and path.is_relative_to(root):
                label_of[path.relative_to(root).as_posix()] = label
            else:
                index.missing.append(
                    f"{index.root / label} is for {stated}, which is not in the data set. "
                    "Put the image beside it, with the same stem."
                )
    return label_of


class ImageFinder:
    """An image finder matches the paths and URLs in label files to a data set's images.

    Args:
        index: The data set's files.
        strict: Whether all images of a label file lie under one folder, and have no upload prefix
            that the file leaves out. Then fewer files can be mistaken for a missing image.
    """

    def __init__(self, index: FileIndex, strict: bool) -> None:
        self._index, self._strict = index, strict
        self._by_folder: dict[str, dict[str, str]] = {}  # each spelling's file, or "" for several

    def find(self, stated: Sequence[str], folders: Sequence[str]) -> list[tuple[str, str]]:
        """Find the images that one label file names by their paths or URLs.

        Args:
            stated: The images, as the label file names them.
            folders: Where to look, the likeliest place first.

        Returns:
            Each image's folder and its path there. For a missing image, that is where it belongs.
        """
        present = [at for at in dict.fromkeys(folders) if os.path.isdir(self._index.root / at)]
        places = [self._place_of(name, present) for name in stated]
        counts = Counter(place[0] for place in places if place)
        homes = [folder for folder, _ in counts.most_common(1)]
        if self._strict and len(counts) > 1:
            return self.find(stated, homes)
        home = homes[0] if homes else "images" if "images" in folders else folders[0]
        # Only beside the other images is a.png taken for a.jpg. Elsewhere it may be a mask.
        return [
            place or self._place_of(name, homes or folders, True) or (home, _relative(name))
            for place, name in zip(places, stated, strict=True)
        ]

    def as_on_disk(self, path: str) -> str:
        """Respell an image's path under the root as its folder spells it, if that differs."""
        folder, _, name = path.rpartition("/")
        place = self._place_of(name, [folder, unquote(folder)], any_ending=True)
        return joined(*place) if place else path

    def _place_of(
        self, stated: str, folders: Sequence[str], any_ending: bool = False
    ) -> tuple[str, str] | None:
        """Return the folder that holds an image, and the longest end of its path that fits."""
        for spelling in dict.fromkeys([stated, unquote(stated)]):
            parts = [part for part in re.split(r"[/\\]", spelling) if part not in ("", ".", "..")]
            *parents, name = parts or [""]
            for start in range(len(parents) + 1):
                inner = "/".join(parents[start:])
                for folder in folders:
                    if file := self._file_named(joined(folder, inner), name, any_ending):
                        return folder, joined(inner, file)
        return None

    def _file_named(self, folder: str, name: str, any_ending: bool) -> str:
        """Return the one image in a folder whose name is like `name`, or ""."""
        if not (files := self._index.listing(folder)) or name in files:
            return name if files else ""
        if folder not in self._by_folder:
            by_spelling = self._by_folder[folder] = {}
            for file in filter(_has_image_ending, files):
                for key in set(self._spellings(file, any_ending=True)):
                    by_spelling[key] = "" if key in by_spelling else file
        fitting = map(self._by_folder[folder].get, self._spellings(name, any_ending))
        return next(filter(None, fitting), "")

    def _spellings(self, name: str, any_ending: bool) -> list[str]:
        """Ignore case, how accents are stored, and that uploading turns spaces into underscores."""
        names = [name] if self._strict else [name, _UPLOAD_PREFIX.sub("", name)]
        names += [_plain(name)] if any_ending else []
        return [unicodedata.normalize("NFC", n).casefold().replace(" ", "_") for n in names]


def _relative(stated: str) -> str:
    """Return a relative path with forward slashes, and of any other path only its last part."""
    parts = stated.replace("\\", "/").removeprefix("./").split("/")
    return parts[-1] if {"", ".."} & set(parts) or ":" in parts[0] else "/".join(parts)


def report_orphans(index: FileIndex, orphans: Sequence[str]) -> None:
    """Record label files that match no image. They stop a run unless bad frames are skipped."""
    if orphans:
        more = f" Labels like it: {len(orphans)}." if orphans[1:] else ""
        index.n_incomplete += len(orphans)
        index.missing.append(
            f"{index.root / orphans[0]} is a label that matches no image. Name it as its image, "
            f"restore the image, remove the label, or set SKIP_BAD_FRAMES.{more}"
        )


def report_undrawn(index: FileIndex, source: Path, undrawn: Collection[str], total: int) -> None:
    """Warn about the images that have no shapes, of the `total` that `source` describes."""
    if undrawn:
        index.warnings.append(
            f"{len(undrawn)} of {total} images of {source} have no shapes, so all their pixels "
            f"count as uncovered. The first is {next(iter(undrawn))}. To leave out those that are "
            f"not labelled yet, move them to {index.root / UNLABELLED}."
        )


def is_set_aside(index: FileIndex, image: str) -> bool:
    """Return whether a listed image was moved to the folder of unlabelled images."""
    return image.rpartition("/")[2] in index.listing(UNLABELLED) and not index.exists(image)


def _by_spelling(names: Sequence[str], fold_case: bool) -> dict[str, str]:
    """Return the names by their plain spelling, without those that share one."""
    spellings = [_plain(name).casefold() if fold_case else _plain(name) for name in names]
    counts = Counter(spellings)
    return {text: name for text, name in zip(spellings, names, strict=True) if counts[text] == 1}


def _plain(name: str) -> str:
    """Return a name without URL encoding and image endings."""
    text = unicodedata.normalize("NFC", unquote(name))
    while _has_image_ending(text):
        text = os.path.splitext(text)[0]
    return text


def _has_image_ending(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
