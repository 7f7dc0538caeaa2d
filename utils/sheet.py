"""Pictures of inputs, labels and predictions side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from utils.tasks.task import Colour, Task

_GAP, _LINE, _SWATCH = 4, 22, 14


def draw_sheet(
    tasks: Mapping[str, Task],
    images: Sequence[Tensor],
    predictions: Sequence[Mapping[str, Tensor]] = (),
    labels: Sequence[Mapping[str, Tensor]] = (),
    height: int = 192,
) -> Image.Image:
    """A row for each image: the input, then each task's label and prediction, where given."""
    rows = []
    legends: dict[str, dict[str, Colour]] = {name: {} for name in tasks}
    for index, image in enumerate(images):
        row = {"input": _tile(image.permute(1, 2, 0).cpu().numpy(), height, smooth=True)}
        shown = {k: v[index] for k, v in {"label": labels, "prediction": predictions}.items() if v}
        for name, task in tasks.items():
            for role, values in shown.items():
                row[f"{name} {role}"] = _tile(task.picture(values[name]), height, smooth=False)
                legends[name] |= task.legend(values[name])
        rows.append(row)

    legend = {key: colour for own in legends.values() for key, colour in own.items()}
    font = ImageFont.load_default(14)
    step = max(tile.width for row in rows for tile in row.values()) + _GAP
    width, legend_top = _GAP + step * len(rows[0]), _LINE + len(rows) * (height + _GAP)
    keys = _flow(legend, width, font)
    legend_height = keys[-1][1] + _LINE if keys else 0
    sheet = Image.new("RGB", (width, legend_top + legend_height), "white")
    draw = ImageDraw.Draw(sheet)
    for column, title in enumerate(rows[0]):
        draw.text((_GAP + column * step, 3), title, "black", font)
        for index, row in enumerate(rows):
            sheet.paste(row[title], (_GAP + column * step, _LINE + index * (height + _GAP)))
    for x, y, name in keys:
        top = legend_top + y + 2
        draw.rectangle((x, top, x + _SWATCH, top + _SWATCH), legend[name])
        draw.text((x + _SWATCH + _GAP, top - 1), name, "black", font)
    return sheet


def _tile(pixels: np.ndarray, height: int, smooth: bool) -> Image.Image:
    width = max(round(pixels.shape[1] * height / pixels.shape[0]), 1)
    resample = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
    return Image.fromarray(pixels).resize((width, height), resample)


def _flow(
    legend: Mapping[str, Colour], width: int, font: ImageFont.ImageFont | ImageFont.FreeTypeFont
) -> list[tuple[int, int, str]]:
    """Where each of the legend's entries goes, wrapped as words are."""
    keys, x, y = [], _GAP, 0
    for name in legend:
        length = round(font.getlength(name)) + 2 * _SWATCH + _GAP
        if x + length > width and x > _GAP:
            x, y = _GAP, y + _LINE
        keys.append((x, y, name))
        x += length
    return keys
