"""Join a data set's further labels to its main format's: by image, and by the classes' names."""

import filecmp
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from unite.data.formats.base import HELD_OUT, Entry, Format
from unite.data.formats.class_names import BACKGROUND, listed_names
from unite.data.formats.corrections import CORRECTIONS, is_correction
from unite.data.formats.further import further_readers
from unite.data.formats.label_format import LabelFormat
from unite.data.formats.labelme import LabelMe
from unite.data.formats.matching import UNLABELLED
from unite.data.formats.paths import role_of, split_suffix
from unite.data.index import FileIndex
from unite.data.labels import OBJECTS
from unite.data.layouts.beside import labels_beside, waiting_images
from unite.data.layouts.further_label import FurtherLabel
from unite.data.layouts.untouched import without_untouched
from unite.data.sources import source_at
from unite.data.splits.near_copies import look_alike, natural_order
from unite.utils.errors import UserError
from unite.utils.files import LABEL_SUFFIXES

_LISTS = ("class_names.txt", "labels.txt")
_COPIES = "copies of images that the data set has elsewhere"
_REPLACED = "labels of images that have another, which goes first"
_WITHOUT_IMAGE = "labels that match no image, or several"
_SET_ASIDE = (
    "images and labels of the main format outside its folders, which train only if you move them "
    f"there or into {CORRECTIONS}/"
)
_EMPTY = "label files with no shapes, for images that wait to be labelled"


