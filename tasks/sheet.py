"""Pictures of inputs, labels and predictions side by side."""

from collections.abc import Mapping, Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from unite.data.augment import nearest_pixels
from unite.tasks.task import Colour, Task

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
    drawn: dict[str, list[Tensor]] = {name: [] for name in tasks}
    for index, image in enumerate(images):
        row = {"input": photo_tile(image, height)}
        shown = {k: v[index] for k, v in {"label": labels, "prediction": predictions}.items() if v}
        for name, task in tasks.items():
            for role, values in shown.items():
                small = shrunk(values[name], height)
                row[f"{name} {role}"] = Image.fromarray(task.picture(small))
                drawn[name].append(small.flatten(-2).cpu())
        rows.append(row)

    legend: dict[str, Colour] = {}
    for name, task in tasks.items():
        own = task.legend(torch.cat(drawn[name], dim=-1))
        legend |= {f"{name}: {key}" if task.prefix else key: rgb for key, rgb in own.items()}
    font = ImageFont.load_default(14)
    step = _GAP + max(
        max(t.width, round(font.getlength(k))) for row in rows for k, t in row.items()
    )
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


def photo_tile(image: Tensor, height: int) -> Image.Image:
    photo = Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
    return photo.resize(_tile_size(image, height)[::-1], Image.Resampling.BILINEAR)


def shrunk(values: Tensor, height: int) -> Tensor:
    """A label or prediction at a tile's size, by nearest neighbour."""
    for axis, length in zip((-2, -1), _tile_size(values, height), strict=True):
        nearest = torch.from_numpy(nearest_pixels(values.shape[axis], length))
        values = values.index_select(axis, nearest.to(values.device))
    return values


def _tile_size(values: Tensor, height: int) -> tuple[int, int]:
    """A panorama gets less than the height."""
    rows, columns = values.shape[-2:]
    scale = min(height / rows, 4 * height / columns)
    return max(round(rows * scale), 1), max(round(columns * scale), 1)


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
