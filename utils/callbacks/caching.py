"""Putting the feature cache between the images and the network, while a trial trains."""

import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from determined.pytorch import PyTorchCallback
from torch import Tensor

from data.frames import spread
from data.samples import Samples
from modules import Predictor
from utils.errors import UserError

if TYPE_CHECKING:
    from utils.feature_cache import FeatureCache

log = logging.getLogger("unite")

_N_MEASURED = 8


class Caching(PyTorchCallback):
    """It opens the cache once the weights are loaded. With no `root`, it does nothing."""

    def __init__(self, predictor: Predictor, root: Path | None, device: torch.device) -> None:
        self._predictor, self._root, self._device = predictor, root, device
        self._cache: FeatureCache | None = None
        self.training: Samples | None = None
        self.validation: Samples | None = None
        self.epochs = 1

    def features(self, images: Tensor) -> list[Tensor] | None:
        return self._cache(images) if self._cache else None

    def on_training_start(self) -> None:
        if self._root is None:
            return
        from utils.feature_cache import FeatureCache  # only a cache needs safetensors

        cache = FeatureCache(self._predictor.net, self._root, self._device)
        needed, held = self._bytes_needed(cache), cache.bytes_held()
        free = shutil.disk_usage(cache.folder).free
        size = (
            f"This run's features take about {_size(needed)}. Their cache, {cache.folder}, "
            f"holds {_size(held)}, and its disk has {_size(free)} free."
        )
        if needed - held > free:
            raise UserError(
                f"{size} Set CACHE.DIR to a larger disk, lower TRAIN.VIEWS, "
                "or set CACHE.ENABLED to false."
            )
        if needed > free:
            log.warning("The feature cache will fill its disk, unless it holds this run's views.")
        log.info("%s Steps are slow until each view has been seen once.", size)
        self._cache = self._predictor._frozen_source = cache

    def _bytes_needed(self, cache: "FeatureCache") -> float:
        """From one training view's bytes a pixel, and a few validation images' sizes."""
        assert self.training is not None
        assert self.validation is not None
        view = self.training.load(0)["image"]
        shown = [self.validation.load(i) for i in spread(self.validation.frames, _N_MEASURED)]
        seen = sum(self._predictor.pixels_seen(sample["image"][None]) for sample in shown)
        views = len(self.training) * min(self.training.views, self.epochs)
        views += round(len(self.validation) * seen / len(shown) / view[0].numel())
        return views * cache.bytes_for(view)


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