class Mixture:
    """A mixture holds what further labels add to the main format. Paths are from its root.

    Of an image's labels, a correction goes first, then the main format's, and then any other. Among
    equals, the path that sorts last wins, so that a later round's does.

    Args:
        main: The main format's reader.
        top: The data set's folder, which is or holds the reader's root.
        joins: Whether to look for further labels at all.

    Attributes:
        labels: The first of each image's further labels.
        new_images: The role of each labelled image that the main format does not list.
        copies: The images that came with predictions, and repeat one of the data set.
    """

    def __init__(self, main: Format, top: Path, joins: bool) -> None:
        self.main, self._top = main, top
        self.labels: dict[str, FurtherLabel] = {}
        self.new_images: dict[str, str] = {}
        self.copies: set[str] = set()
        self._notes = FileIndex(main.root)
        self._passed_over: defaultdict[str, list[str]] = defaultdict(list)  # files, by image
        self._roles: dict[str, str] = {}  # of the main format's images
        self._main_labels: dict[str, str] = {}  # by image
        self._main_files: set[str] = set()  # of labels, which are then no photos
        if readers := further_readers(main, top) if joins else []:
            self._list_main()
            self._place([label for reader in readers for label in self._labels_of(reader)])

    @cached_property
    def in_use(self) -> dict[str, FurtherLabel]:
        """Return the further labels that give their images' classes."""
        return {
            image: label
            for image, label in self.labels.items()
            if self._goes_first(image, self._main_labels.get(image, ""))
        }

    def classes_after(self, known: Sequence[str]) -> tuple[str, ...]:
        """Return the `known` classes, which so keep their numbers, and then the further ones."""
        taken, new = {name.casefold() for name in known}, dict[str, str]()
        for name in (*self._classes_of_lists(known), *self.classes_beyond(known)):
            new.setdefault(name.casefold(), name)
        return (*known, *(name for folded, name in new.items() if folded not in taken))

    def classes_beyond(self, known: Sequence[str]) -> dict[str, Path]:
        """Return the further labels' classes that are not `known`, each with a file that has it."""
        taken = {BACKGROUND, *(name.casefold() for name in known)}
        files = {name: label.path for label in self._teaching() for name in label.class_names}
        return {name: files[name] for name in sorted(files) if name.casefold() not in taken}

    @cached_property
    def has_points(self) -> bool:
        """Return whether any further label is only points."""
        for label in self.in_use.values():
            with suppress(UserError):  # reported when the frame is read
                if label.reader.points(label.path):
                    return True
        return False

    def entries(self, role: str, known: Sequence[Entry]) -> list[Entry]:
        """Return a role's new images. Each has its stem as its key, unless that is taken."""
        images = [image for image, its_role in self.new_images.items() if its_role == role]
        stems = {image: split_suffix(posixpath.basename(image))[0] for image in images}
        counts = Counter([*stems.values(), *(entry.key for entry in known if images)])
        return [Entry(image, stem if counts[stem] == 1 else image) for image, stem in stems.items()]

    def joined(
        self, own: Mapping[str, list[str]], entries: Sequence[Entry], task: str, index: FileIndex
    ) -> dict[str, list[str]]:
        """Return a task's label files by image, with the further ones among the main format's."""
        files, clashes = dict(own), []
        for image in (entry.image for entry in entries if entry.image in self.labels):
            label, first = self.labels[image], own.get(image, [""])[0]
            others = list(self._passed_over[image])
            if task == OBJECTS and not isinstance(label.reader, LabelFormat):
                continue
            if self._goes_first(image, first):
                files[image], others = [label.file], [*own.get(image, ()), *others]
            else:
                others.insert(0, label.file)
            index.left_out |= dict.fromkeys(others, _REPLACED)
            clashes += [(image, files[image][0], others[0])] if others else []
        for is_replaced in (True, False):
            if alike := [c for c in clashes if (self.labels[c[0]].file == c[1]) == is_replaced]:
                index.warnings.append(self._clash(len(alike), *alike[0]))
        return files

    def report(self, index: FileIndex, role: str) -> None:
        """Add to `index` what was noticed. Messages come with the training split, and so once."""
        index.left_out |= self._notes.left_out
        index.untouched |= {
            p for p in self._notes.untouched if self._roles.get(p[0], "train") == role
        }
        if role == "train":
            index.warnings += self._notes.warnings
            index.problems += self._notes.problems

    def description_files(self) -> list[str]:
        readers = dict.fromkeys(label.reader for label in self.in_use.values())
        return [self._name(r.root / file) for r in readers for file in r.description_files()]

    def titles(self) -> str:
        """Describe the further formats that are in use, to follow the main one's title."""
        counts = Counter(label.reader.title for label in self.in_use.values())
        parts = " and ".join(
            f"{title} for {n} {'more ' * (title == self.main.title)}image{'s' * (n > 1)}"
            for title, n in counts.items()
        )
        return parts and f", with {parts}"

    def _goes_first(self, image: str, main_label: str) -> bool:
        """Return whether an image's further label goes before the main format's."""
        if not main_label or self.labels[image].is_correction:
            return True
        # Such formats take an image that nobody drew on as all background.
        is_list = main_label.endswith((".yaml", ".yml", "classes.txt", "labelmap.txt"))
        return is_list or self.main.part(image, self.main.root / main_label) == b"[]"

    def _clash(self, count: int, image: str, used: str, unused: str) -> str:
        which = f"{count} images have two labels, such as" if count > 1 else "Two labels are for"
        return (
            f"{which} {image}: {used} is used, and {unused} is not. A corrected prediction, or a "
            f"file in {self._top / CORRECTIONS}, goes first. Then come the labels of the main "
            f"format, {self.main.title}, and among equals the path that sorts last. To use the "
            "other label, remove the first."
        )

    def _teaching(self) -> list[FurtherLabel]:
        roles = self._roles | self.new_images
        return [label for image, label in self.in_use.items() if roles[image] != "test"]

    def _classes_of_lists(self, known: Sequence[str]) -> list[str]:
        """Return what the further labels' own lists add, if the main format has none.

        Points may be all that names the `known` classes. Shapes then add a background, unless they
        are the predictions of a model that had none.
        """
        if self.main.class_names:
            return []
        names: list[str] = []
        for reader, is_corrected in {a.reader: a.is_correction for a in self._teaching()}.items():
            lists = (root / name for root in (reader.root, self.main.root) for name in _LISTS)
            listed = next(filter(None, map(listed_names, lists)), ())
            if not known:
                names += listed or [BACKGROUND]
            elif BACKGROUND in listed or not (listed or is_corrected):
                names.append(BACKGROUND)
        return names

    def _name(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.main.root)).as_posix()

    def _list_main(self) -> None:
        main, index = self.main, FileIndex(self.main.root)
        for role in ("test", "train", "val"):
            for split in main.splits_for(role):
                with suppress(UserError):  # reported when that split is opened
                    entries = _with_masks(main, split, index)
                    self._roles |= {entry.image: role for entry in entries}
                    self._main_labels |= {e.image: e.label for e in entries if e.label}
                    keys = [entry.key for entry in entries]
                    objects, _ = labels_beside(index, split, OBJECTS, keys, LABEL_SUFFIXES)
                    self._main_files |= {*objects.values()}
        self._main_files |= {*self._main_labels.values(), *(file for _, file in index.untouched)}

    def _labels_of(self, reader: Format) -> Iterator[FurtherLabel]:
        """Yield a reader's labels. The entry of an untouched prediction names no file."""
        for split in reader.splits:
            index = FileIndex(reader.root)
            try:
                entries = _with_masks(reader, split, index)
            except UserError as error:
                is_needed = is_correction(reader.root / reader.splits[split], self._top)
                messages = self._notes.problems if is_needed else self._notes.warnings
                messages.append(str(error) if is_needed else f"Some labels are not read. {error}")
                continue
            untouched = dict(index.untouched)
            for entry in (entry for entry in entries if entry.label or entry.image in untouched):
                path = reader.root / (entry.label or untouched[entry.image])
                if (file := self._name(path)) not in self._main_files:
                    is_corrected = is_correction(path, self._top) or not entry.label
                    is_corrected = is_corrected or reader.is_prediction(entry.image, path)
                    role = _role([*path.relative_to(self._top).parts[:-1], split])
                    yield FurtherLabel(reader, entry, file, role, is_corrected)

    def _place(self, labels: Sequence[FurtherLabel]) -> None:
        """Find each label's image, and keep the first label of each."""
        order = natural_order([label.file for label in labels]).tolist()
        labels = sorted((labels[place] for place in order), key=lambda label: label.is_correction)
        beside = [self._image_beside(label) for label in labels]
        came_along = {image for image, a in zip(beside, labels, strict=True) if a.is_correction}
        waiting = waiting_images(FileIndex(self.main.root), self._top).values()
        by_stem: defaultdict[str, list[str]] = defaultdict(list)
        for image in dict.fromkeys([*self._roles, *waiting]):
            if image not in came_along or image in self._main_labels:
                by_stem[_stem(image)].append(image)
        homes = {}
        known = {*self._roles, *waiting}
        # The likelier original comes first: one that is known, and lies less deep.
        for copy in sorted({*beside} - {""}, key=lambda c: (c not in known, c.count("/"), c)):
            namesakes = by_stem[_stem(copy)]
            homes[copy] = copy if copy in namesakes else self._original(copy, namesakes)
            if homes[copy] != copy:
                self.copies.add(copy)
                self._notes.left_out[copy] = _COPIES
            elif copy not in namesakes:
                namesakes.append(copy)
        lost = []
        for label, copy in zip(labels, beside, strict=True):
            stem = posixpath.basename(label.entry.key).casefold()
            namesakes = by_stem[stem] or by_stem[_stem(label.entry.image)]
            image = homes[copy] if copy else _nearest(label.file, namesakes)
            if not label.entry.label:
                self._notes.untouched.add((image or label.entry.image, label.file))
            elif image:
                self._add(image, label)
            else:
                lost.append(label)
        self._report_lost(lost)
        self.new_images = dict(sorted(self.new_images.items()))

    def _add(self, image: str, label: FurtherLabel) -> None:
        is_waiting = UNLABELLED in image.split("/") and not label.is_correction
        if is_waiting and isinstance(label.reader, LabelFormat) and _is_blank(label):
            self._notes.left_out.setdefault(label.file, _EMPTY)
            return
        # A folder such as old/ or rejected/ has the main format, and holds what must not train.
        is_foreign = image not in self._roles and not (is_waiting or label.is_correction)
        if is_foreign and label.reader.title == self.main.title:
            self._notes.left_out |= dict.fromkeys((image, label.file), _SET_ASIDE)
            return
        if image in self.labels:
            self._passed_over[image].insert(0, self.labels[image].file)
        self.labels[image] = label
        if image not in self._roles:
            self.new_images[image] = label.role

    def _image_beside(self, label: FurtherLabel) -> str:
        """Return the image that a label came with, or "" if that is not in the data set."""
        name = self._name(path := label.reader.root / label.entry.image)
        is_inside = not os.path.relpath(path, self._top).startswith(os.pardir)
        is_image = path.suffix.lower() in LABEL_SUFFIXES and name not in self._main_files
        return name if is_inside and is_image and os.path.isfile(path) else ""

    def _original(self, copy: str, namesakes: Sequence[str]) -> str:
        """Return the image that has this one's stem and shows the same, or else this one.

        An image of a split gives way only to another of that split.
        """
        if copy in self._roles:
            namesakes = [name for name in namesakes if self._roles.get(name) == self._roles[copy]]
        for is_same in (_have_equal_bytes, _show_the_same):
            for name in namesakes:
                with suppress(UserError, OSError):  # reported when the frame is read
                    if is_same(self.main.root / name, self.main.root / copy):
                        return name
        return copy

    def _report_lost(self, lost: Sequence[FurtherLabel]) -> None:
        """Report the labels with no image. Only corrections are surely meant to be trained on."""
        self._notes.left_out |= {label.file: _WITHOUT_IMAGE for label in lost}
        for is_corrected, messages in ((True, self._notes.problems), (False, self._notes.warnings)):
            if alike := [label for label in lost if label.is_correction == is_corrected]:
                more = f" Labels like it: {len(alike)}." if alike[1:] else ""
                messages.append(
                    f"{alike[0].path} has a label for {alike[0].entry.key}, but no image has that "
                    f"name, or several do. Put the image beside it, or remove the label.{more}"
                )


