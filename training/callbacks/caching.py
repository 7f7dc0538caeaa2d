"""Putting the feature cache between the images and the network, while a trial trains."""

import logging
import math
import shutil
from typing import TYPE_CHECKING

from determined.pytorch import PyTorchCallback
from torch import Tensor

from unite.data.frames import spread
from unite.modules import UNITENet
from unite.settings import build
from unite.training import from_settings
from unite.training.state import TrialState
from unite.utils.errors import UserError

if TYPE_CHECKING:
    from unite.training.feature_cache import FeatureCache

log = logging.getLogger("unite")

_N_MEASURED = 8


class Caching(PyTorchCallback):
    """It opens the cache once the weights are loaded, if the settings ask for one."""

    def __init__(self, state: TrialState, net: UNITENet) -> None:
        self._state, self._net = state, net
        self._cache: FeatureCache | None = None

    def features(self, images: Tensor) -> list[Tensor] | None:
        return self._cache(images) if self._cache else None

    def on_training_start(self) -> None:
        if (root := from_settings.cache_folder(self._state.cfg)) is None:
            return
        from unite.training.feature_cache import FeatureCache  # which needs safetensors

        cache = FeatureCache(self._net, root, self._state.device)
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
        self._cache = cache

    def _bytes_needed(self, cache: "FeatureCache") -> float:
        """From one training view's bytes a pixel, and a few validation images' sizes."""
        state, predictor = self._state, build.predictor(self._state.cfg, self._net)
        view = state.training.load(0)["image"]
        shown = [state.validation.load(i) for i in spread(state.validation.frames, _N_MEASURED)]
        seen = sum(predictor.pixels_seen(sample["image"][None]) for sample in shown)
        views = len(state.training) * min(
            state.training.views, math.ceil(state.epochs_at(state.steps))
        )
        views += round(len(state.validation) * seen / len(shown) / view[0].numel())
        return views * cache.bytes_for(view)


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
