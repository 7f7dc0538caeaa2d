"""Writing small maps and their labels."""

import json

import numpy as np
import rasterio
import shapely
from pyogrio import raw
from rasterio.warp import transform_geom

UTM = "EPSG:32633"
LEFT, TOP = 500_000, 4_000_000


def write_map(path, values, step=0.5, corner=(0, 0), crs=UTM, **more):
    """`corner` is in metres right of and below LEFT, TOP."""
    path.parent.mkdir(parents=True, exist_ok=True)
    bands = np.atleast_3d(values).transpose(2, 0, 1)
    more.setdefault(
        "transform", rasterio.Affine(step, 0, LEFT + corner[0], 0, -step, TOP - corner[1])
    )
    count, height, width = bands.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, dtype=bands.dtype, **more
    ) as f:
        f.write(bands)


def texture(height, width, seed=0):
    """Coarse noise, so that no two blocks look alike."""
    cells = np.random.default_rng(seed).integers(30, 220, (height // 8 + 1, width // 8 + 1, 3), "B")
    return cells.repeat(8, 0).repeat(8, 1)[:height, :width]


def box(left, top, right, bottom):
    """In metres right of and below LEFT, TOP."""
    return shapely.box(LEFT + left, TOP - bottom, LEFT + right, TOP - top)


def write_shapes(path, shapes, crs="EPSG:4326", layer=None, **columns):
    """`shapes` are in UTM."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shapes = [transform_geom(UTM, crs, shape) for shape in shapes]
    if path.suffix in (".geojson", ".json"):
        features = [
            {"type": "Feature", "properties": {k: v[i] for k, v in columns.items()}, "geometry": s}
            for i, s in enumerate(shapes)
        ]
        return path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    stored = shapely.to_wkb([shapely.geometry.shape(shape) for shape in shapes])
    values = [np.array(v, object if isinstance(v[0], str) else None) for v in columns.values()]
    raw.write(path, stored, values, list(columns), layer=layer, crs=crs, geometry_type="Unknown")
