"""Predicting for image and video files, and adding the results to a folder."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from unite.data.sources import FileSource
from unite.data.sources.bands import DEPTH, depth_beside
from unite.data.sources.video import Video
from unite.inference.measure.cameras import DepthCondition
from unite.inference.measure.intervals import errors_of
from unite.inference.measure.results import remove_outdated_zones
from unite.inference.measure.sheets import IMAGES
from unite.inference.measure.subjects import legends_of
from unite.inference.predict.flags import tell_flags, tell_if_not_checked
from unite.inference.predict.inputs import find_inputs, is_video, tell_skipped
from unite.inference.predict.journal import Journal, Origin, content_digest, digest_of, file_digest
from unite.inference.predict.output_folder import OutputFolder
from unite.inference.predict.pipeline import Pipeline
from unite.inference.predict.shares import check_is_shared, share_of
from unite.inference.trained import Trained, load_trained
from unite.inference.writers import writers_for
from unite.inference.writers.base import Writer
from unite.inference.writers.geotiff import gets_geotiffs
from unite.measuring.options import Options
from unite.measuring.zones import Zones
from unite.settings.layers import Layer, flatten
from unite.storage.checkpoint import STATE
from unite.utils.devices import default_device
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.progress import track
from unite.utils.slots import Slot, run_on_slots

# These settings do not change what a trained model predicts, or its file alone decides them. Add
# each new one of that sort, or else the predictions that users have will count as another model's.
_WITHOUT_EFFECT = (
    *("CACHE.", "CAMERA", "DATASET_DIR", "LOSS.GAPS", "MODEL.ALIGN_LAYERS", "MTL.WEIGHT_"),
    *("PLUGINS", "SEED", "TRAIN.SPLIT_BY_CLASS"),
    *("LOSS.ACROSS_TASKS", "MTL.CAGRAD_C", "TRAIN.COSINES_EVERY"),
    *("BLOCKS.", "LABELS.ATTRIBUTE", "LABELS.JOIN", "LABELS.LINE_WIDTH", "PIXEL_SIZE"),
    "TRAIN.RANDOM_PASTE",
)


def predict_on_slots(slots: int, model: Path, layer: Layer, **arguments: Any) -> list[Path]:
    """Load the model on each slot, and call `predict_files` there with these arguments."""
    return run_on_slots(slots, partial(_load_and_predict, model, layer, arguments), in_step=False)


def _load_and_predict(
    model: Path, layer: Layer, arguments: Mapping[str, Any], slot: Slot
) -> list[Path]:
    with slot.logging_once():
        trained = load_trained(model, default_device(), [layer])
    return predict_files(trained, model, **arguments, slot=slot)


def predict_files(
    trained: Trained,
    model: Path,
    inputs: Sequence[Path],
    out: Path,
    overwrite: bool = False,
    formats: Collection[str] = (),
    frames: bool = False,
    options: Options = Options(),  # noqa: B008
    slot: Slot = Slot(),  # noqa: B008
    writers: Sequence[Writer] = (),
) -> list[Path]:
    """Add the predictions for images and videos to `out`, and return the inputs that have them.

    `model` is where `trained` was loaded from. An input that cannot be read is logged and skipped,
    and raises a UserError at the end. Each slot does a share, and gets the whole result. `writers`
    take the place of the `formats` and of the files that every prediction gets.
    """
    if not inputs or out.is_file():
        raise UserError(f"Give images, and a folder for --out. It is {out}.")
    with slot.logging_once():
        # Every slot looks, so that all raise the same error. But files may arrive meanwhile.
        sources, skipped = slot.broadcast(find_inputs(inputs))
        if options.zones:
            _check_zones(options.zones, sources)
        frames = frames or bool({*formats} - {"overlay", "csv"})
        writers = writers or writers_for(trained, formats, options)
        folder = OutputFolder(out, writers, overwrite, frames)
        origins = folder.admit(_origins(sources, trained, model, slot), model)
    if slot.size > 1:
        check_is_shared(out, slot)
    if not slot.rank:
        if slot.size > 1:
            folder.journal.fix_order(origins[s].name for s in sorted(sources, key=is_video))
        _describe(folder.journal, trained, origins)
        tell_skipped(skipped, out)
        _tell_limits(trained)
    pipeline = Pipeline(trained, folder, slot)
    with nullcontext() if slot.rank else closing(folder):
        _predict_share(pipeline, {source: origins[source] for source in sources}, slot)
        folder.merge(slot)
    # This also keeps each slot until the chief is done, since a launcher ends all if one fails.
    outcomes = slot.allgather((pipeline.n_done, [source.name for source in pipeline.unreadable]))
    flags = slot.allgather(pipeline.flags)
    if not slot.rank:
        tell_flags(chain(*flags))
    if (n_done := sum(n for n, _ in outcomes)) and not slot.rank:
        log.info("%d of the %d inputs had this model's predictions already.", n_done, len(sources))
    is_changed = n_done < len(sources) and not slot.rank
    if is_changed and "csv" not in formats and folder.journal.wrote(IMAGES):
        log.warning("%s lacks these predictions. To add them, give --format csv.", out / IMAGES)
    if "csv" in formats and not slot.rank:
        remove_outdated_zones(folder.journal, options)
    failed = {name for _, names in outcomes for name in names}
    predicted = [Path(source.name) for source in sources if source.name not in failed]
    if unreadable := [source for source in sources if source.name in failed]:
        raise UserError(
            f"{len(unreadable)} of {len(sources)} images could not be read, such as "
            f"{unreadable[0]}. Mend them, and run the command again.",
            predicted,
        )
    return predicted


def _check_zones(zones: Zones, sources: Sequence[FileSource]) -> None:
    """Refuse zones that miss every input, before anything is predicted."""
    for source in sources:
        with suppress(UserError, StopIteration):  # which is reported when the input is read
            zones.note(next(iter(Video(source.file))) if is_video(source) else source)
    zones.check()


def _describe(journal: Journal, trained: Trained, origins: Mapping[FileSource, Origin]) -> None:
    """Note in the folder what `measure` must know of the model and the inputs."""
    settings = Options().with_defaults(trained.measuring_settings).settings
    model: dict[str, Any] = {"legends": legends_of(trained.tasks), "settings": settings}
    model["errors"] = errors_of(trained)
    if (condition := DepthCondition.of(trained)).task:
        model["depth"] = condition
    start = journal.folder.resolve()
    journal.describe(model, {o: os.path.relpath(s.name, start) for s, o in origins.items()})


def _tell_limits(trained: Trained) -> None:
    tell_if_not_checked(trained)
    if trained.cfg.NORMAL_PROTOCOL != "geometric":
        log.warning("This model's normals follow the nddr protocol: they are not true directions.")
    if any(task.zoom_power for task in trained.tasks.values()):
        log.info("Depth holds for the training camera's field of view, and not for a crop's.")


def _predict_share(pipeline: Pipeline, origins: Mapping[FileSource, Origin], slot: Slot) -> None:
    common, inputs = share_of(list(origins), slot)
    with slot.logging_once():
        for source in common:
            pipeline.add_parts(source, origins[source])
    slot.barrier()
    pipeline.add_images({source: origins[source] for source in inputs if not is_video(source)})
    for video in filter(is_video, inputs):
        pipeline.add_video(video, origins[video])


def _origins(
    sources: Sequence[FileSource], trained: Trained, model: Path, slot: Slot
) -> dict[FileSource, Origin]:
    """Return each input's origin, which has no name yet. Each slot reads some of the files."""
    # INPUT_SCALE counts only where it is stated, so that earlier predictions stay this model's.
    settings = sorted(s for s in flatten(trained.cfg).items() if s != ("INPUT_SCALE", "auto"))
    model_digest = digest_of(
        file_digest(model if model.is_file() else model / STATE),
        [(key, value) for key, value in settings if not key.startswith(_WITHOUT_EFFECT)],
    )
    bytes_digest = cache(file_digest)  # a stack's pages share a file
    origins, step = [], math.ceil(len(sources) / slot.size)
    for source in track(sources[slot.rank * step :][:step], "reading", "file"):
        content = content_digest(source, bytes_digest)
        made_with = model_digest
        if DEPTH in trained.cfg.INPUT_BANDS:  # so that a changed depth file gives a new prediction
            with suppress(UserError):  # which is reported when the image is read
                made_with = digest_of(model_digest, bytes_digest(depth_beside(source).file))
        if gets_geotiffs(source):  # whose place and mask may lie in files beside it
            mask = file_digest(Path(f"{source.file}.msk"))
            made_with = digest_of(made_with, source.georeference, source.header.masked, mask)
        with suppress(UserError):  # which is reported when the image is read
            if tiles := source.joined_files():
                made_with = digest_of(made_with, *map(bytes_digest, tiles))
        origins.append(Origin("", digest_of(source.name), content, made_with))
    return dict(zip(sources, chain(*slot.allgather(origins)), strict=True))
