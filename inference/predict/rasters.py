"""Predicting a large raster part by part, in memory that does not grow with it.

All parts share one grid of windows, so neither their borders nor their order shows in the result.
A part is one row of the output's tiles, across a *lane* of columns. Going down a lane, a window's
outputs are held until the last part that needs them. So only windows at a lane's edge run twice.
"""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unite.data.sources.inputs import InputReader
from unite.data.sources.source import Window
from unite.inference.familiarity import window_table
from unite.inference.objects import object_tasks
from unite.inference.predict.images import mark_no_data, predictions_from
from unite.inference.predict.threads import read_ahead
from unite.inference.scale import Scale
from unite.inference.trained import Trained
from unite.inference.writers.base import Block
from unite.inference.writers.geotiff import TILE
from unite.modules.blending import blend, shared
from unite.modules.descriptors import ViewSummary
from unite.modules.predictor import Outputs, zoomed_size
from unite.modules.windows import Window as Span
from unite.modules.windows import cover

_WIDEST_LANE = 2**14  # pixels
_MOST_HELD = 2**26  # values of the windows' outputs
_MARGIN = 64  # pixels around a part, for a task whose predictions depend on their neighbours
# How many pixels the network gets at a time, and how many values are blended at a time.
_ON_CPU, _ON_GPU = (0, 2**20), (2**22, 2**27)

_Cell = tuple[Span, Span]  # one window of the grid: its rows and its columns
_Held = tuple[Span, Span, Outputs]


class _Batch(NamedTuple):
    cells: Sequence[_Cell]
    pixels: Tensor


class _Seen(NamedTuple):
    outputs: list[Outputs]  # at each of the test-time scales
    summary: ViewSummary


class _Ready(NamedTuple):
    """This follows the last batch that a part needs."""

    part: Window
    valid: Tensor  # of the part with its margin
    cells: Sequence[_Cell]


