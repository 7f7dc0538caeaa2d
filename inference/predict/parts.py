"""Keeping a raster's finished parts on the disk, so that a killed run goes on where it stopped."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile
from zlib import error as ZlibError

import numpy as np
import torch
from torch import Tensor

from unite.data.sampling.augment import nearest_pixels
from unite.data.sources.inputs import InputReader
from unite.data.sources.source import Size, Source, Window
from unite.inference.familiarity import Familiarity, joined_tables
from unite.inference.objects import object_tasks
from unite.inference.predict.journal import Origin, digest_of
from unite.inference.predict.raster_objects import RasterObjects
from unite.inference.predict.rasters import RasterPredictor
from unite.inference.predict.threads import Threads
from unite.inference.scale import Scale
from unite.inference.trained import Trained
from unite.inference.writers.base import Block, PredictedImage, Strip, strip_rows
from unite.modules.predictor import zoomed_size
from unite.utils.atomic import replacing
from unite.utils.errors import RunError
from unite.utils.logs import log
from unite.utils.memory import share_freed_memory
from unite.utils.paging import empty_tensor
from unite.utils.progress import Progress
from unite.utils.slots import Slot
from unite.utils.version import VERSION

_MOST_WHOLE = 2**22  # pixels, of the raster or as the network sees it
_RUN = 32  # parts that a slot takes at a time, since windows at the ends of a run are done twice
_SAVERS = 3  # threads
_VALID, _WINDOWS = "valid pixels", "seen windows"  # which cannot be tasks' names


def is_in_parts(source: Source, scale: Scale) -> bool:
    """Return whether a raster is large enough to be predicted in parts."""
    most = _MOST_WHOLE // 4 if source.header.masked else _MOST_WHOLE  # parts skip empty windows
    return max(math.prod(source.size), math.prod(zoomed_size(source.size, scale))) > most


class Parts:
    """The parts of one raster's predictions. Each is a compressed file that appears whole.

    Args:
        folder: The folder for this raster's parts. Those of another model, other settings or a
            changed input lie in other folders inside it, and are never read.
        origin: The raster's origin.
        trained: The model.
        reader: The raster's reader.
        scale: The scale at which it is read.
        confidence: Whether the parts hold each segmentation's confidence.

    Attributes:
        windows: Where the parts lie, row by row.
        with_objects: The tasks for which a part holds a field, in place of a prediction.
    """

    def __init__(
        self,
        folder: Path,
        origin: Origin,
        trained: Trained,
        reader: InputReader,
        scale: Scale,
        confidence: bool,
    ) -> None:
        self.reader, self.scale, self._name = reader, scale, origin.name
        self._training_features = trained.training_features
        self._predictor = RasterPredictor(trained, reader, scale, confidence)
        self.size, self.stride = reader.size, self._predictor.stride
        self.windows, self.with_objects = sorted(self._predictor.parts), object_tasks(trained.tasks)
        self._shares = {f"{task}_confidence" for task in trained.task_class_names} - {
            *trained.tasks
        }
        grid = scale, self._predictor.view_size
        self._folder = folder / digest_of(origin.key, grid, confidence, VERSION)

    def _file(self, part: Window, stage: str = "") -> Path:
        return self._folder / "{}-{}-{}x{}{}.npz".format(*part, stage)

    def predict(self, slot: Slot) -> None:
        """Predict the parts that are missing, of those that fall to this slot."""
        share_freed_memory()
        parts, rank, n_slots = self._predictor.parts, slot.rank, slot.size
        n_runs = n_slots * max(len(parts) // (n_slots * _RUN), 1)
        share = [p for i, p in enumerate(parts) if i * n_runs // len(parts) % n_slots == rank]
        if not (missing := [part for part in share if not self._file(part).exists()]):
            return
        if n_done := len(share) - len(missing):
            log.info("%s goes on after %d of its %d parts.", self.reader.source, n_done, len(share))
        with (
            closing(Progress(self._name, len(share), "part", n_done)) as progress,
            closing(Threads(_SAVERS)) as threads,
            closing(self._predictor.blocks(missing)) as blocks,
        ):
            for number, block in enumerate(blocks):
                threads.submit({number % _SAVERS: partial(self._save, block)})
                progress.advance()
                slot.check_others()

    def _save(self, block: Block) -> None:
        arrays = {name: values.numpy() for name, values in block.predictions.items()}
        for name in self._shares & arrays.keys():
            arrays[name] = (255 * arrays[name]).round().astype(np.uint8)
        windows = self._predictor.window_tables.pop(block.window)
        self.store(block.window, arrays | {_VALID: block.valid.numpy(), _WINDOWS: windows})

    def store(self, part: Window, arrays: dict[str, np.ndarray], stage: str = "") -> None:
        """Save a part's arrays. Those of a later `stage` get a file of their own."""
        with (
            replacing(self._file(part, stage)) as path,
            ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w") as file:
                    np.save(file, array)

    def load(self, part: Window, name: str, stage: str = "") -> np.ndarray:
        """Read one of the arrays that `store` has saved."""
        with _opened(self._file(part, stage)) as archive:
            return archive[name]

    def familiarity(self) -> Familiarity:
        """Return how like the training images the finished raster is."""
        tables = (self.load(part, _WINDOWS) for part in self.windows)
        return self._training_features.judge(joined_tables(tables))

    def blocks(self) -> Iterator[Block]:
        """Yield the finished parts, row by row."""
        for part in self.windows:
            with _opened(self._file(part)) as archive:
                tensors = {
                    key: torch.from_numpy(archive[key]) for key in archive if key != _WINDOWS
                }
            valid = tensors.pop(_VALID)
            shares = {name: tensors[name] / 255 for name in self._shares & tensors.keys()}
            yield Block(part, tensors | shares, valid)


class PredictedRaster(PredictedImage):
    """A raster whose predictions lie in finished parts. It has no `rgb` and no `predictions`."""

    def __init__(self, name: str, parts: Parts) -> None:
        self._parts = parts
        self._objects = {
            key: RasterObjects(task, parts) for key, task in parts.with_objects.items()
        }
        tables = {key: objects.table for key, objects in self._objects.items()}
        vars(self).update(name=name, source=parts.reader.source, objects=tables)
        vars(self).update(familiarity=parts.familiarity(), scale=parts.scale)

    @property
    def size(self) -> Size:
        return self.source.size

    def _with_ids(self, block: Block) -> Block:
        """Replace each field in a part by its objects' ids."""
        part, predictions = block.window, dict(block.predictions)
        for name, objects in self._objects.items():
            ids = torch.from_numpy(objects.ids(part, predictions[name].numpy()))
            predictions[name] = ids.where(block.valid, int(self._parts.with_objects[name].no_data))
        return block._replace(predictions=predictions)

    def blocks(self, whole_rows: bool = False) -> Iterator[Block]:
        parts = map(self._with_ids, self._parts.blocks())
        if not whole_rows:
            yield from parts
            return
        for _, row in groupby(parts, lambda block: block.window.top):
            blocks = list(row)
            top, _, height, _ = blocks[0].window
            for rows in strip_rows((height, self.size[1])):
                predictions = {
                    name: _joined([block.predictions[name] for block in blocks], rows)
                    for name in blocks[0].predictions
                }
                valid = _joined([block.valid for block in blocks], rows)
                yield Block(Window(top + rows.start, 0, *valid.shape), predictions, valid)

    def strips(self) -> Iterator[Strip]:
        for window, predictions, _ in self.blocks(whole_rows=True):
            rgb = self._parts.reader.read(window).tensor()[:3].byte()
            yield Strip(slice(window.top, window.top + window.height), rgb, predictions)

    def shrunk(self, longest: int) -> PredictedImage:
        size = zoomed_size(self.size, [min(longest / max(self.size), 1)] * 2)
        rows, columns = map(torch.from_numpy, map(nearest_pixels, self.size, size))
        tensors: dict[str, Tensor] = {}
        for (top, left, height, width), predictions, valid in self.blocks():
            down, across = _picked(rows, top, height), _picked(columns, left, width)
            for name, values in {**predictions, _VALID: valid}.items():
                if name not in tensors:
                    tensors[name] = empty_tensor((*values.shape[:-2], *size), values.dtype)
                picked = values[..., rows[down] - top, :]
                if size[1] != self.size[1]:
                    picked = picked[..., columns[across] - left]
                tensors[name][..., down, across] = picked
        rgb, valid = self._parts.reader.read(size=size).tensor()[:3].byte(), tensors.pop(_VALID)
        gaps = None if valid.all() else valid
        return PredictedImage(
            self.name, self.source, rgb, tensors, gaps, self.objects, self.familiarity, self.scale
        )


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Open a part's file. A damaged one is deleted, so that the next run predicts it again."""
    try:
        with np.load(path) as archive:
            yield archive
    except (OSError, ValueError, EOFError, BadZipFile, ZlibError):
        path.unlink(missing_ok=True)
        raise RunError(f"{path} was damaged. Run the command again.") from None


def _joined(tensors: Sequence[Tensor], rows: slice) -> Tensor:
    return torch.cat([values[..., rows, :] for values in tensors], -1)


def _picked(places: Tensor, start: int, length: int) -> slice:
    """Return which of the rising `places` lie among the `length` pixels from `start` on."""
    return slice(int((places < start).sum()), int((places < start + length).sum()))
