"""Tell the scenes of a folder from its labels, and pair them by their names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from pathlib import Path

from unite.data.formats.label_format import start_of
from unite.data.formats.matching import UNLABELLED
from unite.data.formats.paths import output_folders, role_of, split_suffix
from unite.utils.files import IMAGE_SUFFIXES, files_under
from unite.utils.isolation import cached_for_the_call

SHAPE_SUFFIXES = (".geojson", ".gpkg", ".shp")

_SIDECARS = (".shx", ".dbf", ".prj", ".cpg", ".qix", ".aux.xml", ".ovr", ".msk", ".tfw")
_MASK = re.compile(r"\w*masks?|labels?|seg|annotations?|gt|(ground)?truth|classes")
_OBJECTS = re.compile(r"instances?(ids|masks?)?")
# Satellite products come in several forms, and drone surveys with heights.
_OTHER_BANDS = re.compile(r"(?i)(ps-)?(ms|mul|pan|8band)(-pansharpen)?")
_HEIGHTS = {"dsm", "dtm", "dem"}
_AREA = re.compile(r"(?i)(^aois?[\W_]?\d+|(^|[\W_])(aois?|area[\W_]of[\W_]interest))$")
_COLLECTION = re.compile(rb'"type"\s*:\s*"FeatureCollection"')


class SceneFiles:
    """This sorts the files under `root` by their names. It opens no image."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names = [n for n in files_under(root, None) if "__MACOSX" not in n]
        names = [name for name in self._names if UNLABELLED not in name.split("/")]
        outputs = tuple(output_folders(root, names))
        predicted = [name for name in names if name.startswith(outputs)]
        names = [name for name in names if not name.startswith(outputs)]
        self.left_out = dict.fromkeys(predicted, "predictions and runs")
        self.shapes = [name for name in names if self._holds_shapes(name)]
        lists = (name for name in names if posixpath.basename(name) == "class_names.txt")
        self.class_list = next(lists, "class_names.txt")

        rasters = [name for name in names if split_suffix(name)[1] in IMAGE_SUFFIXES]
        # A folder that holds everything, such as `images_and_labels`, tells nothing.
        shared = posixpath.commonpath([posixpath.dirname(name) for name in rasters] or [""])
        has_objects = {name: _is_called(_OBJECTS, name.removeprefix(shared)) for name in rasters}
        self.objects = [name for name in rasters if has_objects[name]]
        rasters = [name for name in rasters if not has_objects[name]]
        is_mask = {name: _is_called(_MASK, name.removeprefix(shared)) for name in rasters}
        self.masks = [name for name in rasters if is_mask[name]]
        self.images = [name for name in rasters if not is_mask[name]]
        if not self.labels:  # so they may have been corrected where `predict` wrote them
            self.shapes += filter(self._holds_shapes, predicted)
        self._leave_out("heights", lambda name: bool(_HEIGHTS.intersection(words(name))))
        self._leave_out(
            "images with other bands, beside the RGB ones",
            lambda name: any(map(_OTHER_BANDS.fullmatch, name.split("/")[:-1])),
        )

    def _holds_shapes(self, name: str) -> bool:
        if (suffix := split_suffix(name)[1]) == ".json":
            return bool(_COLLECTION.search(start_of(self.root / name, 1000)))
        return suffix in SHAPE_SUFFIXES

    def _leave_out(self, reason: str, fits: Callable[[str], bool]) -> None:
        """Leave out the images that fit, unless there are no others."""
        if others := [name for name in self.images if not fits(name)]:
            self.left_out |= dict.fromkeys(filter(fits, self.images), reason)
            self.images = others

    @property
    def has_shapes(self) -> bool:
        """Return whether the labels are shapes. Masks go first only if a file names the classes."""
        masks_go_first = self.masks and (self.root / self.class_list).is_file()
        return not masks_go_first and not all(map(is_area, self.shapes))

    @property
    def labels(self) -> list[str]:
        """Return the files that give the classes, or if there are none, the masks of objects."""
        if self.has_shapes:
            return [name for name in self.shapes if not is_area(name)]
        return self.masks or self.objects

    def without(self, labels: Collection[str], reason: str) -> "SceneFiles":
        """Return these files, with some labels left out."""
        rest = copy(self)
        rest.left_out = self.left_out | dict.fromkeys(self.with_sidecars(labels), reason)
        rest.shapes, rest.masks, rest.objects = (
            [name for name in names if name not in labels]
            for names in (self.shapes, self.masks, self.objects)
        )
        return rest

    def with_sidecars(self, names: Iterable[str]) -> list[str]:
        """Return these files, and those that belong to them, such as a shapefile's table."""
        names, present = list(names), set(self._names)
        stems = (stem for name in names for stem in (name, posixpath.splitext(name)[0]))
        return names + [stem + end for stem in stems for end in _SIDECARS if stem + end in present]


