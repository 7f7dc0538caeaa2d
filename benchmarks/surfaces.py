"""python -m benchmarks.surfaces [RUN NYUV2]: the errors of true surfaces.

With no arguments, surfaces in rendered rooms are set against the ray caster's, for several kinds
of sensor. With a run, those from its depth are set against those from NYUv2's sensor.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.measure import label

import unite
from unite.data.frames import spread
from unite.data.labels import ClassMap, DepthMap
from unite.data.layouts.nyud import CAMERA, open_nyud
from unite.data.synthetic.raycast import cast
from unite.data.synthetic.rooms import FOCAL_LENGTH, Rooms, Scene
from unite.measuring.regions import region_map
from unite.measuring.surfaces import DepthView, true_sizes

LEAST_PIXELS = 1000  # of a region that is scored
_SIZE, _N_ROOMS, _N_FRAMES = (480, 640), 20, 100
_NUDGE = 1e-4  # pixels


def _noisy(depth: np.ndarray, rng: np.random.Generator, blur: float = 0) -> np.ndarray:
    noise = ndimage.gaussian_filter(rng.normal(size=depth.shape), blur)
    return depth + 0.0015 * depth**2 * noise / noise.std()


def _with_all_faults(depth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    at_jumps = ndimage.maximum_filter(depth, 3) > 1.05 * ndimage.minimum_filter(depth, 3)
    flying = np.where(at_jumps, ndimage.uniform_filter(depth, 3), _noisy(depth, rng))
    patches = ndimage.gaussian_filter(rng.normal(size=depth.shape), 4)
    return flying.round(3) * (rng.random(depth.shape) > 0.1) * (patches < 1.3 * patches.std())


SENSORS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "exact": lambda depth, _: depth,
    "millimetres": lambda depth, _: depth.round(3),
    "8 bits": lambda depth, _: (depth / 0.039).round() * 0.039,
    "noise": _noisy,
    "smooth noise": lambda depth, rng: _noisy(depth, rng, blur=3),
    "noise, holes and flying pixels": _with_all_faults,
    "misaligned": lambda depth, _: np.pad(depth, ((0, 0), (3, 0)), "edge")[:, :-3],
}


def cast_surfaces(scene: Scene, size: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Return each pixel's shape, depth, surface, and the cosine of its slant.

    The surface comes from where three rays close to each other hit the scene, in its own axes.
    """
    rows, columns = np.mgrid[: size[0], : size[1]].reshape(2, -1) + 0.5
    forward, hits = np.full_like(rows, FOCAL_LENGTH * size[1]), []
    for down, across in ((_NUDGE, 0), (0, _NUDGE), (0, 0)):
        view = np.stack([columns + across - size[1] / 2, forward, size[0] / 2 - rows - down])
        rays = scene.axes @ (view / forward)
        shapes, depth = cast(scene.shapes, scene.camera, rays)
        hits.append(depth * rays)
    piece = np.cross(hits[0] - hits[2], hits[1] - hits[2], axis=0) / _NUDGE**2
    surface = np.linalg.norm(piece, axis=0)
    cosine = np.abs((piece * rays).sum(0)) / surface / np.linalg.norm(rays, axis=0)
    return tuple(values.reshape(size) for values in (shapes, depth, surface, cosine))


def sizes_of(view: DepthView, regions: np.ndarray) -> np.ndarray:
    """Return the surfaces and the distances of the regions from 1 on, with NaN for empty cells."""
    sums = {k: np.bincount(regions.ravel(), v.ravel())[1:] for k, v in view.sums(regions).items()}
    rows = (dict(zip(sums, values, strict=True)) for values in zip(*sums.values(), strict=True))
    sizes = (true_sizes(row, "", with_place=True) for row in rows)
    return np.array([(row["surface_m2"], row["distance_m"]) for row in sizes], float).T


def errors_in_a_room(index: int) -> dict[str, np.ndarray]:
    """Return each sensor's relative errors, for the parts of shapes at slants of up to 60°.

    The entry "whole shapes" is for exact depth, at any slant.
    """
    rooms, rng = Rooms("val", index + 1, _SIZE), np.random.default_rng(index)
    shapes, depth, surface, cosine = cast_surfaces(rooms.scene(index), _SIZE)
    rays = rooms.camera(index).rays(_SIZE, "The room")

    def errors(sensed: np.ndarray, regions: np.ndarray) -> np.ndarray:
        measured = sizes_of(DepthView(sensed, rays), regions)[0]
        true = np.bincount(regions.ravel(), surface.ravel())[1:]
        return (measured / true - 1)[np.bincount(regions.ravel())[1:] >= LEAST_PIXELS]

    facing = label((shapes + 1) * (cosine >= 0.5))
    by_sensor = {name: errors(sense(depth, rng), facing) for name, sense in SENSORS.items()}
    return by_sensor | {"whole shapes": errors(depth, label(shapes + 1))}


def errors_on_nyud(run: Path, nyud: Path) -> list[dict[str, np.ndarray]]:
    """Return each frame's relative errors from a model's depth, for the regions of its labels.

    Regions that have no size from the sensor's depth are left out.
    """
    model, frames, errors = unite.load(run), open_nyud(nyud, "val", ["seg", "depth"]), []
    rays, kind = CAMERA.rays(_SIZE, "The frame"), ClassMap(len(model.class_names))
    for index in spread(frames, _N_FRAMES):
        regions = region_map(frames.label(index, "seg", kind, None), model.class_names)
        true = sizes_of(DepthView(frames.label(index, "depth", DepthMap(), None), rays), regions)
        scored = np.isfinite(true[0]) & (np.bincount(regions.ravel())[1:] >= LEAST_PIXELS)
        arrays = model.predict(nyud / frames.name(index))
        both, alone = (
            (sizes_of(DepthView(arrays["depth"], rays, normals), regions) / true - 1)[:, scored]
            for normals in (arrays["normal"], None)
        )
        errors.append({"surface": both[0], "surface, no normals": alone[0], "distance": both[1]})
    return errors


def _row(name: str, errors: np.ndarray) -> str:
    known = 100 * errors[np.isfinite(errors)]
    sizes = " | ".join(f"{size:.1f}%" for size in np.percentile(np.abs(known), [50, 90, 100]))
    return f"| {name} | {len(known)} of {len(errors)} | {np.median(known):+.1f}% | {sizes} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.surfaces", description=__doc__)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("nyud", type=Path, nargs="?")
    given = parser.parse_args()
    if given.run:
        frames = errors_on_nyud(given.run, given.nyud)
    else:
        frames = [errors_in_a_room(index) for index in range(_N_ROOMS)]
    print("| Depth | Regions with a size | Median bias | Median error | 90th percentile | Worst |")
    for name in frames[0]:
        print(_row(name, np.concatenate([frame[name] for frame in frames])))


if __name__ == "__main__":
    main()
