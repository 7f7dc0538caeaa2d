import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

from unite.tasks import Instances, Seg
from unite.tasks.evaluator import Evaluator
from unite.tasks.measures import held_out_by_task, measure_scores, with_measures

NAMES = ["background", "crop", "weed", "nowhere"]
SEG = {"seg": Seg("seg", NAMES)}


def squares(seed, n):
    """Return masks whose regions are too large to be specks."""
    cells = np.random.default_rng(seed).choice(3, (n, 4, 5), p=[0.6, 0.3, 0.1])
    cells[:, ::2], cells[:, :, ::2] = 0, 0  # so that none touch at a corner
    return torch.from_numpy(cells.repeat(15, 1).repeat(15, 2)).byte()


def measured(tasks, predictions, labels, slots=1, has_blocks=False, points=()):
    n = len(next(iter(labels.values())))
    evaluators = [Evaluator(tasks, {}, n) for _ in range(slots)]
    for index in reversed(range(n)):
        one = ({name: of[name][index, None] for name in tasks} for of in (predictions, labels))
        evaluators[index % slots].update_predictions(*one, index)
    evaluators[0].merge([evaluator.state() for evaluator in evaluators])
    frames = SimpleNamespace(has_blocks=has_blocks, point_rows=lambda index: index in points)
    held_out = held_out_by_task(tasks, evaluators[0].state(), frames)
    return with_measures({name: {} for name in tasks}, held_out)


def test_errors_and_biases_are_those_of_a_plain_count():
    predicted, true = squares(0, 12), squares(1, 12)
    scores = measure_scores(measured(SEG, {"seg": predicted}, {"seg": true}))["seg"]
    assert list(scores) == NAMES[:3]
    assert list(scores["background"]) == ["share"]
    ways = {"share": lambda m: 100 * m.mean() / 12, "count": lambda m: ndimage.label(m)[1]}
    for number in (1, 2):
        for measure, way in ways.items():
            p, t = (np.array([way(m == number) for m in of.numpy()]) for of in (predicted, true))
            assert scores[NAMES[number]][measure] == pytest.approx(
                {"true": t.sum(), "predicted": p.sum(), "images": (t > 0).sum()}
                | {"error": 100 * abs(p - t).sum() / t.sum(), "bias": 100 * (p.sum() / t.sum() - 1)}
            )


def test_slots_change_no_bit_and_more_images_take_no_more_room():
    sets = [{"seg": squares(seed, 60)} for seed in (0, 1)]
    whole = measured(SEG, *sets)
    assert whole == measured(SEG, *sets, slots=7)
    part = measured(SEG, *({"seg": of["seg"][:20]} for of in sets))
    assert len(json.dumps(whole)) < 1.1 * len(json.dumps(part))


def test_void_adds_no_area_and_parts_no_predicted_region():
    true, predicted = torch.zeros(2, 1, 60, 100, dtype=torch.uint8)
    true[0, 10:30, 10:70] = predicted[0, 10:30, 10:70] = 1
    true[0, :, 38:42] = true[0, :, 80:] = 255
    predicted[0, 10:30, 82:98] = 1
    crop = measure_scores(measured(SEG, {"seg": predicted}, {"seg": true}))["seg"]["crop"]
    assert crop["share"]["true"] == crop["share"]["predicted"] == pytest.approx(100 * 56 / 76 / 3)
    assert (crop["count"]["true"], crop["count"]["predicted"]) == (2, 1)


@pytest.mark.parametrize(("has_blocks", "n_images"), [(False, 2), (True, 3)])
def test_points_and_mostly_void_masks_are_left_out_but_a_block_may_be_padded(has_blocks, n_images):
    true = squares(1, 6)
    true[0], true[1, 3:], true[2, 20:] = 255, 255, 255
    details = measured(SEG, {"seg": squares(0, 6)}, {"seg": true}, 1, has_blocks, points=[3])
    assert details["seg"]["measures"]["images"] == n_images


def test_objects_are_counted_in_place_of_regions():
    ids = torch.zeros(2, 40, 60, dtype=torch.int32)
    ids[0, 5:25, 5:25], ids[0, 5:25, 25:45] = 1, 2  # the second image is empty
    merged, classes = ids.clamp(max=1), 2 * (ids > 0).byte()
    tasks = SEG | {"instances": Instances("instances", segmentation=SEG["seg"])}
    both = ({"seg": classes, "instances": of} for of in (merged, ids))
    scores = measure_scores(measured(tasks, *both))
    assert list(scores["seg"]["weed"]) == ["share"]
    assert list(scores["instances"]) == ["weed"]
    assert scores["instances"]["weed"] == {
        "count": {"true": 2, "predicted": 1, "error": 50, "bias": -50, "images": 1}
    }
    alone = measured(
        {"instances": Instances("instances")}, {"instances": merged}, {"instances": ids}
    )
    share = measure_scores(alone)["instances"]["object"]["share"]
    assert (share["true"], share["error"]) == (pytest.approx(100 * 800 / 4800), 0)
