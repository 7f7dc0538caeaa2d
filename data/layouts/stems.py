"""Read the files that list a split's frames by stem."""

from pathlib import Path

from unite.data.files import read_lines
from unite.utils.errors import UserError


def read_stems(root: Path, name: str) -> list[str]:
    if not (root / name).is_file():
        raise UserError(
            f"{root / name} does not exist. DATASET_DIR must be the folder that holds {name}."
        )
    if not (stems := list(dict.fromkeys(read_lines(root / name).values()))):
        raise UserError(f"{root / name} is empty. It needs a line with each image's stem.")
    return stems