def _with_masks(reader: Format, split: str, index: FileIndex) -> list[Entry]:
    """Return a split's entries, also with the masks that lie in a folder of their own."""
    entries = list(reader.entries(split, index))
    if isinstance(reader, LabelFormat):
        return entries
    if not reader.has_masks:
        masks, _ = labels_beside(index, split, "seg", [e.key for e in entries], LABEL_SUFFIXES)
        entries = [entry._replace(label=masks.get(entry.key, "")) for entry in entries]
    kept = without_untouched(index, {e.image: [e.label] for e in entries if e.label})
    return [entry if entry.image in kept else entry._replace(label="") for entry in entries]


def _is_blank(label: FurtherLabel) -> bool:
    reader = label.reader
    is_empty = isinstance(reader, LabelMe) and reader.is_empty(label.entry.label)
    return is_empty or label.part == b"[]"


def _role(names: Sequence[str]) -> str:
    """Return the role that the names of a label's folders and split give it."""
    for name in reversed(names):
        if role := role_of(name) or ("test" if HELD_OUT.search(name) else ""):
            return "train" if role == "both" else role
    return "train"


def _stem(image: str) -> str:
    return split_suffix(posixpath.basename(image))[0].casefold()


def _nearest(label: str, images: Sequence[str]) -> str:
    """Return the image that shares the most folders' names with a label, or "" for a tie."""
    folders = {*label.split("/")[:-1]}
    shared = Counter({image: len(folders & {*image.split("/")}) for image in images}).most_common(2)
    is_clear = len(shared) == 1 or (shared and shared[0][1] > shared[1][1])
    return shared[0][0] if is_clear else ""


def _have_equal_bytes(original: Path, copy: Path) -> bool:
    return filecmp.cmp(original, copy, shallow=False)


def _show_the_same(original: Path, copy: Path) -> bool:
    """Return whether `copy` is what `predict` may write for an image that tools cannot show."""
    first, second = source_at(original), source_at(copy)
    is_converted = first.header.deep and not second.header.deep  # whose levels have all changed
    return first.size == second.size and (is_converted or look_alike(first, second))
