"""Predicting for image and video files, and writing the results into a folder."""

import logging
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from pathlib import Path

from unite.inference.predict.folder_writer import FolderWriter, Unreadable
from unite.inference.predict.output_folder import find_images, name_predictions
from unite.inference.trained import Trained
from unite.utils.errors import UserError
from unite.utils.progress import track

log = logging.getLogger("unite")


def predict_files(
    trained: Trained,
    inputs: Sequence[Path],
    out: Path,
    overwrite: bool = False,
    formats: Collection[str] = (),
    frames: bool = False,
) -> list[Path]:
    """Write the predictions for images and videos into `out`, and return the input files.

    An input that cannot be read is logged and skipped, and raises a UserError at the end.
    """
    if not inputs or out.is_file():
        raise UserError(f"Give images, and a folder for --out. It is {out}.")
    sources = find_images(inputs)
    if trained.cfg.NORMAL_PROTOCOL != "geometric":
        log.warning("This model's normals follow the nddr protocol: they are not true directions.")
    folder = FolderWriter(trained, out, formats, frames)
    unreadable = []
    named = list(zip(sources, name_predictions(sources), strict=True))
    outputs = (path for source, name in named for path in folder.files(source, name))
    _refuse_losses(sources, outputs, overwrite)
    if any(task.zoom_power for task in trained.tasks.values()):
        log.info("Depth holds for the training camera's field of view, and not for a crop's.")
    with closing(folder):
        for source, name in track(named, "predicting", "file"):
            try:
                folder.add(source, name)
            except Unreadable as error:
                log.error("Skipped: %s", error)
                unreadable.append(source)
    if unreadable:
        raise UserError(
            f"{len(unreadable)} of {len(sources)} images could not be read, such as "
            f"{unreadable[0]}. Mend them, and predict them alone.",
            [source for source in sources if source not in unreadable],
        )
    return sources


def _refuse_losses(sources: Sequence[Path], files: Iterable[Path], overwrite: bool) -> None:
    """Refuse to overwrite an input, or without `overwrite` any file that exists.

    Such a file may be a data set's label, since labels are named just as predictions are.
    """
    taken = [path for path in files if path.exists()]
    inputs = {_identity(source) for source in sources if taken and source.exists()}
    for path in taken:
        if _identity(path) in inputs:
            raise UserError(
                f"{path} is an input, and would be written over. Give --out another folder."
            )
    if taken and not overwrite:
        raise UserError(f"{taken[0]} exists. Give --out a new folder, or add --overwrite.")


def _identity(path: Path) -> tuple[int, int]:
    """Return the file's device and inode, which links and letter case do not change."""
    return (status := path.stat()).st_dev, status.st_ino
