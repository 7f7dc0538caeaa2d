"""Turn untouched predictions into labels, by taking their marks off."""

import json
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from unite.data import marks
from unite.data.formats.coco import Coco, image_name, is_coco
from unite.data.formats.plain import BUILT_IN_TASKS, MASK_FOLDERS
from unite.data.marks import maps
from unite.data.marks.checksums import ACCEPTED_MARK, MARK
from unite.data.marks.pixels import save_without_mark
from unite.data.marks.polygons import ACCEPTED
from unite.data.scenes.files import SHAPE_SUFFIXES
from unite.utils.atomic import replacing
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, TIFF_SUFFIXES, files_under, read_text, reading

_SUFFIXES = {".json", ".npy", ".png", *TIFF_SUFFIXES, *SHAPE_SUFFIXES}
# In these folders, files of the same name are one image's tasks and formats.
_OF_ONE_IMAGE = {*MASK_FOLDERS, *BUILT_IN_TASKS, "images"}
_OF_ONE_IMAGE |= {"labelme", "coco", "geojson", "gpkg"}


class _Prediction(NamedTuple):
    file: Path
    image: str = ""  # as a COCO file names it

    @property
    def name(self) -> PurePosixPath:
        """Return the image's name without its suffix, under the folders that it lies in."""
        return PurePosixPath(self.image or self.file.as_posix()).with_suffix("")

    @property
    def folders(self) -> tuple[str, ...]:
        """Return the folders of its name that may tell images apart."""
        place = (self.file.parent / self.image).parent if self.image else self.file.parent
        return tuple(folder for folder in place.parts if folder not in _OF_ONE_IMAGE)

    def is_called(self, name: str) -> bool:
        """Return whether `name` is its stem or file name, or its image's, with any folders."""
        given = PurePosixPath(name)
        spellings = {given}
        if given.suffix.lower() in IMAGE_SUFFIXES | _SUFFIXES:
            spellings.add(given.with_suffix(""))
        return any(self.name.parts[-len(one.parts) :] == one.parts for one in spellings)


def accept(place: Path, images: Sequence[str], everything: bool) -> list[dict[str, str]]:
    """Accept the untouched predictions of some images in a folder or a file, or else of all."""
    if not place.exists():
        raise UserError(f"{place} does not exist. Give a folder or a file of predictions.")
    if images and everything:
        raise UserError("Name the images to accept, or give --all, but not both.")
    files = [place] if place.is_file() else [place / n for n in files_under(place, _SUFFIXES)]
    found = [prediction for file in files for prediction in _untouched_in(file)]
    chosen = _named(found, images, place) if images else found
    if not (images or everything) and len(stems := sorted({p.name.name for p in found})) > 1:
        raise UserError(
            f"{place} holds untouched predictions of {len(stems)} images, such as {stems[0]}. Name "
            "those that are right, or give --all."
        )
    by_file: dict[Path, list[str]] = {}
    for file, image in chosen:
        by_file.setdefault(file, []).append(image)
    for file, of_file in by_file.items():
        _take_mark_off(file, set(filter(None, of_file)))
    return [{"image": one.name.name, "file": str(one.file)} for one in chosen]


def _untouched_in(file: Path) -> Iterator[_Prediction]:
    suffix = file.suffix.lower()
    may_be_shapes = suffix in (".json", *SHAPE_SUFFIXES)
    if marks.fits_its_mark(file) or (may_be_shapes and maps.is_untouched(file)):
        yield _Prediction(file)
    elif suffix == ".json" and is_coco(file):
        with suppress(UserError), reading(file, Coco.title):  # which `check` reports
            drawings = list(Coco(file.parent).read(file))
            yield from (_Prediction(file, one.image) for one in drawings if one.is_untouched)


def _named(found: Sequence[_Prediction], images: Sequence[str], place: Path) -> list[_Prediction]:
    chosen = []
    for image in images:
        if not (fitting := [one for one in found if one.is_called(image)]):
            raise UserError(
                f"{place} holds no untouched prediction of {image}, so nothing was accepted. Check "
                "the name. A corrected or accepted file is a label already."
            )
        if len({one.folders for one in fitting}) > 1:
            other = next(one for one in fitting if one.folders != fitting[0].folders)
            raise UserError(
                f"{image} may be {fitting[0].name} or {other.name}, so nothing was accepted. Give "
                "its folder too."
            )
        chosen += fitting
    return list(dict.fromkeys(chosen))


def _take_mark_off(file: Path, coco_images: Collection[str]) -> None:
    file = maps.file_of_attributes(file).resolve()
    with replacing(file) as partial:
        if coco_images:
            partial.write_text(json.dumps(_coco_without_marks(file, coco_images)), "ascii")
        elif file.suffix.lower() in (".png", ".npy"):
            save_without_mark(file, partial)
        elif file.suffix.lower() == ".json" and marks.fits_its_mark(file):
            content = json.loads(read_text(file))
            content["flags"] = (content.get("flags") or {}) | {ACCEPTED: True}
            partial.write_text(json.dumps(content), "ascii")
        else:
            partial.write_bytes(file.read_bytes().replace(MARK.encode(), ACCEPTED_MARK.encode()))
        shutil.copymode(file, partial)


def _coco_without_marks(file: Path, images: Collection[str]) -> object:
    content = json.loads(read_text(file))
    entries = {
        str(e["id"]): e for e in content["images"] if image_name(str(e["file_name"])) in images
    }
    for entry in entries.values():
        entry[ACCEPTED_MARK] = entry.pop(MARK, "")
    for annotation in content["annotations"]:
        if str(annotation["image_id"]) in entries:
            rings = annotation["segmentation"]
            annotation["segmentation"] = [[round(value, 1) for value in ring] for ring in rings]
    return content
