"""Share what CVAT, Label Studio, VIA and Supervisely need once their files are parsed."""

import io
import json
import math
import re
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageDraw

from unite.data.files import MAX_PIXELS, reading
from unite.data.formats import shapes
from unite.data.formats.base import (
    IGNORED,
    Entry,
    images_in,
    joined,
    listed_names,
    names_in,
    role_of,
    split_suffix,
    tidy_name,
)
from unite.data.index import FileIndex
from unite.data.sources.photos import Size
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call

AGAIN = "Correct it, or export again"

_N_TRIED = 20  # files of a folder that are opened to detect the format
_START = 2**16  # bytes of a file that are enough to detect the format
_ELLIPSE_CORNERS = 360
_LOWEST_LAYER = -(2**31)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class Shape(NamedTuple):
    """A shape is one annotation that can be painted. Its values must be fit for JSON."""

    name: str  # of its class
    form: str  # `polygon`, `box`, `line`, `ellipse`, or one that the format draws itself
    values: Any  # x, y, x, y and so on. An ellipse has its centre, radii and clockwise degrees
    layer: int = 0  # higher ones lie on top. Within a layer, smaller shapes do


@dataclass
class Drawing:
    """A drawing is what a label file says about one image."""

    image: str  # as the file names it
    label: str  # the file under the root, or "" if nobody has labelled the image
    split: str
    size: Size | None = None  # if the file states it
    shapes: list[Shape] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # what each other annotation is, in the plural
    unknown: list[str] = field(default_factory=list)  # the types that may cover an unknown area

    def add(self, shape: Shape) -> None:
        """Add a shape, unless it has too few points. One with no class is void, under the rest."""
        if not shape.name.strip():
            self.unused.append("shapes with no class, whose pixels are left unlabelled")
            shape = shape._replace(name=IGNORED, layer=_LOWEST_LAYER)
        if shape.form in ("polygon", "line") and len(shape.values) < (
            6 if shape.form == "polygon" else 4
        ):
            self.unused.append(f"{shape.form}s with too few points")
        else:
            self.shapes.append(shape)


class _Packed(NamedTuple):
    """A packed drawing keeps its shapes as JSON, since objects take ten times the memory."""

    image: str
    label: str
    size: Size | None
    shapes: bytes


@dataclass
class _Split:
    """A split holds its drawings, and the counts that its warnings need."""

    drawings: list[_Packed] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    forms: Counter[str] = field(default_factory=Counter)
    unused: Counter[str] = field(default_factory=Counter)
    first_unused: dict[str, _Packed] = field(default_factory=dict)
    first_unknown: dict[str, _Packed] = field(default_factory=dict)  # by type


@dataclass
class Project:
    """A project collects what a format's parser reads from all the files of an export."""

    files: list[str] = field(default_factory=list)  # that describe the export as a whole
    classes: list[str] = field(default_factory=list)  # if the export lists them
    warnings: list[str] = field(default_factory=list)
    splits: dict[str, _Split] = field(default_factory=dict)

    def add(self, drawing: Drawing) -> None:
        """Pack a drawing into its split, and count its annotations."""
        content = json.dumps(drawing.shapes).encode()
        packed = _Packed(drawing.image, drawing.label, drawing.size, content)
        if drawing.split not in self.splits:
            self.splits[drawing.split] = _Split()
        split = self.splits[drawing.split]
        split.drawings.append(packed)
        split.names.update(tidy_name(shape.name) for shape in drawing.shapes)
        split.forms.update(shape.form for shape in drawing.shapes)
        split.unused.update(drawing.unused)
        for what in drawing.unused:
            split.first_unused.setdefault(what, packed)
        for form in drawing.unknown:
            split.first_unknown.setdefault(form, packed)


