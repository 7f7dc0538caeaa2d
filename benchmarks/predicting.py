"""The rate of `unite predict` on a folder of photos, against that of its bare network."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Rivals, Row, race
from unite.building import build
from unite.building.experiment import Overrides, load_experiment
from unite.data.sources import source_at
from unite.data.sources.inputs import read_input
from unite.data.synthetic.rooms import Rooms
from unite.inference.predict.files import predict_files
from unite.inference.trained import Trained, load_trained, prepare_for_inference
from unite.settings.layers import plain
from unite.storage.selection import find_checkpoint
from unite.utils.devices import default_device

_ROOT = Path(__file__).resolve().parents[1]
_RECIPE = _ROOT / "experiments/nyud/dinov2_quick.yaml"
_N_PHOTOS, _LEAST_SHARE = 24, 0.85


def predicting(rounds: int, nyud: Path | None, run: Path | None) -> Iterator[Row]:
    """Time a trained `run`, or else the recipe with random weights. Loading it is not timed.

    The bare network gets images that are already resized, and its outputs are not enlarged.
    """
    place = find_checkpoint(run) if run else _RECIPE
    model = load_trained(place, default_device()) if run else _untrained()
    with tempfile.TemporaryDirectory() as folder:
        photos = sorted(nyud.glob("img/*"))[:_N_PHOTOS] if nyud else _rooms(Path(folder))
        images = (read_input(source_at(photo))[None].to(model.device) for photo in photos)
        views = [model.predictor.view(image) for image in images]

        @torch.no_grad()
        def network() -> None:
            for view in views:
                model.predictor.net.head_outputs(view)

        def command() -> None:
            predict_files(model, place, photos, Path(tempfile.mkdtemp(dir=folder)))

        rivals: Rivals = {"bare network": lambda: network, "unite predict": lambda: command}
        bare, whole = race("Predicting a 480×640 photo", rivals, rounds, per=len(photos))
    whole.target, whole.met = f"{_LEAST_SHARE}× or more", (whole.ratio or 0) >= _LEAST_SHARE
    yield from (bare, whole)


def _untrained() -> Trained:
    cfg, device = load_experiment(_RECIPE, _ROOT, Overrides()).cfg, default_device()
    prepare_for_inference(net := build.network(cfg), cfg, device, fast=True)
    predictor = build.predictor(cfg, net).to(device).eval()
    record: dict[str, Any] = {"settings": plain(cfg), "image_sizes": None, "features": []}
    return Trained(cfg, build.tasks(cfg), predictor, record, device)


def _rooms(folder: Path) -> list[Path]:
    rooms = Rooms("val", _N_PHOTOS, (480, 640))
    photos = [folder / f"{index}.jpg" for index in range(_N_PHOTOS)]
    for index, photo in enumerate(photos):
        rooms.image(index).save(photo, quality=95)
    return photos
