"""Find the labels that a data set holds besides those of its main format, in any of its folders."""

import os
import posixpath
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path, PurePosixPath

from unite.data.formats.base import LABEL_FORMAT, Entry, Format
from unite.data.formats.label_format import LabelFormat
from unite.data.formats.labelme import LabelMe
from unite.data.formats.matching import match_labels
from unite.data.formats.paths import images_in, split_suffix
from unite.data.formats.plain import MASK_FOLDERS, Plain
from unite.data.index import FileIndex
from unite.utils.errors import UserError
from unite.utils.files import files_under
from unite.utils.parts import PARTS

_DEPTH = 6  # of the files that are looked at
_TEXT = (".json", ".xml", ".yaml", ".yml", ".txt", ".csv")  # every format has some such file


class LooseLabelMe(LabelMe):
    """These are the LabelMe files of one folder, whose images may be elsewhere."""

    def __init__(self, root: Path, names: Collection[str]) -> None:
        super().__init__(root)
        self._names = names

    def find_files(self) -> Iterator[Path]:
        return self.files_among(self.root / name for name in self._names)

    def entries(self, split: str, index: FileIndex) -> Iterator[Entry]:
        """Yield each file with its image: beside it, in images/, or else as it names it."""
        files = {split_suffix(name)[0]: name for name in self.files[split]}
        images = {split_suffix(name)[0]: name for name in images_in(self.root)}
        if self.root.name in MASK_FOLDERS:  # where a picture beside the file is likely a mask
            names = images_in(self.root.parent / "images")
            images |= {split_suffix(name)[0]: f"../images/{name}" for name in names}
        paired, others = match_labels(images, files)
        image_of = {file: images[stem] for stem, file in paired.items()}
        for file in others:
            image_of[file] = file
            with suppress(UserError):  # reported when the frame is read
                image_of[file] = self.only_drawing(self.root / file).image.replace("\\", "/")
        for file, image in image_of.items():
            if is_untouched := self.is_untouched(image, self.root / file):
                index.untouched.add((image, file))
            yield Entry(image, split_suffix(file)[0], "" if is_untouched else file)

    def description_files(self) -> list[str]:
        return ["class_names.txt", "labels.txt"]


def further_readers(main: Format, top: Path) -> list[Format]:
    """Return a reader for each further set of labels under the data set's folder, `top`."""
    taken = {os.path.normpath(main.root / name) for name in _own_files(main)}
    texts = (os.path.normpath(top / name) for name in files_under(top, _TEXT, _DEPTH))
    left = [
        PurePosixPath(os.path.relpath(path, top))
        for path in texts
        if path not in taken and os.path.dirname(path) not in taken
    ]
    left = [name for name in left if not {"__MACOSX", "camera"} & {*name.parts}]
    inner = {top / folder for folder in {name.parent for name in left} for folder in _up(folder)}
    readers = []
    for folder in sorted({main.root, *inner}):
        for _, form in sorted(PARTS[LABEL_FORMAT].items()):
            if form is not LabelMe and not (form is type(main) and folder == main.root):
                with suppress(UserError):  # a file that only looks like this format's
                    readers += [reader] if _is_new(reader := form(folder), taken) else []
    jsons = [
        n for n in left if n.suffix.lower() == ".json" and os.path.normpath(top / n) not in taken
    ]
    for parent, names in groupby(jsons, lambda name: name.parent):
        readers.append(LooseLabelMe(top / parent, [name.name for name in names]))
    return [reader for reader in readers if reader.splits]


def _up(folder: PurePosixPath) -> list[PurePosixPath]:
    """Return the folders that may be the root of an export, if this one has a file of it."""
    return [folder, *list(folder.parents)[:2]]


def _own_files(main: Format) -> list[str]:
    """Return the text files that the main format is sure to read."""
    if not isinstance(main, LabelFormat):
        return [*main.description_files()]
    files = list(dict.fromkeys(file for files in main.files.values() for file in files))
    if isinstance(main, LabelMe):  # which takes one of two files for an image
        counts = Counter(map(posixpath.basename, files))
        files = [file for file in files if counts[posixpath.basename(file)] == 1]
    return files


def _is_new(reader: Format, taken: set[str]) -> bool:
    """Return whether a reader has classes, and files that no other has. Add those to `taken`."""
    if not isinstance(reader, LabelFormat):
        is_of_objects = isinstance(reader, Plain) and reader.has_objects()
        return bool(reader.splits and reader.class_names) and not is_of_objects
    files = {os.path.normpath(path) for path in reader.find_files()}
    if is_new := bool(files and files.isdisjoint(taken) and reader.splits):
        taken |= files
    return is_new
