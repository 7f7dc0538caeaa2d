"""The forms that the user's own folder can have, a file each, and telling which one it has."""

import logging
from pathlib import Path

from unite.data.formats.base import Export, names_in, role_of
from unite.data.formats.coco import Coco
from unite.data.formats.cvat_cityscapes import CvatCityscapes
from unite.data.formats.labelme import LabelMe
from unite.data.formats.plain import Plain
from unite.data.formats.roboflow import RoboflowMasks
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
    "voc": Voc,
    "roboflow": RoboflowMasks,
    "cityscapes": CvatCityscapes,
}


@cached_for_the_call
def recognise(root: Path, chosen: str = "auto") -> Export:
    """A folder of no known form counts as plain, whose errors then say what is missing."""
    forms = FORMATS if chosen == "auto" else {chosen: FORMATS[chosen]}
    for folder in _nested(root):
        found = {n: form(folder, s) for n, form in forms.items() if (s := form.find_splits(folder))}
        plain = found.pop("masks", None)
        if isinstance(plain, Plain) and (not found or plain.has_own_masks()):
            if found:
                log.warning(f"{_both({'masks': plain} | found)} The first is read. {_CHOOSE}")
            return plain
        if len(found) > 1:
            raise UserError(f"{_both(found)} {_CHOOSE}")
        if found:
            return next(iter(found.values()))
    if chosen not in ("auto", "masks"):
        raise UserError(
            f"{root} holds no {FORMATS[chosen].title}. Correct DATASET_DIR or LABELS.FORMAT."
        )
    return Plain(root, {})


_CHOOSE = "Choose one with LABELS.FORMAT."


def _both(found: dict[str, Export]) -> str:
    forms = " and as ".join(f"{own.title} ({name})" for name, own in found.items())
    return f"{next(iter(found.values())).root} can be read as {forms}."


def _nested(root: Path, depth: int = 3) -> list[Path]:
    """An archive often unpacks into a folder or two of its own. The likeliest comes first."""
    inner = names_in(root, folders=True)
    if not depth or len(inner) != 1 or role_of(inner[0]) or inner[0] in ("default", "images"):
        return [root]
    below = _nested(root / inner[0], depth - 1)
    described = any(name.endswith((".txt", ".json", ".yaml")) for name in names_in(root))
    return [root, *below] if described else [*below, root]
