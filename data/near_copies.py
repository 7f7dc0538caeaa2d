"""Finding images that show the same thing, in a time that grows about as their number does."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from unite.data.contents import SIDE, Contents, thumbnail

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
_ALIKE, _ALIKE_CLOSE_UP, _NEXT_FRAME = 5, 16, 6
_CLOSE_UP = 128
_N_GRIDS, _GRID_STEP, _N_NEIGHBOURS = 8, 16, 2


def copy_groups(names: Sequence[str], contents: Contents) -> np.ndarray:
    """Number the images so that Roboflow's copies, and all but equal images, share a number."""
    sources = [_ROBOFLOW_COPY.sub("", name) for name in names]
    return _components(len(names), [*_same(sources), *_alike_pairs(contents)])


def scene_groups(names: Sequence[str], contents: Contents, copies: np.ndarray) -> np.ndarray:
    """Join the `copies` further: frames of one video, tiles of one image and pages of one stack.

    Their names tell those, or else that neighbours in the order of the names look alike.
    """
    sources = [_PIECE.sub("\0", _ROBOFLOW_COPY.sub("", name)) for name in names]
    order = natural_order(names)
    small = contents.thumbnails[order].astype(np.int16)
    follows = np.abs(small[1:] - small[:-1]).mean(1) <= _NEXT_FRAME
    follows &= contents.readable[order][1:]
    neighbours = zip(order[:-1][follows].tolist(), order[1:][follows].tolist(), strict=True)
    return _components(len(names), [*_same(copies.tolist()), *_same(sources), *neighbours])


def natural_order(names: Sequence[str]) -> np.ndarray:
    """Return the order of the names in which `frame9` comes before `frame10`."""
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(12), name) for name in names]
    return np.array(sorted(range(len(names)), key=padded.__getitem__))


def copies_of(paths: Sequence[Path], contents: Contents, n_originals: int) -> dict[int, int]:
    """Return, for each later image that repeats one of the first `n_originals`, that one's index.

    A fixed camera's images may differ only in a small object, so each pair gets a closer look.
    """
    digests = contents.digests.tolist()
    original_of = {digest: index for index, digest in enumerate(digests[:n_originals])}
    later = range(n_originals, len(paths))
    copies = {i: original_of[digests[i]] for i in later if digests[i] in original_of}
    groups = _components(len(paths), list(_alike_pairs(contents))).tolist()
    originals: dict[int, list[int]] = {}
    for index in range(n_originals):
        originals.setdefault(groups[index], []).append(index)
    for index in later:
        if index not in copies and (candidates := originals.get(groups[index], [])[:64]):
            small = contents.thumbnails[[index, *candidates]].astype(np.int16)
            gaps = np.abs(small[1:] - small[0])
            nearest = candidates[int(gaps.sum(1).argmin())]
            if _are_alike_close_up(paths[index], paths[nearest]):
                copies[index] = nearest
    return copies


def _are_alike_close_up(first: Path, second: Path) -> bool:
    a, b = thumbnail(first, _CLOSE_UP), thumbnail(second, _CLOSE_UP)
    if a is None or b is None:
        return False
    return bool(np.abs(a.astype(np.int16) - b).max() <= _ALIKE_CLOSE_UP)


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
    readable = np.flatnonzero(contents.readable)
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
    """Number the connected components. SciPy would do it, but a trial's container may lack it."""
    parent = list(range(count))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    for a, b in pairs:
        parent[root(a)] = root(b)
    return np.array([root(index) for index in range(count)])
