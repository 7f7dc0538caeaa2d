"""Summarise the training images' features for a checkpoint."""

from typing import Any

import torch

from unite.data.frames import spread
from unite.modules import UNITENet
from unite.modules.descriptors import as_texts, described_map, described_stage, summarise_views
from unite.training.head_crops import FrozenSource
from unite.training.state import TrialState
from unite.utils.errors import UserError

_MOST_VIEWS, _LEAST_VIEWS = 128, 4
_TRAINED_PER_VIEW = 16  # with no cache, so that the summary is a small share of a short run


@torch.no_grad()
def feature_summary(state: TrialState, net: UNITENet, cached: FrozenSource) -> dict[str, Any]:
    """Return a record's `features` and `brightness`, from recent views of different images.

    Those views' features are in the cache, if there is one. No other slot needs to take part. For
    a very short run, both are empty.
    """
    is_cached = state.cfg.CACHE.ENABLED and described_stage(net) in net.kept_stages
    trained_per_view = 1 if is_cached else _TRAINED_PER_VIEW
    count = min(state.step * state.batch_size // trained_per_view, _MOST_VIEWS)
    if count < _LEAST_VIEWS:
        return {"features": [], "brightness": []}
    by_frame = {key[1]: key for batch in state.recent_batches() for key in batch}
    keys = [by_frame[frame] for frame in sorted(by_frame)]
    was_training, summaries = net.training, []
    net.eval()
    for index in spread(keys, count):
        view = state.training[keys[index]]
        if not isinstance(view, UserError):  # a file that has gone bad must not cost the checkpoint
            image = view["image"][None].to(state.device)
            summaries += summarise_views(image, described_map(net, image, cached(image)))
    net.train(was_training)
    summaries = [summary for summary in summaries if summary.shown]
    vectors = [summary.descriptor for summary in summaries if summary.descriptor is not None]
    levels = sorted(round(float(summary.brightness), 1) for summary in summaries)
    return {
        "features": [text for vector in vectors for text in as_texts(vector[None].cpu())],
        "brightness": levels[:1] + levels[-1:],
    }
