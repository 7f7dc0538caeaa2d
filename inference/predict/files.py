"""Predicting for image and video files, and adding the results to a folder."""

from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from unite.data.sources import FileSource
from unite.data.sources.bands import DEPTH, depth_beside
from unite.inference.predict.inputs import find_inputs, is_video, tell_skipped
from unite.inference.predict.journal import Origin, digest_of, file_digest
from unite.inference.predict.output_folder import OutputFolder
from unite.inference.predict.pipeline import Pipeline
from unite.inference.trained import Trained
from unite.inference.writers import writers_for
from unite.inference.writers.geotiff import gets_geotiffs
from unite.settings.layers import flatten
from unite.storage.checkpoint import STATE
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.progress import track

# These settings do not change what a trained model predicts, or its file alone decides them. Add
# each new one of that sort, or else the predictions that users have will count as another model's.
_WITHOUT_EFFECT = (
    *("CACHE.", "CAMERA", "DATASET_DIR", "LOSS.GAPS", "MODEL.ALIGN_LAYERS", "MTL.WEIGHT_"),
    *("PLUGINS", "SEED", "TRAIN.SPLIT_BY_CLASS"),
    *("LOSS.ACROSS_TASKS", "MTL.CAGRAD_C", "TRAIN.COSINES_EVERY"),
)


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
    frames = frames or bool({*formats} - {"overlay"})
    folder = OutputFolder(out, writers_for(trained, formats), overwrite, frames)
    origins = folder.admit(_origins(sources, trained, model), model)
    tell_skipped(skipped, out)
    if any(task.zoom_power for task in trained.tasks.values()):
        log.info("Depth holds for the training camera's field of view, and not for a crop's.")
    pipeline = Pipeline(trained, folder)
    with closing(folder):
        pipeline.add_images({source: origins[source] for source in sources if not is_video(source)})
        for video in filter(is_video, sources):
            pipeline.add_video(video, origins[video])
    if n_done := pipeline.n_done:
        log.info("%d of the %d inputs had this model's predictions already.", n_done, len(sources))
    predicted = [Path(source.name) for source in sources if source not in pipeline.unreadable]
    if unreadable := pipeline.unreadable:
        raise UserError(
            f"{len(unreadable)} of {len(sources)} images could not be read, such as "
            f"{unreadable[0]}. Mend them, and run the command again.",
            predicted,
        )
    return predicted


def _origins(
    sources: Sequence[FileSource], trained: Trained, model: Path
) -> dict[FileSource, Origin]:
    """Return each input's origin, which has no name yet."""
    # INPUT_SCALE counts only where it is stated, so that earlier predictions stay this model's.
    settings = sorted(s for s in flatten(trained.cfg).items() if s != ("INPUT_SCALE", "auto"))
    model_digest = digest_of(
        file_digest(model if model.is_file() else model / STATE),
        [(key, value) for key, value in settings if not key.startswith(_WITHOUT_EFFECT)],
    )
    bytes_digest = cache(file_digest)  # a stack's pages share a file
    origins = {}
    for source in track(sources, "reading", "file"):
        content = digest_of(source.file.name, Path(source.name).name, bytes_digest(source.file))
        made_with = model_digest
        if DEPTH in trained.cfg.INPUT_BANDS:  # so that a changed depth file gives a new prediction
            with suppress(UserError):  # which is reported when the image is read
                made_with = digest_of(model_digest, bytes_digest(depth_beside(source).file))
        if gets_geotiffs(source):  # whose place and mask may lie in files beside it
            mask = file_digest(Path(f"{source.file}.msk"))
            made_with = digest_of(made_with, source.georeference, source.header.masked, mask)
        origins[source] = Origin("", digest_of(source.name), content, made_with)
    return origins
