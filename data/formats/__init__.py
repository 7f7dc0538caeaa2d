"""Recognise the format of the user's folder. Each format has a module in this package."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unite.data.formats import (  # noqa: F401  # importing them registers the formats
    coco,
    cvat_cityscapes,
    cvat_xml,
    label_studio,
    roboflow,
    supervisely,
    ultralytics,
    via,
    voc,
    yolo,
    yolo_yaml,
)
from unite.data.formats.base import LABEL_FORMAT, Entry, Format
from unite.data.formats.corrections import FirstLabelMe, holds_corrections
from unite.data.formats.label_format import N_TRIED, LabelFormat
from unite.data.formats.labelme import LabelMe
from unite.data.formats.matching import UNLABELLED
from unite.data.formats.object_masks import CellposeMasks, MaskForEachObject
from unite.data.formats.paths import images_in, names_in, role_of
from unite.data.formats.photos import Photos
from unite.data.formats.plain import Plain
from unite.data.index import FileIndex
from unite.data.points import table as points
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call
from unite.utils.logs import log
from unite.utils.parts import PARTS, part_named

FORMATS: dict[str, type[Format]] = PARTS[LABEL_FORMAT]
_CHOOSE = "Choose one with LABELS.FORMAT."


@cached_for_the_call
def recognise(root: Path, chosen: str = "auto", joins: bool = True) -> Format:
    """Return the reader for the main format in `root`: the `chosen` one, or the one that fits.

    A folder of no known format counts as one of photos. With no labels, an error says so later.
    With `joins`, the caller reads the labels of other formats too.
    """
    tried = FORMATS
    if chosen != "auto":
        tried = {chosen: part_named(LABEL_FORMAT, chosen, "LABELS.FORMAT")}
    for folder in _nested(root, joins):
        readers = {name: tried[name](folder) for name in sorted(tried)}
        fitting = {name: reader for name, reader in readers.items() if reader.splits}
        if joins and chosen == "auto" and isinstance(labelme := fitting.get("labelme"), LabelMe):
            del fitting["labelme"]
            if first := _without_corrections(labelme, fitting):
                fitting["labelme"] = first
        if fitting:
            return _main(fitting, joins)
    if chosen not in ("auto", "masks"):
        raise UserError(
            f"{root} holds no {FORMATS[chosen].title}. Correct DATASET_DIR or LABELS.FORMAT."
        )
    return Photos(root)


def _main(fitting: dict[str, Format], joins: bool) -> Format:
    """Return the main one of the formats that fit a folder."""
    if masks := fitting.get("ultralytics"):
        if yolo_yaml.stated_masks(masks.root):  # as Ultralytics decides
            return masks
        if fitting.keys() & {"yolo", "coco", "labelme"}:
            del fitting["ultralytics"]
    labelme = fitting.get("labelme")
    if len(fitting) > 1 and isinstance(labelme, LabelMe) and labelme.is_stray():
        del fitting["labelme"]
    plain = fitting.pop("masks", None)
    for name, reader in list(fitting.items()):
        # Names alone suggest these layouts, so a format with files of its own goes first.
        if isinstance(reader, CellposeMasks | MaskForEachObject):
            if len(fitting) == 1:
                return reader
            del fitting[name]
    if isinstance(plain, Plain) and (not fitting or plain.has_own_masks()):
        if fitting and not joins:
            log.warning(f"{_both({'masks': plain} | fitting)} The first is read. {_CHOOSE}")
        return plain
    if len(fitting) > 1 and not joins:
        raise UserError(f"{_both(fitting)} {_CHOOSE}")
    main = min(fitting.values(), key=lambda r: (isinstance(r, LabelFormat), isinstance(r, LabelMe)))
    return plain if joins and isinstance(plain, Plain) and _has_more_masks(plain, main) else main


def _without_corrections(labelme: LabelMe, others: dict[str, Format]) -> Format | None:
    """Return the reader that may be the main one, or None if the files only add to other data."""
    root, first = labelme.root, FirstLabelMe(labelme.root)
    has_only_corrections = first.has_only_corrections()
    if plain := others.get("masks"):
        folders = tuple(f"{folder}/" for folder in plain.splits.values())
        labelled = (entry.image for entry in _entries(first) if entry.label)
        if not (first.has_files_in_seg() or any(name.startswith(folders) for name in labelled)):
            return None
    if others:
        return None if has_only_corrections else first
    if (root / points.FILE).is_file():
        listed = {entry.image for entry in _entries(labelme)}
        photos = {entry.image for entry in _entries(Photos(root))}
        if photos and (has_only_corrections or photos - listed):
            return None
    if first.splits:
        return first
    return None if any(images_in(root)) else labelme


def _has_more_masks(plain: Plain, shapes: Format) -> bool:
    """Return whether a folder such as masks/ holds more than pictures of the `shapes`."""
    if not (
        isinstance(shapes, LabelFormat) and plain.class_names and (masks := plain.mask_files())
    ):
        return False
    drawn = {Path(entry.image).stem for entry in _entries(shapes) if entry.label}
    stems = (Path(mask).stem for mask in masks)
    return any(drawn.isdisjoint({stem, re.sub(r"[-_. ][^-_. ]+$", "", stem)}) for stem in stems)


def _entries(reader: Format) -> Iterator[Entry]:
    for split in reader.splits:
        with suppress(UserError):  # reported when that split is opened
            yield from reader.entries(split, FileIndex(reader.root))


def _both(readers: dict[str, Format]) -> str:
    titles = " and as ".join(f"{reader.title} ({name})" for name, reader in readers.items())
    return f"{next(iter(readers.values())).root} can be read as {titles}."


def _nested(root: Path, joins: bool, depth: int = 3) -> list[Path]:
    """Return the folders that may hold the data set, likeliest first: archives often add levels."""
    inner = folders = names_in(root, folders=True)
    if joins and 0 < len(inner) <= N_TRIED and not any(map(role_of, inner)):
        has_photos = any(images_in(root))
        if has_photos and (root / points.FILE).is_file():
            return [root]
        if has_photos or inner[1:]:
            inner = [n for n in inner if n != UNLABELLED and not holds_corrections(root / n)]
    if not depth or len(inner) != 1 or role_of(inner[0]) or inner[0] in ("default", "images"):
        return [root]
    below = _nested(root / inner[0], joins, depth - 1)
    described = any(name.endswith((".txt", ".json", ".yaml", ".xml")) for name in names_in(root))
    return [root, *below] if described and inner == folders else [*below, root]
