"""Match labels to images by name, and report what is left over on either side."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from unite.data.files import IMAGE_SUFFIXES
from unite.data.index import FileIndex

UNLABELLED = "unlabelled"  # the folder for images that nobody has labelled yet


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
