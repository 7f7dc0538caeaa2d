"""The subjects of a folder of predictions. What the user has corrected goes first."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unite.data.formats.class_names import listed_names
from unite.data.labels import VOID, ClassMap
from unite.data.labels.class_map import InColoursError
from unite.data.labels.kind import stored_values
from unite.data.scenes.blocks import Scene
from unite.data.scenes.masks import MaskPart
from unite.data.sources import FileSource, Source, source_at
from unite.data.sources.source import Window
from unite.data.sources.video import Video
from unite.inference.measure.cameras import DepthCondition
from unite.inference.measure.corrected import Corrections
from unite.inference.measure.depths import files_version
from unite.inference.measure.intervals import errors_in
from unite.inference.measure.sheets import IMAGES, Sheet
from unite.inference.measure.subjects import (
    Depths,
    Layers,
    Legend,
    Masks,
    Subject,
    in_strips,
    windows_of,
)
from unite.inference.predict.journal import Journal, Origin, content_digest, digest_of, file_digest
from unite.inference.predict.summaries import Record
from unite.inference.results_page import Pictures
from unite.inference.writers.base import RECORDS
from unite.inference.writers.preview import preview_file
from unite.inference.writers.review import COLUMNS
from unite.inference.writers.tables import sheet_file, sheet_in
from unite.measuring.options import Options
from unite.measuring.tables import read_rows
from unite.tasks import KINDS
from unite.tasks.colours import class_colours
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, files_under
from unite.utils.logs import log
from unite.utils.progress import track

_SUFFIXES = (".png", ".tif", ".tiff")
_USUAL_TASKS = ("seg", "instances")
_MOST_NAMED = 3

Reader = Callable[[Window], np.ndarray]


class _Entry(NamedTuple):
    """An entry is what a folder holds of one image, or of one frame of a video."""

    name: str
    origin: Origin
    files: Mapping[str, str]  # of its masks, by task
    legends: Sequence[Legend]
    settings: Mapping[str, Any]
    image: Path | None  # where it lay when it was predicted
    depth: DepthCondition = DepthCondition()


def holds_predictions(folder: Path) -> bool:
    """Return whether a folder is `predict`'s, or has masks in the same way and no images."""
    if Journal(folder).names:
        return True
    inner = [folder / task for task in _USUAL_TASKS if (folder / task).is_dir()]
    if not any(any(files_under(path, _SUFFIXES)) for path in inner):
        return False
    return not ((folder / "images").is_dir() or any(files_under(folder, IMAGE_SUFFIXES, 1)))


