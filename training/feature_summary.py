"""Summarise the training images' features for a checkpoint."""

import torch

from unite.data.frames import spread
from unite.modules import UNITENet
from unite.modules.descriptors import as_texts, described_map, described_stage, descriptors
from unite.training.head_crops import FrozenSource
from unite.training.state import TrialState
from unite.utils.errors import UserError

_MOST_VIEWS, _LEAST_VIEWS = 128, 4
_TRAINED_PER_VIEW = 16  # with no cache, so that the summary is a small share of a short run


@torch.no_grad()
def feature_summary(state: TrialState, net: UNITENet, cached: FrozenSource) -> list[str]:
    """Return the descriptors of recent views of different images, or none for a very short run.

    Those views' features are in the cache, if there is one. No other slot needs to take part.
    """
    is_cached = state.cfg.CACHE.ENABLED and described_stage(net) in net.kept_stages
    trained_per_view = 1 if is_cached else _TRAINED_PER_VIEW
    count = min(state.step * state.batch_size // trained_per_view, _MOST_VIEWS)
    if count < _LEAST_VIEWS:
        return []
    by_frame = {key[1]: key for batch in state.recent_batches() for key in batch}
    keys = [by_frame[frame] for frame in sorted(by_frame)]
    was_training, vectors = net.training, []
    net.eval()
    for index in spread(keys, count):
        view = state.training[keys[index]]
        if not isinstance(view, UserError):  # a file that has gone bad must not cost the checkpoint
            image = view["image"][None].to(state.device)
            vectors.append(descriptors(described_map(net, image, cached(image)), image).cpu())
    net.train(was_training)
    return [text for vector in vectors if vector.any() for text in as_texts(vector)]