class Drawings(shapes.Shapes):
    """This is the base of formats whose files are all parsed when the export is opened."""

    packages: ClassVar[tuple[str, ...]] = ("pycocotools",)

    def __init__(self, root: Path, splits: Mapping[str, str]) -> None:
        super().__init__(root, splits)
        self._project = _parsed(type(self), root)
        self._drawings: dict[tuple[Path, str], _Packed] = {}  # by label file and image

    @classmethod
    @abstractmethod
    def parse(cls, root: Path) -> Project:
        """Return what the files in `root` hold, which is nothing if they are in another format.

        Raises:
            UserError: A file in this format is damaged, or is of a kind that cannot be read.
        """

    @classmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        project = _parsed(cls, root)
        return {name: split.drawings[0].label or name for name, split in project.splits.items()}

    def description_files(self) -> Iterable[str]:
        return [*self._project.files, "class_names.txt"]

    def lists_classes(self) -> bool:
        return bool(listed_names(self.root / "class_names.txt") or self._project.classes)

    def own_classes(self) -> Iterable[str]:
        self._refuse_unknown_shapes(self.splits_in_use)
        drawn = {name for split in self.splits_in_use for name in self._project.splits[split].names}
        return [*self._project.classes, *sorted(drawn)]

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        self._refuse_unknown_shapes([split])
        self._warn(split, index)
        finder = ImageFinder(self.root)
        chosen: dict[str, tuple[str, _Packed]] = {}  # the key and drawing, by image
        repeated = []
        for drawing in self._project.splits[split].drawings:
            folder, name = self.locate(drawing.image, drawing.label, split, finder)
            if (image := joined(folder, name)) in chosen:
                earlier = chosen[image][1]
                if earlier.image != drawing.image:
                    index.problems.append(
                        f"{self.root / drawing.label} has {earlier.image} and {drawing.image}, "
                        f"which both fit {image}. Give each image the full name that it has there."
                    )
                if not drawing.label:
                    continue
                if earlier.label:
                    repeated.append(drawing)
            chosen[image] = split_suffix(name)[0], drawing
        if repeated:
            index.warnings.append(
                f"{len(repeated)} images are listed again, such as {repeated[0].image} in "
                f"{self.root / repeated[0].label}. Only the last listing is used. Remove the rest."
            )
        for image, (_, drawing) in chosen.items():
            self._drawings[self.root / drawing.label, image] = drawing
        return [Entry(image, key, drawing.label) for image, (key, drawing) in chosen.items()]

    def locate(self, image: str, label: str, split: str, finder: "ImageFinder") -> tuple[str, str]:
        """Return an image's folder and its name there, or where it belongs if it is missing."""
        beside = label.rpartition("/")[0] if label else split
        inner = (joined("images", split), "images", "", "img", "data")
        folders = [joined(beside, name) for name in inner]
        folders += [joined("images", split), joined(split, "images"), split, "images", ""]
        return finder.find(image, list(dict.fromkeys(folders)), folders[1])

    def _refuse_unknown_shapes(self, splits: Iterable[str]) -> None:
        for split in splits:
            for form, drawing in self._project.splits[split].first_unknown.items():
                raise UserError(
                    f"{self.root / drawing.label} has shapes of the type {form}, which unite "
                    f"cannot draw, first on {drawing.image}. Convert them to polygons or masks, or "
                    "delete them if their area is background."
                )

    def _warn(self, name: str, index: FileIndex) -> None:
        """Report a split's boxes, lines, unused annotations, and images with no shapes."""
        split = self._project.splits[name]
        labelled = [drawing for drawing in split.drawings if drawing.label]
        labels = {drawing.label for drawing in labelled}
        source = self.root / (labels.pop() if len(labels) == 1 else name)
        boxes = split.forms["box"]
        self.note_boxes(index, source, boxes, split.forms.total() - boxes)
        index.warnings += [text for text in self._project.warnings if text not in index.warnings]
        if lines := split.forms["line"]:
            index.warnings.append(
                f"{lines} shapes in {source} are lines, and are drawn {shapes.LINE_WIDTH} pixels "
                "wide. Draw a polygon for a filled shape."
            )
        for what, count in split.unused.items():
            index.warnings.append(
                f"{count} annotations in {source} are {what}, and are not used. The first is on "
                f"{split.first_unused[what].image}."
            )
        if empty := [drawing.image for drawing in labelled if drawing.shapes == b"[]"]:
            index.warnings.append(
                f"{len(empty)} of {len(split.drawings)} images in {source} have no shapes, such as "
                f"{empty[0]}. If they are not labelled yet, remove them from the export."
            )

    def part(self, image: str, path: Path) -> bytes | None:
        drawing = self._drawings.get((path, image))
        return drawing.shapes if drawing else None

    def patches(self, image: str, path: Path, size: Size) -> Iterable[shapes.Patch]:
        drawing = self._drawings[path, image]
        if drawing.size and drawing.size != size:
            raise UserError(
                f"{path} says that {image} is {drawing.size[0]}×{drawing.size[1]}, but it is "
                f"{size[0]}×{size[1]}. Use the images that were labelled. If the tool ignored "
                "their EXIF rotation, set LABELS.ORIENTATION to stored."
            )
        layers: dict[int, list[shapes.Patch]] = {}
        for shape in map(Shape._make, json.loads(drawing.shapes)):
            with reading(path, f"{self.title} at a {shape.name} of {image}", AGAIN):
                layers.setdefault(shape.layer, []).append(self.draw(shape, size))
        return [patch for at in sorted(layers) for patch in shapes.smallest_on_top(layers[at])]

    def outlines(self, image: str, path: Path, size: Size) -> Iterable[Any]:
        drawing = self._drawings[path, image]
        if drawing.size in (None, size):  # else `patches` has the better message
            for _, form, values, _ in json.loads(drawing.shapes):
                if form in ("polygon", "box", "line"):
                    yield values
                elif form == "rings":
                    yield values[0]
                elif form in ("ellipse", "bitmap"):  # its centre, or its first corner
                    yield values[:2]
                elif form == "mask":
                    top, left, height, width, _ = values
                    yield shapes.box_outline(left, top, width, height)

    def draw(self, shape: Shape, size: Size) -> shapes.Patch:
        """Return a shape's pixels. A format overrides this for the forms that only it has."""
        values = shape.values
        if shape.form == "line":
            shapes.check_outline(np.reshape(values, (-1, 2)), size, reach=4)
            canvas = Image.new("1", size[::-1])
            ImageDraw.Draw(canvas).line(values, fill=1, width=shapes.LINE_WIDTH, joint="curve")
            return shapes.from_canvas(shape.name, canvas)
        if shape.form == "ellipse":
            x, y, across, down, degrees = values
            angles = np.linspace(0, math.tau, _ELLIPSE_CORNERS, endpoint=False)
            outline = np.stack([x + across * np.cos(angles), y + down * np.sin(angles)], 1)
            values = turned(outline, degrees, x, y)
        return shapes.from_polygons(shape.name, [values], size)


