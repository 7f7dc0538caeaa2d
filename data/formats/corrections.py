"""Know corrections, which go before an image's other labels, and never decide the main format."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from unite.data.formats.label_format import N_TRIED
from unite.data.formats.labelme import LabelMe
from unite.data.formats.paths import role_of
from unite.data.marks import is_prediction
from unite.utils.files import files_under

CORRECTIONS = "corrections"  # the folder that `suggest` writes to, and that messages name

_NAMED = re.compile(r"(?i)(?<![a-z])correct(ed|ions?)(?![a-z])")


def is_correction(path: Path, top: Path) -> bool:
    """Return whether a label file under `top` began as a prediction, or lies among corrections."""
    return any(map(_NAMED.search, path.relative_to(top).parts[:-1])) or is_prediction(path)


def holds_corrections(folder: Path) -> bool:
    """Return whether a folder has JSON files, and the first ones are all corrections."""
    names = list(islice(files_under(folder, {".json"}, depth=3), N_TRIED))
    return bool(names) and all(is_correction(folder / name, folder.parent) for name in names)


class FirstLabelMe(LabelMe):
    """These are a data set's LabelMe files, less the folders of corrections that came later."""

    def find_files(self) -> Iterator[Path]:
        for folder, group in groupby(super().find_files(), lambda path: path.parent):
            paths = list(group)
            parts = folder.relative_to(self.root).parts
            is_usual = all(role_of(part) or part in ("images", "seg") for part in parts)
            if is_usual or not self._are_corrections(paths):
                yield from paths

    def has_only_corrections(self) -> bool:
        files = (self.root / file for files in self.files.values() for file in files)
        return all(is_correction(path, self.root) for path in files)

    def _are_corrections(self, paths: list[Path]) -> bool:
        return all(is_correction(path, self.root) for path in paths[:N_TRIED])
