"""Read the layouts that have masks of objects and no classes: Cellpose's, and a file an object."""

import posixpath
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from unite.data.formats import painting
from unite.data.formats.base import Entry
from unite.data.formats.label_format import N_TRIED, split_named
from unite.data.formats.matching import match_labels, report_orphans
from unite.data.formats.paths import (
    by_stem,
    images_in,
    joined,
    names_in,
    role_of,
    split_folders,
    split_suffix,
)
from unite.data.formats.plain import Plain, image_folders, label_folders
from unite.data.index import FileIndex
from unite.data.labels.object_map import renumbered
from unite.data.sources import FileSource, Size
from unite.utils.errors import UserError
from unite.utils.files import LABEL_SUFFIXES, files_under
from unite.utils.parts import register

_MASKS = re.compile(r"(.+?)(_cp)?_masks")
_BY_PRODUCT = re.compile(r"(.+?)(_cp)?_(flows|dP|outlines|output|cellprob)")


@register("cellpose")
class CellposeMasks(Plain):
    """Each image has its objects beside it, in STEM_masks. STEM_img is the image of STEM too."""

    title = "Cellpose's masks"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._masks: dict[str, str] = {}  # by image

    def find_splits(self) -> Mapping[str, str]:
        folders = {split: split for split in split_folders(self.root)} | image_folders(self.root)
        names = {split: list(images_in(self.root / at)) for split, at in folders.items()}
        if not any(_has_pair(files) for files in names.values()):
            return {}
        if _are_of_classes(self.root):
            return {}
        return {split: folder for split, folder in folders.items() if names[split]}

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        folder = self.splits[split]
        files = by_stem(index, folder, images_in(self.root / folder))
        masks, images = dict[str, str](), dict[str, str]()
        for stem, path in files.items():
            if match := _MASKS.fullmatch(stem):
                # STEM_cp_masks is what Cellpose predicted, so STEM_masks goes first.
                if not (match[2] and f"{match[1]}_masks" in files):
                    masks[match[1].removesuffix("_img")] = path
            elif (match := _BY_PRODUCT.fullmatch(stem)) and _has_image(match[1], files):
                index.left_out[path] = "flows and pictures that Cellpose wrote"
            else:
                images[stem] = path
        labels, orphans = match_labels([stem.removesuffix("_img") for stem in images], masks)
        report_orphans(index, orphans)
        for stem, image in images.items():
            self._masks[image] = labels.get(stem.removesuffix("_img"), "")
        return [Entry(image, stem) for stem, image in images.items()]

    def has_objects(self) -> bool:
        return True

    def object_files(self, entry: Entry, index: FileIndex) -> list[str]:
        return [mask] if (mask := self._masks.get(entry.image)) else []


@register("object-files")
class MaskForEachObject(Plain):
    """Each image has a folder, with itself in images/ and a mask for each object in masks/.

    This is the layout of the 2018 Data Science Bowl.
    """

    title = "folders with a mask for each object"

    def find_splits(self) -> Mapping[str, str]:
        if _are_of_classes(self.root):
            return {}
        if self._fits(""):
            return {"": ""}
        folders = names_in(self.root, folders=True)
        splits: dict[str, str] = {}
        for folder in filter(self._fits, folders[:N_TRIED]):
            word = split_named(folder)  # such as `train` in stage1_train
            splits[word if word and word not in (*splits, *folders) else folder] = folder
        return splits

    def _fits(self, folder: str) -> bool:
        """Return whether the first folders in `folder` have one image each, and some have masks."""
        names = names_in(self.root / folder, folders=True)
        tried = [self.root / folder / name for name in names[:N_TRIED] if not role_of(name)]
        counts = [len(list(islice(images_in(place / "images"), 2))) for place in tried]
        return max(counts, default=0) == 1 and any(
            count and any(images_in(place / "masks"))
            for place, count in zip(tried, counts, strict=True)
        )

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        for name in names_in(self.root / self.splits[split], folders=True):
            folder = joined(self.splits[split], name, "images")
            if len(images := list(images_in(self.root / folder))) == 1:
                yield Entry(joined(folder, images[0]), split_suffix(images[0])[0])
            elif images:
                index.problems.append(
                    f"{self.root / folder} holds {len(images)} images, and the masks beside it can "
                    "be for only one. Give each image a folder of its own."
                )
            else:
                masks = joined(self.splits[split], name, "masks")
                report_orphans(index, [masks] if any(images_in(self.root / masks)) else [])

    def has_objects(self) -> bool:
        return True

    def object_files(self, entry: Entry, index: FileIndex) -> list[str]:
        folder = joined(posixpath.dirname(posixpath.dirname(entry.image)), "masks")
        return [joined(folder, name) for name in files_under(self.root / folder, LABEL_SUFFIXES)]

    def objects(
        self, image: str, labels: Sequence[FileSource], size: Size, void: bool
    ) -> np.ndarray:
        return joined_masks(labels)


def joined_masks(sources: Sequence[FileSource]) -> np.ndarray:
    """Return the ids of objects that have a file each. Where two overlap, the smaller is on top."""
    patches, size = [], sources[0].size
    for source in sources:
        if (covered := _covered(source)).shape != size:
            raise UserError(
                f"{source} is {covered.shape[0]}×{covered.shape[1]}, but {sources[0].file.name} "
                f"beside it is {size[0]}×{size[1]}. Save each mask at its image's size."
            )
        rows = np.flatnonzero(covered.any(1))
        if len(rows):
            patches.append(painting.from_pixels(rows[0], 0, covered[rows[0] : rows[-1] + 1], size))
    ids = np.zeros(size, np.int32)
    for number, patch in enumerate(sorted(patches, key=lambda patch: -patch.area), start=1):
        patch.paint(ids, number)
    return renumbered(ids)


def _covered(source: FileSource) -> np.ndarray:
    """Return where the mask of one object is over half as bright, or as opaque, as it gets."""
    stored = source.stored()
    if isinstance(stored, Image.Image) and (stored.mode in ("P", "1") or stored.getbands()[1:]):
        stored = stored.convert("RGBA")
    values = np.atleast_3d(np.nan_to_num(np.asarray(stored)))
    if values.shape[2] == 4:
        values = values[..., 3:] if np.ptp(values[..., 3]) else values[..., :3]
    levels = values.max(2)
    return levels > max(levels.max() / 2, 0)


def _are_of_classes(root: Path) -> bool:
    """Return whether a list of classes is there, and no other masks that it could be for."""
    folders = (label_folders(root, split, "seg") for split in split_folders(root))
    return (root / "class_names.txt").is_file() and not any(folders)


def _has_pair(names: Sequence[str]) -> bool:
    """Return whether any of these files is STEM_masks, beside an image STEM or STEM_img."""
    if not any("_masks." in name for name in names):  # which is quick, for a million photos
        return False
    stems = {split_suffix(name)[0] for name in names}
    matches = filter(None, map(_MASKS.fullmatch, stems))
    return any(_has_image(match[1], stems) for match in matches)


def _has_image(stem: str, stems: Container[str]) -> bool:
    return stem in stems or f"{stem}_img" in stems
