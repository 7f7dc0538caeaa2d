"""Read depth maps."""

from dataclasses import dataclass

import numpy as np

from unite.data.labels.kind import LabelKind, stored_values
from unite.data.sources import FileSource, Source
from unite.data.sources.arrays import one_channel
from unite.utils.errors import UserError

_NEAR, _FAR = 0.3, 100  # metres; a scene's median depth is seldom outside


@dataclass(frozen=True)
class DepthMap(LabelKind):
    """Read H×W depth as float metres, with 0 where invalid."""

    unit: float = 0.0  # in metres. 0 stands for metres in floats and millimetres in integers
    limits: tuple[float, float] = (0.0, 0.0)  # the least and greatest valid depth; 0 is no limit
    camera_unit: float = 0.0  # in metres. The camera's file may give it, for integers only

    invalid = np.array(0, np.float32)

    def read(self, source: FileSource) -> np.ndarray:
        return self.in_metres(read_depth_values(source), source)

    def in_metres(self, stored: np.ndarray, source: Source) -> np.ndarray:
        """Convert a sensor's values to metres. `source` is for error messages."""
        if stored.dtype.itemsize == 1 and not self.unit:
            raise UserError(
                f"{source} has 8 bits, too few for millimetres. Save depth as a 16-bit PNG or as "
                "float metres, or give a step's length in LABELS.DEPTH_UNIT."
            )
        unit = self.unit or (1.0 if stored.dtype.kind == "f" else self.camera_unit or 0.001)
        with np.errstate(over="ignore"):
            metres = (stored.astype(np.float64) * unit).astype(np.float32)
        return self.masked(metres, np.isfinite(metres) & (metres > 0))

    def decode(self, stored: np.ndarray) -> np.ndarray:
        near, far = self.limits
        if not (near or far):
            return stored
        return self.masked(stored, (stored >= near) & (stored <= (far or np.inf)))

    def zoomed(self, decoded: np.ndarray, scale: float) -> np.ndarray:
        return decoded / np.float32(scale)

    def doubt(self, stored: np.ndarray) -> str | None:
        stored = self.decode(stored)
        known = stored[::4, ::4][stored[::4, ::4] > 0]
        if not self.limits[1] and _has_a_far_background(known, stored.max()):
            return (
                "some depths are far beyond the rest, as a sky's are, and count as distances. "
                "Give the valid metres in LABELS.DEPTH_RANGE, such as [0, 100]"
            )
        if known.size and not _NEAR <= (median := np.median(known)) <= _FAR:
            where = f"under {_NEAR}" if median < _NEAR else f"over {_FAR}"
            return f"the median depth is {where} m. If that is not so, set LABELS.DEPTH_UNIT"
        if np.isclose(stored.max(), 65535 * (self.unit or 0.001), rtol=1e-6):
            return (
                "some pixels hold 65535, which counts as a distance. If not, set LABELS.DEPTH_RANGE"
            )
        if stored.max() == 1:
            return "the greatest depth is exactly 1 m, as if it were rescaled. Save true distances"
        return None


def _has_a_far_background(known: np.ndarray, farthest: float) -> bool:
    """Return whether the farthest depth looks like sky: 1 km away, or one value of many pixels.

    It does not if all depths are far, as they are with a wrong unit.
    """
    rest = known[known < farthest]
    if not rest.size or farthest < 10 * np.median(rest):
        return False
    return farthest >= 1000 or (
        farthest >= 50 and rest.size < 0.99 * known.size and farthest > 2 * rest.max()
    )


def read_depth_values(source: FileSource) -> np.ndarray:
    """Return the file's one channel, in the unit and dtype that it is stored in."""
    values = stored_values(source)
    if (plane := one_channel(values)) is None:
        raise UserError(
            f"{source} has the shape {values.shape}, with channels that differ. "
            "Save depth as H×W distances, not as a coloured picture."
        )
    return plane
