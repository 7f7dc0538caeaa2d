"""python -m benchmarks.audit NYUV2: how many spoilt masks lead `unite audit`'s list.

Each draw lays out 200 training frames as a user's own folder, and swaps two classes in 10 masks.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import unite
from unite.data.frames import Frames
from unite.data.labels import ClassMap
from unite.data.layouts import nyud

_N_FRAMES, _N_SPOILT, _N_LISTED = 200, 10, 20
_KIND = ClassMap(len(nyud.CLASS_NAMES))
_SWAPS = {"wall and floor": ("wall", "floor"), "the frame's two largest": ()}


def lay_out(root: Path, frames: Frames, data: Path, names: tuple[str, ...], draw: int) -> set[str]:
    """Returns the names of the spoilt frames, which are random ones that have both classes."""
    for folder in ("images", "seg"):
        (data / "train" / folder).mkdir(parents=True)
    (data / "class_names.txt").write_text("\n".join(nyud.CLASS_NAMES))
    spoilt: set[str] = set()
    for index in np.random.default_rng(draw).permutation(len(frames))[:_N_FRAMES].tolist():
        image, mask = root / frames.name(index), frames.label(index, "seg", _KIND, None)
        areas = np.bincount(mask.ravel(), minlength=256)[: len(nyud.CLASS_NAMES)]
        pair = [nyud.CLASS_NAMES.index(name) for name in names] or areas.argsort()[-2:].tolist()
        swap = np.arange(256, dtype=np.uint8)
        if len(spoilt) < _N_SPOILT and areas[pair].all():
            swap[pair] = pair[::-1]
            spoilt.add(image.name)
        (data / "train/images" / image.name).symlink_to(image)
        Image.fromarray(swap[mask]).save(data / "train/seg" / f"{image.stem}.png")
    return spoilt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--page", type=Path, default="audit.html", help="The last audit's.")
    given = parser.parse_args()
    frames = nyud.open_nyud(root := given.root.resolve(), "train", ["seg"])
    for title, names in _SWAPS.items():
        for draw in given.draws:
            with tempfile.TemporaryDirectory() as data:
                spoilt = lay_out(root, frames, Path(data), names, draw)
                own = {"DATASET_DIR": data, "MTL.BACKBONE_TYPE": "DINOv2S"}
                found = unite.audit("experiments/folder/dinov2.yaml", given.page, settings=own)
            listed = [Path(frame["image"]).name for frame in found["seg"][:_N_LISTED]]
            places = [place for place, name in enumerate(listed, 1) if name in spoilt]
            print(f"{title}, draw {draw}: {len(places)} of {len(spoilt)}, at {places}", flush=True)


if __name__ == "__main__":
    main()
