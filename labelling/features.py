"""Compute a frame's patch features, and a trained model's predictions at chosen pixels."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from yacs.config import CfgNode

from unite.building import build
from unite.building.resolve import resolve
from unite.data.frames import Frame, Frames
from unite.data.sampling.augment import Augmentation
from unite.data.sampling.samples import channels_first
from unite.data.splits.inventory import Inventory
from unite.data.splits.seen import Seen
from unite.inference.trained import load_trained, settings_at
from unite.modules import UNITENet
from unite.modules.backbones import backbone_named
from unite.modules.trunks.adapters import standardised
from unite.settings.layers import Layer, plain
from unite.training.feature_cache import FeatureCache
from unite.training.starting_weights import StartingWeights
from unite.utils.cache_folder import cache_root
from unite.utils.devices import default_device
from unite.utils.errors import UserError

# The settings to use unless the experiment shows whole, resized images to a frozen trunk.
_STAND_IN = {
    "INPUT_SHORT_SIDE": 336,
    "INPUT_BANDS": [],
    "TRAIN.TILES": False,
    "TRAIN.VIEWS": 1,
    "CACHE.ENABLED": True,
    "SPEED.CPU": "auto",
    "MTL.BACKBONE_TYPE": "DINOv2S",
    "MODEL.HEAD": "",
    "MTL.WEIGHT_PER_TASK": [],
    "MODEL.N_PATCHES": [4] * 4,
    "MODEL.SHARED_STAGES": 0,
    "MODEL.FROZEN_STAGES": -1,
    "MODEL.N_ADAPTERS": 3,
}


class Features:
    """This computes features with the experiment's frozen trunk, and caches them for training."""

    def __init__(self, cfg: CfgNode, cache_settings: Mapping[str, Any]) -> None:
        frozen = cfg.MODEL.FROZEN_STAGES in (-1, backbone_named(cfg.MTL.BACKBONE_TYPE).n_stages)
        is_tiled = 0 < min(cfg.INFERENCE.WINDOW) < cfg.INPUT_SHORT_SIDE
        if not (frozen and cfg.INPUT_SHORT_SIDE) or is_tiled:
            cfg = resolve([Layer(plain(cfg), "settings"), Layer(_STAND_IN, "suggest")])
        torch.manual_seed(0)  # as in a run, in case the trunk starts with random weights
        net = build.network(cfg)
        self._device = default_device()
        StartingWeights.of(cfg).load_into(net)
        build.speed(cfg).prepare(net, self._device, training=False).eval()
        self._source = _cache(cfg, net, cache_settings) or (
            lambda x: net.frozen_features(x.to(self._device))
        )
        self._last = len(net.kept_stages) - 1
        self._short_side = cfg.INPUT_SHORT_SIDE

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> Tensor:
        """Return the h×w×C features of the whole image."""
        features = self._source(_view(image, self._short_side))[self._last]
        return standardised(features.float())[0].permute(1, 2, 0).cpu()


class TrainedModel:
    """This gives a trained model's probabilities for its classes, which are `class_names`."""

    def __init__(self, checkpoint: Path, cache_settings: Mapping[str, Any]) -> None:
        scales = [build.zoom(settings_at(checkpoint))]
        one_view = Layer({"INFERENCE.MIRROR": False, "INFERENCE.SCALES": scales}, "suggest")
        trained = load_trained(checkpoint, default_device(), [one_view])
        if not (model_classes := trained.task_class_names.get("seg")):
            raise UserError(f"--run {checkpoint} has no task seg. Give a run that has, or none.")
        if trained.bands:
            raise UserError(f"--run {checkpoint} needs INPUT_BANDS. Give a run on RGB, or none.")
        (net := trained.predictor.net).tasks_in_use = ["seg"]
        cache = _cache(trained.cfg, net, cache_settings)
        self._predictor = build.predictor(trained.cfg, net, frozen_source=cache).eval()
        self._device, self._short_side = trained.device, trained.cfg.INPUT_SHORT_SIDE
        self.class_names = model_classes
        self._seen = Seen.from_record(trained.record).everything

    def has_seen(self, frames: Frames) -> bool:
        """Return whether the model was trained or validated on any of these images."""
        return bool((self._seen.find(Inventory.of(frames)).copy >= 0).any())

    @torch.no_grad()
    def __call__(self, image: Image.Image, places: Tensor) -> Tensor:
        """Return N×classes probabilities at N×2 (y, x) `places`, given as shares of the image."""
        view = _view(image, self._short_side).to(self._device)
        rows, columns = (places * torch.tensor(view.shape[2:])).long().T
        logits = torch.zeros(len(places), len(self.class_names))
        for strip, outputs in self._predictor.strips(view):
            in_strip = (strip.start <= rows) & (rows < strip.stop)
            by_pixel = outputs["seg"][0].permute(1, 2, 0)
            logits[in_strip] = by_pixel[rows[in_strip] - strip.start, columns[in_strip]].cpu()
        return logits.softmax(1)


def _cache(
    cfg: CfgNode, net: UNITENet, cache_settings: Mapping[str, Any]
) -> Callable[[Tensor], Sequence[Tensor]] | None:
    """Open the model's feature cache, if it has one. The user's `cache_settings` override `cfg`."""
    if not (cfg.CACHE.ENABLED and cache_settings.get("CACHE.ENABLED", True)):
        return None
    limit = cache_settings.get("CACHE.LIMIT_GB", cfg.CACHE.LIMIT_GB) * 1e9
    root = cache_root(cache_settings.get("CACHE.DIR", cfg.CACHE.DIR))
    return FeatureCache(net, root, default_device(), limit)


def _view(image: Image.Image, short_side: int) -> Tensor:
    """Return exactly the pixels of a training view that is neither cropped nor mirrored."""
    view = Augmentation(short_side=short_side)(Frame(image, {}), {}, np.random.default_rng(0))
    return channels_first(view["image"])[None]
