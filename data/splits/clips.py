"""Telling which images are the frames of a clip, also where the camera pans."""

import numpy as np

from unite.data.splits.contents import SIDE
from unite.data.splits.near_copies import NEXT_FRAME

_REACH = SIDE // 2  # cells that the view may move by from one frame to the next
_LEAST_OVERLAP = 100  # cells
# Unrelated photos match by about 0.35 at their best shift, and a pan's frames by 0.5 to 0.95.
_CLEARLY, _WEAKLY = 0.45, 0.45  # of the way from unrelated to equal; and a match by itself
_N_UNRELATED, _CHUNK = 256, 2048
_MORE_ALIKE, _FEW = 0.8, 15


def continues(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each thumbnail continues the one before it, and whether the view has moved.

    It does if it matches clearly better than unrelated images do, or else if the view moves as it
    does in a neighbouring pair.
    """
    parts = (thumbnails[start : start + _CHUNK + 1] for start in range(0, len(thumbnails), _CHUNK))
    match, shift = map(np.concatenate, zip(*map(_best_shifts, parts), strict=True))
    unrelated = np.median(_best_shifts(_shuffled(thumbnails)[:_N_UNRELATED])[0])
    steady = (np.abs(np.diff(shift, axis=0)).max(1) <= 1) & (match[1:] > _WEAKLY)
    steady &= match[:-1] > _WEAKLY
    clear = match > max(unrelated + _CLEARLY * (1 - unrelated), _WEAKLY)
    return clear | np.append(steady, False) | np.append(False, steady), abs(shift).sum(1) > 0


def is_in_order(thumbnails: np.ndarray, n_images: int) -> bool:
    """Return whether neighbours are more alike than others. A fixed camera's photos are not.

    Nor are frames that hardly change, if there are few images in all: a gap would not part them.
    """
    near, far = (
        np.median(np.abs(np.diff(rows.astype(np.int16), axis=0)).mean(1))
        for rows in (thumbnails, _shuffled(thumbnails))
    )
    return bool(near < _MORE_ALIKE * far and (far > NEXT_FRAME or n_images > _FEW))


def _shuffled(rows: np.ndarray) -> np.ndarray:
    """Return the rows in a fixed order in which neighbours were far apart."""
    return rows[(np.arange(len(rows)) * 0.381966 % 1).argsort()]


def _best_shifts(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how well each thumbnail's edges match the next one's, up to 1, and at what shift."""
    levels = thumbnails.reshape(-1, SIDE, SIDE).astype(np.float32)
    across, down = np.diff(levels, axis=2), np.diff(levels, axis=1)
    edges = np.stack([across[:, 1:] + across[:, :-1], down[..., 1:] + down[..., :-1]], 1)
    edges /= np.sqrt(np.linalg.norm(edges, axis=1, keepdims=True) + 4)  # so that faint ones count
    edges -= edges.mean((2, 3), keepdims=True)
    shifts, cells = np.arange(-_REACH, _REACH + 1), np.arange(SIDE - 1)
    spectra = np.fft.rfft2(edges, size := (SIDE + _REACH,) * 2)
    products = np.fft.irfft2((spectra[:-1] * spectra[1:].conj()).sum(1), size)
    overlaps = np.isin(cells - shifts[:, None], cells).astype(np.float32)
    energies = overlaps @ np.square(edges).sum(1) @ overlaps.T
    match = 2 * products[:, shifts][..., shifts] / (energies[:-1] + energies[1:, ::-1, ::-1] + 1)
    match *= np.outer(overlaps.sum(1), overlaps.sum(1)) >= _LEAST_OVERLAP
    match = match.reshape(-1, len(shifts) ** 2)
    return match.max(1), np.stack(np.divmod(match.argmax(1), len(shifts)), 1) - _REACH
