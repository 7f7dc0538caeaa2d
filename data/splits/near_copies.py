"""Finding images that show the same thing, in a time that grows about as their number does."""

import re
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from unite.data.frames import Frames, Joined
from unite.data.scenes.blocks import Block, overlaps
from unite.data.sources import Source
from unite.data.splits.contents import SIDE, Contents, contents_of, thumbnail
from unite.data.splits.inventory import Inventory

# The part of a name that tells the copies, frames, tiles or pages of one source apart.
_ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-z]+\.\w+$", re.I)
_PIECE = re.compile(
    r"(?:(?<![a-z])(?:frame|tile|patch|crop|slice)|_(?:mp4|mov|avi|mkv|webm))[-_ ]?\d+(?:[-_]\d+)*"
    r"|(?<![a-z])(?:x[-_]?\d+[-_]?y[-_]?\d+|y[-_]?\d+[-_]?x[-_]?\d+)"
    r"|(?<![a-z])r(?:ow)?[-_]?\d+[-_]?c(?:ol)?[-_]?\d+"
    r"|(?<=\.tif)/\d+|(?<=\.tiff)/\d+",
    re.I,
)
# In grey levels. Saving again or resizing moves no cell of a thumbnail by more than the first, and
# no pixel of a closer look by more than the second. The next frame of a video differs by at most
# the third on average.
_ALIKE, _ALIKE_CLOSE_UP, NEXT_FRAME = 5, 16, 6
_CLOSE_UP = 128
_N_GRIDS, _GRID_STEP, _N_NEIGHBOURS = 8, 16, 2


def copy_groups(
    names: Sequence[str], contents: Contents, twins: Sequence[tuple[int, int]] = ()
) -> np.ndarray:
    """Number the images so that Roboflow's copies, `twins` and all but equal images share one."""
    sources = [_ROBOFLOW_COPY.sub("", name) for name in names]
    return _components(len(names), [*_same(sources), *twins, *_alike_pairs(contents)])


def piece_sources(names: Sequence[str]) -> list[str]:
    """Return the source that each name shows its image to be a frame, tile or page of, or ""."""
    pieces = (_PIECE.subn("\0", _ROBOFLOW_COPY.sub("", name)) for name in names)
    return [source if count else "" for source, count in pieces]


def scene_groups(
    names: Sequence[str], contents: Contents, copies: np.ndarray, continues: np.ndarray
) -> np.ndarray:
    """Join the `copies` further: frames of one video, tiles of one image and pages of one stack.

    Their names tell those, or else that neighbours in the order of the names look alike.
    `continues` marks more such neighbours.
    """
    sources = [source or index for index, source in enumerate(piece_sources(names))]
    order = natural_order(names)
    small = contents.thumbnails[order].astype(np.int16)
    follows = continues | (np.abs(small[1:] - small[:-1]).mean(1) <= NEXT_FRAME)
    follows &= contents.looks[order[1:]].any(1)
    neighbours = zip(order[:-1][follows].tolist(), order[1:][follows].tolist(), strict=True)
    return _components(len(names), [*_same(copies.tolist()), *_same(sources), *neighbours])


def natural_order(names: Sequence[str]) -> np.ndarray:
    """Return the order of the names in which `frame9` comes before `frame10`."""
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(12), name) for name in names]
    return np.array(sorted(range(len(names)), key=padded.__getitem__))


def repeats(training: Frames, validation: Frames) -> dict[int, int]:
    """Return, for each training frame whose image is also in validation, its index there.

    Both files are at hand, so a pair that looks alike gets a closer look: a fixed camera's images
    may differ only in a small object.
    """
    rows = Inventory.of(validation).find(Inventory.of(training)).alike.tolist()
    a, b = contents_of(training), contents_of(validation)

    def is_copy(index: int, row: int) -> bool:
        if a.digests[index] == b.digests[row]:
            return True
        if _largest_gap(a.thumbnails[index], b.thumbnails[row]) > _ALIKE:
            return False
        return look_alike(training.source(index), validation.source(row))

    copies = {index: row for index, row in enumerate(rows) if row >= 0 and is_copy(index, row)}
    pairs = same_ground(Joined([training, validation]))[0]
    across = pairs[(pairs[:, 0] < len(training)) & (pairs[:, 1] >= len(training))]
    return dict((across - (0, len(training))).tolist()) | copies


def look_alike(first: Source, second: Source) -> bool:
    """Return whether two images show the same, even in their small objects."""
    return (
        _largest_gap(thumbnail(first, _CLOSE_UP), thumbnail(second, _CLOSE_UP)) <= _ALIKE_CLOSE_UP
    )


def same_ground(frames: Frames) -> tuple[np.ndarray, np.ndarray]:
    """Return the N×2 pairs of blocks that overlap on the map, and the share of each first one."""
    indices = range(len(frames) if frames.has_blocks else 0)
    return overlaps([cast(Block, frames.source(index)) for index in indices])


def _largest_gap(first: np.ndarray, second: np.ndarray) -> int:
    return int(np.abs(first.astype(np.int16) - second).max())


def _same(keys: Sequence[object]) -> Iterator[tuple[int, int]]:
    first: dict[object, int] = {}
    for index, key in enumerate(keys):
        if first.setdefault(key, index) != index:
            yield index, first[key]


def _alike_pairs(contents: Contents) -> Iterator[tuple[int, int]]:
    """Yield enough pairs of alike thumbnails to connect them all.

    Alike images nearly always share a cell of one of several grids over their 4×4 block means, so
    only neighbours within a cell are compared.
    """
    readable = np.flatnonzero(contents.looks.any(1))
    small = contents.thumbnails[readable].astype(np.int16)
    blocks = small.reshape(-1, 4, SIDE // 4, 4, SIDE // 4).mean((2, 4)).reshape(-1, 16)
    rng = np.random.default_rng(0)
    for _ in range(_N_GRIDS):
        cells = (blocks + rng.uniform(0, _GRID_STEP, 16)) // _GRID_STEP
        cell = cells.astype(np.int64) @ rng.integers(2**50, size=16)
        order = np.lexsort((small @ rng.integers(-9, 10, SIDE**2, np.int32), cell))
        for step in range(1, _N_NEIGHBOURS + 1):
            shares_a_cell = cell[order[step:]] == cell[order[:-step]]
            a, b = order[step:][shares_a_cell], order[:-step][shares_a_cell]
            alike = np.abs(small[a] - small[b]).max(1, initial=0) <= _ALIKE
            yield from zip(readable[a[alike]].tolist(), readable[b[alike]].tolist(), strict=True)


def _components(count: int, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """Number the connected components of the graph whose edges are `pairs`."""
    from scipy.sparse import coo_matrix, csgraph  # which take long to import

    graph = coo_matrix((np.ones(len(pairs)), np.array(pairs, int).reshape(-1, 2).T), (count, count))
    return csgraph.connected_components(graph, directed=False)[1]
