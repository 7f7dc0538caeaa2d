"""Compare the palettes and colours of a data set's masks."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from unite.data.files import is_array, open_picture, read_picture
from unite.data.labels.class_map import Palette, colours_remedy, palette_of
from unite.utils.errors import UserError

_N_PALETTES, _N_COLOURED = 32, 500  # how many masks are read for each purpose


def first_palettes(masks: Sequence[str], root: Path) -> list[Palette]:
    """Return the different palettes of the first masks, with the one of most colours first."""
    palettes: dict[object, Palette] = {}
    for path in (root / name for name in masks[:_N_PALETTES]):
        if is_array(path):
            continue
        with suppress(UserError), open_picture(path) as image:  # reported when the frame is read
            if image.mode == "P":
                palette = palette_of(image, path)
                palettes.setdefault(palette.colours, palette)
    return sorted(palettes.values(), key=lambda palette: -len(set(palette.colours)))


def reordered(palettes: Sequence[Palette]) -> Palette | None:
    """Return a palette that has the first one's colours at other indices, if there is one."""
    for palette in palettes[1:]:
        first = palettes[0].colours
        if set(palette.colours) <= set(first) and any(
            colour != usual and any(colour)  # palettes are padded with black
            for colour, usual in zip(palette.colours, first, strict=False)
        ):
            return palette
    return None


def colours_message(masks: Sequence[str], root: Path) -> str:
    """Return the error for masks in colours, which lists the colours of masks all over the set."""
    colours: set[tuple[int, ...]] = set()
    for name in masks[:: len(masks) // _N_COLOURED + 1]:
        with suppress(UserError):
            image = read_picture(root / name, exact=True).convert("RGB")
            counted = image.getcolors(2**12) or image.getcolors(image.width * image.height) or []
            colours.update(tuple(np.ravel(colour).tolist()) for _, colour in counted[: 2**12])
        if len(colours) >= 2**12:
            break
    return f"The masks, such as {root / masks[0]}, are in colours. {colours_remedy(colours)}"
