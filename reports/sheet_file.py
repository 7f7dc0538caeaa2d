"""Saving the picture that `check` draws, but never over a file of the data set."""

from contextlib import suppress
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from yacs.config import CfgNode

from unite.data.files import LABEL_SUFFIXES, files_under, open_picture
from unite.utils.atomic import replacing
from unite.utils.errors import UserError

_FIELD, _MAKER = "Software", "unite check"


def save_sheet(sheet: Image.Image, path: Path) -> None:
    """Save the picture as a PNG, with a mark by which a later call knows that it is no data."""
    (info := PngInfo()).add_text(_FIELD, _MAKER)
    with replacing(path) as partial:
        sheet.save(partial, pnginfo=info)


def refuse_data_file(path: Path, cfg: CfgNode) -> None:
    """Raise a UserError if `path` is a file under DATASET_DIR, even through a link."""
    if not (cfg.DATASET_DIR and path.exists()):
        return
    with suppress(UserError), open_picture(path) as picture:
        if picture.info.get(_FIELD) == _MAKER:
            return
    root = Path(cfg.DATASET_DIR)
    files = (root / name for name in files_under(root, LABEL_SUFFIXES))
    if any(file.exists() and path.samefile(file) for file in files):
        raise UserError(
            f"{path} is an input, since it belongs to {root}, and would be written over. "
            "Give --sheet another name."
        )
