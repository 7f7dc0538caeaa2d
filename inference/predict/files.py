"""Predicting for image and video files, and adding the results to a folder."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from unite.data.sources import source_at
from unite.data.sources.bands import DEPTH, depth_beside
from unite.data.sources.tiff import file_of
from unite.inference.predict.folder_writer import FolderWriter, Unreadable
from unite.inference.predict.inputs import find_inputs, tell_skipped
from unite.inference.predict.output_folder import name_beside_earlier
from unite.inference.predict.written_files import Journal, Origin, digest_of, file_digest
from unite.inference.trained import Trained
from unite.settings.layers import flatten
from unite.storage.checkpoint import STATE
from unite.utils.errors import UserError
from unite.utils.progress import track

log = logging.getLogger("unite")

# These settings do not change what a trained model predicts.
_WITHOUT_EFFECT = ("CACHE.", "CAMERA", "DATASET_DIR", "MTL.WEIGHT_", "PLUGINS")


def predict_files(
    trained: Trained,
    model: Path,
    inputs: Sequence[Path],
    out: Path,
    overwrite: bool = False,
    formats: Collection[str] = (),
    frames: bool = False,
) -> list[Path]:
    """Add the predictions for images and videos to `out`, and return the inputs that have them.

    `model` is where `trained` was loaded from. An input that cannot be read is logged and skipped,
    and raises a UserError at the end.
    """
    if not inputs or out.is_file():
        raise UserError(f"Give images, and a folder for --out. It is {out}.")
    sources, skipped = find_inputs(inputs)
    if trained.cfg.NORMAL_PROTOCOL != "geometric":
        log.warning("This model's normals follow the nddr protocol: they are not true directions.")
    journal = Journal(out)
    folder = FolderWriter(trained, journal, formats, frames)
    unnamed = _origins(sources, _model_digest(trained, model), DEPTH in trained.cfg.INPUT_BANDS)
    origins = name_beside_earlier(unnamed, journal.names, overwrite, folder.has_corrections)
    _refuse_replacing_inputs(folder, origins, model)
    for source, origin in origins.items():
        folder.refuse_losses(source, origin, overwrite)
    tell_skipped(skipped, out)
    if any(task.zoom_power for task in trained.tasks.values()):
        log.info("Depth holds for the training camera's field of view, and not for a crop's.")
    unreadable, n_done = [], 0
    with closing(folder):
        for source, origin in track(list(origins.items()), "predicting", "file"):
            if not overwrite and folder.reuse(source, origin):
                n_done += 1
                continue
            try:
                folder.add(source, origin)
            except Unreadable as error:
                log.error("Skipped: %s", error)
                unreadable.append(source)
    if n_done:
        log.info("%d of the %d inputs had this model's predictions already.", n_done, len(sources))
    if unreadable:
        raise UserError(
            f"{len(unreadable)} of {len(sources)} images could not be read, such as "
            f"{unreadable[0]}. Mend them, and run the command again.",
            [source for source in sources if source not in unreadable],
        )
    return sources


def _model_digest(trained: Trained, model: Path) -> str:
    settings = sorted(flatten(trained.cfg).items())
    return digest_of(
        file_digest(model if model.is_file() else model / STATE),
        [(key, value) for key, value in settings if not key.startswith(_WITHOUT_EFFECT)],
    )


def _origins(sources: Sequence[Path], model: str, takes_depth: bool) -> dict[Path, Origin]:
    """Return each input's origin, which has no name yet."""
    bytes_digest = cache(file_digest)  # a stack's pages share a file
    origins = {}
    for source in track(sources, "reading", "file"):
        file = file_of(source)
        content = digest_of(file.name, source.name, bytes_digest(file))
        made_with = model
        if takes_depth:  # so that a changed depth file gives a new prediction
            with suppress(UserError):  # which is reported when the image is read
                made_with = digest_of(model, bytes_digest(depth_beside(source_at(source)).file))
        origins[source] = Origin("", digest_of(str(source)), content, made_with)
    return origins


def _refuse_replacing_inputs(
    folder: FolderWriter, origins: Mapping[Path, Origin], model: Path
) -> None:
    inputs = {_identity(file) for file in (model, *map(file_of, origins)) if file.exists()}
    for source, origin in origins.items():
        for path in folder.files(source, origin):
            if path.exists() and _identity(path) in inputs:
                raise UserError(
                    f"{path} is an input, and would be written over. Give --out another folder."
                )


def _identity(path: Path) -> tuple[int, int]:
    """Return the file's device and inode, which links and letter case do not change."""
    return (status := path.stat()).st_dev, status.st_ino
