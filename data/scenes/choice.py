"""Decide whether a folder is read as scenes, or as whole images in one of the label formats."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from unite.data.formats import recognise
from unite.data.formats.base import Format
from unite.data.formats.photos import Photos
from unite.data.formats.plain import Plain, label_folders
from unite.data.frames import spread
from unite.data.points import table as points
from unite.data.scenes.blocks import Scene
from unite.data.scenes.files import SceneFiles, is_area, pair_by_name, scene_files, split_of
from unite.data.scenes.frames import SceneOptions, Scenes
from unite.data.sources import FileSource, source_at
from unite.data.sources.raster import RasterPage
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, files_under
from unite.utils.isolation import cached_for_the_call

SCENES = "scenes"  # the value of LABELS.FORMAT

_LARGEST_WHOLE = 4096  # the side up to which an image with a mask on its own grid needs no cutting
_N_TRIED = 16


@cached_for_the_call
def reader_of(root: Path, chosen: str, options: SceneOptions, joins: bool) -> Format:
    """Return the reader for the data set in `root`. Any other format that fits goes first."""
    if chosen == SCENES:
        if not (scene_files(root).images and scene_files(root).labels):
            raise UserError(
                f"{root} holds no images with shapes or masks on the map. Correct DATASET_DIR or "
                "LABELS.FORMAT."
            )
        return Scenes(root, options)
    reader = recognise(root, chosen, joins)
    if chosen != "auto" or not isinstance(reader, Plain) or reader.has_objects():
        return reader
    if not isinstance(reader, Photos):
        holds_scenes = not _has_other_labels(reader) and _holds_scenes(reader, options)
        return Scenes(reader.root, options) if holds_scenes else reader
    files = scene_files(root)
    has_labels = files.has_shapes or (files.labels and _has_maps(files))
    return Scenes(root, options) if files.images and has_labels else reader


def _has_other_labels(plain: Plain) -> bool:
    """Return whether a folder has labels that only whole images can have."""
    places = [(split, task) for split in plain.splits for task in ("normal", "depth")]
    has_points = (plain.root / points.FILE).is_file()
    return has_points or any(label_folders(plain.root, *place) for place in places)


def _holds_scenes(plain: Plain, options: SceneOptions) -> bool:
    """Return whether a folder in the plain layout has shapes, or masks that need blocks."""
    root = plain.root
    if not any(label_folders(root, split, "seg") for split in plain.splits):
        if (files := scene_files(root)).has_shapes:
            is_named = len(files.images) == 1 or pair_by_name(files.labels, files.images)
            return bool(is_named or _has_maps(files))
        if not files.objects:
            return False
    # One image is tried first, since sorting the names of a million photos would take long.
    folder = root / next(iter(plain.splits.values()))
    first = next(files_under(folder, IMAGE_SUFFIXES), None)
    if not (first and (options.side or options.may_cut) and _is_map(folder / first)):
        return False
    files, folders = scene_files(root), tuple(f"{name}/" for name in plain.splits.values())
    if any("/" in name and not name.startswith(folders) for name in files.images):
        return False  # which are another task's labels
    return bool(options.side) or _needs_blocks(files)


def _has_maps(files: SceneFiles) -> bool:
    return any(_is_map(files.root / files.images[i]) for i in spread(files.images, _N_TRIED))


def _is_map(path: Path) -> bool:
    """Return whether an image has a place on a map, or is too large to train on whole."""
    source = None
    with suppress(UserError):  # reported later, when the scene is opened
        source = source_at(path)
        is_large = source.reads_windows and max(source.size) > _LARGEST_WHOLE
        return is_large or source.georeference is not None
    return isinstance(source, RasterPage)


def _needs_blocks(files: SceneFiles) -> bool:
    """Return whether some maps with masks cannot train as whole images, to judge by a few."""
    pairs = list(pair_by_name(files.masks or files.objects, files.images).items())
    if len(pairs) < 2 or any(map(is_area, files.shapes)):
        return True
    steps, sides = list[float](), list[float]()
    of_each_split = {split_of(name): (mask, name) for mask, name in pairs}.values()
    for mask, name in [*(pairs[index] for index in spread(pairs, _N_TRIED)), *of_each_split]:
        with suppress(UserError):  # reported later, when the frame is read
            scene = Scene(name, source_at(files.root / name))
            steps += scene.metres or ()
            sides += [min(scene.size)] if scene.metres else []  # which INPUT_SHORT_SIDE makes equal
            is_large = max(scene.size) > _LARGEST_WHOLE
            if is_large or _is_on_another_grid(source_at(files.root / mask), scene):
                return True
    return any(lengths and max(lengths) > 1.1 * min(lengths) for lengths in (steps, sides))


def _is_on_another_grid(mask: FileSource, scene: Scene) -> bool:
    if not (grid := mask.georeference) or not scene.source.georeference:
        return False
    corners = np.array([grid.place(0, 0), grid.place(*mask.size)])
    shifts = scene.from_map(corners) / scene.steps[::-1] - [(0, 0), scene.size[::-1]]
    return mask.size != scene.size or bool(np.abs(shifts).max() > 0.5)
