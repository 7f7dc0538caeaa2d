"""Read any format that stores shapes: find its images, list its classes, and paint its masks."""

import json
import posixpath
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from unite.data.formats.base import Entry, Format
from unite.data.formats.class_names import BACKGROUND, IGNORED, listed_names, tidy_name, tidy_names
from unite.data.formats.drawings import Drawing, Listing, SplitDrawings
from unite.data.formats.matching import ImageFinder, is_set_aside, pair_by_stem, report_undrawn
from unite.data.formats.painting import Patch
from unite.data.formats.paths import images_in, joined, names_in, role_of, split_suffix
from unite.data.formats.shapes import Shape, object_numbers
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.labels.object_map import renumbered
from unite.data.sources import FileSource, Size
from unite.utils.errors import UserError
from unite.utils.files import reading

AGAIN = "Correct it, or export again"
N_TRIED = 20  # files of a folder that are opened to detect the format


class LabelFormat(Format):
    """This is the base class of a format in which an annotation tool stores shapes.

    A subclass sets `title`, and defines `find_files` and `read`. unite does the rest: it finds the
    images, lists the classes, checks the sizes, paints the masks and reports the unused files.

        import json

        from unite.plugins import Drawing, LabelFormat, Polygon, register

        @register("outlines")
        class Outlines(LabelFormat):
            title = "outlines as JSON"

            def find_files(self):
                return sorted(self.root.rglob("*.outlines"))

            def read(self, path):
                for image, objects in json.loads(path.read_text()).items():
                    yield Drawing(image, [Polygon(o["class"], o["points"]) for o in objects])

    Name the plug-in's file in PLUGINS. The format is then recognised in any folder in which
    `find_files` finds a file, and `LABELS.FORMAT=outlines` chooses it where several formats fit.
    A model that was trained on it loads and predicts without the plug-in.

    The shapes are `Polygon`, `Box`, `Line`, `Ellipse` and `Bitmap`. Each takes its class's name
    first, and the keywords `object_id`, `is_crowd` and `layer`, which `Shape` describes. Class 0 is
    `background`, which is every pixel that no shape covers.

    An image's split is `Drawing.split`, or else a folder of the label file's path or a word of its
    name that is called like a split, as in `val/a.json` or `birds_val.json`. With no split, an
    image trains, and a share of the images is held out.

    Attributes:
        root: The data set's folder, which the constructor takes.
        title: What messages call the format.
        one_file_per_image: Set it if each label file has its image's stem, and one drawing. Only
            folders then name splits, and the other images of a folder count as unlabelled. A file
            is read whenever it is needed, so no warning counts boxes or unused annotations.
        names_images_exactly: Set it if the tool writes true paths, all under one folder for each
            label file. A missing image is then not looked for in other folders.
        last_drawing_wins: Set it if a file's later drawing of an image replaces the earlier ones.
            One in a later file always does. A warning counts those.
    """

    one_file_per_image: ClassVar[bool] = False
    names_images_exactly: ClassVar[bool] = False
    last_drawing_wins: ClassVar[bool] = False

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._splits_by_file: dict[str, list[str]] = {}  # of the files that have been read
        self._by_split: defaultdict[str, SplitDrawings] = defaultdict(SplitDrawings)
        self._in_use: defaultdict[Path, dict[str, list[Listing]]] = defaultdict(dict)

    @abstractmethod
    def find_files(self) -> Iterable[Path]:
        """Return the label files under `self.root`, in a fixed order.

        Every folder that unite opens is tried, so look only at names or at a file's start.

        Returns:
            Their paths, which start with `self.root`, or nothing for a folder in another format.
        """

    @abstractmethod
    def read(self, path: Path) -> Iterable[Drawing]:
        """Read one label file.

        Args:
            path: One of the paths from `find_files`.

        Returns:
            A `Drawing` for each image that the file names. Several for one image are joined,
            unless `one_file_per_image` is set.

        Raises:
            Exception: Any, if the file is damaged. The user gets it in a message with the path.
        """

    def stated_classes(self) -> Iterable[str]:
        """Return the class names in order, if the format lists them.

        Any others that training and validation shapes have follow in alphabetical order, or are
        refused with `one_file_per_image`. A class_names.txt at the root replaces all of them.
        """
        return ()

    def image_folders(self, file: str, split: str) -> list[str]:
        """Return where to look for the images of a label file, the likeliest place first.

        Args:
            file: The label file. Like the results, it is a path under the root.
            split: The images' split, or "".
        """
        folder = posixpath.dirname(file)
        beside = [joined(folder, n) for n in (joined("images", split), "images", "", "img", "data")]
        return [*beside, joined("images", split), joined(split, "images"), split, "images", ""]

    # A plug-in needs none of the methods below, and must not reuse their names.

    @cached_property
    def files(self) -> dict[str, list[str]]:
        """Return each split's label files, as paths under the root."""
        by_split: dict[str, list[str]] = {}
        for path in self.find_files():
            file = path.relative_to(self.root).as_posix()
            for split in self.splits_of(file):
                by_split.setdefault(split, []).append(file)
        return by_split

    def find_splits(self) -> Mapping[str, str]:
        return {s: s if self.one_file_per_image else files[0] for s, files in self.files.items()}

    def splits_of(self, file: str) -> list[str]:
        """Return a label file's splits. A format that needs no reading to tell overrides this."""
        if self.one_file_per_image:
            return [split_named(posixpath.dirname(file) + "/")]
        return self._collect(file)

    def drawings_of(self, split: str) -> SplitDrawings:
        """Return what a split's files hold. They are read the first time."""
        for file in self.files[split]:
            self._collect(file)
        drawings = self._by_split[split]
        if unknown := drawings.first_unknown:
            unknown.drawing().refuse_unknown_shapes(self.root / unknown.label)
        return drawings

    def _collect(self, file: str) -> list[str]:
        """Add a file's drawings to their splits, once, and return those splits."""
        if file not in self._splits_by_file:
            splits = []
            with reading(self.root / file, self.title, "Export it again"):
                for drawing in self.read(self.root / file):
                    splits.append(split_named(file) if drawing.split is None else drawing.split)
                    self._by_split[splits[-1]].add(file, drawing.tidied())
            self._splits_by_file[file] = list(dict.fromkeys(splits))
        return self._splits_by_file[file]

    def only_drawing(self, path: Path) -> Drawing:
        """Read a file that describes one image."""
        with reading(path, self.title, AGAIN):
            (drawing,) = self.read(path)
            drawing.refuse_unknown_shapes(path)
            return drawing.tidied()

    def description_files(self) -> Iterable[str]:
        splits = [] if self.one_file_per_image else [*self.splits_in_use, *self.splits_for("test")]
        return [*(file for split in splits for file in self.files[split]), "class_names.txt"]

    def lists_classes(self) -> bool:
        return bool(listed_names(self.root / "class_names.txt") or list(self.stated_classes()))

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        if listed := listed_names(self.root / "class_names.txt"):
            return listed
        stated = list(self.stated_classes())
        drawn = [] if stated and self.one_file_per_image else self.drawn_classes()
        names = tuple(dict.fromkeys(tidy_names([*stated, *drawn])))
        return names if BACKGROUND in map(str.lower, names) else (BACKGROUND, *names)

    def drawn_classes(self) -> list[str]:
        """Return the classes of the training and validation shapes, in order."""
        names: set[str] = set()
        for split in self.splits_in_use:
            if self.one_file_per_image:
                drawings = (self.only_drawing(self.root / file) for file in self.files[split])
                names.update(shape.name for drawing in drawings for shape in drawing.shapes)
            else:
                names |= self.drawings_of(split).class_names
        return sorted(map(tidy_name, names))

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        if self.one_file_per_image:
            return self._entries_by_stem(split, index)
        by_image = self.listings_by_image(split, index)
        source = self.root / posixpath.commonpath(self.files[split])
        self.drawings_of(split).report(index, source, self.has_outlines(split))
        entries, undrawn = [], []
        in_use = cache(lambda label: self._in_use[self.root / label])  # joining paths is slow
        for image, listings in by_image.items():
            if is_set_aside(index, image):
                continue
            index.untouched.update((image, one.label) for one in listings if one.is_untouched)
            key, listings = listings[0].key, [one for one in listings if not one.is_untouched]
            entries.append(entry := Entry(image, key, listings[0].label if listings else ""))
            in_use(entry.label)[image] = listings
            if entry.label and all(listing.is_empty for listing in listings):
                undrawn.append(image)
        report_undrawn(index, source, undrawn, len(entries))
        return entries

    def has_outlines(self, split: str) -> bool:
        """Return whether any split of this split's role has shapes that are more than boxes."""
        return any(self.drawings_of(peer).has_outlines for peer in self.peers_of(split))

    def listings(self, split: str, index: FileIndex) -> Iterator[Listing]:
        """Yield a split's listings, each with the image that it names."""
        finder = ImageFinder(index, self.names_images_exactly)
        for file, listings in self.drawings_of(split).listings.items():
            if not listings[0].image:
                folders = self.image_folders(file, split)
                places = finder.find([listing.stated for listing in listings], folders)
                for listing, (folder, name) in zip(listings, places, strict=True):
                    listing.image, listing.key = joined(folder, name), split_suffix(name)[0]
            yield from listings

    def listings_by_image(self, split: str, index: FileIndex) -> dict[str, list[Listing]]:
        """Return the listings to paint on each image of a split: the last label file's."""
        chosen: dict[str, list[Listing]] = {}
        repeated = []
        for listing in self.listings(split, index):
            earlier = chosen.setdefault(listing.image, [listing])[0]
            if earlier.stated != listing.stated:
                index.problems.append(
                    f"{self.root / listing.label} has {earlier.stated} and {listing.stated}, which "
                    f"both fit {listing.image}. Give each image the full name that it has there."
                )
            if earlier is listing or not listing.label:
                continue
            if earlier.label == listing.label and not self.last_drawing_wins:
                chosen[listing.image].append(listing)
            else:
                chosen[listing.image] = [listing]
                repeated += [listing] if earlier.label else []
        if repeated:
            index.warnings.append(
                f"{len(repeated)} images are listed again, such as {repeated[0].stated} in "
                f"{self.root / repeated[0].label}. Only the last listing is used. Remove the rest."
            )
        return chosen

    def _entries_by_stem(self, split: str, index: FileIndex) -> list[Entry]:
        def images_folder(file: str) -> str:
            first, *others = places = dict.fromkeys(self.image_folders(file, split))
            if not others:
                return first
            return next((at for at in places if any(images_in(self.root / at))), first)

        label_of = pair_by_stem(
            index, self.files[split], images_folder, lambda path: self.only_drawing(path).image
        )
        for image, label in label_of.items():
            if label and self.is_untouched(image, self.root / label):
                index.untouched.add((image, label))
                label_of[image] = ""
        undrawn = [image for image, label in label_of.items() if label and self.is_empty(label)]
        report_undrawn(index, self.root / split, undrawn, len(label_of))
        inner = {i: i.removeprefix(f"{split}/").removeprefix("images/") for i in label_of}
        return [Entry(i, split_suffix(inner[i])[0], label) for i, label in label_of.items()]

    def is_prediction(self, image: str, path: Path) -> bool:
        if self.one_file_per_image:
            return super().is_prediction(image, path)
        return any(one.is_prediction for one in self._in_use.get(path, {}).get(image, ()))

    def is_empty(self, file: str) -> bool:
        """Return whether an image's own label file has no shapes."""
        with suppress(UserError):  # reported when the frame is read
            return not self.only_drawing(self.root / file).shapes
        return False

    def shapes_of(self, image: str, path: Path) -> list[Shape]:
        """Return an entry's shapes that cover an area."""
        if self.one_file_per_image:
            drawings = [self.only_drawing(path)]
        else:
            drawings = [one.drawing() for one in self._in_use[path][image]]
        return [shape for drawing in drawings for shape in drawing.shapes if shape.form]

    def _drawings(self, image: str, path: Path, size: Size) -> list[tuple[Path, Drawing]]:
        """Return an entry's drawings with their files. Refuse any that is for another size."""
        if self.one_file_per_image:
            drawings = [(path, self.only_drawing(path))]
        else:
            drawings = [(self.root / one.label, one.drawing()) for one in self._in_use[path][image]]
        for file, drawing in drawings:
            height, width = drawing.size or size
            with reading(file, f"{self.title} at the size of {drawing.image}", AGAIN):
                fits = (float(height or size[0]), float(width or size[1])) == size
            if not fits:
                raise UserError(
                    f"{file} says that {image} is {height}×{width}, but it is {size[0]}×{size[1]}. "
                    "Use the images that were labelled. If the tool ignored their EXIF rotation, "
                    "set LABELS.ORIENTATION to stored."
                )
        return drawings

    def part(self, image: str, path: Path) -> bytes | None:
        if not (listings := self._in_use.get(path, {}).get(image)):
            return None
        shapes = [shape.fingerprint() for one in listings for shape in one.drawing().shapes]
        return json.dumps(shapes, default=lambda array: array.tolist()).encode()

    def outlines(self, image: str, path: Path, size: Size) -> Iterable[Any]:
        for _, drawing in self._drawings(image, path, size):
            for shape in drawing.shapes:
                yield from shape.outlines(size)

    def patches(self, image: str, path: Path, size: Size) -> list[tuple[Shape, Patch]]:
        """Return an entry's shapes with their pixels, from the lowest to the topmost."""
        drawn = []
        for file, drawing in self._drawings(image, path, size):
            for position, shape in enumerate(drawing.shapes, start=1):
                if shape.form:
                    place = f"{shape.place(position)}, a {shape.name} of {image}"
                    with reading(file, f"{self.title} at {place}", AGAIN):
                        drawn.append((shape, shape.draw(size)))
        return sorted(drawn, key=lambda pair: (pair[0].layer, -pair[1].area))

    def mask(
        self, image: str, label: FileSource, kind: ClassMap, size: Size, void: bool
    ) -> np.ndarray:
        path = label.file
        if kind.offset or kind.value_map or kind.colours:
            raise UserError(
                f"{path} names its classes, so LABELS.OFFSET, LABELS.VALUE_MAP and LABELS.COLORS "
                "cannot apply. Set them back to 0, [] and []."
            )
        numbers: dict[str, Any] = {name: i for i, name in enumerate(self.class_names)}
        if len(numbers) > kind.n_classes:
            raise UserError(f"{self.root} has {len(numbers)} classes. Leave their count to it.")
        uncovered = kind.invalid if void or self.background is None else self.background
        numbers = {BACKGROUND: uncovered} | numbers | {IGNORED: kind.invalid}
        mask = np.full(size, uncovered, kind.invalid.dtype)
        for shape, patch in self.patches(image, path, size):
            if (number := numbers.get(tidy_name(shape.name))) is None:
                raise UserError(
                    f"{path} gives {image} the class {shape.name!r}, which the list of classes "
                    "lacks. Correct the name, or add it to class_names.txt or labels.txt."
                )
            patch.paint(mask, number)
        return mask

    def has_objects(self) -> bool:
        return True

    def note_crowds(self, index: FileIndex, split: str) -> None:
        """Warn if many of a split's shapes are crowds."""
        if not self.one_file_per_image:
            self.drawings_of(split).report_crowds(index, self.root / self.splits[split])

    def object_files(self, entry: Entry, index: FileIndex) -> list[str]:
        return [entry.label] if entry.label else []

    def objects(
        self, image: str, labels: Sequence[FileSource], size: Size, void: bool
    ) -> np.ndarray:
        drawn = self.patches(image, labels[0].file, size)
        numbers = object_numbers([shape for shape, _ in drawn])
        ids = np.full(size, -1 if void else 0, np.int32)
        for (_, patch), number in zip(drawn, numbers, strict=True):
            patch.paint(ids, number)
        return renumbered(ids)  # since a shape may lie wholly under others

    def grouping(self, image: str, path: Path) -> bytes:
        listings = self._in_use.get(path, {}).get(image, ())
        return repr(object_numbers([s for one in listings for s in one.drawing().shapes])).encode()


