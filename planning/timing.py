"""Time a plan's work on this machine, and fit the plan to a number of minutes."""

import math
import tempfile
import time
from bisect import bisect
from collections import Counter
from collections.abc import Callable
from operator import mul
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from yacs.config import CfgNode

from unite.building import build, splits
from unite.data.sampling.samples import Samples, collate, unpack
from unite.data.sources.bands import network_input
from unite.planning.measure import Measures
from unite.planning.rules import Draft
from unite.tasks.losses import mean_losses
from unite.training.callbacks.areas import N_AREA_VIEWS
from unite.training.callbacks.precise_bn import LAGGING_STEPS, N_BATCHES
from unite.training.callbacks.previews import N_PREVIEWS
from unite.training.feature_cache import FeatureCache
from unite.training.head_crops import cropped_batch
from unite.training.optimiser import make_optimiser, make_weighting
from unite.utils.devices import default_device
from unite.utils.errors import UserError

_LEAST_STEPS = 40
_START_AND_END = 8  # seconds, for importing torch and for the last results
_MOST_VALIDATING = 0.25  # of the minutes, beyond which a run is validated only at its end
_FORWARD_SHARE = 0.35  # of a step


class Costs(NamedTuple):
    """The seconds that each piece of a run takes."""

    start: float  # planning, and then building the network and opening the data again
    image: float  # decoding one training image, if that is done only once
    view: float  # one new training view: cutting it out, and the frozen stages if they are cached
    step: float
    first_validation: float  # which also fills the cache
    later_validation: float  # with its matching of areas, its preview and its checkpoint
    n_validations: int = 4

    def total(self, n_training: int, views: int, steps: int, batch_size: int) -> float:
        """Return the seconds of a run that finds nothing in the cache."""
        filling = self.view * min(n_training * views, steps * batch_size) + self.image * n_training
        validating = self.first_validation + (self.n_validations - 1) * self.later_validation
        period = math.ceil(steps / self.n_validations)
        n_early = min(LAGGING_STEPS // max(period, 1), self.n_validations)
        refreshing = n_early * min(N_BATCHES, math.ceil(n_training / batch_size)) * _FORWARD_SHARE
        return self.start + filling + validating + (steps + refreshing) * self.step


def time_costs(
    cfg: CfgNode, data: Measures, batch_size: int, n_workers: int, started: float
) -> Costs:
    """Time the real network, with random weights, on one training view and one validation image.

    `started` is the `time.perf_counter` at which the planning began.
    """
    opening = time.perf_counter()
    device, tasks = default_device(), build.tasks(cfg)
    net = build.speed(cfg).prepare(build.network(cfg), device, training=True)
    optimiser = make_optimiser(cfg, net, make_weighting(cfg).to(device))
    training, validation = splits.training_samples(cfg, seed=0), splits.validation_samples(cfg)
    with tempfile.TemporaryDirectory(prefix="unite-") as scratch:
        cache = FeatureCache(net, Path(scratch), device) if cfg.CACHE.ENABLED else None
        opening = time.perf_counter() - opening

        def features(images: Tensor) -> list[Tensor] | None:
            return cache(images) if cache else None

        # A fixed view is cut out once, and read from memory from then on.
        first, second, again = (_seconds(training.load, 0, epoch) for epoch in (0, 1, 1))
        sample = training.load(0)
        view = network_input(sample)[None].to(device)
        features(view[:, :3].flip(2))  # which warms the trunk up
        trunk = min(_seconds(features, image[:, :3]) for image in (view, view.flip(3)))

        def step() -> None:
            batch = collate([sample] * batch_size)
            side = cfg.TRAIN.HEAD_CROP
            stack, frozen = cropped_batch(net, batch, device, side, features, tasks.values())
            outputs = net(network_input(stack), coarse=True, frozen=frozen)
            mean_losses(tasks, outputs, stack, stride=cfg.LOSS.STRIDE).sum().backward()
            optimiser.step()

        step()
        stepping, loading = _mean_seconds(step), batch_size * again
        stepping = max(stepping, loading / n_workers) if n_workers else stepping + loading
        saving = _seconds(torch.save, net.state_dict(), Path(scratch, "weights"))
        net.eval()
        with torch.no_grad():
            outputs = net.head_outputs(view, features(view[:, :3]))
            head = _mean_seconds(lambda: net.head_outputs(view, features(view[:, :3])))
            scoring = _seconds(_score_one_image, cfg, validation, outputs)

    # Without a shorter side for all, a few large images may take most of the time.
    sizes = Counter([data.size] if cfg.INPUT_SHORT_SIDE else data.sizes)
    predictor = build.predictor(cfg, net)
    seen = [predictor.pixels_seen(torch.zeros(1, 1, *size)) for size in sizes]
    pixels = sum(map(mul, seen, sizes.values())) / sizes.total()
    n_views = pixels / view[0, 0].numel()
    n_images = data.n_validation + min(data.n_validation, N_PREVIEWS)
    matching = min(data.n_training, N_AREA_VIEWS) * head * cfg.TRAIN.MATCH_AREAS
    later = n_images * (n_views * head + scoring) + matching + 2 * saving
    return Costs(
        start=_START_AND_END + time.perf_counter() - started + opening,
        image=max(first - second, 0) / max(n_workers, 1),
        view=trunk + max(second - again, 0),
        step=stepping,
        first_validation=data.n_validation * n_views * trunk + later,
        later_validation=later,
    )


def _score_one_image(cfg: CfgNode, validation: Samples, outputs: dict[str, Tensor]) -> None:
    """Do all that validating one image takes, except that `outputs` stand in for the network's."""
    stand_in: Any = SimpleNamespace(head_outputs=lambda *_: dict(outputs))
    (stack,) = unpack(collate([validation[0, 0]]), default_device())
    build.evaluator(cfg, 1).update_from(build.predictor(cfg, stand_in), stack)


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _mean_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    return sum(_seconds(work) for _ in range(repeats)) / repeats


def fit_to_minutes(
    draft: Draft, data: Measures, costs: Costs, batch_size: int, minutes: float
) -> Costs:
    """Scale the number of views and of steps alike, so that the run takes about `minutes`.

    Returns the costs of the fitted run, which may be validated less often.
    """
    if costs.n_validations * costs.later_validation > _MOST_VALIDATING * 60 * minutes:
        costs = costs._replace(n_validations=1)
    views, n = draft.settings["TRAIN.VIEWS"], data.n_training
    fixed = costs.total(n, 0, 0, batch_size)
    factor = (60 * minutes - fixed) / (costs.total(n, views, draft.steps, batch_size) - fixed)
    if views and "TRAIN.VIEWS" not in draft.stated:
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
    lengths = range(least, least + math.ceil(60 * minutes / costs.step))
    n_fitting = bisect(lengths, 60 * minutes, key=lambda s: costs.total(n, views, s, batch_size))
    draft.steps = lengths[n_fitting - 1]
    draft.reasons["Length"] = f"{draft.steps} steps, to fit your {minutes:g} minutes."
    return costs