class Predictions:
    """This reads a folder of predictions.

    Args:
        folder: The folder.
        class_names: The classes of `seg`, for the masks whose classes the folder does not name.
    """

    def __init__(self, folder: Path, class_names: Sequence[str] = ()) -> None:
        self._folder, self._journal, self._stated_names = folder, Journal(folder), class_names
        self._origin_of, self._digest_of = cache(self._journal.origin), cache(file_digest)
        self._corrections = cache(partial(Corrections, self._journal))
        self._errors = errors_in(self._journal)
        self._corrected: dict[str, None] = {}
        self._lost: list[Path | None] = []  # None where the folder does not tell the path
        self._masks = self._find_masks()
        self._usual_legends = cache(self._guess_legends)

    def measured(self, options: Options) -> Iterator[Subject | Sheet]:
        """Yield each image. One that `predict` has measured in the same way comes as its sheet."""
        entries = list(map(self._entry, self._names()))
        if not entries:
            raise UserError(f"{self._folder} holds no masks of classes or objects to measure.")
        for _, of_input in groupby(track(entries, "measuring", "image"), lambda e: e.origin):
            frames: Iterator[Source] | None = None
            for entry in of_input:
                corrections = {one.task: self._correction(entry, one) for one in entry.legends}
                if not any(corrections.values()) and (sheet := self._sheet(entry, options)):
                    yield sheet
                    continue
                if not entry.files:
                    raise _has_no_masks(self._folder, entry.origin.name)
                image: Source | None = self._image(entry)
                if image and image.file and entry.origin.name.endswith("/"):
                    frames = frames or iter(Video(image.file))
                    number = int(entry.name.rpartition("/")[2])
                    image = next((f for f in frames if getattr(f, "number", -1) == number), None)
                subject = self._subject(entry, image, corrections)
                yield subject if any(corrections.values()) else self._as_predicted(subject)
        self._tell()

    # Finding the images

    def _find_masks(self) -> dict[str, dict[str, str]]:
        """Return the files of each image's masks, by task. A file of the user's goes first."""
        models = {id(d.model): d.model for d in self._journal.descriptions.values()}.values()
        tasks = [task for model in models for legend in model["legends"] for task in legend[:2]]
        masks: dict[str, dict[str, str]] = {}
        for task in dict.fromkeys(filter(None, [*tasks, *_USUAL_TASKS])):
            if (self._folder / task).is_dir():
                for path in files_under(self._folder / task, _SUFFIXES):
                    files = masks.setdefault(os.path.splitext(path)[0], {})
                    if task not in files or self._origin_of(files[task]):
                        files[task] = f"{task}/{path}"
        return masks

    def _names(self) -> list[str]:
        """Return the images in the order of their prediction, with frames that have no masks."""
        start, names = f"{RECORDS}/{IMAGES}/", dict[str, None]()
        with_rows = set()
        for file in self._journal.in_order(start):
            if (record := self._record(file[len(start) :].rpartition(".")[0])) and (
                record.file.endswith(".mp4")
            ):
                names[record.name] = None
                with_rows.add(record.name.rpartition("/")[0] + "/")
        folders = {name.rpartition("/")[0] + "/" for name in self._masks}
        for video in (name for name in self._journal.names if name.endswith("/")):
            if video not in with_rows | folders and any(self._folder.glob(f"*/{video[:-1]}.mp4")):
                log.warning("%s It gets no rows.", _has_no_masks(self._folder, video))
        ranks = {name: rank for rank, name in enumerate(self._journal.names_in_order())}

        def place(name: str) -> tuple[int, str]:
            return ranks.get(name, ranks.get(name.rpartition("/")[0] + "/", len(ranks))), name

        return sorted({*names, *self._masks}, key=place)

    def _entry(self, name: str) -> _Entry:
        files, journal = self._masks.get(name, {}), self._journal
        origins = (self._origin_of(f) or journal.last_origin(f) for f in files.values())
        origin = next(filter(None, origins), None)
        if not origin and (record := self._record(name)):
            origin = journal.last_origin(record.file)
        origin = origin or journal.names.get(name) or Origin(name)
        if not (description := journal.descriptions.get((origin.name, origin.key))):
            legends = [one for one in self._usual_legends() if one.task in files]
            return _Entry(name, origin, files, legends or self._usual_legends(), {}, None)
        legends = [Legend(*legend) for legend in description.model["legends"]]
        image = Path(os.path.normpath(self._folder.resolve() / description.path))
        depth = DepthCondition(*description.model.get("depth", ()))
        return _Entry(name, origin, files, legends, description.model["settings"], image, depth)

    def _guess_legends(self) -> list[Legend]:
        """Return the legends of masks from an earlier release, or from another program."""
        if self._journal.descriptions and not self._stated_names:
            *_, last = self._journal.descriptions.values()
            return [Legend(*legend) for legend in last.model["legends"]]
        seg, objects = (t if (self._folder / t).is_dir() else "" for t in _USUAL_TASKS)
        lists = (self._folder / inner / "class_names.txt" for inner in ("", "labelme", "coco"))
        names = self._stated_names or next(filter(None, map(listed_names, lists)), ())
        if seg and not names:
            masks = (source_at(self._folder / f[seg]) for f in self._masks.values() if seg in f)
            parts = (read(w) for m in masks for read in [_values(m)] for w in windows_of(m.size))
            highest = max((int(part[part != VOID].max(initial=0)) for part in parts), default=0)
            names = [f"class_{number}" for number in range(highest + 1)]
            log.warning(
                "%s does not name its classes, so they are numbered, and none is the background. "
                "Add --set 'CLASS_NAMES=[background, ...]'.",
                self._folder,
            )
        return [Legend(seg, objects, names if seg else ())]

    def _image(self, entry: _Entry) -> FileSource | None:
        """Return an entry's image or video, unless that has moved or changed."""
        source = source_at(entry.image) if entry.image else None
        if source and content_digest(source, self._digest_of) == entry.origin.content:
            return source
        self._lost.append(entry.image)
        return None

    # What predict has measured

    def _record(self, name: str) -> Record | None:
        """Return an image's record of --format csv, if that is of the present prediction."""
        if self._origin_of(file := f"{RECORDS}/{IMAGES}/{name}.json"):
            record = Record(*json.loads((self._folder / file).read_bytes()))
            if (origin := self._origin_of(record.file)) and origin.key == record.key:
                return record
        return None

    def _sheet(self, entry: _Entry, options: Options) -> Sheet | None:
        record, version = self._record(entry.name), options.with_defaults(entry.settings).version
        if (
            record
            and record.version == digest_of(version)
            and (origin := self._origin_of(sheet_file(entry.name)))
        ):
            path = entry.image
            is_there = path and (path.is_file() or path.parent.is_file())  # a page has no file
            inputs = files_version(source_at(path)) if path and is_there else ""
            if not is_there or origin.key == entry.origin.written_with(version, inputs).key:
                return sheet_in(self._folder, entry.name, record.content, self._errors)
        return None

    def _as_predicted(self, subject: Subject) -> Subject:
        """Add the doubt, the errors and the pictures that `predict` has left of unchanged masks."""
        if record := self._record(subject.name):
            sheet = sheet_in(self._folder, subject.name, record.content, self._errors)
            columns = {key: sheet.rows[0][key] for key in COLUMNS}
            subject = replace(subject, errors=sheet.errors, pieces=sheet.pieces)
            return replace(subject, doubt_columns=columns, pictures=sheet.pictures)
        preview = self._folder.resolve() / preview_file(subject.name)
        return replace(
            subject, pictures=Pictures(preview, preview, {}) if preview.exists() else None
        )

    def _confidences(self, entry: _Entry, task: str) -> np.ndarray | None:
        """Return each region's confidence, if `predict` has measured these masks in any way."""
        if not (self._record(entry.name) and self._origin_of(file := sheet_file(entry.name))):
            return None
        rows = (row for row in read_rows(self._folder / file) if row.get("task", task) == task)
        pairs = np.fromiter(((row["id"], row["confidence"]) for row in rows), (float, 2))
        return pairs[pairs[:, 0].argsort(), 1]

    # Reading the masks

    def _polygons(self, entry: _Entry, legend: Legend) -> Corrections:
        return self._corrections(f"/{legend.task}" if entry.legends[1:] else "")

    def _correction(self, entry: _Entry, legend: Legend) -> str:
        """Return the file in which the user has corrected these masks, or ""."""
        files = self._polygons(entry, legend).files(entry.name)
        masks = [entry.files[t] for t in (legend.objects, legend.segmentation) if t in entry.files]
        masks += [f"{legend.objects}/{entry.name}.csv"] if legend.objects else []
        changed = [f for f in masks if (self._folder / f).exists() and not self._origin_of(f)]
        if any(self._journal.last_origin(file) for file in masks) or entry.image:
            files += changed[:1]
        if files[1:]:
            raise UserError(
                f"{entry.name} is corrected both in {self._folder / files[0]} and in "
                f"{self._folder / files[1]}. Move away the one that should not count, or if that "
                "is a mask, put the predicted one back."
            )
        self._corrected |= dict.fromkeys(files)
        return files[0] if files else ""

    def _subject(
        self, entry: _Entry, image: Source | None, corrections: Mapping[str, str]
    ) -> Subject:
        sources = {task: source_at(self._folder / file) for task, file in entry.files.items()}
        source = image or next(iter(sources.values()))
        for mask in sources.values():
            if mask.size != source.size:
                raise UserError(
                    f"{mask} is {mask.size[0]}×{mask.size[1]}, but {source} is "
                    f"{source.size[0]}×{source.size[1]}. Save the mask at its image's size."
                )
        masks = []
        for legend in entry.legends:
            if lacking := [
                t for t in (legend.segmentation, legend.objects) if t and t not in sources
            ]:
                raise UserError(
                    f"{self._folder / lacking[0]} has no mask of {entry.name}. Predict that image "
                    "again, or delete its other masks too."
                )
            read, file = self._reader(entry, legend, sources, image), corrections[legend.task]
            if file in self._polygons(entry, legend).files(entry.name):
                placed: Any = source
                valid = partial(_valid, read, max(len(legend.class_names), 1))
                scene = Scene(entry.name, placed)
                one = self._polygons(entry, legend).masks(entry.name, file, legend, scene, valid)
            elif legend.objects:
                one = self._with_table(entry, Masks(legend, in_strips(source.size, read)), file)
            else:
                scores = None if file else self._confidences(entry, legend.task)
                one = Masks(legend, in_strips(source.size, read), scores=scores)
            masks.append(replace(one, corrected=file))
        if not image:  # the tables still name it, and not its mask
            source = _Lost(source, entry)
        depths = self._predicted_depth(entry) if image else Depths()  # its EXIF data is checked
        return Subject(entry.name, source, masks, bool(image), entry.settings, depths)

    def _predicted_depth(self, entry: _Entry) -> Depths:
        """Return the depth that was predicted together with an image's masks, if it is there."""
        depth, normals = entry.depth.task, entry.depth.normals
        files = {
            task: self._folder / file
            for task in filter(None, (depth, normals))
            for file in (f"{task}/{entry.name}.png", f"{task}/{entry.name}.npy")
            if self._journal.key(file) == entry.origin.key
        }

        def read(name: str) -> np.ndarray:
            task = KINDS["depth" if name == depth else "normal"](name)
            return task.as_array(task.read(files[name])).astype(np.float32)

        condition = entry.depth._replace(normals=normals if normals in files else "")
        return Depths(None, read, condition) if depth in files else Depths()

    def _reader(
        self, entry: _Entry, legend: Legend, sources: Mapping[str, FileSource], image: Source | None
    ) -> Callable[[Window], Layers]:
        seg, confidence = legend.segmentation, None
        ids = _ids(sources[legend.objects]) if legend.objects else None
        classes = _classes(sources[seg], legend.class_names) if seg else None
        if not ids and self._origin_of(entry.files[seg]):
            file = f"confidence/{entry.files[seg]}"
            if self._journal.key(file) == entry.origin.key:
                confidence = _values(source_at(self._folder / file))
        gaps = (
            image.gaps() if image and not (seg or sources[legend.objects].reads_windows) else None
        )

        def read(window: Window) -> Layers:
            numbers = ids(window) if ids else None
            if classes:
                return Layers(classes(window), numbers, confidence(window) if confidence else None)
            assert numbers is not None
            is_void = numbers < 0 if gaps is None else window.cut(gaps)
            return Layers(is_void * np.uint8(VOID), numbers)

        return read

    def _with_table(self, entry: _Entry, masks: Masks, corrected: str) -> Masks:
        """Add the objects' classes and scores. For corrected masks, only a changed table counts."""
        file = f"{masks.legend.objects}/{entry.name}.csv"
        table, has_new_masks = self._folder / file, corrected.endswith(_SUFFIXES)
        if not table.is_file() or (has_new_masks and self._origin_of(file)):
            return masks
        classes, names = masks.classes_by_vote(), masks.legend.object_classes.names
        scores, is_listed = np.full(len(classes), np.nan), np.zeros(len(classes), bool)
        with suppress(KeyError, ValueError, TypeError, IndexError):
            for row in read_rows(table):
                if (place := row["id"] - 1) < len(classes):
                    classes[place], scores[place] = names.index(row["class"]), row["score"]
                    is_listed[place] = True
            if has_new_masks or is_listed.all():
                return replace(masks, classes=classes, scores=scores)
        raise UserError(
            f"{table} must be UTF-8, with commas between the columns id, class and score. It needs "
            f"a row for each id up to {len(classes)}, with one of these classes: "
            f"{', '.join(names)}. To remove an object, erase it in the mask."
        )

    def _tell(self) -> None:
        if files := list(self._corrected):
            more = f" and {len(files) - _MOST_NAMED} more" if files[_MOST_NAMED:] else ""
            log.info(
                "Your corrections count in place of the predictions: %s%s.",
                *(", ".join(files[:_MOST_NAMED]), more),
            )
        lacking = "Their rows lack the means of the bands, and any scale that only the image states"
        if moved := list(filter(None, self._lost)):
            log.warning(
                "%d images have moved or changed since they were predicted, such as %s. %s.",
                *(len(moved), moved[0], lacking),
            )
        if n_unknown := len(self._lost) - len(moved):
            log.warning(
                "%s does not say which images %d of its masks are of. %s. If an earlier release "
                "predicted them, run that command again.",
                *(self._folder, n_unknown, lacking),
            )


