"""Match labels to images by name, and report what is left over on either side."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import cast
from urllib.parse import unquote

from unite.data.files import IMAGE_SUFFIXES
from unite.data.formats.base import by_stem, images_in, joined, split_suffix
from unite.data.index import FileIndex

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
    """An image finder matches the paths and URLs in label files to a data set's images."""

    def __init__(self, index: FileIndex) -> None:
        self._index = index
        self._folders: dict[str, dict[str, str]] = {}

    def find(
        self, stated: Sequence[str], folders: Sequence[str], in_one_folder: bool
    ) -> list[tuple[str, str]]:
        """Find the images that one label file names by their paths or URLs.

        Args:
            stated: The images, as the label file names them.
            folders: Where to look, the likeliest place first.
            in_one_folder: Whether only the folder that has most of the images counts.

        Returns:
            Each image's folder and its path there. For a missing image, that is where it belongs.
        """
        places = [self._place_of(name, folders) for name in stated]
        counts = Counter(place[0] for place in places if place)
        homes = [folder for folder, _ in counts.most_common()]
        if in_one_folder and homes[1:]:
            return self.find(stated, homes[:1], in_one_folder)
        if all(places):
            return cast(list[tuple[str, str]], places)
        # The others may have been saved with another ending. Only then is a.png taken for a.jpg.
        names = [_relative(name) for name in stated]
        for folder, flat in product(homes[:1] or folders, (False, True)):
            wanted = [joined(folder, posixpath.basename(name) if flat else name) for name in names]
            wanted = [joined(*at) if at else n for at, n in zip(places, wanted, strict=True)]
            respelled = as_on_disk(self._index, wanted)
            if respelled != wanted:
                names = [path.removeprefix(f"{folder}/") for path in respelled]
                homes = [folder]
                break
        home = homes[0] if homes else "images" if "images" in folders else folders[0]
        return [place or (home, name) for place, name in zip(places, names, strict=True)]

    def _place_of(self, stated: str, folders: Sequence[str]) -> tuple[str, str] | None:
        """Return the folder that holds an image, and the longest end of its path that fits."""
        for spelling in dict.fromkeys([stated, unquote(stated)]):
            parts = [part for part in re.split(r"[/\\]", spelling) if part not in ("", ".", "..")]
            *parents, name = parts or [""]
            keys = dict.fromkeys([name, _folded(name), _folded(_UPLOAD_PREFIX.sub("", name))])
            for start in range(len(parents) + 1):
                inner = "/".join(parents[start:])
                for folder in folders:
                    listing = self._spellings(joined(folder, inner))
                    if listing and (file := next(filter(None, map(listing.get, keys)), "")):
                        return folder, joined(inner, file)
        return None

    def _spellings(self, folder: str) -> dict[str, str]:
        """Map each spelling of a folder's images to the file, or to "" if it fits several."""
        if folder not in self._folders:
            names, loose = self._index.listing(folder), dict[str, str]()
            for name in filter(_has_image_ending, names):
                spellings = (name, _UPLOAD_PREFIX.sub("", name), split_suffix(name)[0])
                for key in set(map(_folded, spellings)):
                    loose[key] = "" if key in loose else name
            self._folders[folder] = loose | {name: name for name in names}
        return self._folders[folder]


def _relative(stated: str) -> str:
    """Return a relative path with forward slashes, and of any other path only its last part."""
    parts = stated.replace("\\", "/").removeprefix("./").split("/")
    return parts[-1] if {"", ".."} & set(parts) or ":" in parts[0] else "/".join(parts)


def _folded(name: str) -> str:
    """Ignore case, how accents are stored, and that uploading turns spaces into underscores."""
    return unicodedata.normalize("NFC", name).casefold().replace(" ", "_")


def as_on_disk(index: FileIndex, paths: Sequence[str]) -> list[str]:
    """Respell the image paths that a file lists as their folders spell them, where they differ."""
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        by_folder.setdefault(folder, []).append(name)
    respelled = {}
    for folder, names in by_folder.items():
        real = folder if index.listing(folder) else unquote(folder)
        if real == folder and index.listing(folder).issuperset(names):
            continue
        images = (name for name in index.listing(real) if _has_image_ending(name))
        for name, partner in match_names(names, images).items():
            respelled[f"{folder}/{name}" if folder else name] = (
                f"{real}/{partner}" if real else partner
            )
    return [respelled.get(path, path) for path in paths]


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
    spellings = []
    for name in names:
        text = unicodedata.normalize("NFC", unquote(name))
        while _has_image_ending(text):
            text = os.path.splitext(text)[0]
        spellings.append(text.casefold() if fold_case else text)
    counts = Counter(spellings)
    return {text: name for text, name in zip(spellings, names, strict=True) if counts[text] == 1}


def _has_image_ending(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES
