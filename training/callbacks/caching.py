"""Put the feature cache between the images and the network, while a trial trains."""

import math
import shutil
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from determined.pytorch import PyTorchCallback
from torch import Tensor

from unite.building import build
from unite.data.frames import spread
from unite.modules import UNITENet
from unite.training.state import TrialState
from unite.utils.cache_folder import as_size, cache_root
from unite.utils.errors import UserError
from unite.utils.logs import log

if TYPE_CHECKING:
    from unite.training.feature_cache import FeatureCache


_N_MEASURED = 8


class Caching(PyTorchCallback):
    """This opens the feature cache once the weights are loaded, if the settings ask for one."""

    def __init__(self, state: TrialState, net: UNITENet) -> None:
        self._state, self._net = state, net
        self._cache: FeatureCache | None = None
        self._pixels = (0.0, 0.0)  # of training, and of validation
        self._first_step = 0
        self._kept = 1.0  # the share of the features that fits in the cache

    def features(self, images: Tensor) -> list[Tensor] | None:
        """Return the frozen stages' features of `images`, or None if there is no cache."""
        return self._cache(images) if self._cache else None

    def on_training_start(self) -> None:
        if not (settings := self._state.cfg.CACHE).ENABLED:
            return
        from unite.training.feature_cache import FeatureCache  # which needs safetensors

        state, limit = self._state, settings.LIMIT_GB * 1e9
        cache = FeatureCache(self._net, cache_root(settings.DIR), state.device, limit)
        view = state.training.load(0)["image"]
        self._pixels = self._training_pixels(), self._validation_pixels()
        needed = sum(self._pixels) * cache.bytes_for(view) / view[0].numel()
        held, free = cache.bytes_held(), shutil.disk_usage(cache.folder).free
        size = (
            f"This run's features take about {as_size(needed)}. Their cache, {cache.folder}, "
            f"holds {as_size(held)}, and its disk has {as_size(free)} free."
        )
        if min(needed, limit) - held > free:
            raise UserError(
                f"{size} Set CACHE.DIR to a larger disk, lower CACHE.LIMIT_GB or TRAIN.VIEWS, "
                "or set CACHE.ENABLED to false."
            )
        if min(needed, limit) > free:
            log.warning("The feature cache will fill its disk, unless it holds this run's views.")
        if needed > limit:
            log.warning(
                "CACHE.LIMIT_GB is %g, so %.0f%% of the views are computed again in every epoch.",
                *(settings.LIMIT_GB, 100 * (1 - limit / needed)),
            )
        log.info("%s Steps are slow until each view has been seen once.", size)
        self._cache, self._first_step = cache, state.step
        self._kept = min(limit / needed, 1)

    def filling(self) -> tuple[float, float]:
        """Return the seconds spent on filling the cache, and an estimate of those remaining."""
        if not (cache := self._cache) or not cache.computed:
            return 0, 0
        state, (training, validation) = self._state, self._pixels
        steps = min(state.steps, state.training.views * state.training_batches.steps_per_epoch)
        seen_before = min(self._first_step / steps, 1) * training
        new = max(training - seen_before, 1) / state.slots  # for this process, as is all below
        missed = min(cache.computed / min(cache.asked, new), 1)  # another run may have left some
        unseen = max(1 - state.step / steps, 0) * training + (0 if state.metrics else validation)
        to_come = min(unseen * missed, sum(self._pixels) * self._kept) / state.slots
        return cache.seconds, to_come * cache.seconds / cache.computed

    def _training_pixels(self) -> float:
        state, samples = self._state, self._state.training
        sizes = (
            [samples.augmentation.size] * len(samples) if samples.sizes is None else samples.sizes
        )
        return float(np.prod(sizes, 1).sum()) * min(
            samples.views, math.ceil(state.epochs_at(state.steps))
        )

    def _validation_pixels(self) -> float:
        """Estimate the pixels of one validation from a few images."""
        samples, predictor = self._state.validation, build.predictor(self._state.cfg, self._net)
        shown = (samples.load(i)["image"][None] for i in spread(samples.frames, _N_MEASURED))
        return len(samples) * fmean(map(predictor.pixels_seen, shown))