class _Lost(Source):
    """This stands for an image that is gone. It has the size and the place of one of its masks."""

    def __init__(self, mask: Source, entry: _Entry) -> None:
        file, self.page = entry.image or mask.file, None
        if entry.image and entry.image.parent.suffix.lower() in (".tif", ".tiff"):
            file, self.page = entry.image.parent, int(entry.image.stem)
        super().__init__(mask.name, file)
        self._mask, self.georeference = mask, mask.georeference

    @property
    def header(self) -> Any:
        return self._mask.header

    def decode(self) -> Any:
        return self._mask.decode()


def _has_no_masks(folder: Path, video: str) -> UserError:
    return UserError(
        f"{folder} has no masks of the frames of the video {video[:-1]}. To measure it, predict "
        "it with --frames, or with --format csv and these settings."
    )


def _valid(read: Callable[[Window], Layers], n_classes: int, window: Window) -> np.ndarray:
    return read(window).classes < n_classes


def _values(mask: FileSource) -> Reader:
    """Return a function that reads a window of a mask as it is stored."""
    if mask.reads_windows:
        return lambda window: mask.read(window).values
    values = stored_values(mask, palette_mode="P")
    return lambda window: window.cut(values)


def _classes(mask: FileSource, names: Sequence[str]) -> Reader:
    kind = ClassMap(len(names), remedy="Save the mask with each class's index")
    if len(names) > VOID:
        kind = replace(kind, ignore_label=int(kind.invalid))
    if mask.reads_windows:
        return lambda window: kind.read(MaskPart(mask, mask.read(window).values))
    try:
        classes = kind.read(mask)
    except InColoursError:  # as a paint program saves it
        colours = tuple(map(tuple, class_colours(names)))
        classes = replace(kind, colours=colours, colours_from="the model's palette").read(mask)
    return lambda window: window.cut(classes)


def _ids(mask: FileSource) -> Reader:
    """Return a function that reads the ids as they are stored, with −1 for no data."""
    read = _values(mask)

    def ids(window: Window) -> np.ndarray:
        if (values := read(window)).ndim == 3:
            values = values[..., :3] @ 256 ** np.arange(values[..., :3].shape[2])
        return values.astype(np.int32)

    return ids
