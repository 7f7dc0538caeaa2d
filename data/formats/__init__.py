"""Recognise the format of the user's folder. Each format has a module in this package."""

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
from unite.data.formats.base import LABEL_FORMAT, Format
from unite.data.formats.labelme import LabelMe
from unite.data.formats.object_masks import CellposeMasks, MaskForEachObject
from unite.data.formats.paths import names_in, role_of
from unite.data.formats.photos import Photos
from unite.data.formats.plain import Plain
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call
from unite.utils.logs import log
from unite.utils.parts import PARTS, part_named

FORMATS: dict[str, type[Format]] = PARTS[LABEL_FORMAT]
_CHOOSE = "Choose one with LABELS.FORMAT."


@cached_for_the_call
def recognise(root: Path, chosen: str = "auto") -> Format:
    """Return the reader for the data set in `root`, in the `chosen` format or the one that fits.

    A folder of no known format counts as one of photos. With no labels, an error says so later.
    """
    tried = FORMATS
    if chosen != "auto":
        tried = {chosen: part_named(LABEL_FORMAT, chosen, "LABELS.FORMAT")}
    for folder in _nested(root):
        readers = {name: tried[name](folder) for name in sorted(tried)}
        fitting = {name: reader for name, reader in readers.items() if reader.splits}
        if masks := fitting.get("ultralytics"):
            if yolo_yaml.stated_masks(folder):  # as Ultralytics decides
                return masks
            if fitting.keys() & {"yolo", "coco", "labelme"}:
                del fitting["ultralytics"]
        labelme = fitting.get("labelme")
        if len(fitting) > 1 and isinstance(labelme, LabelMe) and labelme.is_stray():
            del fitting["labelme"]  # a stray file, which the account of the files then lists
        plain = fitting.pop("masks", None)
        for name, reader in list(fitting.items()):
            # Names alone suggest these layouts, so a format with files of its own goes first.
            if isinstance(reader, CellposeMasks | MaskForEachObject):
                if len(fitting) == 1:
                    return reader
                del fitting[name]
        if isinstance(plain, Plain) and (not fitting or plain.has_own_masks()):
            if fitting:
                log.warning(f"{_both({'masks': plain} | fitting)} The first is read. {_CHOOSE}")
            return plain
        if len(fitting) > 1:
            raise UserError(f"{_both(fitting)} {_CHOOSE}")
        if fitting:
            return next(iter(fitting.values()))
    if chosen not in ("auto", "masks"):
        raise UserError(
            f"{root} holds no {FORMATS[chosen].title}. Correct DATASET_DIR or LABELS.FORMAT."
        )
    return Photos(root)


def _both(readers: dict[str, Format]) -> str:
    titles = " and as ".join(f"{reader.title} ({name})" for name, reader in readers.items())
    return f"{next(iter(readers.values())).root} can be read as {titles}."


def _nested(root: Path, depth: int = 3) -> list[Path]:
    """Return the folders that may hold the data set, likeliest first: archives often add levels."""
    inner = names_in(root, folders=True)
    if not depth or len(inner) != 1 or role_of(inner[0]) or inner[0] in ("default", "images"):
        return [root]
    below = _nested(root / inner[0], depth - 1)
    described = any(name.endswith((".txt", ".json", ".yaml", ".xml")) for name in names_in(root))
    return [root, *below] if described else [*below, root]
