"""Mark predicted polygons in LabelMe's and COCO's files, and check those marks."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.marks.checksums import MARK, Corners
from unite.utils.files import read_text

ACCEPTED = "accepted"  # the flag of a LabelMe file, which LabelMe shows as a box to tick
IN_CORNERS = "in the corners"  # what a COCO file says of the mark of an image that has some

_ENDS = 4096  # bytes at each end of a LabelMe file. Between them may lie a whole photo
_N_NUDGED = 8  # corners, which hold two bits of the checksum in each coordinate

Ring = tuple[str, np.ndarray]  # a class, and N×2 corners


def labelme_checksum(shapes: Sequence[Mapping[str, Any]]) -> str:
    corners = Corners()
    for shape in shapes:
        form = shape.get("shape_type") or "polygon"
        corners.add(f"{shape['label']} {shape.get('group_id')} {form}", shape["points"])
    return corners.checksum


def check_labelme(path: Path) -> bool | None:
    with path.open("rb") as file:
        start = file.read(_ENDS)
        file.seek(max(file.seek(0, os.SEEK_END) - _ENDS, 0))
        if MARK.encode() not in start + file.read():
            return None
    if "shapes" not in (content := json.loads(read_text(path))):
        return None
    is_accepted = (content.get("flags") or {}).get(ACCEPTED)
    return not is_accepted and content[MARK] == labelme_checksum(content["shapes"])


def nudged(rings: Sequence[Ring]) -> list[np.ndarray]:
    """Return one image's rings, rounded to tenths of a pixel, with their checksum in hundredths.

    This is COCO's mark, since CVAT keeps nothing of a file but its classes and its corners. The
    first few corners from the left move by 0.01 to 0.04 pixels, and stay inside the image.
    """
    if not rings:
        return []
    corners = Corners()
    for name, points in rings:
        corners.add(name, points.round(1))
    places = np.concatenate([points for _, points in rings]).round(1)
    ranks = np.unique(places @ [1, 1j], return_inverse=True)[1]
    hundredths = int(corners.checksum[1:], 16) >> np.arange(0, 32, 2).reshape(_N_NUDGED, 2) & 3
    moves = np.vstack([hundredths + 1, [0, 0]])[ranks.clip(max=_N_NUDGED)] / 100
    moved = (places + np.where(places > 0, -moves, moves)).round(2)
    return np.split(moved, np.cumsum([len(points) for _, points in rings])[:-1])


def are_nudged(rings: Sequence[Ring]) -> bool:
    """Return whether an image has rings, and they are as `nudged` left them."""
    if not rings:
        return False
    places = np.concatenate([points for _, points in rings])
    is_moved = (abs(places - places.round(1)) > 0.005).any(1)
    if not 0 < len(set(map(tuple, places[is_moved][: 4 * _N_NUDGED].tolist()))) <= _N_NUDGED:
        return False  # which is quick to tell, and true of nearly all labels
    return bool(abs(np.concatenate(nudged(rings)) - places).max() < 0.005)
