"""Recognise the format of the user's folder. Each format has a module in this package."""

import logging
from pathlib import Path

from unite.data.formats import yolo_yaml
from unite.data.formats.base import Export, names_in, role_of
from unite.data.formats.coco import Coco
from unite.data.formats.cvat_cityscapes import CvatCityscapes
from unite.data.formats.cvat_xml import CvatXml
from unite.data.formats.label_studio import LabelStudio
from unite.data.formats.labelme import LabelMe
from unite.data.formats.plain import Plain
from unite.data.formats.roboflow import RoboflowMasks
from unite.data.formats.supervisely import Supervisely
from unite.data.formats.ultralytics import UltralyticsMasks
from unite.data.formats.via import Via
from unite.data.formats.voc import Voc
from unite.data.formats.yolo import Yolo
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call

log = logging.getLogger("unite")

FORMATS: dict[str, type[Export]] = {
    "masks": Plain,
    "coco": Coco,
    "labelme": LabelMe,
    "yolo": Yolo,
    "ultralytics": UltralyticsMasks,
    "voc": Voc,
    "roboflow": RoboflowMasks,
    "cityscapes": CvatCityscapes,
    "cvat": CvatXml,
    "label-studio": LabelStudio,
    "via": Via,
    "supervisely": Supervisely,
}


@cached_for_the_call
def recognise(root: Path, chosen: str = "auto") -> Export:
    """Return the export in `root`.

    A folder of no known format counts as plain, whose errors then say what is missing.
    """
    forms = FORMATS if chosen == "auto" else {chosen: FORMATS[chosen]}
    for folder in _nested(root):
        exports = {
            n: form(folder, s) for n, form in forms.items() if (s := form.find_splits(folder))
        }
        if masks := exports.get("ultralytics"):
            if yolo_yaml.stated_masks(folder):  # as Ultralytics decides
                return masks
            if exports.keys() & {"yolo", "coco", "labelme"}:
                del exports["ultralytics"]
        labelme = exports.get("labelme")
        if len(exports) > 1 and isinstance(labelme, LabelMe) and labelme.is_stray():
            del exports["labelme"]  # a stray file, which the account of the files then lists
        plain = exports.pop("masks", None)
        if isinstance(plain, Plain) and (not exports or plain.has_own_masks()):
            if exports:
                log.warning(f"{_both({'masks': plain} | exports)} The first is read. {_CHOOSE}")
            return plain
        if len(exports) > 1:
            raise UserError(f"{_both(exports)} {_CHOOSE}")
        if exports:
            return next(iter(exports.values()))
    if chosen not in ("auto", "masks"):
        raise UserError(
            f"{root} holds no {FORMATS[chosen].title}. Correct DATASET_DIR or LABELS.FORMAT."
        )
    return Plain(root, {})


_CHOOSE = "Choose one with LABELS.FORMAT."


def _both(exports: dict[str, Export]) -> str:
    forms = " and as ".join(f"{export.title} ({name})" for name, export in exports.items())
    return f"{next(iter(exports.values())).root} can be read as {forms}."


def _nested(root: Path, depth: int = 3) -> list[Path]:
    """Return the folders that may hold the export, likeliest first: archives often add levels."""
    inner = names_in(root, folders=True)
    if not depth or len(inner) != 1 or role_of(inner[0]) or inner[0] in ("default", "images"):
        return [root]
    below = _nested(root / inner[0], depth - 1)
    described = any(name.endswith((".txt", ".json", ".yaml", ".xml")) for name in names_in(root))
    return [root, *below] if described else [*below, root]