class RasterPredictor:
    """Predicts any parts of one raster. For a task with objects, a part holds their field.

    Args:
        trained: The model.
        reader: The raster's reader.
        scale: How many of the network's pixels there are to one of the raster's, along each axis.
        confidence: Whether each segmentation task NAME also gets the entry NAME_confidence.

    Attributes:
        rows: The windows of the grid, downwards.
        columns: Those across.
        view_size: A window's size, in the network's pixels.
        batch_size: How many windows the network gets at a time.
        stride: The stride at which a field is to be decoded.
        parts: The rectangles that make up the raster, in the order that computes least.
        window_tables: The `window_table` of each part that `blocks` has yielded, to be taken out.
    """

    def __init__(
        self, trained: Trained, reader: InputReader, scale: Scale, confidence: bool = False
    ) -> None:
        self._trained, self._reader, self._confidence = trained, reader, confidence
        self._size = reader.size
        self.view_size = trained.window(zoomed_size(self._size, scale))
        self._predictor = trained.raster_predictor(self.view_size)
        self.rows, self.columns = (
            cover(side, side, max(round(seen / factor), 1), trained.cfg.INFERENCE.OVERLAP)
            for side, seen, factor in zip(self._size, self.view_size, scale, strict=True)
        )
        self.stride = trained.raster_predictor(self._size, scale).stride(self._size)
        with_objects = object_tasks(trained.tasks)
        self._finished = {n: task for n, task in trained.tasks.items() if n not in with_objects}
        self._margin = _MARGIN * any(task.needs_whole_image for task in self._finished.values())
        batch_pixels, self._most_blended = _ON_CPU if trained.device.type == "cpu" else _ON_GPU
        self.batch_size = max(batch_pixels // math.prod(self.view_size), 1)
        # The outputs' shapes tell how many windows can be held, and what an empty part holds.
        corner = reader.read(Window(0, 0, 1, 1)).tensor()
        self._example = self._outputs(corner.repeat(1, 1, *self.view_size))[0].outputs
        self.window_tables: dict[Window, np.ndarray] = {}
        self._blank = self._predict(Window(0, 0, 1, 1), [])
        (height, width), lane = self._size, self._lane_width()
        self.parts = [
            Window(top, left, min(TILE, height - top), min(lane, width - left))
            for left, top in product(range(0, width, lane), range(0, height, TILE))
        ]

    def _lane_width(self) -> int:
        """Return the width of lanes that are equal, and whose windows fit in the memory."""
        height, width = self._size
        each = sum(output.numel() for outputs in self._example for output in outputs.values())
        reach = TILE + 2 * self._margin + len(self.rows[0].target)
        n_rows = min(math.ceil(reach * len(self.rows) / height), len(self.rows))
        n_columns = _MOST_HELD // (each * n_rows)
        widest = min(max(n_columns * width // len(self.columns), 4 * TILE), _WIDEST_LANE)
        return TILE * math.ceil(width / math.ceil(width / widest) / TILE)

    def blocks(self, parts: Iterable[Window]) -> Generator[Block, None, None]:
        """Yield the predictions for some of `parts`, while a thread reads the next windows."""
        held: dict[_Cell, _Seen] = {}
        for step in read_ahead(self._read(parts), 3):
            if isinstance(step, _Batch):
                held |= zip(step.cells, self._outputs(step.pixels), strict=True)
            elif isinstance(step, _Ready):
                self.window_tables[step.part] = window_table(
                    ((row.target, column.target) for row, column in step.cells),
                    (held[cell].summary for cell in step.cells),
                )
                yield self._block(step, held)
            else:
                held = {cell: held[cell] for cell in step}

    def _read(self, parts: Iterable[Window]) -> Iterator[set[_Cell] | _Batch | _Ready]:
        """For each part, yield the windows to keep, then batches of new ones, and then the part."""
        held: set[_Cell] = set()
        for part in parts:
            rows, columns = self._with_margin(part)
            valid = torch.tensor(self._reader.valid(_window(rows, columns)))
            cells = list(product(_touching(self.rows, rows), _touching(self.columns, columns)))
            yield (held := held.intersection(cells))
            cells = [
                (row, column)
                for row, column in cells
                if valid[_within(rows, row.target), _within(columns, column.target)].numpy().any()
            ]
            new = [cell for cell in cells if cell not in held]
            for start in range(0, len(new), self.batch_size):
                batch = new[start : start + self.batch_size]
                places = (_window(row.target, column.target) for row, column in batch)
                views = [self._reader.read(place, self.view_size).tensor() for place in places]
                yield _Batch(batch, torch.stack(views))
            held = held.union(new)
            yield _Ready(part, valid, cells)

    @torch.no_grad()
    def _outputs(self, pixels: Tensor) -> list[_Seen]:
        """Run the network on a batch of windows."""
        predictor = self._predictor.summarising()
        by_scale = predictor.window_outputs(pixels.to(self._trained.device))
        return [
            _Seen([{task: x[index] for task, x in scale.items()} for scale in by_scale], summary)
            for index, summary in enumerate(predictor.summaries or ())
        ]

    @torch.no_grad()
    def _block(self, ready: _Ready, held: dict[_Cell, _Seen]) -> Block:
        """Blend a part's windows, a few columns at a time, and let the tasks predict."""
        part, example = ready.part, self._example[0]
        valid = ready.valid[_inside(part, *self._with_margin(part))]
        n_outputs = sum(len(output) for output in example.values())
        step = max(self._most_blended // (n_outputs * TILE), 8 * self._margin, TILE // 2)
        windows = [(*cell, outputs) for cell in ready.cells for outputs in held[cell].outputs]
        pieces = []
        for left in range(0, part.width, step):
            piece = part._replace(left=part.left + left, width=min(step, part.width - left))
            if valid[:, left : left + step].numpy().any():
                pieces.append(self._predict(piece, windows))
            else:
                size = piece.height, piece.width
                pieces.append({k: x.expand(*x.shape[:-2], *size) for k, x in self._blank.items()})
        whole = {name: torch.cat([piece[name] for piece in pieces], -1).cpu() for name in pieces[0]}
        if not valid.numpy().all():
            mark_no_data(whole, self._finished, valid)
        return Block(part, whole, valid)

    def _predict(self, piece: Window, windows: Sequence[_Held]) -> dict[str, Tensor]:
        rows, columns = self._with_margin(piece)
        outputs = {
            task: blend(((r, c, o[task]) for r, c, o in windows), rows, columns, like)[None]
            for task, like in self._example[0].items()
        }
        predictions = predictions_from(outputs, self._trained.tasks, self._confidence)
        down, across = _inside(piece, rows, columns)
        return {name: values[..., down, across] for name, values in predictions.items()}

    def _with_margin(self, part: Window) -> tuple[range, range]:
        """Return the rows and the columns of a rectangle with its margin."""
        (height, width), margin = self._size, self._margin
        return (
            shared(range(part.top - margin, part.top + part.height + margin), range(height)),
            shared(range(part.left - margin, part.left + part.width + margin), range(width)),
        )


def _touching(along_axis: Sequence[Span], pixels: range) -> list[Span]:
    return [window for window in along_axis if shared(window.target, pixels)]


def _within(outer: range, pixels: range) -> slice:
    """Return where `pixels` lie in an array that holds the pixels `outer`."""
    return slice(max(pixels.start - outer.start, 0), pixels.stop - outer.start)


def _inside(part: Window, rows: range, columns: range) -> tuple[slice, slice]:
    """Return where a part lies in an array that holds those rows and columns."""
    top, left = part.top - rows.start, part.left - columns.start
    return slice(top, top + part.height), slice(left, left + part.width)


def _window(rows: range, columns: range) -> Window:
    return Window(rows.start, columns.start, len(rows), len(columns))
