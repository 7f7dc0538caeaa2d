"""Time a plan's work on this machine, and fit the plan to a number of minutes."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from yacs.config import CfgNode

from unite.building import build, splits
from unite.data.bands import network_input
from unite.data.samples import collate
from unite.planning.measure import Measures
from unite.planning.rules import Draft
from unite.tasks.losses import mean_losses
from unite.training.callbacks.areas import N_AREA_VIEWS
from unite.training.head_crops import cropped_batch
from unite.utils.devices import default_device
from unite.utils.errors import UserError

N_VALIDATIONS = 4

_LEAST_STEPS = 40
_START_AND_END = 15  # seconds, for loading the weights, and for checkpoints and pictures
_LOOP_FACTOR = 1.25  # for what a step does besides the network: loading, updating and recording


class Costs(NamedTuple):
    """The seconds that each piece of a run takes."""

    view: float  # the frozen stages on one training view, if they are cached
    step: float
    first_validation: float  # which also fills the cache. Matching the areas is counted here too
    later_validation: float

    def total(self, n_training: int, views: int, steps: int, batch_size: int) -> float:
        """Return the seconds of a run that finds nothing in the cache."""
        filling = self.view * min(n_training * views, steps * batch_size)
        validating = self.first_validation + (N_VALIDATIONS - 1) * self.later_validation
        return _START_AND_END + filling + validating + steps * self.step


def time_costs(cfg: CfgNode, data: Measures, batch_size: int) -> Costs:
    """Time the real network, with random weights, on one training view."""
    device, tasks = default_device(), build.tasks(cfg)
    net = build.speed(cfg).prepare(build.network(cfg), device, training=True)
    sample = splits.training_samples(cfg, seed=0).load(0)
    view, batch = network_input(sample)[None].to(device), collate([sample] * batch_size)
    is_cached = cfg.CACHE.ENABLED
    features = net.frozen_features(view) if is_cached else []  # which also warms the trunk up

    def cached(images: torch.Tensor) -> list[torch.Tensor] | None:
        return [x.repeat_interleave(len(images), 0) for x in features] or None

    def step() -> None:
        stack, frozen = cropped_batch(net, batch, device, cfg.TRAIN.HEAD_CROP, cached)
        outputs = net(network_input(stack), coarse=True, frozen=frozen)
        mean_losses(tasks, outputs, stack, stride=cfg.LOSS.STRIDE).sum().backward()

    step()
    step_seconds = _LOOP_FACTOR * min(_seconds(step) for _ in range(3))
    net.eval()
    with torch.no_grad():
        trunk = _seconds(lambda: net.frozen_features(view)) if is_cached else 0.0
        rest = min(_seconds(lambda: net(view, frozen=cached(view))) for _ in range(2))
    pixels = build.predictor(cfg, net).pixels_seen(torch.zeros(1, 1, *data.size))
    n_views = data.n_validation * pixels / view[0, 0].numel()
    later = _LOOP_FACTOR * n_views * rest
    matching = min(data.n_training, N_AREA_VIEWS) * rest * cfg.TRAIN.MATCH_AREAS
    return Costs(trunk, step_seconds, n_views * trunk + later + matching, later)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def fit_to_minutes(
    draft: Draft, data: Measures, costs: Costs, batch_size: int, minutes: float
) -> None:
    """Scale the number of views and of steps alike, so that the run takes about `minutes`."""
    views, n = draft.settings["TRAIN.VIEWS"], data.n_training
    fixed = costs.total(n, 0, 0, batch_size)
    factor = (60 * minutes - fixed) / (costs.total(n, views, draft.steps, batch_size) - fixed)
    if views and "TRAIN.VIEWS" not in draft.given:
        # Whole images that are only mirrored have no more than two different views.
        is_whole = draft.settings["TRAIN.OUTPUT_SIZE"] == [-1, -1]
        fitting = max(min(int(views * factor), views if is_whole else 4 * views), 1)
        if fitting != views:
            reason = f"{fitting} of each of the {n} images, to fit your {minutes:g} minutes."
            draft.choose("Views", reason, {"TRAIN.VIEWS": (views := fitting)})
    # Enough steps to see every image, since a shorter run would leave some out in silence.
    least = max(_LEAST_STEPS, math.ceil(n / batch_size))
    if (needed := costs.total(n, views, least, batch_size) / 60) > minutes:
        raise UserError(
            f"The shortest run on this data takes about {math.ceil(needed)} minutes on this "
            "machine. Raise --minutes, or lower INPUT_SHORT_SIDE with --set."
        )
    left = 60 * minutes - fixed
    # Steps are slower until the cache is full, which a short run may never reach.
    while_filling = left / (costs.step + batch_size * costs.view)
    draft.steps = int(max((left - costs.view * n * views) / costs.step, while_filling, least))
    draft.reasons["Length"] = f"{draft.steps} steps, to fit your {minutes:g} minutes."
