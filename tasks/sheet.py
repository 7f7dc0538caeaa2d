"""Pictures of inputs, labels and predictions side by side."""

from collections.abc import Mapping, Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from unite.tasks.colours import Colour
from unite.tasks.overlays import is_mostly_unlabelled, overlay, photo_tile, shrunk
from unite.tasks.task import Task

_GAP, _LINE, _SWATCH = 4, 22, 14


def draw_sheet(
    tasks: Mapping[str, Task],
    images: Sequence[Tensor],
    predictions: Sequence[Mapping[str, Tensor]] = (),
    labels: Sequence[Mapping[str, Tensor]] = (),
    height: int = 192,
    overlays: bool = False,
    names: Sequence[str] = (),
) -> Image.Image:
    """Draw a row for each image: the input, then each task's label and prediction, if any.

    With `overlays`, those are drawn over the input. `names` go under the rows.
    """
    rows = []
    drawn: dict[str, list[Tensor]] = {name: [] for name in tasks}
    for index, image in enumerate(images):
        row = {"input": photo_tile(image, height)}
        shown = {k: v[index] for k, v in {"label": labels, "prediction": predictions}.items() if v}
        for name, task in tasks.items():
            for role, values in shown.items():
                small = shrunk(values[name], height)
                if overlays or is_mostly_unlabelled(task, values[name]):
                    row[f"{name} {role}"] = overlay(task, image, values[name], height)
                else:
                    row[f"{name} {role}"] = Image.fromarray(task.picture(small))
                drawn[name].append(
                    (values[name].unique() if task.class_names else small.flatten(-2)).cpu()
                )
        rows.append(row)

    legend: dict[str, Colour] = {}
    for name, task in tasks.items():
        colours = task.legend(torch.cat(drawn[name], dim=-1))
        legend |= {f"{name}: {key}" if task.prefix else key: rgb for key, rgb in colours.items()}
    font = ImageFont.load_default(14)
    step = _GAP + max(
        max(t.width, round(font.getlength(k))) for row in rows for k, t in row.items()
    )
    pitch = height + (_LINE + _GAP if names else _GAP)
    width = max([step * len(rows[0]), *(round(font.getlength(name)) for name in names)]) + _GAP
    legend_top = _LINE + len(rows) * pitch
    keys = _flow(legend, width, font)
    legend_height = keys[-1][1] + _LINE if keys else 0
    sheet = Image.new("RGB", (width, legend_top + legend_height), "white")
    draw = ImageDraw.Draw(sheet)
    for column, title in enumerate(rows[0]):
        draw.text((_GAP + column * step, 3), title, "black", font)
        for index, row in enumerate(rows):
            sheet.paste(row[title], (_GAP + column * step, _LINE + index * pitch))
    for index, name in enumerate(names):
        draw.text((_GAP, _LINE + index * pitch + height + 1), name, "black", font)
    _draw_keys(draw, keys, legend, legend_top, font)
    return sheet


def with_legend(picture: Image.Image, legend: Mapping[str, Colour]) -> Image.Image:
    """Draw a legend along the picture's lower edge, unless that would hide much of it."""
    keys = _flow(legend, picture.width, font := ImageFont.load_default(14))
    if keys and (top := picture.height - keys[-1][1] - _LINE) > 0.75 * picture.height:
        draw = ImageDraw.Draw(picture, "RGBA")
        draw.rectangle((0, top - 2, *picture.size), (255, 255, 255, 200))
        _draw_keys(draw, keys, legend, top, font)
    return picture


def _draw_keys(
    draw: ImageDraw.ImageDraw,
    keys: Sequence[tuple[int, int, str]],
    legend: Mapping[str, Colour],
    top: int,
    font: ImageFont.ImageFont | ImageFont.FreeTypeFont,
) -> None:
    for x, y, name in keys:
        draw.rectangle((x, top + y + 2, x + _SWATCH, top + y + 2 + _SWATCH), legend[name])
        draw.text((x + _SWATCH + _GAP, top + y + 1), name, "black", font)


def _flow(
    legend: Mapping[str, Colour], width: int, font: ImageFont.ImageFont | ImageFont.FreeTypeFont
) -> list[tuple[int, int, str]]:
    """Return the position of each of the legend's entries, in lines that wrap at `width`."""
    keys, x, y = [], _GAP, 0
    for name in legend:
        length = round(font.getlength(name)) + 2 * _SWATCH + _GAP
        if x + length > width and x > _GAP:
            x, y = _GAP, y + _LINE
        keys.append((x, y, name))
        x += length
    return keys