scene_files = cached_for_the_call(SceneFiles)  # since a command opens a folder many times


def words(name: str) -> list[str]:
    """Return the words of a path in lower case, without its suffix."""
    return re.findall(r"[^\W_]+", split_suffix(name)[0].lower())


def _is_called(word: re.Pattern[str], name: str) -> bool:
    """Return whether a raster's path has such a word. In a folder of images, only its end may."""
    named = words(name)
    if {"images", "chips"}.intersection(name.lower().split("/")[:-1]):
        named = named[-1:]
    return any(map(word.fullmatch, named))


def is_area(name: str) -> bool:
    """Return whether a file's name or its folder says that it holds areas of interest."""
    *folders, stem = split_suffix(name)[0].split("/")
    return bool(_AREA.search(stem)) or any(re.fullmatch("(?i)aois?", name) for name in folders)


def is_area_name(name: str) -> bool:
    """Return whether a layer or a class of this name holds areas of interest."""
    return bool(_AREA.match(name))


def split_of(name: str) -> str:
    """Return `train`, `val` or `test` if a folder of the path or the file's stem says so, or ""."""
    *folders, stem = split_suffix(name)[0].split("/")
    named = (w for folder in folders for w in re.split(r"[\W_]+|(?=chips)", folder))
    role = next(filter(None, map(role_of, [*reversed(list(named)), stem])), "")
    return "" if role == "both" else role


def pair_by_name(labels: Sequence[str], images: Sequence[str]) -> dict[str, str]:
    """Return the image that each label is named after, for the labels that have one.

    That is the image with its stem. Failing that, it is the one whose path differs from the other
    images' in the words in which the label's differs from the other labels', so that
    `buildings_img7.geojson` finds `RGB_img7.tif`.
    """
    by_stem, by_key = defaultdict(list), defaultdict(list)
    image_keys, label_keys = _keys(images), _keys(labels)
    for image in images:
        by_stem[_stem(image)].append(image)
        by_key[image_keys[image]].append(image)
    pairs = {}
    for label in labels:
        named = by_stem.get(_AREA.sub("", _stem(label)), [])
        keyed = by_key.get(label_keys[label], []) if label_keys[label] else []
        if len(named) > 1 and len(keyed) != 1:  # as in train/1.tif and val/1.tif
            shared = [len(set(words(label)) & set(words(image))) for image in named]
            named = [image for image, n in zip(named, shared, strict=True) if n == max(shared)]
        if found := next((images for images in (named, keyed) if len(images) == 1), None):
            pairs[label] = found[0]
    return pairs


def _stem(name: str) -> str:
    """Return a file's stem, without an image's suffix inside it or a word such as `_mask`."""
    stem = posixpath.basename(split_suffix(name)[0]).lower()
    return re.sub(r"\.(tiff?|png|jpe?g)$|[\W_](masks?|labels?|instances?)$", "", stem)


def _keys(names: Sequence[str]) -> Mapping[str, frozenset[str]]:
    """Return the words of each path that not all of the paths have."""
    of_name = {name: frozenset(words(name)) for name in names}
    shared = frozenset.intersection(*of_name.values()) if names else frozenset()
    return {name: own_words - shared for name, own_words in of_name.items()}