@cached_for_the_call
def _parsed(form: type[Drawings], root: Path) -> Project:
    return form.parse(root)


class ImageFinder:
    """An image finder matches the paths and URLs in a label file to the images under a root."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[str, dict[str, str]] = {}

    def find(self, stated: str, folders: Sequence[str], fallback: str) -> tuple[str, str]:
        """Return the folder that holds the image, and the longest end of its path that fits.

        If no folder holds it, return `fallback` and its name, to be reported as missing.
        """
        for spelling in dict.fromkeys([stated, unquote(stated)]):
            parts = [part for part in re.split(r"[/\\]", spelling) if part not in ("", ".", "..")]
            *parents, name = parts or [""]
            keys = dict.fromkeys([name, _folded(name), _folded(_UPLOAD_PREFIX.sub("", name))])
            for start in range(len(parents) + 1):
                inner = "/".join(parents[start:])
                for folder in folders:
                    listing = self._listing(joined(folder, inner))
                    if listing and (file := next(filter(None, map(listing.get, keys)), "")):
                        return folder, joined(inner, file)
        return fallback, name

    def _listing(self, folder: str) -> dict[str, str]:
        """Map each spelling of a folder's images to the file, or to "" if it fits several."""
        if folder not in self._listings:
            names = list(images_in(self._root / folder)) if (self._root / folder).is_dir() else []
            loose: dict[str, str] = {}
            for name in names:
                spellings = (name, _UPLOAD_PREFIX.sub("", name), split_suffix(name)[0])
                for key in set(map(_folded, spellings)):
                    loose[key] = "" if key in loose else name
            self._listings[folder] = loose | {name: name for name in names}
        return self._listings[folder]


def _folded(name: str) -> str:
    """Ignore case, how accents are stored, and that uploading turns spaces into underscores."""
    return unicodedata.normalize("NFC", name).casefold().replace(" ", "_")


def label_files(
    root: Path, suffix: str, fits: Callable[[bytes], object]
) -> Iterator[tuple[str, str]]:
    """Yield each file whose start `fits`, with the split that its folder or its name states."""
    folders = [
        n for n in names_in(root, folders=True) if role_of(n) or n in ("annotations", "default")
    ]
    for folder in ("", *folders):
        names = [name for name in names_in(root / folder) if name.lower().endswith(suffix)]
        if not any(fits(start_of(root / folder / name)) for name in names[:_N_TRIED]):
            continue
        for name in names:
            if fits(start_of(root / folder / name)):
                words = [folder, *re.split(r"[\W_]+", name)]
                unnamed = "" if folder == "annotations" else folder
                yield joined(folder, name), next(filter(role_of, words), unnamed)


def png_mask(content: bytes) -> np.ndarray:
    """Decode a mask from the bytes of a PNG file. Its alpha, if it has any, is the mask."""
    with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"its bitmap is {image.height}×{image.width}")
        if "A" in image.getbands() or "transparency" in image.info:
            values = np.asarray(image.convert("RGBA").getchannel("A"))
        else:
            values = np.asarray(image.convert("L"))
    return values > values.max() // 2


def start_of(path: Path) -> bytes:
    """Return enough of a file's first bytes to tell its format."""
    with reading(path, "a label file"), path.open("rb") as file:
        return file.read(_START)


def turned(outline: Any, degrees: float, x: float, y: float) -> list[float]:
    """Turn points clockwise about (x, y), as seen in the image. Return x, y, x, y and so on."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = np.reshape(outline, (-1, 2)) - (x, y)
    return (offsets @ np.array([[cos, sin], [-sin, cos]]) + (x, y)).ravel().tolist()
