"""How each later run differs from the first: its verdicts, and the frames that changed most."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from unite.building import build
from unite.data.sampling.samples import Samples
from unite.data.sources.bands import network_input
from unite.inference.evaluate.differences import differences
from unite.inference.evaluate.scoring import Scored
from unite.inference.predict.images import predict_image
from unite.inference.trained import Trained
from unite.reports.pictures import FramePictures
from unite.tasks.evaluator import Evaluator

_N_EACH_WAY = 2  # frames of each task


class Contender(NamedTuple):
    """A model that was scored on the same frames as the others."""

    name: str
    trained: Trained
    samples: Samples
    scored: Scored


class Changes(NamedTuple):
    verdicts: Mapping[str, Mapping[str, Any]]  # by metric, as `evaluate` gives them
    frames: Mapping[str, list[dict[str, Any]]]  # by task


def changes(first: Contender, later: Contender) -> Changes:
    """Compare two models on the tasks that both have."""
    tasks = {
        name: task for name, task in later.trained.tasks.items() if name in first.trained.tasks
    }
    if not tasks:
        return Changes({}, {})
    blocks = (
        [{name: block[name] for name in tasks} for block in side.scored.blocks]
        for side in (first, later)
    )
    verdicts = differences(Evaluator(tasks, build.loss_factors(later.trained.cfg)), *blocks)
    return Changes(verdicts, {name: _most_changed(name, first, later) for name in tasks})


def _most_changed(task: str, first: Contender, later: Contender) -> list[dict[str, Any]]:
    before, after = first.scored.errors[task], later.scored.errors[task]
    rises = {index: after[index] - before[index] for index in before.keys() & after.keys()}
    order = sorted(rises, key=lambda index: (rises[index], index))
    better = [index for index in order if rises[index] < 0][:_N_EACH_WAY]
    worse = [index for index in order[::-1] if rises[index] > 0][:_N_EACH_WAY]
    return [_row(task, index, first, later) for index in better + worse]


def _row(name: str, index: int, first: Contender, later: Contender) -> dict[str, Any]:
    task, predictions = later.trained.tasks[name], []
    for _, trained, samples, _ in (first, later):  # their inputs may differ in their bands
        image = network_input(sample := samples.load(index))
        predictions.append(
            predict_image(trained.predictor, {name: task}, image, trained.device)[name]
        )
    frame = FramePictures(task, sample["image"], sample[name])
    pictures = map(frame.values, (first.name, later.name), predictions)
    return {
        "name": samples.frames.name(index),
        "errors": [side.scored.errors[name][index] for side in (first, later)],
        "pictures": [frame.photo(), frame.label(), *pictures, frame.change(*predictions)],
    }