def split_named(file: str) -> str:
    """Return the split that a folder of a file's path or a word of its name states, or ""."""
    *folders, name = file.split("/")
    unnamed = "default" if "default" in folders else ""  # CVAT's name for it
    return next(filter(role_of, [*folders, *re.split(r"[\W_]+", name)]), unnamed)


def annotation_folders(root: Path) -> list[Path]:
    """Return the folders in which tools put the files that describe many images."""
    names = names_in(root, folders=True)
    return [root, *(root / n for n in names if role_of(n) or n in ("annotations", "default"))]


def label_files(root: Path, suffix: str, fits: Callable[[bytes], object]) -> Iterator[Path]:
    """Yield each file in the `annotation_folders` whose start `fits`."""
    for folder in annotation_folders(root):
        paths = files_in(folder, suffix)
        if any(fits(start_of(path)) for path in paths[:N_TRIED]):
            yield from (path for path in paths if fits(start_of(path)))


def files_in(folder: Path, suffix: str) -> list[Path]:
    return [folder / name for name in names_in(folder) if name.lower().endswith(suffix)]


def start_of(path: Path, length: int = 2**16) -> bytes:
    """Return enough of a file's first bytes to tell its format."""
    with reading(path, "a label file"), path.open("rb") as file:
        return file.read(length)
